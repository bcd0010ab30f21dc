//! Tools in the chat, with a scripted model and a mock MCP server.

use std::fs;

use serde_json::{Value, json};

use crate::support::mcp::Mock;
use crate::support::openai::{self, calls, says};
use crate::support::pty::{DOWN, ENTER, ESC, IDLE, Pty, TAB};
use crate::support::{Gate, MockServer, Response, Sandbox, Step, wait_until};
use crate::{open, scripted};

/// What the question shows once it takes an answer.
const READY: &str = "then Enter";

fn with_mock(replies: impl IntoIterator<Item = Response>) -> (Sandbox, MockServer, Mock) {
    let ((sandbox, model), mock) = (scripted(replies), Mock::new());
    mock.install(&sandbox);
    (sandbox, model, mock)
}

fn echo(text: &str) -> Response {
    calls(&[("mock__echo", json!({"text": text}))])
}

#[track_caller]
fn answer<'a>(chat: &'a mut Pty, letter: &str) -> &'a mut Pty {
    chat.see(READY).press(letter).see("Enter confirm").press(ENTER).see_no("Enter confirm")
}

/// The results of calls that the model was given in its last request.
fn results(model: &MockServer) -> Vec<String> {
    let request = model.requests().last().unwrap().json();
    let results = request["messages"].as_array().unwrap().iter().filter(|message| message["role"] == "tool");
    results.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

fn offered(model: &MockServer) -> Vec<String> {
    let tools = model.requests().last().unwrap().json()["tools"].as_array().cloned().unwrap_or_default();
    tools.iter().map(|tool| tool["function"]["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_call_runs_once_is_refused_or_is_allowed_until_the_conversation_ends() {
    let hostile = "three\x1b]0;title\x07\x1b[2J";
    let (sandbox, model, mock) =
        with_mock([echo("one"), echo("two"), echo(hostile), echo("four"), says("Done."), echo("five"), says("Over.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("Echo.").see(r#"text: "one""#).see(READY);
    assert!(mock.calls().is_empty() && offered(&model).contains(&"mock__echo".to_owned()));
    answer(&mut chat, "y").see(r#"text: "two""#);
    answer(&mut chat, "n").see(r#"text: "three␛]0;title␇␛[2J""#);
    answer(&mut chat, "a").see("╰ refused").see("╰ four").see("Done.").see(IDLE);
    assert!(!chat.output().contains("\x1b]0;title"));
    let results = results(&model);
    assert_eq!([&results[0], &results[2], &results[3]], ["one", hostile, "four"]);
    assert!(results[1].contains("did not allow"), "{results:?}");

    chat.run("/new").send("Again.").see(READY).press(ESC).see("╰ not run").see(IDLE);
    assert_eq!(mock.calls().len(), 3);
    answer(chat.send("/continue"), "y").see("Over.").see(IDLE).ctrl('d').exits_with(0);
    assert_eq!(mock.calls().len(), 4);
    wait_until("the server has ended", || !mock.is_running());
}

#[test]
fn keys_typed_ahead_and_pastes_stay_in_the_draft() {
    let gate = Gate::default();
    let call = openai::call(0, "call_1", "mock__echo", r#"{"text": "hi"}"#);
    let slow = openai::stream([call, Step::Wait(gate.clone()), openai::end("tool_calls")]);
    let (sandbox, _model, mock) = with_mock([slow, says("Done."), says("Next.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("Echo.").see("Writing a call…").press("y").see("› y");
    gate.open();
    chat.see(READY).press(ENTER).see("typed ahead").ctrl('u').see_no("› y");
    chat.paste("y\n").wait_until("the paste", |chat| chat.composer().starts_with("› y"));
    chat.press("and more").see("and more").press(ENTER).see("queued › y").press("draft").see("› draft").see(READY);
    assert!(mock.calls().is_empty());
    answer(&mut chat, TAB).see("Done.").see("and more").see("Next.");
    assert_eq!((chat.composer().as_str(), mock.calls().len()), ("› draft", 1));
}

#[test]
fn esc_stops_a_running_call_and_the_calls_after_it() {
    let both = calls(&[("mock__hang", json!({})), ("mock__echo", json!({"text": "late"}))]);
    let (sandbox, model, mock) = with_mock([both, says("Fine.")]);
    let mut chat = open(&sandbox, &["script"]);
    answer(chat.send("Wait."), "y").see("running mock__hang");
    mock.wait_for_call();
    chat.press(ESC).see("╰ stopped").see("╰ not run").see(IDLE).run("Never mind.").see("Fine.");
    assert_eq!((mock.calls().len(), results(&model).len()), (1, 2));
}

#[test]
fn a_dying_server_is_quoted_and_can_be_started_again() {
    let (sandbox, model, _mock) = with_mock([calls(&[("mock__die", json!({}))]), says("Sorry."), says("Back.")]);
    let mut chat = open(&sandbox, &["script"]);
    answer(chat.send("Die."), "y").see("╰ failed").see("Sorry.").see("out of cheese").see("1 server failed").see(IDLE);
    chat.send("/tools").see("[x] mock failed").press("r").see("[x] mock__echo").press(ESC).see(IDLE);
    chat.see_no("server failed").run("And now?").see("Back.");
    assert!(offered(&model).contains(&"mock__die".to_owned()));
}

#[test]
fn after_a_kill_during_a_call_no_server_is_left_and_the_call_does_not_run_again() {
    let (sandbox, model, mock) = with_mock([calls(&[("mock__hang", json!({}))]), says("Noted.")]);
    let mut chat = open(&sandbox, &["script"]);
    answer(chat.send("Wait."), "a");
    mock.wait_for_call();
    chat.signal(libc::SIGKILL).exit_status();
    wait_until("the server has ended", || !mock.is_running());

    let mut chat = open(&sandbox, &["--continue"]);
    chat.see("╰ interrupted: it may have run").run("/continue").see("Noted.");
    assert!(results(&model)[0].contains("may or may not"));
    assert_eq!(mock.calls().len(), 1);
}

#[test]
fn a_broken_call_is_shown_and_never_run() {
    let cut = openai::stream([openai::call(0, "call_1", "mock__echo", r#"{"text": "hal"#), openai::end("length")]);
    let (sandbox, _model, mock) = with_mock([cut]);
    open(&sandbox, &["script"]).run("Echo.").see("Broken call, not run").see(r#"{"text": "hal"#);
    assert!(mock.calls().is_empty());
}

#[test]
fn a_newcomer_switches_a_built_in_tool_on_and_approves_a_diff() {
    let edit = calls(&[("edit_file", json!({"path": "note.txt", "old_text": "wick", "new_text": "flame"}))]);
    let (sandbox, model) = scripted([says("Hello."), edit, says("Edited.")]);
    let note = sandbox.write("note.txt", "a wick\n");
    let mut chat = open(&sandbox, &["script"]);
    assert!(!chat.run("Hi").see("Hello.").shows("tool"));
    assert_eq!(model.requests().last().unwrap().json()["tools"], Value::Null);

    chat.send("/tools").see("Nothing is on").see("Add an MCP server").press(DOWN).see("› [ ] edit").press(" ");
    chat.see("[x] edit_file").press(ESC).see(IDLE).send("Edit.").see("│ -a wick │ +a flame").see(READY);
    assert_eq!(fs::read_to_string(&note).unwrap(), "a wick\n");
    answer(&mut chat, "y").see("Edited.");
    assert_eq!(fs::read_to_string(&note).unwrap(), "a flame\n");
}

#[test]
#[cfg(target_os = "linux")]
fn a_call_whose_start_cannot_be_saved_is_not_run() {
    let (sandbox, model, mock) = with_mock([echo("one"), says("Sorry.")]);
    let mut chat = open(&sandbox, &["script"]);
    answer(crate::disk::limit_files(chat.send("Echo.").see(READY), 0), "y");
    chat.wait_until("the model has the result", |_| !results(&model).is_empty());
    assert!(results(&model)[0].contains("could not save") && mock.calls().is_empty());
}
