//! The `sconce` program: its commands, its chat, and all that touches files, the network and the terminal.
//!
//! This library exists for the program's `main`, its tests and its fuzz targets, and may change in any release. To run
//! models from your own program, use `sconce-engine`.
#![doc(hidden)]

mod abort;
mod attach;
mod call_form;
mod chat;
mod cli;
mod commands;
mod config;
mod content_parts;
pub mod crash;
pub mod doctor;
pub mod documents;
mod files;
mod hints;
mod history;
mod load_options;
mod manual;
mod memory;
mod models;
mod net;
mod nvrtc;
mod openai;
mod paths;
mod personas;
mod schema;
mod serve;
mod setting_flags;
pub mod tools;
mod worker;

use std::process::ExitCode;

pub use crate::chat::Screen;
use crate::cli::Cli;
use crate::history::{Archive, Resume};
use crate::load_options::load_options;
#[cfg(fuzzing)]
pub use crate::openai::properties::check as check_server_stream;

/// Runs what the command line asks for, and returns the exit status.
pub fn run() -> ExitCode {
    match <Cli as clap::Parser>::try_parse() {
        Ok(Cli { command: Some(command), .. }) => commands::run(command),
        Ok(Cli { completions: Some(shell), .. }) => commands::print(manual::completions(shell)),
        Ok(Cli { man: true, .. }) => commands::print(manual::man_page()),
        Ok(Cli { model, reopen, persona, load, .. }) => {
            let resume = match reopen.id.map(|typed| Archive::open().find(&typed)) {
                Some(Ok(id)) => Some(Resume::Id(id)),
                Some(Err(cause)) => return commands::refuse(cause),
                None => reopen.last.then_some(Resume::LastChat),
            };
            let sconce_session::Settings { draft, lora, .. } = load.settings();
            let load = load_options(&load.settings(), load.kernels());
            chat::run(chat::Options { model, resume, persona, draft, lora, load })
        }
        Err(error) => commands::explain_usage(&error),
    }
}
