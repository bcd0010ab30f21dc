//! Puts a conversation's pictures into its prompt.
//!
//! A picture goes through the chat template as its family's marker, such as `<image>`. No message can spell that token
//! by itself, since it is guarded like any control token. Afterwards each marker becomes the picture's views, with the
//! text around them.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use sconce_protocol::{Code, Diagnostic, Message, Picture, PictureDetail, PictureSize, Role};

use super::{ChatFormat, unencodable};
use crate::load::{Blind, Sight};
use crate::model::Embeddings;
use crate::picture::{Crop, Layout, MAX_PICTURES, Markup, Processor, is_markup};

/// How a model that can see takes pictures.
pub struct PictureFormat {
    pub processor: Arc<Processor>,
    /// The token in each slot of a view.
    pub placeholder: u32,
    /// Whether the chat template writes the marker for a picture among a message's parts.
    template_writes_marker: OnceLock<bool>,
}

/// One view of a picture in a prompt.
#[derive(Clone)]
pub struct PromptView {
    pub picture: Picture,
    pub crop: Crop,
    /// Where the view lies: in bytes of the text until the prompt is encoded, and then in slots.
    pub span: Range<usize>,
    /// The view's embeddings without their rows, which is enough to compare it with what a KV cache holds.
    pub blank: Embeddings,
}

impl PictureFormat {
    /// Appends the prompt's picture at `index` to `text`, and its views to `views`.
    pub(super) fn write(
        &self,
        picture: &Picture,
        layout: Layout,
        index: usize,
        text: &mut String,
        views: &mut Vec<PromptView>,
    ) {
        let processor = &self.processor;
        let mut around = processor.markup.around_views(&layout, index).into_iter();
        for crop in layout.views {
            text.extend(around.next());
            let (start, tokens) = (text.len(), processor.tokens(&crop));
            text.extend(std::iter::repeat_n(processor.markup.placeholder, tokens));
            let blank = Embeddings {
                rows: Vec::new(),
                deepstack: Vec::new(),
                tokens: vec![self.placeholder; tokens],
                grid: processor.grid(&crop),
                source: processor.source(picture, &crop),
            };
            views.push(PromptView { picture: picture.clone(), crop, span: start..text.len(), blank });
        }
        text.extend(around);
    }
}

impl ChatFormat {
    /// Lets prompts have pictures if the model has `sight`, and takes that away if its vocabulary has no marker for them.
    /// `vocabulary` is the number of tokens that the model has embeddings for.
    pub fn take_pictures(&mut self, sight: &mut Result<Sight, Blind>, vocabulary: usize) {
        // For a model that cannot see, `<image>` and the like are text unless its vocabulary says otherwise.
        if sight.is_ok() {
            self.tokenizer.make_control(is_markup);
        }
        let id = |spelling| self.tokenizer.id(spelling).filter(|&id| (id as usize) < vocabulary);
        let format = sight.as_ref().map_err(Blind::clone).and_then(|Sight { processor, .. }| {
            let Markup { marker, placeholder, .. } = processor.markup;
            let special = |spelling| {
                let lacking = || format!("Its vocabulary lacks the special token {spelling}, which this tower needs.");
                id(spelling).filter(|&id| self.tokenizer.is_control(id)).ok_or_else(|| Blind::Unusable(lacking()))
            };
            let marker = special(marker)?;
            processor.markup.own_token().map(special).transpose()?;
            // Some GGUFs of Gemma 3 lack the placeholder. Any token can stand in, since the view's rows replace it.
            let placeholder = id(placeholder).unwrap_or(marker);
            Ok(PictureFormat { processor: processor.clone(), placeholder, template_writes_marker: OnceLock::new() })
        });
        if let Err(blind) = &format {
            *sight = Err(blind.clone());
        }
        self.pictures = format;
    }

    /// Whether the vocabulary has tokens that become control tokens if the model can see.
    pub fn has_unmarked_picture_tokens(&self) -> bool {
        self.tokenizer.added_text_tokens().any(|(_, spelling)| is_markup(spelling))
    }

    pub fn picture_format(&self) -> Result<&PictureFormat, Diagnostic> {
        self.pictures.as_ref().map_err(Blind::refusal)
    }

    /// What the model would be given of `picture`, from its header alone.
    pub fn measure(&self, picture: &Picture, detail: PictureDetail) -> Result<PictureSize, Diagnostic> {
        let processor = &self.picture_format()?.processor;
        let layout = processor.lay_out(picture.bytes(), detail)?;
        let mut size = PictureSize::default();
        (size.width, size.height) = (layout.seen.width, layout.seen.height);
        size.tokens = layout.views.iter().map(|view| processor.tokens(view)).sum();
        let around = processor.markup.around_views(&layout, 0);
        for text in around.iter().map(String::as_str).chain(processor.markup.in_template) {
            size.tokens += self.tokenizer.encode_following(text).map_err(unencodable)?.len();
        }
        Ok(size)
    }

    /// Returns the text that stands for a picture in a message, and whether the template is to get such a message as a
    /// list of parts. A template that knows no pictures gets what the family's own would write, as a part of the text.
    pub(super) fn picture_stand_in(&self, format: &PictureFormat) -> (String, bool) {
        let markup = format.processor.markup;
        if *format.template_writes_marker.get_or_init(|| self.template.writes_marker(markup.marker)) {
            (markup.marker.to_owned(), true)
        } else {
            (markup.in_template.join(markup.marker), false)
        }
    }
}

/// Refuses pictures that are too many, or that have no place in their message.
pub fn check_pictures(messages: &[Message]) -> Result<(), Diagnostic> {
    for (number, message) in (1..).zip(messages).filter(|(_, message)| !message.pictures.is_empty()) {
        let invalid = |what: String, hint| Err(Diagnostic::new(Code::InputInvalid, "messages", what, hint));
        let offsets = message.pictures.iter().map(|placed| placed.offset);
        if message.role != Role::User {
            let what = format!("Message {number} has a picture, and its role is {}.", message.role);
            return invalid(what, "Put pictures in the user's messages.");
        }
        if !offsets.clone().is_sorted() || !offsets.clone().all(|offset| message.content.is_char_boundary(offset)) {
            let what = format!("The pictures of message {number} are out of order, or not between its characters.");
            return invalid(what, "Give each picture a byte offset within the content, in ascending order.");
        }
        if offsets.len() > MAX_PICTURES {
            let what = format!("Message {number} has {} pictures, and may have {MAX_PICTURES}.", offsets.len());
            return Err(Diagnostic::new(Code::PictureTooLarge, "messages", what, "Send them in several messages."));
        }
    }
    Ok(())
}

/// Takes a message's content, as the texts before, between and after its pictures.
pub(super) fn take_texts(message: &mut Message) -> Vec<String> {
    let mut texts: Vec<_> = message.pictures.iter().rev().map(|it| message.content.split_off(it.offset)).collect();
    texts.push(std::mem::take(&mut message.content));
    texts.reverse();
    texts
}
