//! The chat, driven through a pseudo-terminal.
#![cfg(unix)]

#[allow(dead_code)]
#[path = "../reference/assemble.rs"]
mod assemble;
mod day;
mod history;
mod models;
mod pty;
#[allow(dead_code)]
#[path = "../../app/chat/terminal.rs"]
mod screen;
#[path = "../support/mod.rs"]
mod support;
mod terminal;

use pty::{IDLE, Pty};
use support::{MockServer, Response, Sandbox, openai};

/// A home whose model `script` gives these replies.
fn scripted(replies: impl IntoIterator<Item = Response>) -> (Sandbox, MockServer) {
    let (sandbox, server) = (Sandbox::new(), openai::serve(replies));
    sandbox.write("sconce/models.toml", openai::entry("script", &server));
    (sandbox, server)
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
