//! The parts of a conversation, as the history stores them.
//!
//! Their JSON is the format of users' files. A new field needs a default, and an old one keeps its name and meaning.

use std::ops::Not;

use sconce_protocol::{BrokenCall, Diagnostic, FinishReason, Message, PlacedPicture, Role, Usage};
use serde::{Deserialize, Serialize};

use crate::picture::IN_PLACE_OF_PICTURE;
use crate::{AttachedPicture, Attachment, Round, Schema, Settings};

/// The id of a conversation or a turn. Each run counts up from its own random start, so two open chats never collide.
pub type Id = i64;

/// All of a conversation but its turns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub id: Id,
    pub title: String,
    /// When the conversation began, in seconds since 1970.
    pub started_at: i64,
    /// The model used last, as `/model` takes it.
    pub model: Option<String>,
    pub settings: Settings,
    /// The model's system prompt when the conversation took that model up, or empty if it had none. It holds unless
    /// `settings` has one, whatever `models.toml` says later.
    pub model_system: Option<String>,
    /// The persona as it was when the conversation took it up, whatever its file says later.
    pub persona: Option<Persona>,
    /// The schema that the next answers must obey.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<Schema>,
    /// The last turn of the versions on screen.
    pub head: Option<Id>,
}

/// A named system prompt with settings for replies, which holds for any model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Persona {
    pub name: String,
    pub settings: Settings,
}

/// One message of a conversation, with its place in the tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub id: Id,
    /// The turn before this one. Turns with the same parent are versions of each other.
    pub parent: Option<Id>,
    /// The message, without its attachments. Of a reply that used tools, it is the part after the last result.
    pub message: Message,
    /// The parts of a reply that came before `message`, each of which ended in calls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rounds: Vec<Round>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply: Option<ReplyMetadata>,
    /// Whether the model always sees this message of the user, and its reply.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub pinned: bool,
    /// Whether the user has taken this message back. It is then shown only as a version of a later one.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub undone: bool,
    /// A summary of the conversation up to and including this turn, which the model reads in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    /// Whether this message came through `sconce ask`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub from_ask: bool,
}

/// How a reply came about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplyMetadata {
    pub model: String,
    /// The other models that have added to the reply with `/continue`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub continued_by: Vec<String>,
    /// Why the reply ended. It is unset while the reply streams, and for good if the program was killed meanwhile.
    pub finish_reason: Option<FinishReason>,
    /// The usage of the reply's last request. Each earlier round has its own.
    pub usage: Usage,
    /// If older turns were dropped to fit the context, the turn from which on the model saw them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<Id>,
    pub diagnostics: Vec<Diagnostic>,
    /// What the model began as calls, and what was not run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub broken_calls: Vec<BrokenCall>,
    /// Whether one of those came after the last round.
    #[serde(skip)]
    pub has_untold_broken_call: bool,
    /// The name of the schema under which the answer was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
}

/// A conversation as it is stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedConversation {
    pub header: Header,
    /// The turns of every version, oldest first.
    pub turns: Vec<Turn>,
}

impl ReplyMetadata {
    pub(crate) fn models(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.model).chain(&self.continued_by).map(String::as_str).filter(|name| !name.is_empty())
    }
}

impl Turn {
    pub fn new(id: Id, parent: Option<Id>, message: Message) -> Self {
        Self {
            id,
            parent,
            message,
            rounds: Vec::new(),
            attachments: Vec::new(),
            reply: None,
            pinned: false,
            undone: false,
            summary: None,
            from_ask: false,
        }
    }

    /// The text of a message that the user wrote in a chat.
    pub fn prompt(&self) -> Option<&str> {
        (self.is_user() && !self.from_ask).then_some(&self.message.content)
    }

    pub fn is_user(&self) -> bool {
        match self.message.role {
            Role::User => true,
            Role::System | Role::Assistant | Role::Tool => false,
        }
    }

    pub fn is_reply(&self) -> bool {
        match self.message.role {
            Role::Assistant => true,
            Role::System | Role::User | Role::Tool => false,
        }
    }

    /// The models that wrote a reply. A model that is named by its path is given without the folders above it.
    pub fn author(&self) -> Option<String> {
        let short = |name: &str| match std::path::Path::new(name) {
            path if path.is_absolute() => path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            _ => name.to_owned(),
        };
        self.reply.as_ref()?.models().map(short).reduce(|first, next| format!("{first}, then {next}"))
    }

    /// The heading of this turn in an export.
    pub fn heading(&self) -> String {
        match (self.message.role, self.author()) {
            (Role::System, _) => "System".to_owned(),
            (Role::Tool, _) => "Tool".to_owned(),
            (Role::User, _) => "User".to_owned(),
            (Role::Assistant, Some(author)) => format!("Assistant ({author})"),
            (Role::Assistant, None) => "Assistant".to_owned(),
        }
    }

    /// The turn's own message as the model reads it, attachments first. [`Self::to_messages`] adds the rounds.
    pub fn to_message(&self) -> Message {
        let mut message = self.message.clone();
        let mut attached = String::new();
        for attachment in &self.attachments {
            match attachment.picture.as_ref().map(AttachedPicture::file) {
                None => attached += &attachment.for_model(),
                Some(None) => attached += IN_PLACE_OF_PICTURE,
                Some(Some(file)) => {
                    message.pictures.push(PlacedPicture { offset: attached.len(), picture: file.clone() })
                }
            }
        }
        message.content.insert_str(0, &attached);
        message
    }

    /// The turn as text alone, for a search or a copy: attachments and rounds first, and each picture by its name.
    pub fn to_text(&self) -> String {
        let text = |file: &Attachment| if file.picture.is_some() { file.fenced() } else { file.for_model() };
        let before = self.attachments.iter().map(text).chain(self.rounds.iter().map(Round::to_text));
        before.collect::<String>() + &self.message.content
    }

    pub fn pictures(&self) -> impl Iterator<Item = &AttachedPicture> {
        self.attachments.iter().filter_map(|attachment| attachment.picture.as_ref())
    }
}
