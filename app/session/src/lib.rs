//! The session layer of sconce: settings, conversations, and the requests that are made of them.
//!
//! The chat screen, the commands and the history all build on this crate. It touches no file, network, clock or
//! terminal. Everything here is internal to the sconce program and may change in any release.
#![doc(hidden)]

mod attachment;
mod compaction;
mod conversation;
pub mod format;
mod history;
mod models;
mod picture;
mod request;
mod retelling;
mod rounds;
mod schema;
pub mod settings;
mod stored;
mod suggestion;
pub mod toml_file;
mod tool_loop;
#[cfg(test)]
mod tool_tests;
mod tools;
mod view;

pub use attachment::{Attachment, Gathered, LeftOut, MESSAGE_LIMIT, Range, context_for};
pub use compaction::Compaction;
pub use conversation::Conversation;
pub use history::{Export, HistoryEvent, Summary};
pub use models::{CompilerOffer, ModelEntry, ModelInfo, Place, Speed, SpeedBasis, Verdict};
pub use picture::{AttachedPicture, Digest, NamedPicture, PICTURES_PER_MESSAGE, TOKENS_PER_PICTURE};
pub use request::{ReplyRequest, first_turn_seen, message_bytes, tool_bytes};
pub use rounds::{CallResult, CallStatus, Round};
pub use schema::Schema;
pub use settings::Settings;
pub use stored::{Header, Id, Persona, ReplyMetadata, SavedConversation, Turn};
pub use suggestion::did_you_mean;
pub use tool_loop::{DEFAULT_MAX_ROUNDS, Step, ToolLoop};
pub use tools::{CallPreview, ServerState, ServerTool, ToolServer};
pub use view::View;

/// The usual size of a token, for text that no tokenizer here has counted.
pub const BYTES_PER_TOKEN: usize = 4;
