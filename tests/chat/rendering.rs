//! The screen shows what the model wrote.

use crate::support::pty::{PAGE_UP, Pty};
use crate::support::{Sandbox, openai, program};
use crate::{open, scripted};

#[test]
fn what_only_looks_like_markup_stays_on_the_screen() {
    let as_written = [
        r"5*6*7, __main__.py, D:\work\.cache",
        "COUNT(*) or SUM(*)\n*\n**\n***\n****",
        "1999. First\n2005. Second",
        r"\(\begin{tikzcd} a \\ b \end{tikzcd}\), \{ n \}, \,dx",
        "$$\n\\unknown\n=\nb\n$$",
        "[2]: https://example.org/a",
    ];
    let rendered = [
        ("| a | b |\n|-|-|\n| `c | d` | e | f |", "c | d │ e | f"),
        ("[text](https://example.org \"Title\")", "text (https://example.org \"Title\")"),
        ("```sh in the root folder\nls\n```", "sh in the root folder /copy code 1 ls"),
        ("是**重要：**这个", "是重要：这个"),
    ];
    let replies: Vec<_> = as_written.map(|it| (it, it)).into_iter().chain(rendered).collect();
    let (sandbox, _server) = scripted(replies.iter().map(|(written, _)| openai::says(written)));
    let mut chat = open(&sandbox, &["script"]);
    for (_, shown) in replies {
        chat.run("Go").see(shown);
    }
}

#[test]
fn a_key_shows_replies_as_raw_text() {
    let (sandbox, _server) = scripted([openai::says("# Title\n\n- **bold** word")]);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Go").see("Title ━━━━━ • bold word").ctrl('s').see("# Title - **bold** word").see("as raw text");
    chat.ctrl('s').see("Title ━━━━━ • bold word");
}

/// This terminal, like tmux, gives a skin tone cells of its own.
#[test]
fn text_of_doubtful_width_leaves_nothing_behind() {
    let words = ["नमस्ते दुनिया कितना", "வணக்கம் உலகம் காலா", "สวัสดีน้ำชาวโลก", "👍🏽 👩‍👩‍👧 ⚠️ end"];
    let lines: Vec<_> =
        (0..60).map(|line| format!("{} {line}", [words[line % 4]].repeat(1 + line % 3).join(" "))).collect();
    let (sandbox, _server) = scripted([openai::says(&lines.join("\n"))]);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Go").see(&lines[50..].concat()).press(PAGE_UP).see(&lines[30..40].concat());

    chat.press("a👍🏽b").wait_until("the draft", |chat| chat.composer() == "› a👍🏽b");
    chat.press("\x7f").wait_until("less of it", |chat| chat.composer() == "› a👍🏽");
    chat.press("\x7f").wait_until("only the letter", |chat| chat.composer() == "› a");
}

#[test]
fn a_dumb_terminal_is_pointed_to_ask() {
    let mut chat = Pty::start_program(&Sandbox::new(), "/usr/bin/env", &["TERM=dumb", program()]);
    chat.exits_with(2);
    assert!(chat.shows("sconce ask") && !chat.output().contains('\x1b'), "{:?}", chat.output());
}
