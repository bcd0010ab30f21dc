//! Files, pictures and the output of commands, which are sent with a message.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::format::{fenced, plural};
use crate::{AttachedPicture, BYTES_PER_TOKEN, TOKENS_PER_PICTURE};

/// The most bytes of text in a message with its attachments: some two million tokens.
pub const MESSAGE_LIMIT: usize = 8_000_000;

/// A text or a picture that is sent with a message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attachment {
    /// The path as the model and the screen see it, or the command that wrote the text.
    pub name: String,
    /// The absolute path, which finds the file again from any folder. Output has none, and nor do pasted pictures
    /// and attachments from release 0.1.0. That of a pipe is empty.
    pub path: Option<String>,
    /// The lines of a file, or the pages of a PDF, if only those were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<Range>,
    /// What the text was extracted from, as `PDF, 12 pages`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub document: Option<String>,
    /// How the command ended, as `exit status 1`. Only the output of a command has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<String>,
    /// The folder or glob through which the file was found. Files that share one are shown as one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The path after the `@` that brought the file, which stays attached only while the message mentions that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mention: Option<String>,
    /// The picture, if the attachment is one. Its `text` is then empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub picture: Option<AttachedPicture>,
    pub text: String,
    /// The tokens of the text. A picture's are in what is `seen` of it.
    pub tokens: Option<usize>,
    /// Whether the file was read for the message that is being written, and not for an earlier one.
    #[serde(skip)]
    pub is_fresh: bool,
}

/// The context to suggest for attachments of so many `tokens`, with room for a question and its reply.
pub fn context_for(tokens: usize, limit: usize) -> usize {
    (tokens + tokens / 4).next_multiple_of(1024).min(limit)
}

/// A run of lines or pages, counted from 1, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Range {
    pub first: usize,
    /// It is unset if the range goes on to the end.
    pub last: Option<usize>,
}

/// What some paths, globs and folders came to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gathered {
    pub files: Vec<Attachment>,
    /// What a folder or a glob holds besides. A folder that is left out whole is one entry.
    pub left_out: Vec<LeftOut>,
    /// Sentences on what the files' texts lack, such as a scanned page.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LeftOut {
    pub name: String,
    /// A few words that many entries may share, such as `hidden` or `binary`.
    pub reason: String,
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.last {
            Some(last) if last == self.first => write!(f, "{last}"),
            Some(last) => write!(f, "{}-{last}", self.first),
            None => write!(f, "{}-", self.first),
        }
    }
}

impl Attachment {
    /// The attachment as the user would ask for it: `src/main.rs:10-20`, or `!cargo test`.
    pub fn label(&self) -> String {
        match self.range {
            _ if self.ending.is_some() => format!("!{}", self.name),
            Some(range) => format!("{}:{range}", self.name),
            None => self.name.clone(),
        }
    }

    /// The tokens of the text or the picture, if a model has counted them.
    pub fn counted_tokens(&self) -> Option<usize> {
        self.picture.as_ref().map_or(self.tokens, |picture| picture.seen.map(|seen| seen.tokens))
    }

    /// The counted tokens, or else the usual number for such an attachment.
    pub fn estimated_tokens(&self) -> usize {
        let usual = if self.picture.is_some() { TOKENS_PER_PICTURE } else { self.text.len() / BYTES_PER_TOKEN };
        self.counted_tokens().unwrap_or(usual)
    }

    /// A picture's size, or else the text's tokens if they have been counted, and otherwise its lines.
    pub fn size(&self) -> String {
        if let Some(picture) = &self.picture {
            return picture.size();
        }
        self.tokens.map_or_else(|| plural(self.text.lines().count(), "line"), |tokens| plural(tokens, "token"))
    }

    /// The short labels that stand for attachments on screen, as `[note.txt · 9 tokens]` and
    /// `[src/ · 12 files · 3,400 tokens]`.
    pub fn chips(files: &[Self]) -> Vec<String> {
        let chip = |group: &[Self]| match group {
            [first, _, ..] => {
                let tokens: Option<usize> = group.iter().map(|file| file.tokens).sum();
                let tokens = tokens.map(|tokens| format!(" · {}", plural(tokens, "token"))).unwrap_or_default();
                format!("[{} · {}{tokens}]", first.group.as_deref().unwrap_or_default(), plural(group.len(), "file"))
            }
            _ => format!("[{} · {}]", group[0].label(), group[0].size()),
        };
        files.chunk_by(Self::is_grouped_with).map(chip).collect()
    }

    /// Whether the two are shown as one. A picture is always shown alone, with the size that the model sees.
    pub fn is_grouped_with(&self, other: &Self) -> bool {
        self.group.is_some() && self.group == other.group && self.picture.is_none() && other.picture.is_none()
    }

    /// The attachment's name, and its text in a Markdown fence that nothing in the text can close. Of a picture, it
    /// gives only the name and the size.
    pub fn fenced(&self) -> String {
        if let Some(picture) = &self.picture {
            return format!("Picture {} ({}, {}×{})\n\n", self.name, picture.format, picture.width, picture.height);
        }
        let heading = match &self.ending {
            Some(ending) => format!("Output of the command `{}` ({ending})", self.name),
            None => format!("File {}", self.label()),
        };
        format!("{heading}:\n{}\n\n", fenced(&self.text))
    }

    /// The text that the model reads. One from release 0.1.0 keeps the form in which its model first read it. A picture
    /// has none, since models are trained on pictures without their names.
    pub fn for_model(&self) -> String {
        if self.picture.is_some() {
            String::new()
        } else if self.path.is_some() || self.ending.is_some() {
            self.fenced()
        } else {
            format!("File {}:\n{}\n\n", self.name, self.text.trim_end())
        }
    }
}
