//! The screen shows what the model wrote.

use crate::support::pty::{IDLE, PAGE_UP, Pty};
use crate::support::{Gate, Sandbox, Step, openai, program};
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

/// The row and column at which `text` starts on the screen, which has no wide characters.
#[track_caller]
fn place(chat: &Pty, text: &str) -> (usize, usize) {
    let lines = chat.lines();
    let mut places =
        lines.iter().enumerate().filter_map(|(row, line)| Some((row, line[..line.find(text)?].chars().count())));
    places.next().unwrap_or_else(|| panic!("no {text} on\n{}", chat.screen()))
}

#[test]
fn formulas_are_typeset_and_copied_as_their_source() {
    let reply = "With \\(\\alpha^2\\), pay $5 or $10 into $HOME/$USER, not $\\unknown$:\n\n$$\nx = \\frac{a+b}{2}\n$$";
    let (sandbox, _server) = scripted([openai::says(reply)]);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Go").see(r"With α², pay $5 or $10 into $HOME/$USER, not $\unknown$:");
    let (row, _) = place(&chat, "x = ");
    let rows: Vec<_> = chat.lines()[row - 1..=row + 1].iter().map(|line| line.trim_end().to_owned()).collect();
    assert_eq!(rows, ["         a + b", "    x = ───────", "           2"]);

    // The mouse counts rows from 1, so this drags over a part of the numerator.
    chat.press(&format!("\x1b[<0;10;{row}M\x1b[<32;12;{row}M\x1b[<0;12;{row}m"));
    chat.wait_until("the copy", |chat| chat.output().contains("\x1b]52;c;JCQKeCA9IFxmcmFje2ErYn17Mn0KJCQ="));
    chat.ctrl('s').see(r"With \(\alpha^2\)").see(r"$$ x = \frac{a+b}{2} $$");
}

#[test]
fn half_a_formula_shows_its_source_until_it_ends() {
    let gate = Gate::default();
    let halves =
        [openai::text("So $x^2$ is\n\\[\n\\frac{a}{"), Step::Wait(gate.clone()), openai::text("b}\n\\]\nand more.")];
    let (sandbox, _server) = scripted([openai::stream(halves.into_iter().chain([openai::end("stop")]))]);
    let mut chat = open(&sandbox, &["script"]);
    chat.send("Go").see(r"So x² is \[ \frac{a}{");
    gate.open();
    chat.see("So x² is a ─── b and more.").see(IDLE);
}

#[test]
fn a_reply_has_a_margin_and_a_readable_width_and_marks_wrapped_code() {
    let reply =
        format!("{}\n\n```\n{}end\n```\n\n- [x] done[^1]\n\n[^1]: A note.", "word ".repeat(60), "code ".repeat(20));
    let (sandbox, _server) = scripted([openai::says(&reply)]);
    let mut chat = open(&sandbox, &["script"]);
    chat.run("Go").see("code ↳ code").see("☑ done[¹] [¹] A note.");
    chat.resize_and_wait(200, 50).see_no("↳").see("code end");
    let (row, column) = place(&chat, "word");
    assert_eq!((column, chat.lines()[row].split_whitespace().count()), (2, 19));
}

#[test]
fn a_code_block_is_tinted_in_dark_and_light_and_framed_without_colour() {
    for (theme, no_color) in [("dark", ""), ("light", ""), ("dark", "1")] {
        let (sandbox, _server) = scripted([openai::says("Prose\n```sh\nls here\n```")]);
        sandbox.write("sconce/config.toml", format!("theme = \"{theme}\""));
        let mut chat =
            Pty::start_program(&sandbox, "/usr/bin/env", &[&format!("NO_COLOR={no_color}"), program(), "script"]);
        chat.see(IDLE).run("Go").see("ls here");
        let background = |text| {
            let (row, column) = place(&chat, text);
            chat.terminal().cell(row as u16, column as u16).unwrap().bgcolor()
        };
        assert_eq!(background("ls here") != background("Prose"), no_color.is_empty(), "{theme}");
        assert_eq!(chat.shows("│ ls here ╰"), !no_color.is_empty(), "{}", chat.screen());
        assert!(!chat.lines()[place(&chat, "/copy code 1").0].contains('─'));
    }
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
