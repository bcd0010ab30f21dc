//! The terminal's modes, signals, pastes and resizes.

use std::{env, fs, thread};

use sconce::Screen;

use crate::support::pty::{ENTER, IDLE, Pty};
use crate::support::{Gate, MockHub, Sandbox, Step, openai, program};
use crate::{open, scripted, stalls_after};

#[test]
fn without_a_terminal_it_points_to_ask() {
    assert!(Sandbox::new().run(&[]).expect(2).stderr.contains("sconce ask"));
}

#[test]
fn every_signal_restores_the_terminal() {
    let (sandbox, _server) = scripted([stalls_after("Well")]);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        let mut chat = open(&sandbox, &["script"]);
        assert!(!chat.send("Hi").see("Well").is_restored());
        chat.signal(signal).exits_with(128 + signal as u32);
    }
}

#[test]
fn every_way_out_of_the_picker_and_of_a_download_restores_the_terminal() {
    let (hub, mut sandbox) = (MockHub::start(), Sandbox::new());
    hub.add("o/m", "m.gguf", vec![0; 9000]);
    hub.misbehave(|request, response| match request.path.ends_with(".gguf") {
        true => response.cut_at(100).then(Step::Wait(Gate::default())),
        false => response,
    });
    sandbox.online(&hub);
    Pty::start(&sandbox, &[]).see("Models").ctrl('d').exits_with(0);
    Pty::start(&sandbox, &[]).see("Models").ctrl('c').see("again to leave").ctrl('c').exits_with(130);
    Pty::start(&sandbox, &["o/m"]).see("Download o/m?").signal(libc::SIGINT).exits_with(130);
    Pty::start(&sandbox, &["o/m"])
        .see("Download o/m?")
        .press(ENTER)
        .see("downloading")
        .signal(libc::SIGTERM)
        .exits_with(143);
    let mut chat = Pty::start(&sandbox, &["o/m"]);
    assert_eq!(chat.see("Download o/m?").press(ENTER).see("downloading").hang_up().exit_status().signal(), None);
}

/// The program has no panic to offer, so this test runs itself on a terminal with the program's own `Screen`.
#[test]
fn a_panic_restores_the_terminal_unless_another_thread_caught_it() {
    const INSIDE: &str = "SCONCE_TEST_PANIC";
    if env::var_os(INSIDE).is_some() {
        let _screen = Screen::open(true).unwrap();
        assert!(thread::spawn(|| panic!("in the engine")).join().is_err());
        print!("still drawing");
        panic!("in the chat");
    }
    let (program, test) = (env::current_exe().unwrap(), "a_panic_restores_the_terminal");
    let mut sandbox = Sandbox::new();
    let mut chat = Pty::start_program(sandbox.set(INSIDE, "1"), program.to_str().unwrap(), &[test, "--nocapture"]);
    chat.exits_with(101);
    assert!(chat.shows("in the chat") && !chat.shows("still drawing") && !chat.output().contains("in the engine"));
}

#[test]
fn code_gets_its_colours_once_its_grammar_is_ready() {
    let (sandbox, _server) = scripted([openai::says("```rust\nfn main() {}\n```")]);
    let mut chat = open(&sandbox, &["script"]);
    let row = chat.run("Hi").lines().iter().position(|line| line.trim() == "fn main() {}").unwrap() as u16;
    chat.wait_until("colour", |chat| chat.terminal().cell(row, 4).unwrap().fgcolor() != vt100::Color::Default);
}

#[test]
fn suspending_restores_the_terminal_and_fg_takes_it_again() {
    let (sandbox, _server) = scripted([]);
    let script = "set -m; \"$0\" script; echo suspended; read line; fg";
    let mut chat = Pty::start_program(&sandbox, "bash", &["-c", script, program()]);
    chat.see(IDLE).press("kept").see("› kept").ctrl('z').see("suspended");
    assert!(chat.is_restored());
    chat.press(ENTER).see("› kept").ctrl('u').see(IDLE).ctrl('d').exits_with(0);
}

/// With job control, `wait` also returns when the job stops.
#[test]
fn a_job_in_the_background_leaves_the_terminal_to_the_shell() {
    for start in [r#""$0" script &"#, r#""$0" script; bg;"#] {
        let (sandbox, _server) = scripted([]);
        let script = format!("set -m; {start} wait %1; echo waiting; read line; fg");
        let mut chat = Pty::start_program(&sandbox, "bash", &["-c", &script, program()]);
        if start.contains("bg") {
            chat.see(IDLE).ctrl('z');
        }
        assert!(chat.see("waiting").is_restored(), "{start}");
        chat.press(ENTER).see(IDLE).ctrl('d').exits_with(0);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn killing_a_suspended_chat_ends_it_and_keeps_the_draft() {
    use crate::support::{process, wait_until};

    let (sandbox, _server) = scripted([]);
    let script = r#"set -m; "$0" script; kill %1; read line"#;
    let mut chat = Pty::start_program(&sandbox, "bash", &["-c", script, program()]);
    assert!(chat.see(IDLE).press("kept").see("› kept").ctrl('z').see("ended by signal 15").is_restored());
    wait_until("it has let go of the draft", || {
        process::children(chat.id()).into_iter().all(|it| !process::is_alive(it))
    });
    Pty::start(&sandbox, &["script"]).see("› kept");
}

#[test]
fn a_closed_terminal_saves_and_exits() {
    let (sandbox, _server) = scripted([stalls_after("Half a")]);
    let mut chat = open(&sandbox, &["script"]);
    assert_eq!(chat.send("Hi").see("Half a").hang_up().exit_status().signal(), None);
    open(&sandbox, &["--continue"]).see("Half a stopped");
}

#[test]
fn a_paste_sends_nothing_with_or_without_brackets() {
    let (sandbox, server) = scripted([openai::says("Got it.")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.paste("one\r\ntwo\r\nthree").see("three");
    assert_eq!(chat.composer(), "› one\n  two\n  three");
    chat.ctrl('c').see(IDLE).press(&"/exit\r".repeat(400)).see("[pasted 400 lines]").ctrl('c').see(IDLE);
    let hangul = "한".repeat(2000);
    chat.paste(&hangul).see("[pasted 2,000 characters]").press(ENTER).see("Got it.");
    let sent: Vec<_> = server.requests().iter().filter(|it| it.method == "POST").map(|it| it.json()).collect();
    assert_eq!((sent.len(), &sent[0]["messages"][0]["content"]), (1, &hangul.into()));
}

#[test]
fn wide_characters_keep_the_cursor_in_place() {
    let (sandbox, _server) = scripted([]);
    let mut chat = open(&sandbox, &["script"]);
    chat.press("끝👍🏽").see("👍").press("\x7f").see_no("👍");
    assert_eq!((chat.composer().as_str(), chat.terminal().cursor_position()), ("› 끝", (21, 4)));
}

#[test]
fn any_size_is_drawn_during_a_reply() {
    let gate = Gate::default();
    let steps =
        [openai::text(&"word ".repeat(100)), Step::Wait(gate.clone()), openai::text("last"), openai::end("stop")];
    let (sandbox, _server) = scripted([openai::stream(steps)]);
    let mut chat = open(&sandbox, &["script"]);
    chat.resize_and_wait(120, 40).send("Hi").see("word").resize(30, 8).see("more room");
    chat.resize(1, 1).wait_until("one cell", |chat| chat.screen() == "s");
    gate.open();
    chat.resize_and_wait(120, 40).see(&("word ".repeat(100) + "last")).see(IDLE);
    assert!(chat.lines().contains(&format!(" {}", " word".repeat(19))), "{}", chat.screen());
}

#[test]
fn control_bytes_in_a_reply_never_reach_the_terminal_and_are_kept() {
    let answer = "a\x1b[35;45mb\x1b]0;title\x07c\rd\0e\tf";
    let (sandbox, _server) = scripted([openai::says(answer)]);
    open(&sandbox, &["script"]).run("Hi").see("a␛[35;45mb␛]0;title␇c").ctrl('d').exits_with(0);
    let mut chat = open(&sandbox, &["--continue"]);
    let output = chat.run("/export out.json").see("␛[35").output();
    assert!(!["\x1b[35;45m", "\x1b]0;", "\x07", "\0", "\t"].iter().any(|bytes| output.contains(bytes)));
    let exported: serde_json::Value = serde_json::from_slice(&fs::read(sandbox.path("out.json")).unwrap()).unwrap();
    assert_eq!(exported[1]["content"], answer);
}

#[test]
fn the_terminals_answers_choose_the_theme_and_are_not_typed() {
    let (mut sandbox, _server) = scripted([]);
    let mut chat = open(sandbox.set("COLORTERM", "truecolor"), &["script"]);
    let accent = |chat: &Pty| chat.terminal().cell(23, 0).unwrap().fgcolor();
    let on_dark = accent(&chat);
    chat.press("a\x1b]11;rgb:ffff/fafa/f0f0\x1b\\b").wait_until("a query", |chat| chat.output().contains("\x1b[?u"));
    chat.press("\x1b[?1u\x1b[?62c").see("Shift+Enter new line").press("\x1b[13;2uc").see("› ab c");
    assert_eq!(chat.composer(), "› ab\n  c");

    let light = open(sandbox.set("COLORFGBG", "0;15"), &["script"]);
    assert_eq!(accent(&chat), accent(&light));
    assert_ne!(accent(&chat), on_dark);
}

#[test]
fn a_drag_copies_and_the_mouse_can_be_left_to_the_terminal() {
    let (sandbox, _server) = scripted([openai::says("**Man**")]);
    let mut chat = open(&sandbox, &["script"]);
    let row = 1 + chat.run("Hi").lines().iter().position(|line| line == "  Man").unwrap();
    chat.press(&format!("\x1b[<0;1;{row}M\x1b[<32;9;{row}M\x1b[<0;9;{row}m"))
        .see("Sent 7 characters to the terminal's");
    // The expected text is the output of `printf '**Man**' | base64`.
    assert!(chat.output().contains("\x1b]52;c;KipNYW4qKg=="));
    assert_eq!(chat.run("/set mouse off").terminal().mouse_protocol_mode(), vt100::MouseProtocolMode::None);
}

#[test]
fn an_editor_that_fails_leaves_the_draft() {
    let (mut sandbox, _server) = scripted([]);
    let mut chat = open(sandbox.set("EDITOR", "false"), &["script"]);
    chat.press("precious").see("› precious").ctrl('g').see("The draft is unchanged").see("› precious");
}
