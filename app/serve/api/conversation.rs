//! Builds the messages of a conversation from the pieces that each API sends, in the shape that chat templates take.

use sconce_protocol::{Message, Picture, PictureDetail, PlacedPicture, Role, ToolCall};
use sconce_session::PICTURES_PER_MESSAGE;
use serde_json::Value;

use super::{Asked, Fields};
use crate::call_form;
use crate::content_parts::{self, Part};
use crate::serve::refusal::Refusal;

#[derive(Default)]
pub struct Conversation {
    messages: Vec<Message>,
    /// The pictures in tools' results, which wait for the last result. Templates take pictures only from the user.
    result_pictures: Vec<PlacedPicture>,
    /// The most detail that any picture has asked for.
    detail: Option<PictureDetail>,
}

impl Conversation {
    /// Starts a message, or goes on with the last one if it has the same role, since many templates need the roles to
    /// alternate. A system message in mid-conversation becomes the user's: many templates refuse one there, and moving
    /// it to the top would void the KV cache.
    pub fn begin(&mut self, mut role: Role) -> &mut Message {
        if role != Role::Tool && !self.result_pictures.is_empty() {
            let pictures = std::mem::take(&mut self.result_pictures);
            self.begin(Role::User).pictures = pictures;
        }
        if role == Role::System && self.messages.last().is_some_and(|last| last.role != Role::System) {
            role = Role::User;
        }
        if role == Role::Tool || self.messages.last().is_none_or(|last| last.role != role) {
            self.messages.push(Message::new(role, ""));
        }
        self.last()
    }

    pub fn last(&mut self) -> &mut Message {
        self.messages.last_mut().expect("a message has been begun")
    }

    /// Adds a text to the last message, as a paragraph of its own.
    pub fn text(&mut self, text: &str) {
        let message = self.last();
        let follows_picture = message.pictures.last().is_some_and(|last| last.offset == message.content.len());
        if !(message.content.is_empty() || text.is_empty() || follows_picture) {
            message.content += "\n\n";
        }
        message.content += text;
    }

    pub fn reasoning(&mut self, text: &str) {
        self.begin(Role::Assistant).reasoning_content += text;
    }

    pub fn call(&mut self, call: ToolCall) {
        self.begin(Role::Assistant).tool_calls.push(call);
    }

    /// Adds the picture that `part` holds to the last message.
    pub fn picture(&mut self, part: &Fields, bytes: Vec<u8>) -> Result<(), Refusal> {
        // Decoding takes up to seconds, so it is left to the engine, once the prompt is known to fit.
        sconce_engine::picture::probe(&bytes).map_err(|mut cause| {
            cause.subject = part.name("");
            cause
        })?;
        let (role, offset) = (self.last().role, self.last().content.len());
        let (pictures, offset) = match role {
            Role::User => (&mut self.last().pictures, offset),
            Role::Tool => (&mut self.result_pictures, 0),
            Role::System | Role::Assistant => return Err(part.invalid("", "only the user and tools can send pictures")),
        };
        if pictures.len() == PICTURES_PER_MESSAGE {
            return Err(part.invalid("", format!("a message takes {PICTURES_PER_MESSAGE} pictures")));
        }
        pictures.push(PlacedPicture { offset, picture: Picture::new(bytes) });
        Ok(())
    }

    /// Adds content in OpenAI's form to the last message: a text, or a list of parts.
    pub fn openai_content(&mut self, fields: &mut Fields, key: &str) -> Result<(), Refusal> {
        let parts = match fields.take_value(key) {
            None => return Ok(()),
            Some(Value::String(text)) => {
                self.text(&text);
                return Ok(());
            }
            Some(parts) => fields.items(key, parts)?,
        };
        for mut part in parts {
            match content_parts::read(&part.rest()).map_err(|problem| part.invalid("", problem))? {
                Part::Text(text) => self.text(text),
                Part::Image(bytes, detail) => {
                    self.picture(&part, bytes)?;
                    self.detail = match (detail, self.detail) {
                        (Some("high" | "original"), _) | (_, Some(PictureDetail::High)) => Some(PictureDetail::High),
                        (Some("low"), None | Some(PictureDetail::Low)) => Some(PictureDetail::Low),
                        _ => Some(PictureDetail::Normal),
                    };
                }
            }
        }
        Ok(())
    }

    /// Checks that each call has its result, and gives the messages to `asked`.
    pub fn finish(mut self, fields: &Fields, key: &str, asked: &mut Asked) -> Result<(), Refusal> {
        if !self.result_pictures.is_empty() {
            self.begin(Role::User);
        }
        if self.messages.is_empty() {
            return Err(fields.missing(key));
        }
        let hint = "Follow each call with its result. Neighbouring messages of one role count as one here.";
        call_form::pair_results(&mut self.messages).map_err(|message| Refusal::invalid(key, message, hint))?;
        asked.messages = self.messages;
        let detail = self.detail.filter(|detail| *detail != PictureDetail::Normal);
        asked.settings.picture_detail = asked.settings.picture_detail.or(detail);
        Ok(())
    }
}
