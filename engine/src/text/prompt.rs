//! Turns a conversation into token ids, such that only the template can make control tokens.

use std::collections::BTreeSet;
use std::ops::Range;

use sconce_protocol::{Code, Diagnostic, Message, Picture, PictureDetail, Role, Tool};

use super::ChatFormat;
use super::guard::{Guard, Markers};
use super::pictures::{PromptView, take_texts};
use super::reasoning::{Part, Splitter};
use super::template::TemplateOptions;
use super::tokenizer::Encoding;
use super::tools::template_input;
use crate::model::{Contents, Segment};

pub struct Prompt {
    pub text: String,
    /// The tokens, with a placeholder in each slot of a view.
    pub tokens: Vec<u32>,
    /// The views of the pictures, in order.
    pub views: Vec<PromptView>,
    /// How many characters or bytes the vocabulary has no token for.
    pub dropped: usize,
    /// The reply parser, in the state in which the prompt leaves it.
    pub splitter: Splitter,
}

impl Prompt {
    /// The first `length` slots, which must not end inside a view. The views have no rows yet.
    pub fn segments(&self, length: usize) -> Vec<Segment<'_>> {
        let (mut segments, mut start) = (Vec::new(), 0);
        for view in self.views.iter().take_while(|view| view.span.end <= length) {
            segments.extend([Segment::Tokens(&self.tokens[start..view.span.start]), Segment::Embeddings(&view.blank)]);
            start = view.span.end;
        }
        segments.push(Segment::Tokens(&self.tokens[start..length]));
        segments
    }

    /// What a KV cache would hold of the whole prompt.
    pub fn contents(&self) -> Contents {
        Contents::of(&self.segments(self.tokens.len()))
    }
}

/// A prompt before it is tokenized.
pub struct Rendered {
    pub text: String,
    /// The byte offset of one character in each token that a message or a tool spells, and that must stay plain text.
    plain: BTreeSet<usize>,
    views: Vec<PromptView>,
    splitter: Splitter,
}

impl ChatFormat {
    /// Renders `messages` for the model's next turn, followed by the reply that is to be `continued`, if there is one.
    pub fn render(
        &self,
        mut messages: Vec<Message>,
        continued: Option<&Message>,
        tools: &[Tool],
        options: TemplateOptions,
        detail: PictureDetail,
    ) -> Result<Rendered, Diagnostic> {
        messages.extend(continued.cloned());
        let support = self.tools_for(&messages, tools)?;
        let template = self.template_for(support);
        let no_markers = Markers::default();
        let markers = support.map_or(&no_markers, |support| &support.markers);
        let mut guard = Guard::new(&self.tokenizer, markers, &messages, tools, |text| template.mentions(text));
        let mut tools = tools.to_vec();
        tools.iter_mut().try_for_each(|tool| guard.protect_tool(tool))?;
        let mut contents: Vec<_> = messages.iter_mut().map(take_texts).collect();
        for (message, texts) in messages.iter_mut().zip(&mut contents) {
            for text in texts.iter_mut().chain([&mut message.reasoning_content]) {
                guard.protect_text(text, message.role)?;
            }
            guard.protect_calls(message)?;
        }
        let placed = messages.iter_mut().flat_map(|message| std::mem::take(&mut message.pictures));
        let pictures: Vec<_> = placed.map(|placed| placed.picture).collect();
        let (stand_in, as_parts) =
            if pictures.is_empty() { Default::default() } else { self.picture_stand_in(self.picture_format()?) };
        for (message, texts) in messages.iter_mut().zip(contents) {
            message.content = texts.join(&stand_in);
        }
        let continued = continued.and_then(|_| messages.pop());

        let input = template_input(support, messages, &tools);
        let rendered = template.render(&input, options, as_parts.then_some(&stand_in));
        let mut text = rendered.map_err(|failure| self.blame_tool(support, &tools, failure))?;
        if text.is_empty() {
            return Err(template.failure("wrote nothing for this conversation."));
        }
        // SmolLM3's template does so if the system prompt has `/system_override`.
        if tools.last().is_some_and(|tool| !text.contains(&tool.name)) {
            return Err(template.failure("leaves out the tools for this conversation."));
        }
        // A template without a prompt for the next turn leaves off in the user's words, which open no reasoning.
        let last = input.messages.last().filter(|last| last.role != Role::Assistant);
        let last = last.map_or("", |last| last.content.trim());
        let ends_in_message = !last.is_empty() && text.trim_end().ends_with(last) && !self.opens_reasoning(options);
        let mut splitter = Splitter::new(self.reasoning, if ends_in_message { "" } else { &text });
        if let Some(continued) = continued {
            append_continued_reply(&mut text, &continued, &mut splitter);
        }
        let mut rendered = Rendered { text: String::new(), plain: BTreeSet::new(), views: Vec::new(), splitter };
        let rest = self.append_pictures(&mut rendered, &text, &guard, &pictures, detail)?;
        guard.remove(rest, &mut rendered.text, &mut rendered.plain);
        Ok(rendered)
    }

    /// Appends `text` up to its last marker, with a picture for each marker, and returns the rest.
    fn append_pictures<'t>(
        &self,
        rendered: &mut Rendered,
        text: &'t str,
        guard: &Guard<'_>,
        pictures: &[Picture],
        detail: PictureDetail,
    ) -> Result<&'t str, Diagnostic> {
        if pictures.is_empty() {
            return Ok(text);
        }
        let format = self.picture_format()?;
        let texts: Vec<_> = text.split(format.processor.markup.marker).collect();
        if texts.len() != pictures.len() + 1 {
            let (written, sent) = (texts.len() - 1, pictures.len());
            return Err(self.template.failure(&format!("has places for {written} pictures, and there are {sent}.")));
        }
        for (index, picture) in pictures.iter().enumerate() {
            guard.remove(texts[index], &mut rendered.text, &mut rendered.plain);
            let layout = format.processor.lay_out(picture.bytes(), detail)?;
            format.write(picture, layout, index, &mut rendered.text, &mut rendered.views);
        }
        Ok(texts[pictures.len()])
    }

    pub fn encode(&self, rendered: Rendered) -> Result<Prompt, Diagnostic> {
        let Rendered { mut text, plain, mut views, splitter } = rendered;
        let is_markup = |_, span: Range<usize>| plain.range(span).next().is_none();
        let (mut encoding, mut at) = (Encoding::default(), 0);
        for view in &mut views {
            self.tokenizer.encode_rest(&text[..view.span.start], at, is_markup, &mut encoding).map_err(unencodable)?;
            at = view.span.end;
            view.span = encoding.tokens.len()..encoding.tokens.len() + view.blank.tokens.len();
            encoding.tokens.extend(&view.blank.tokens);
        }
        self.tokenizer.encode_rest(&text, at, is_markup, &mut encoding).map_err(unencodable)?;
        let Encoding { mut tokens, dropped } = encoding;
        if tokens.is_empty() {
            return Err(unencodable("the vocabulary has no token for any of it".into()));
        }
        if let Some(start) = self.start_token.filter(|&start| tokens[0] != start) {
            tokens.insert(0, start);
            text.insert_str(0, self.tokenizer.spelling(start));
            for view in &mut views {
                view.span = view.span.start + 1..view.span.end + 1;
            }
        }
        Ok(Prompt { text, tokens, views, dropped, splitter })
    }

    fn opens_reasoning(&self, options: TemplateOptions) -> bool {
        self.template.probe(options).is_some_and(|text| Splitter::new(self.reasoning, &text).part() == Part::Reasoning)
    }
}

pub fn unencodable(reason: String) -> Diagnostic {
    let message = format!("The tokenizer cannot encode this text: {reason}.");
    Diagnostic::new(Code::InputInvalid, "text", message, "Send a shorter or plainer text.")
}

/// Writes a reply as the model did, markers included, and leaves it open.
fn append_continued_reply(text: &mut String, continued: &Message, splitter: &mut Splitter) {
    if !continued.reasoning_content.is_empty() {
        if splitter.part() != Part::Reasoning {
            text.push_str(&splitter.format().opening());
        }
        text.push_str(&continued.reasoning_content);
        splitter.resume(Part::Reasoning);
    }
    if !continued.content.is_empty() {
        match splitter.part() {
            Part::Reasoning => text.push_str(&splitter.format().closing()),
            Part::Undecided => text.push_str(splitter.format().answer_opening()),
            Part::Answer => {}
        }
        text.push_str(&continued.content);
        splitter.resume(Part::Answer);
    }
}
