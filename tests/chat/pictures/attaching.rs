//! The ways to attach a picture, and what becomes of it in a conversation.

use super::{BLUE, RED, WAITING, last_sent, png, send_alone, with_pictures};
use crate::open;
use crate::support::pty::{ENTER, ESC, IDLE, LEFT, Pty, TAB};
use crate::support::{Gate, Step, openai};

#[test]
fn attach_and_a_completed_mention_send_their_pictures_in_order() {
    let (sandbox, server) = with_pictures();
    let mut chat = open(&sandbox, &["script"]);
    chat.run("/attach tall.png").see("[tall.png · 60×120]").press("Is @wid").see("wide.png").press(TAB);
    chat.see("[wide.png · 200×100]").run("like <image>?").see("Fine.");
    assert_eq!(last_sent(&server), ["<60x120><200x100>Is @wide.png like <image>?"]);
}

#[test]
fn a_drop_attaches_pictures_however_the_terminal_spells_their_paths() {
    let (sandbox, server) = with_pictures();
    // macOS puts a narrow no-break space before the PM in a screenshot's name, and its terminals do not escape that.
    let shot = sandbox.write("Bob's shot 1.02\u{202f}PM.PNG", png(8, 6, [RED, RED])).display().to_string();
    let wide = sandbox.path("wide.png").display().to_string();
    let escaped = shot.replace(' ', "\\ ").replace('\'', "\\'");
    let quoted = format!("'{}'", shot.replace('\'', r"'\''"));
    let url = format!("file://{}", shot.replace(' ', "%20").replace('\u{202f}', "%E2%80%AF"));
    let mut chat = open(&sandbox, &["script"]);
    for (drop, pictures) in [
        (shot.clone(), "<8x6>"),
        (format!("\"{shot}\""), "<8x6>"),
        (format!("{escaped} {wide} "), "<8x6><200x100>"),
        (format!("'{wide}' {quoted} "), "<200x100><8x6>"),
        (format!("{url}\r\nfile://{wide}\r\n"), "<8x6><200x100>"),
        (format!("{wide}\n{shot}"), "<200x100><8x6>"),
    ] {
        // Enter comes before the files have been read.
        chat.run("/new").press("Look: ").see("› Look:").paste(&drop).press(ENTER).see("Fine.").see(IDLE);
        assert_eq!(last_sent(&server), [format!("{pictures}Look:")], "{drop}");
    }
}

#[test]
fn a_paste_that_is_not_only_pictures_stays_text_and_undo_brings_a_path_back() {
    let (sandbox, server) = with_pictures();
    let wide = sandbox.path("wide.png").display().to_string();
    let fake = sandbox.write("text.png", "no picture").display().to_string();
    let mut chat = open(&sandbox, &["script"]);
    for text in ["wide.png".to_owned(), format!("{wide} is not gone.png"), format!("see {wide}"), fake] {
        chat.run("/new").press("x ").see("› x").paste(&text).press(ENTER).see("Fine.").see(IDLE);
        assert_eq!(last_sent(&server), [format!("x {text}")]);
    }
    chat.run("/new").press("!ls ").see("› !ls").paste(&wide).see(&format!("!ls {wide}")).ctrl('c').see(IDLE);
    chat.paste(&wide).see(WAITING).press("\x7f").see_no("200×100").ctrl('_').see(&format!("› {wide}"));
}

#[test]
fn a_file_that_cannot_be_read_is_refused_by_name_and_holds_the_message_back() {
    let (sandbox, server) = with_pictures();
    let heic = sandbox.write("phone.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic");
    let cut = sandbox.write("cut.png", &png(200, 100, [RED, BLUE])[..120]);
    let mut chat = open(&sandbox, &["script"]);
    chat.press("Why?")
        .see("› Why?")
        .paste(heic.to_str().unwrap())
        .see("phone.HEIC cannot be attached")
        .see("HEIC format");
    chat.paste(cut.to_str().unwrap()).press(ENTER).see("cut.png cannot be attached").see("Nothing was attached");
    // The refusals outlast further typing, and the paths are back in the draft.
    chat.press(" and").see_no("Nothing was").see("HEIC format").see("cut.png cannot be attached");
    assert!(chat.shows(&format!("› Why?{}{} and", heic.display(), cut.display())), "{}", chat.screen());
    assert!(server.requests().iter().all(|request| request.method != "POST"));
}

#[test]
fn a_picture_that_is_dropped_during_a_reply_goes_with_the_next_message() {
    let gate = Gate::default();
    let slow = openai::stream([openai::text("Well"), Step::Wait(gate.clone()), openai::end("stop")]);
    let (sandbox, server) = crate::scripted([slow, openai::says("Fine.")]);
    let [first, second] = ["a.png", "b.png"].map(|name| sandbox.write(name, png(8, 6, [RED, BLUE])));
    let mut chat = open(&sandbox, &["script"]);
    chat.send("Hi").see("Well").paste(first.to_str().unwrap()).see("[a.png").press(ENTER).see("queued ›");
    chat.paste(second.to_str().unwrap()).see("would go with the queued message");
    gate.open();
    chat.see("Fine.");
    assert_eq!(last_sent(&server), ["Hi", "<8x6>"]);
}

#[test]
fn a_picture_alone_is_retried_edited_copied_and_resumed() {
    let (sandbox, server) = with_pictures();
    let mut chat = open(&sandbox, &["script"]);
    send_alone(chat.run("/attach wide.png")).see("› [wide.png · 200×100]").run("/retry").see("‹ 2/2 ›");
    assert_eq!(last_sent(&server), ["<200x100>"]);

    sandbox.write("wide.png", png(30, 10, [BLUE, BLUE]));
    chat.send("/edit").see("editing").run("/attach wide.png").run("Now?").see("[wide.png · 30×10]");
    assert_eq!(last_sent(&server), ["<200x100><30x10>Now?"]);
    chat.send("/compare").see("Versions").see("200×100]").see("30×10]").press(ESC).see(IDLE);
    chat.press(LEFT).see("[wide.png · 200×100]").run("/copy all").see("Sent");
    // This is the output of `printf '## User\n\nPicture wide.png (PNG, 200' | base64`, up to its last whole group.
    assert!(chat.output().contains("\x1b]52;c;IyMgVXNlcgoKUGljdHVyZSB3aWRlLnBuZyAoUE5HLCAy"));
    chat.ctrl('d').exits_with(0);

    std::fs::remove_file(sandbox.path("wide.png")).unwrap();
    let mut chat = open(&sandbox, &["script"]);
    chat.send("/resume").see("wide.png").press(ENTER).see("[wide.png · 200×100]").see("▀").run("And?");
    assert_eq!(last_sent(&server), ["<200x100>", "And?"]);
}

#[test]
fn a_waiting_picture_outlasts_a_kill_and_its_file() {
    let (sandbox, server) = with_pictures();
    open(&sandbox, &["script"]).run("/attach tall.png").see("[tall.png").signal(libc::SIGKILL).exit_status();
    std::fs::remove_file(sandbox.path("tall.png")).unwrap();
    send_alone(Pty::start(&sandbox, &["script"]).see("Connected")).see("Fine.");
    assert_eq!(last_sent(&server), ["<60x120>"]);
}

#[test]
fn a_summary_is_made_from_the_picture_and_then_stands_for_it() {
    let (sandbox, server) = with_pictures();
    let mut chat = open(&sandbox, &["script"]);
    chat.run("/attach wide.png").run("One").run("/compact").see("in place of 1 exchange");
    assert_eq!(last_sent(&server)[0], "<200x100>One");
    chat.run("Two");
    assert_eq!(last_sent(&server), ["Summarize our conversation so far.", "Two"]);
}
