//! The model reads the next prompt while it is being written.

use crate::support::pty::{ENTER, IDLE, Pty};
use crate::support::{Sandbox, openai, smollm2, wait_until};
use crate::{open, scripted};

const QUESTION: &str = "What does the keeper do?";

/// Opens a chat with SmolLM2, in which a file of some 400 tokens is attached and a question is typed.
fn with_attachment(sandbox: &Sandbox) -> Pty {
    let line = |day| format!("On day {day} the keeper climbs the stairs and lights the lamp.\n");
    sandbox.write("log.txt", (1..=26).map(line).collect::<String>());
    let mut chat = open(sandbox, &[smollm2().to_str().unwrap(), "--threads", "1"]);
    chat.run("/set temperature 0").run("/set max-tokens 8").send("/attach log.txt").see("tokens unread");
    chat.press(QUESTION).see(QUESTION);
    chat
}

/// Sends the draft, and returns the answer and the number of prompt tokens that were not cached.
fn send(chat: &mut Pty) -> (String, usize) {
    let screen = chat.ctrl('o').press(ENTER).see("cached)").see(IDLE).screen();
    let (before, counts) = screen.rsplit_once("prompt ").unwrap();
    let numbers: Vec<usize> = counts.split([' ', '(']).filter_map(|word| word.parse().ok()).collect();
    let answer = before.rsplit(QUESTION).next().unwrap().split("length").next().unwrap();
    (answer.trim().to_owned(), numbers[0] - numbers[1])
}

#[test]
fn an_attachment_is_read_before_enter_unless_that_is_turned_off() {
    let sandbox = Sandbox::new();
    let mut chat = with_attachment(&sandbox);
    chat.see("unread, ").see_no("unread");
    #[cfg(target_os = "linux")]
    wait_until_idle(&chat);
    let (answer, read) = send(&mut chat);
    // Elsewhere only the status line tells how far the model is. Its last count may be from before the question, which
    // has fewer tokens than bytes.
    let unread = if cfg!(target_os = "linux") { 8 } else { 256 };
    assert!(read < unread + QUESTION.len(), "{}", chat.screen());
    chat.run("/set read-ahead off").see("read-ahead is off.").ctrl('d').exits_with(0);

    let mut chat = with_attachment(&sandbox);
    let (cold_answer, read) = send(&mut chat);
    assert!(read > 400 && chat.shows("(0 cached)"), "{}", chat.screen());
    assert!(answer.contains("keeper") && answer == cold_answer, "{answer:?}, {cold_answer:?}");
}

#[cfg(target_os = "linux")]
fn wait_until_idle(chat: &Pty) {
    use std::time::Duration;

    use crate::support::usage::Usage;

    // An idle chat only looks once a second for conversations that other chats have deleted.
    wait_until("a second without work", || {
        let before = Usage::so_far(chat).time;
        std::thread::sleep(Duration::from_secs(1));
        Usage::so_far(chat).time - before < Duration::from_millis(2)
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_chat_that_has_caught_up_takes_no_processor_time() {
    let sandbox = crate::with_cases(&["qwen3"]);
    let mut chat = open(&sandbox, &["./qwen3"]);
    chat.run("/set max-tokens 1").paste(&"A line.\n".repeat(60)).see("[pasted");
    wait_until_idle(&chat);
    assert!(send(&mut chat).1 < 20, "{}", chat.screen());
}

#[test]
fn a_server_gets_no_draft() {
    let (sandbox, server) = scripted([openai::says("Fine.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.press("unsent").see("› unsent");
    // The draft reaches the disk later than a local model would hear of it.
    wait_until("the draft is kept", || !sandbox.files_holding("unsent").is_empty());
    chat.ctrl('u').see(IDLE).run("Hi").see("Fine.");
    assert_eq!(server.requests().iter().filter(|request| request.method == "POST").count(), 1);
}
