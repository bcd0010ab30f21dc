//! The chat screen of sconce: state, update and draw, with no files, network or clock.
//!
//! Everything here is internal to the sconce program and may change in any release.
#![doc(hidden)]
#![allow(dead_code)]

mod conversation;
mod models;
mod settings;
pub mod toml_file;

pub use conversation::{Attachment, Header, Id, ReplyFacts, SavedConversation, Summary, Turn};
pub use models::{ModelEntry, Place, Verdict};
pub use settings::Settings;
