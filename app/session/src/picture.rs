//! A picture as a conversation holds it, and what a model reads in place of one that it is not shown.

use std::fmt;

use sconce_protocol::{Message, Picture, PictureSize};
use serde::{Deserialize, Serialize};

use crate::Id;
use crate::format::plural;

/// The most pictures in one message.
pub const PICTURES_PER_MESSAGE: usize = 32;
/// The usual tokens of a picture, for one that no model here has measured.
pub const TOKENS_PER_PICTURE: usize = 500;

/// What the model reads where it is not shown a picture. Without it, a model tends to make up what the picture shows.
pub(crate) const IN_PLACE_OF_PICTURE: &str = "[A picture was attached here, but you cannot see it.]\n\n";

/// The SHA-256 of a picture's file, under which the history stores it. It is spelled in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 32]);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let byte = |at: usize| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let bytes: Option<Vec<u8>> = (0..text.len()).step_by(2).map(byte).collect();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or("a picture's sha256 is not 64 hexadecimal digits")
    }
}

/// An attached picture. Its JSON names the file by its digest, and the history keeps the file's bytes apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttachedPicture {
    sha256: Digest,
    /// The file's format, as `PNG`.
    pub format: String,
    /// The file's own width in pixels, once it is turned upright.
    pub width: u32,
    pub height: u32,
    /// What the model is given of the picture. It is unset until a model on this machine has measured it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seen: Option<PictureSize>,
    #[serde(skip)]
    file: Option<Picture>,
}

impl AttachedPicture {
    pub fn new(file: Picture, format: String, width: u32, height: u32) -> Self {
        Self { sha256: Digest(file.digest()), format, width, height, seen: None, file: Some(file) }
    }

    pub fn digest(&self) -> Digest {
        self.sha256
    }

    /// The picture's file. It is `None` if the stored copy is missing or damaged.
    pub fn file(&self) -> Option<&Picture> {
        self.file.as_ref()
    }

    /// Takes the stored copy of the file, unless it is not the one that was attached.
    pub fn restore(&mut self, file: Picture) {
        if file.digest() == self.sha256.0 {
            self.file = Some(file);
        }
    }

    /// The picture's size as `1920×1080`, or once it is measured as `1920×1080 seen as 512×288 · 67 tokens`.
    pub fn size(&self) -> String {
        let own = format!("{}×{}", self.width, self.height);
        match self.seen {
            _ if self.file.is_none() => format!("{own} · lost"),
            None => own,
            Some(seen) if (seen.width, seen.height) == (self.width, self.height) => {
                format!("{own} · {}", plural(seen.tokens, "token"))
            }
            Some(seen) => format!("{own} seen as {}×{} · {}", seen.width, seen.height, plural(seen.tokens, "token")),
        }
    }
}

/// One of the pictures in the messages of a request.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedPicture {
    pub name: String,
    /// The turn that it is attached to, if the request was built from a conversation.
    pub turn: Option<Id>,
    /// Whether its stored copy is missing or damaged, so that no model can be shown it.
    pub is_lost: bool,
}

impl NamedPicture {
    /// The name of a picture that has only its place in a list of messages. Both numbers count from 1.
    pub fn name_by_place(index: usize, message: usize) -> String {
        format!("picture {index} of message {message}")
    }
}

/// Replaces each picture of a message with words that tell the model of it.
pub(crate) fn replace_with_words(message: &mut Message) {
    for placed in std::mem::take(&mut message.pictures).into_iter().rev() {
        message.content.insert_str(message.content.floor_char_boundary(placed.offset), IN_PLACE_OF_PICTURE);
    }
}
