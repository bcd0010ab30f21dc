//! What passes between a front end and the history of saved conversations.

use sconce_protocol::Diagnostic;

use crate::{Id, SavedConversation, Turn};

/// The history's answer to a job, or news that it has found by itself.
#[derive(Debug)]
pub enum HistoryEvent {
    /// The result of a search for `words`.
    Found { words: String, found: Vec<Summary>, problem: Option<Diagnostic> },
    /// A conversation has been read. `words` are the search that it was found by.
    Opened { saved: Box<SavedConversation>, words: String },
    /// A conversation has been deleted. `traces` says why its text is still on the disk, if it is.
    Deleted { traces: Option<Diagnostic> },
    /// Another chat has deleted a conversation. `unsaved` are the messages that this one sent to it afterwards.
    DeletedElsewhere { id: Id, unsaved: Vec<Turn> },
    /// An export has been written to this path.
    Exported(String),
    /// An export was not written, because it would overwrite the file at this path.
    FileExists(String),
    /// A job to open, delete or export has done nothing.
    JobFailed(Diagnostic),
    /// A problem that ends no job, such as a save that fails.
    Problem(Diagnostic),
    /// A sentence for the user, such as that saving works again.
    Note(String),
}

/// One conversation in the result of a search.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub id: Id,
    pub title: String,
    pub model: Option<String>,
    /// When a turn was last saved, in seconds since 1970.
    pub updated_at: i64,
    pub turns: usize,
    /// The text around a search's match, if any.
    pub excerpt: String,
}

/// A conversation to be written to a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    pub path: String,
    pub title: String,
    /// The name of the persona.
    pub persona: Option<String>,
    pub system: Option<String>,
    pub turns: Vec<Turn>,
    pub overwrite: bool,
}
