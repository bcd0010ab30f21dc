//! Reads picture files as the engine does, so that a program can check and show them before it sends them.

mod file;
mod format;

pub use file::{Header, MAX_BYTES, MAX_PICTURES, MAX_PIXELS, MAX_SIDE, decode, probe};
pub use format::{Format, sniff};
