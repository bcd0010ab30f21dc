//! Going from the command line to the chat, and back.

use crate::support::openai::says;
use crate::support::pty::UP;
use crate::{open, scripted};

#[test]
fn ask_follows_up_a_chat_and_does_not_displace_it() {
    let (sandbox, server) = scripted(["Paris.", "Rome.", "Done."].map(says));
    open(&sandbox, &["script"]).run("France?").see("Paris.").ctrl('d').exits_with(0);
    assert_eq!(sandbox.run(&["ask", "-c", "Italy?"]).expect(0).stdout, "Rome.");
    assert_eq!(server.requests().last().unwrap().json()["messages"][1]["content"], "Paris.");
    let scripted = sandbox.run(&["ask", "From a script", "--save", "--json"]).expect(0).json();

    let mut chat = open(&sandbox, &["--continue"]);
    chat.see("Paris.")
        .see("Rome.")
        .press(UP)
        .wait_until("a prompt is recalled", |it| it.composer().contains("France?"));
    open(&sandbox, &["--resume", scripted["conversation"].as_str().unwrap()]).see("From a script").see("Done.");
}

#[test]
fn leaving_says_how_to_resume_with_the_same_persona() {
    let (sandbox, server) = scripted(["Paris.", "Rome."].map(says));
    sandbox.write("sconce/personas/tutor.md", "Teach.");
    let mut chat = open(&sandbox, &["script"]);
    chat.ctrl('d').exits_with(0);
    assert!(!chat.shows("--resume"), "{}", chat.screen());

    let mut chat = open(&sandbox, &["script", "--persona", "tutor"]);
    chat.see("as tutor").run("France?").see("Paris.").ctrl('d').exits_with(0);
    let screen = chat.screen();
    let (_, flags) = screen.split_once("To resume this conversation: sconce ").expect(&screen);
    open(&sandbox, &["script"]).run("Later").see("Rome.").ctrl('d').exits_with(0);
    open(&sandbox, &flags.split_whitespace().collect::<Vec<_>>()).see("Paris.").see("as tutor").run("So?").see("Rome.");
    assert_eq!(server.requests().last().unwrap().json()["messages"][0]["content"], "Teach.");
}
