//! The chat screen of sconce: state, update and draw, with no files, network or clock.
//!
//! Everything here is internal to the sconce program and may change in any release.
#![doc(hidden)]

mod arguments;
mod cards;
mod chat;
mod command;
mod editor;
mod format;
mod io;
mod keymap;
mod markdown;
mod pages;
mod prompt_history;
mod text;
mod theme;
mod thumbnail;
mod transcript;

pub use chat::Chat;
pub use command::unquoted;
pub use io::{CodeFile, Effect, Input, Opening, PictureSource, ServerNews, Startup, Time, Written};
pub use keymap::Keymap;
#[cfg(fuzzing)]
pub use markdown::properties::check as check_markdown;
pub use text::{HighlightJob, HighlightResult};
pub use theme::{ColorDepth, Themes};
pub use thumbnail::{Placement, Thumbnail};
