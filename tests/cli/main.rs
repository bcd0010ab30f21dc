//! The commands, as scripts meet them: the real binary, with its arguments, streams and exit status.
#![cfg(unix)]

mod adapters;
mod ask;
mod attach;
mod cache;
mod catalogue;
mod confinement;
mod contract;
mod cuda_setup;
mod defaults;
mod doctor;
mod documents;
mod download;
mod draft;
mod history;
mod hub;
mod personas;
mod picker;
mod pictures;
mod quantize;
mod remote;
mod remote_tools;
mod replies;
mod safeguards;
mod serve;
mod stores;
mod streams;
mod tools;

use std::process::Child;

use sconce_assemble as assemble;
use sconce_test_support as support;

use support::{Finished, MockHub, MockServer, Sandbox, openai};

/// A sandbox with a tiny chat model in the folder `tiny`.
fn with_tiny() -> Sandbox {
    let sandbox = Sandbox::new();
    assemble::assemble("qwen3", &sandbox.path("tiny"));
    sandbox
}

/// A sandbox in which the model `far` is on this server. `more` is added to its entry.
fn with_server(server: &MockServer, more: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("sconce/models.toml", openai::entry("far", server) + more);
    sandbox
}

/// A sandbox whose model `far` gives these answers in turn.
fn answering(answers: &[&str]) -> (Sandbox, MockServer) {
    let server = openai::serve(answers.iter().map(|answer| openai::says(answer)));
    (with_server(&server, ""), server)
}

/// The messages of the server's last request, each as `role: content`.
fn last_messages(server: &MockServer) -> Vec<String> {
    let request = server.requests().last().unwrap().json();
    let line = |message: &serde_json::Value| ["role", "content"].map(|key| message[key].as_str().unwrap()).join(": ");
    request["messages"].as_array().unwrap().iter().map(line).collect()
}

fn online() -> (MockHub, Sandbox) {
    let (hub, mut sandbox) = (MockHub::start(), Sandbox::new());
    sandbox.online(&hub);
    (hub, sandbox)
}

/// A repository whose files each hold their own name.
fn offer(hub: &MockHub, repository: &str, names: &str) {
    names.split_whitespace().for_each(|name| hub.add(repository, name, name));
}

/// The files of which any part was asked for.
fn downloaded(hub: &MockHub) -> Vec<String> {
    let gets = hub.requests().into_iter().filter(|request| request.method == "GET");
    let mut names: Vec<_> = gets.filter_map(|it| Some(it.path.split_once("/resolve/main/")?.1.to_owned())).collect();
    names.sort();
    names.dedup();
    names
}

fn interrupt(child: Child) -> Finished {
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGINT) }, 0);
    child.into()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

/// One key of each model in the JSON of `sconce list`.
fn column<'a>(list: &'a serde_json::Value, key: &str) -> Vec<&'a str> {
    list["models"].as_array().unwrap().iter().map(|model| model[key].as_str().unwrap()).collect()
}
