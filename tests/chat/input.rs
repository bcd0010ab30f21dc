//! The files that people attach, export to and configure the chat with.

use std::fs;
use std::process::Command;

use crate::support::pty::{ENTER, ESC, IDLE};
use crate::support::{MockServer, openai};
use crate::{open, scripted};

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn last_message(server: &MockServer) -> serde_json::Value {
    server.requests().last().unwrap().json()["messages"].as_array().unwrap().last().unwrap()["content"].clone()
}

#[test]
fn an_attachment_reads_alike_however_it_was_saved_or_dropped() {
    let (sandbox, server) = scripted([openai::says("Fine.")]);
    let mut chat = open(&sandbox, &["script"]);
    for (saved, typed) in [
        (b"\xef\xbb\xbfcaf\xc3\xa9\r\nnoir\r\n".to_vec(), "my notes (1).txt"),
        (utf16("café\r\nnoir"), "'~/my notes (1).txt'"),
        ("café\nnoir".into(), r"my\ notes\ \(1\).txt"),
    ] {
        sandbox.write("my notes (1).txt", saved);
        chat.run(&format!("/attach {typed}")).run("Well?");
        assert_eq!(last_message(&server), "File my notes (1).txt:\n```\ncafé\nnoir\n```\n\nWell?");
    }
}

#[test]
fn a_dropped_path_is_read_as_a_shell_or_a_browser_would() {
    let (sandbox, _server) = scripted([]);
    let url = format!("file://{}", sandbox.path("a%20caf%C3%A9").display());
    let mut chat = open(&sandbox, &["script"]);
    for (name, typed) in [
        ("a~b", r"a\~b"),
        ("it's", r"'it'\''s'"),
        ("a [1] $x", r"a\ \[1\]\ \$x"),
        ("a café", &url),
        ("Bob's and Ann's", "Bob's and Ann's"),
        (r"back\slash", r"back\slash"),
    ] {
        sandbox.write(name, "text");
        chat.run(&format!("/attach {typed}")).see(&format!("[{name} · 1 line]")).press("\x7f").see_no("1 line]");
    }
}

#[test]
fn a_pasted_path_is_offered_as_an_attachment() {
    let (sandbox, server) = scripted([openai::says("Fine.")]);
    let path = sandbox.write("note.txt", "4711").display().to_string();
    let mut chat = open(&sandbox, &["script"]);
    for pasted in [path.clone(), format!("'{path}' "), format!("file://{path}")] {
        chat.paste(&pasted).see("note.txt").press(ENTER).see("Attach it?").press(ENTER).see("[note.txt · 1 line]");
        chat.see(IDLE).press("\x7f").see_no("note.txt");
    }
    for text in [path.as_str(), "./note.txt"] {
        chat.paste(text).press(ENTER).see("Attach it?").press(ESC).see_no("Attach it?").press(ENTER).see(IDLE);
        assert_eq!(last_message(&server), text);
    }
    chat.run("./absent.txt").send("/absent").see("Unknown command");
    assert_eq!(last_message(&server), "./absent.txt");
}

#[test]
fn attachments_have_paths_and_fences_and_are_read_again_for_an_edit() {
    let (sandbox, server) = scripted([openai::says("Fine.")]);
    sandbox.write("a/mod.rs", "/// ```\nold\n");
    sandbox.write("b/mod.rs", "same\n");
    let expected = |a: &str| format!("File a/mod.rs:\n{a}\n\nFile b/mod.rs:\n```\nsame\n```\n\nCompare");
    let mut chat = open(&sandbox, &["script"]);
    chat.run("/attach a/mod.rs").run("/attach ~/b/mod.rs").run("Compare");
    assert_eq!(last_message(&server), expected("````\n/// ```\nold\n````"));

    chat.send("/edit").see("editing");
    sandbox.write("a/mod.rs", "new\n");
    chat.press(ENTER).see("a/mod.rs has changed").see(IDLE).run("/export all.md");
    assert_eq!(last_message(&server), expected("```\nnew\n```"));
    assert!(fs::read_to_string(sandbox.path("all.md")).unwrap().contains(&expected("```\nnew\n```")));
    assert!(!chat.shows("b/mod.rs has changed"));
}

#[test]
fn a_format_that_export_cannot_write_is_refused() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    open(&sandbox, &["script"]).run("Hi").run("/export x.html").see("Markdown or JSON, not a .html file");
    assert!(!sandbox.path("x.html").exists());
}

#[test]
fn what_cannot_be_attached_is_refused_with_its_cause() {
    let (sandbox, _server) = scripted([]);
    sandbox.write("latin.txt", b"caf\xe9");
    sandbox.write("none.txt", "");
    sandbox.write("data.bin", b"a\0b");
    assert!(Command::new("mkfifo").arg(sandbox.path("pipe")).status().unwrap().success());
    let mut chat = open(&sandbox, &["script"]);
    for (name, cause) in [
        ("latin.txt", "not UTF-8"),
        ("none.txt", "it is empty"),
        ("data.bin", "binary"),
        ("pipe", "not a regular file"),
        ("absent", "No such file"),
    ] {
        chat.send(&format!("/attach {name}")).see(cause).see(&format!("› /attach {name}")).ctrl('u').see(IDLE);
    }
}

#[test]
fn a_files_name_and_text_never_drive_the_terminal() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    sandbox.write("n\x1b]0;x\x07.txt", "\x1b[35;45m");
    let mut chat = open(&sandbox, &["script"]);
    chat.press("/attach n").see("n␛]0;x␇.txt").press("\t").see("› /attach n␛").press(ENTER).see("· 1 line]");
    let output = chat.see(IDLE).run("Well?").send("/resume 45m").see("␛[35;45m").output();
    assert!(!["\x1b[35;45m", "\x1b]0;", "\x07"].iter().any(|bytes| output.contains(bytes)));
}

#[test]
fn settings_saved_by_notepad_work_and_a_pipe_in_their_place_is_named() {
    let (mut sandbox, server) = scripted([]);
    sandbox.write("sconce/models.toml", utf16(&openai::entry("script", &server).replace('\n', "\r\n")));
    sandbox.write("sconce/config.toml", utf16("theme = 'mine'\r\n"));
    sandbox.write("sconce/themes/mine.toml", utf16("accent = '#123456'\r\n"));
    assert!(Command::new("mkfifo").arg(sandbox.path("sconce/themes/pipe.toml")).status().unwrap().success());
    let mut chat = open(sandbox.set("COLORTERM", "truecolor"), &["script"]);
    chat.see("pipe.toml").see("not a regular file").see("1 warning");
    assert_eq!(chat.terminal().cell(21, 0).unwrap().fgcolor(), vt100::Color::Rgb(0x12, 0x34, 0x56));
}

#[test]
fn exporting_to_a_folder_fails_without_asking() {
    let (sandbox, _server) = scripted([openai::says("Fine.")]);
    sandbox.write("notes/kept.md", "kept");
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Hi").run("/export notes").see("it is a folder");
    chat.send("/export notes/kept.md").see("Overwrite it?").press("n").see(IDLE);
    assert_eq!(fs::read_to_string(sandbox.path("notes/kept.md")).unwrap(), "kept");
}

#[test]
fn what_an_editor_saved_is_kept_if_it_cannot_be_read() {
    let (mut sandbox, _server) = scripted([]);
    let scratch = sandbox.write("scratch/other", "").with_file_name("");
    let mut chat = open(sandbox.set("EDITOR", r"printf 'caf\351' >").set("TMPDIR", &scratch), &["script"]);
    chat.resize_and_wait(160, 24).ctrl('g').see("is kept, but it is not UTF-8");
    assert!(fs::read_dir(scratch).unwrap().any(|file| fs::read(file.unwrap().path()).unwrap() == b"caf\xe9"));
}
