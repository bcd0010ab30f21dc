//! The chat.

use std::process::ExitCode;

use sconce_protocol::LoadOptions;

pub struct Options {
    pub model: Option<String>,
    pub resume: bool,
    pub load: LoadOptions,
}

pub fn run(_: Options) -> ExitCode {
    eprintln!("This build has no chat. Use `sconce ask`.");
    ExitCode::from(2)
}
