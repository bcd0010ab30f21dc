//! Nothing that was typed or answered is lost.

use std::fs;

use crate::support::pty::{ENTER, ESC, IDLE, LEFT, Pty, TAB, UP};
use crate::support::{MockServer, Response, openai, wait_until};
use crate::{open, scripted, stalls_after};

#[test]
fn a_signal_keeps_the_reply_so_far_and_the_unsent_text() {
    let (sandbox, _server) = scripted([stalls_after("Once upon")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("A story?").see("Once upon").send("queued one").see("queued › queued one").press("draft").see("› draft");
    chat.signal(libc::SIGTERM).exits_with(143);
    Pty::start(&sandbox, &["--continue"]).see("› A story?").see("Once upon stopped").see("› queued one draft");
}

#[test]
fn queued_messages_outlast_a_kill_and_stay_with_a_chat_that_is_running() {
    let (sandbox, _server) = scripted([stalls_after("Once upon")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("A story?").see("Once upon").send("one").see("queued › one").send("two").see("queued › two");
    open(&sandbox, &["script"]).ctrl('d').exits_with(0);
    chat.signal(libc::SIGKILL).exit_status();
    Pty::start(&sandbox, &["script"]).see("Connected").see("› one two").signal(libc::SIGKILL).exit_status();
    Pty::start(&sandbox, &["--continue"])
        .see("› A story?")
        .see("Connected")
        .see("› one two")
        .ctrl('c')
        .see(IDLE)
        .ctrl('d')
        .exits_with(0);
    open(&sandbox, &["script"]);
}

#[test]
fn two_chats_in_one_conversation_make_versions() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    open(&sandbox, &["script"]).run("Start").ctrl('d').exits_with(0);
    let mut chats = [(); 2].map(|()| open(&sandbox, &["--continue"]));
    chats[0].run("Left").ctrl('d').exits_with(0);
    chats[1].run("Right").ctrl('d').exits_with(0);
    open(&sandbox, &["--continue"]).see("› Right ‹ 2/2 ›").press(UP).press(UP).see("› Left");
}

#[test]
fn a_transcript_opens_without_its_model() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    open(&sandbox, &["script"]).run("How are you?").run("/rename Small talk").ctrl('d').exits_with(0);
    fs::remove_file(sandbox.home().join("models.toml")).unwrap();
    let mut chat = Pty::start(&sandbox, &["--continue"]);
    chat.see("Fine.").see("model-not-found").send("/delete").see("Delete “Small talk”").press(ENTER).see("Deleted");
    chat.send("/resume").see("No saved conversations yet");
}

#[test]
fn a_damaged_history_is_named_and_left_alone() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    let file = sandbox.write("sconce/history.sqlite", [0; 4096]);
    open(&sandbox, &["script"]).see("history.sqlite").run("Hello").see("Fine.").ctrl('d').exits_with(1);
    assert_eq!(fs::read(&file).unwrap(), [0; 4096]);
    fs::remove_file(file).unwrap();
    open(&sandbox, &["--continue"]).see("› Hello Fine.");
}

#[test]
fn a_server_error_gives_the_message_back() {
    let (sandbox, _server) = scripted([Response::new(500, "out of order"), openai::says("Fine.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("Hello").see("out of order").wait_until("the draft", |chat| chat.composer() == "› Hello");
    chat.press(ENTER).see("Fine.");
}

#[test]
fn mistakes_in_the_users_files_are_placed_and_do_not_stop_the_chat() {
    let (mut sandbox, _server) = scripted([]);
    sandbox.write("sconce/config.toml", "theme = \"mine\"\nmuose = false\n");
    sandbox.write("sconce/themes/mine.toml", "\u{feff}accent = \"#123456\"\r\n\r\nbordre = \"red\"\r\n");
    let mut chat = open(sandbox.set("COLORTERM", "truecolor"), &["script"]);
    chat.see("config.toml:2")
        .see("Did you mean mouse?")
        .see("mine.toml:3")
        .see("Did you mean border?")
        .see("2 warnings");
    assert_eq!(chat.terminal().cell(21, 0).unwrap().fgcolor(), vt100::Color::Rgb(0x12, 0x34, 0x56));
}

#[test]
fn resume_opens_the_version_that_holds_the_word() {
    let (sandbox, _server) = scripted(["A walrus.", "A heron.", "Red."].map(openai::says));
    let mut chat = open(&sandbox, &["script"]);
    chat.run("An animal?").run("/retry").send("/edit").see("editing").ctrl('u').run("A colour?").run("/new");
    for (words, shown, hidden) in
        [("WALRUS", "A walrus.", "Red."), ("animal", "A heron.", "Red."), ("?", "Red.", "heron")]
    {
        chat.send(&format!("/resume {words}")).see("1 conversation").press(ENTER).see(IDLE).see(shown);
        assert!(!chat.shows(hidden) && chat.shows("the version that holds") == (words != "?"), "{}", chat.screen());
        chat.run("/new");
    }
}

fn last_request(server: &MockServer) -> serde_json::Value {
    server.requests().last().unwrap().json()
}

#[test]
fn a_reply_that_stalls_is_saved_as_far_as_it_came() {
    let (sandbox, _server) = scripted([stalls_after("Once upon")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("A story?").see("Once upon");
    wait_until("it is saved", || sandbox.files_holding("Once upon").iter().any(|it| !it.ends_with(".partial")));
    chat.signal(libc::SIGKILL).exit_status();
    open(&sandbox, &["--continue"]).see("Once upon interrupted");
}

#[test]
fn what_two_chats_change_in_one_conversation_stays() {
    let (sandbox, server) = scripted([openai::says("Fine.")]);
    open(&sandbox, &["script"]).run("Start").run("/set seed 1").ctrl('d').exits_with(0);
    let [mut first, mut second] = [(); 2].map(|()| open(&sandbox, &["--continue"]));
    first.run("/rename Plans").run("/system Be brief.").run("/set top-k 7").run("/set seed default");
    first.ctrl('d').exits_with(0);
    second.run("/set temperature 0.5").run("More").ctrl('d').exits_with(0);
    open(&sandbox, &["--continue"]).run("Last").send("/resume").see("› Plans");
    let request = last_request(&server);
    assert_eq!(request["messages"][0]["content"], "Be brief.");
    assert_eq!(["top_k", "temperature", "seed"].map(|key| request[key].as_f64()), [Some(7.0), Some(0.5), None]);
}

#[test]
fn a_conversation_keeps_its_system_prompt_when_the_models_changes() {
    let (sandbox, server) = scripted([openai::says("Fine.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Plain").run("/new").run("/system Be brief.").run("/set save").ctrl('d').exits_with(0);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Terse").run("/new").run("/system Be rude.").run("/set save").ctrl('d').exits_with(0);
    let mut chat = open(&sandbox, &["script"]);
    for (title, first_message) in [("Plain", "Plain"), ("Terse", "Be brief.")] {
        chat.send(&format!("/resume {title}")).see("1 conversation").press(ENTER).see(IDLE).run("More");
        assert_eq!(last_request(&server)["messages"][0]["content"], first_message);
    }
    chat.run("/new").run("Fresh");
    assert_eq!(last_request(&server)["messages"][0]["content"], "Be rude.");
}

#[test]
fn each_reply_names_its_model_on_screen_and_in_exports() {
    let (sandbox, server) = scripted(["A walrus.", "A heron."].map(openai::says));
    let mut chat = open(&sandbox, &["script"]);
    // The entry is new since the chat started.
    sandbox.write("sconce/models.toml", openai::entry("script", &server) + &openai::entry("other", &server));
    chat.run("An animal?").run("/model other").run("/retry").see("A heron. ‹ 2/2 › ←→ switch · other");
    chat.press(TAB).see("←→ versions").press(LEFT).see("‹ 1/2 › ←→ switch · script").press(ESC).see(IDLE);
    chat.run("More?").run("/export all.md").run("/export all.json");
    let markdown = fs::read_to_string(sandbox.path("all.md")).unwrap();
    assert!(markdown.contains("(script)\n\nA walrus.") && markdown.contains("(other)\n\nA heron."), "{markdown}");
    let json: serde_json::Value = serde_json::from_slice(&fs::read(sandbox.path("all.json")).unwrap()).unwrap();
    assert_eq!([&json[1]["model"], &json[3]["model"]], ["script", "other"]);
    let asked = sandbox.run(&["ask", "-m", "script", "--messages", "all.json", "--json", "Well?"]).expect(0).json();
    assert_eq!(asked["diagnostics"], serde_json::json!([]));
}

#[test]
fn a_new_conversation_drops_the_old_ones_warnings_and_explains_the_rest() {
    let (sandbox, _server) = scripted([openai::says("")]);
    open(&sandbox, &["script"]).run("Hi").see("! 1 warning").run("/new").see_no("warning").ctrl('d').exits_with(0);
    sandbox.write("sconce/config.toml", "muose = false");
    open(&sandbox, &["script"]).run("Hi").see("! 2 warnings").run("/new").see("! 1 warning").see("still apply");
}
