//! Turns a conversation into token ids, such that only the template can make control tokens.
//!
//! A template may trim, split or repeat a message, so its output cannot be matched against the messages afterwards.
//! Instead, a guard character goes inside each control token that a message spells. It travels through the template
//! with the text, and is taken out again before encoding, leaving a note of where it was.

use std::collections::HashSet;

use sconce_protocol::{Code, Diagnostic, Message, Picture, PictureDetail, Role};

use super::ChatFormat;
use super::pictures::{PromptView, take_texts};
use super::reasoning::{Part, Splitter};
use super::template::TemplateOptions;
use super::tokenizer::Encoding;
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
    /// The byte offsets at which a message spells a control token, which must stay plain text.
    plain: HashSet<usize>,
    views: Vec<PromptView>,
    splitter: Splitter,
}

impl ChatFormat {
    /// Renders `messages` for the model's next turn, followed by the reply that is to be `continued`, if there is one.
    pub fn render(
        &self,
        mut messages: Vec<Message>,
        continued: Option<&Message>,
        options: TemplateOptions,
        detail: PictureDetail,
    ) -> Result<Rendered, Diagnostic> {
        messages.extend(continued.cloned());
        let mut contents: Vec<_> = messages.iter_mut().map(take_texts).collect();
        let reasonings = messages.iter_mut().map(|message| &mut message.reasoning_content);
        let guard = self.guard(contents.iter_mut().flatten().chain(reasonings).collect())?;
        let placed = messages.iter_mut().flat_map(|message| std::mem::take(&mut message.pictures));
        let pictures: Vec<_> = placed.map(|placed| placed.picture).collect();
        let (stand_in, as_parts) =
            if pictures.is_empty() { Default::default() } else { self.picture_stand_in(self.picture_format()?) };
        for (message, texts) in messages.iter_mut().zip(contents) {
            message.content = texts.join(&stand_in);
        }
        let continued = continued.and_then(|_| messages.pop());

        let mut text = self.template.render(&messages, options, as_parts.then_some(&stand_in))?;
        if text.is_empty() {
            return Err(self.template.failure("wrote nothing for this conversation."));
        }
        // A template without a prompt for the next turn leaves off in the user's words, which open no reasoning.
        let last = messages.last().filter(|last| last.role != Role::Assistant).map_or("", |last| last.content.trim());
        let ends_in_message = !last.is_empty() && text.trim_end().ends_with(last) && !self.opens_reasoning(options);
        let mut splitter = Splitter::new(self.reasoning, if ends_in_message { "" } else { &text });
        if let Some(continued) = continued {
            append_continued_reply(&mut text, &continued, &mut splitter);
        }
        let mut rendered = Rendered { text: String::new(), plain: HashSet::new(), views: Vec::new(), splitter };
        let rest = self.append_pictures(&mut rendered, &text, guard, &pictures, detail)?;
        rendered.append(rest, guard);
        Ok(rendered)
    }

    /// Appends `text` up to its last marker, with a picture for each marker, and returns the rest.
    fn append_pictures<'t>(
        &self,
        rendered: &mut Rendered,
        text: &'t str,
        guard: Option<char>,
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
            rendered.append(texts[index], guard);
            let layout = format.processor.lay_out(picture.bytes(), detail)?;
            format.write(picture, layout, index, &mut rendered.text, &mut rendered.views);
        }
        Ok(texts[pictures.len()])
    }

    pub fn encode(&self, rendered: Rendered) -> Result<Prompt, Diagnostic> {
        let Rendered { mut text, plain, mut views, splitter } = rendered;
        let is_markup = |start| !plain.contains(&start);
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

    /// Puts a guard character inside each control token that `texts` spell, and returns that character if it was needed.
    fn guard(&self, texts: Vec<&mut String>) -> Result<Option<char>, Diagnostic> {
        let starts: Vec<_> = texts.iter().map(|text| self.tokenizer.control_starts(text)).collect();
        if starts.iter().all(Vec::is_empty) {
            return Ok(None);
        }
        let private_use = '\u{F0000}'..=char::MAX;
        let taken: HashSet<_> =
            texts.iter().flat_map(|text| text.chars()).filter(|c| private_use.contains(c)).collect();
        let guard = private_use.clone().find(|c| !taken.contains(c) && !self.template.mentions(&c.to_string()));
        let guard = guard.ok_or_else(|| unencodable("it holds every private-use character".into()))?;
        for (text, starts) in texts.into_iter().zip(starts) {
            let mut starts = starts.into_iter().peekable();
            let guarded = |(at, character)| [Some(character), starts.next_if_eq(&at).map(|_| guard)];
            *text = text.char_indices().flat_map(guarded).flatten().collect();
        }
        Ok(Some(guard))
    }
}

pub fn unencodable(reason: String) -> Diagnostic {
    let message = format!("The tokenizer cannot encode this text: {reason}.");
    Diagnostic::new(Code::InputInvalid, "text", message, "Send a shorter or plainer text.")
}

impl Rendered {
    /// Appends `text` without its guards, and notes where they were.
    fn append(&mut self, text: &str, guard: Option<char>) {
        let Some(guard) = guard else { return self.text.push_str(text) };
        for (index, piece) in text.split(guard).enumerate() {
            if index > 0 {
                self.plain.extend(self.text.char_indices().next_back().map(|(start, _)| start));
            }
            self.text.push_str(piece);
        }
    }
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
