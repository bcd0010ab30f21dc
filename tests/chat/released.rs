//! A home folder that a released sconce left opens whole. The files in `tests/released` are never changed.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::pty::{ENTER, ESC, IDLE, LEFT, Pty, TAB, UP};
use crate::support::{Sandbox, openai};

pub fn released(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/0.1.0").join(name)).unwrap()
}

#[test]
fn the_files_of_0_1_0_open_whole() {
    let (mut sandbox, server) = (Sandbox::new(), openai::serve_as("llamacpp", [openai::says("Fine.")]));
    for name in ["config.toml", "themes/mine.toml", "history.sqlite", "draft.txt"] {
        sandbox.write(&format!("sconce/{name}"), released(name));
    }
    let catalogue = String::from_utf8(released("models.toml")).unwrap();
    sandbox.write("sconce/models.toml", catalogue.replace("SERVER", &server.url()));

    let listed = sandbox.run(&["list", "--all", "--json"]).expect(0).json();
    let mine = listed["models"].as_array().unwrap().iter().find(|model| model["name"] == "mine").unwrap();
    assert_eq!(
        [&mine["source"], &mine["bytes"], &listed["diagnostics"]],
        [&json!("owner/name:Q4_K_M"), &json!(1_500_000_000), &json!([])]
    );
    sandbox.run(&["ask", "hi"]).expect(0);
    assert_has_the_settings(&server.requests().last().unwrap().json());

    // From here on, the settings can only come from the conversation.
    sandbox.write("sconce/models.toml", openai::entry("script", &server));
    let mut chat = Pty::start(sandbox.set("COLORTERM", "truecolor"), &["--continue"]);
    chat.resize_and_wait(80, 40).see("Name a colour. Blue.").see("Connected").see("› not sent yet").ctrl('u').see(IDLE);
    assert!(!chat.shows("warning") && chat.terminal().mouse_protocol_mode() == vt100::MouseProtocolMode::None);
    assert_eq!(chat.terminal().cell(37, 0).unwrap().fgcolor(), vt100::Color::Rgb(0x74, 0xc4, 0xe0));
    chat.press(UP).see("› Name a colour. ──").ctrl('u').see(IDLE);

    chat.send("/resume 4711").see("1 conversation").see("First day").press(ENTER).see(IDLE);
    chat.see("[note.txt · 1 line]").see("length").see("warning answer-empty");
    chat.ctrl('o').see("prompt 11 (0 cached)").ctrl('o').see_no("cached)");
    chat.run("/export first.json").see("Exported");
    let parsed = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
    // The released export lacks the model of each reply, which today's names.
    let mut expected = parsed(&released("first.json"));
    [2, 4, 6].into_iter().for_each(|reply| expected[reply]["model"] = json!("script"));
    assert_eq!(parsed(&fs::read(sandbox.path("first.json")).unwrap()), expected);
    chat.press(TAB).see("←→ versions").press(LEFT).see("‹ 1/2 ›").ctrl('o').see("Let me think.").press(ESC).see(IDLE);
    chat.run("More?").see("Fine.");
    assert_has_the_settings(&server.requests().last().unwrap().json());
}

#[track_caller]
fn assert_has_the_settings(request: &Value) {
    let expected = json!({"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.05, "repeat_penalty": 1.1,
        "xtc_probability": 0.25, "xtc_threshold": 0.125, "seed": 3, "max_tokens": 99});
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&request[key], value, "{key}"));
    assert_eq!(request["messages"][0]["content"], "Be brief.");
}
