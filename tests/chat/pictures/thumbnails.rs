//! How thumbnails are drawn, and that they leave nothing behind.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use vt100::Color;

use super::{BLUE, RED, WAITING, send_alone, with_pictures};
use crate::open;
use crate::support::pty::{ENTER, ESC, IDLE, Pty};
use crate::support::{Sandbox, program};

/// The colour of each row's first half block.
fn rows(chat: &Pty) -> Vec<Color> {
    let cells = (0..chat.lines().len() as u16).filter_map(|row| chat.terminal().cell(row, 2));
    cells.filter(|cell| cell.contents() == "▀").map(|cell| cell.fgcolor()).collect()
}

#[track_caller]
fn see_rows(chat: &mut Pty, upper: (Color, usize), lower: (Color, usize)) {
    let expected = [vec![upper.0; upper.1], vec![lower.0; lower.1]].concat();
    chat.wait_until(&format!("{expected:?}"), |chat| rows(chat) == expected);
}

/// Sends `wide.png` on a terminal that gives this name. It fills 40×10 cells.
fn shown_on(sandbox: &Sandbox, terminal: &str) -> Pty {
    let mut chat = open(sandbox, &["script"]);
    send_alone(chat.press(&format!("\x1bP>|{terminal}\x1b\\")).run("/attach wide.png")).see("Fine.");
    chat
}

/// Does `act`, and waits until the output since then holds `sequence`. Returns that output.
#[track_caller]
fn causes(chat: &mut Pty, act: impl FnOnce(&mut Pty) -> &mut Pty, sequence: &str) -> String {
    let start = chat.output().len();
    let is_whole = |output: &str| output.split_once(sequence).is_some_and(|(_, rest)| rest.contains("\x1b[?2026l"));
    act(chat).wait_until(&format!("{sequence:?}"), |chat| is_whole(&chat.output()[start..])).output().split_off(start)
}

#[test]
fn half_blocks_are_clipped_covered_and_enlarged() {
    let (mut sandbox, _server) = with_pictures();
    let (red, blue) = (Color::Rgb(255, 0, 0), Color::Rgb(0, 0, 255));
    let mut chat = open(sandbox.set("COLORTERM", "truecolor"), &["script"]);
    see_rows(chat.run("/attach wide.png").see(WAITING), (red, 2), (blue, 2));
    see_rows(send_alone(&mut chat), (red, 5), (blue, 5));
    assert!(chat.lines().contains(&format!("  {}", "▀".repeat(40))));

    // This leaves room for the composer, the reply, a gap, and seven rows of the picture.
    let below =
        chat.lines().iter().skip_while(|line| !line.contains("Fine.")).take_while(|line| !line.is_empty()).count();
    see_rows(chat.resize_and_wait(80, 5 + 1 + 7 + below as u16), (red, 2), (blue, 5));
    chat.resize_and_wait(80, 25).press("?").see("Help").see_no("▀").press(ESC).see(IDLE);
    chat.resize_and_wait(100, 25).press("\x1ba").see("Picture");
    see_rows(&mut chat, (red, 10), (blue, 10));
}

#[test]
fn a_thumbnail_keeps_to_the_colours_that_are_allowed() {
    let (mut sandbox, _server) = with_pictures();
    // These are xterm's numbers for pure red and pure blue. tmux passes no graphics on.
    see_rows(&mut shown_on(&sandbox, "tmux 3.4"), (Color::Idx(196), 5), (Color::Idx(21), 5));

    sandbox.write("wide.png", super::png(200, 100, [[255; 3], [128; 3]]));
    let mut chat = shown_on(sandbox.set("NO_COLOR", "1"), "kitty(0.40.0)");
    let output = chat.see(&("█".repeat(5 * 40) + &"▒".repeat(5 * 40))).output();
    assert!(!output.contains("\x1b_G") && !output.contains("38;"));

    let chat = shown_on(sandbox.set("SCONCE_THUMBNAILS", "off"), "kitty(0.40.0)");
    assert!(chat.screen().contains("[wide.png · 200×100]\n\n  Fine."), "{}", chat.screen());
    open(sandbox.set("SCONCE_THUMBNAILS", "yes"), &["script"]).see("“yes” is no way to draw");
}

#[test]
fn kitty_is_sent_a_picture_once_and_is_told_to_clip_hide_and_free_it() {
    let (mut sandbox, _server) = with_pictures();
    sandbox.set("EDITOR", "true");
    let script = "set -m; \"$0\" script; echo suspended; read line; fg";
    let mut chat = Pty::start_program(&sandbox, "bash", &["-c", script, program()]);
    chat.see(IDLE).press("\x1bP>|kitty(0.40.0)\x1b\\");
    causes(&mut chat, |chat| chat.run("/attach wide.png"), "a=p,i=1,y=0,h=80,c=16,r=4,");
    let whole = "a=p,i=2,y=0,h=200,c=40,r=10,";
    let output = causes(&mut chat, send_alone, whole);
    assert!(output.contains("a=d,d=i,i=1,") && !chat.shows("▀") && !chat.shows("kitty"));
    let file = output.split_once("a=t,f=100,i=2,q=2,m=").unwrap().1.split_once("\x1b_Ga=p").unwrap().0;
    let file: String = file.split(';').skip(1).map(|chunk| chunk.split_once('\x1b').unwrap().0).collect();
    let pixels = image::load_from_memory(&BASE64_STANDARD.decode(file).unwrap()).unwrap().into_rgb8();
    assert_eq!((pixels.dimensions(), pixels[(399, 0)].0, pixels[(0, 199)].0), ((400, 200), RED, BLUE));

    causes(&mut chat, |chat| chat.press("?"), "a=d,d=i,i=2,");
    assert!(!causes(&mut chat, |chat| chat.press(ESC), whole).contains("a=t"));
    causes(&mut chat, |chat| chat.resize(80, 15), "a=p,i=2,y=60,h=140,c=40,r=7,");
    causes(&mut chat, |chat| chat.resize(80, 24), whole);
    let freed = "a=d,d=I,i=2,q=2\x1b\\\x1b[?1006l";
    let output = causes(&mut chat, |chat| chat.ctrl('g'), whole);
    assert!(output.split_once(freed).unwrap().1.contains("a=t,f=100,i=2,"));
    causes(&mut chat, |chat| chat.ctrl('z').see("suspended"), freed);
    assert!(causes(&mut chat, |chat| chat.press(ENTER), whole).contains("a=t,f=100,i=2,"));
    causes(&mut chat, |chat| chat.ctrl('d'), freed);
}

#[test]
fn a_sixel_or_iterm2_picture_is_drawn_only_when_it_moves_and_is_erased_with_blanks() {
    let row = "\x1b]1337;File=inline=1;";
    for (choice, start, times) in [("auto", row, 10), ("sixel", "\x1bP0;1;0q\"1;1;400;198#", 1)] {
        let (mut sandbox, _server) = with_pictures();
        let mut chat = shown_on(sandbox.set("SCONCE_THUMBNAILS", choice), "iTerm2 3.5.0");
        let output = causes(&mut chat, |chat| chat.press("?").see("Help").press(ESC), start);
        assert_eq!(output.matches(start).count(), times);
        assert!(!causes(&mut chat, |chat| chat.press("é"), "é").contains(start));
        // The cells of a waiting picture are still blank once it is removed, and must be written all the same.
        chat.ctrl('u').see(IDLE).run("/new");
        causes(&mut chat, |chat| chat.run("/attach wide.png"), "\x1b7\x1b[18;3H");
        causes(&mut chat, |chat| chat.press("\x7f"), &format!("\x1b[18;3H{}\x1b[19;3H", " ".repeat(16)));
    }
}

#[test]
fn only_the_pictures_in_view_are_rendered_when_a_conversation_opens() {
    let (mut sandbox, _server) = with_pictures();
    let mut chat = open(&sandbox, &["script"]);
    for shade in 0..6 {
        sandbox.write("next.png", super::png(200, 100, [[shade; 3], BLUE]));
        send_alone(chat.run("/attach next.png"));
    }
    chat.ctrl('d').exits_with(0);
    // kitty's ids count the renderings.
    let mut chat = open(sandbox.set("SCONCE_THUMBNAILS", "kitty"), &["--continue"]);
    chat.wait_until("the picture", |chat| chat.output().contains("h=200")).ctrl('d').exits_with(0);
    assert!(!chat.output().contains("i=3,"));
}
