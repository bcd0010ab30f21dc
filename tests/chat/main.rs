//! The chat, driven through a pseudo-terminal.
#![cfg(unix)]

mod day;
mod deleting;
#[cfg(target_os = "linux")]
mod disk;
mod drafts;
#[cfg(target_os = "linux")]
mod endurance;
mod exits;
#[cfg(target_os = "linux")]
mod growth;
mod history;
mod input;
mod interference;
mod jobs;
mod models;
mod picker;
mod pictures;
mod read_ahead;
mod released;
mod rendering;
mod replies;
mod resuming;
mod schema;
#[cfg(target_os = "linux")]
mod serving;
mod templates;
mod terminal;
mod tools;

use sconce_assemble as assemble;
use sconce_test_support as support;

use support::pty::{IDLE, Pty};
use support::{MockServer, Response, Sandbox, openai};

/// Makes a sandbox whose model `script` gives these replies.
fn scripted(replies: impl IntoIterator<Item = Response>) -> (Sandbox, MockServer) {
    let (sandbox, server) = (Sandbox::new(), openai::serve(replies));
    sandbox.write("sconce/models.toml", openai::entry("script", &server));
    (sandbox, server)
}

/// Makes a sandbox with these reference cases, each in a folder of its name.
fn with_cases(cases: &[&str]) -> Sandbox {
    let sandbox = Sandbox::new();
    cases.iter().for_each(|case| drop(assemble::assemble(case, &sandbox.path(case))));
    sandbox
}

#[track_caller]
fn open(sandbox: &Sandbox, arguments: &[&str]) -> Pty {
    let mut chat = Pty::start(sandbox, arguments);
    chat.see(IDLE);
    chat
}

/// A reply that stops after its first piece, and never ends.
fn stalls_after(piece: &str) -> Response {
    openai::stream([openai::text(piece), support::Step::Wait(support::Gate::default())])
}
