use sconce_session::{Attachment, MESSAGE_LIMIT};

use super::*;

#[test]
fn a_paste_is_one_draft_with_plain_newlines() {
    let mut harness = Harness::new();
    harness.paste("one\r\ntwo\rthree\r\n").has_draft("one\ntwo\nthree\n").shows("› one\n  two\n  three");
    assert!(harness.requests().is_empty());
}

#[test]
fn a_long_paste_is_a_chip_that_is_sent_whole() {
    let (mut harness, hangul) = (Harness::new(), "한".repeat(2000));
    harness.write("a").paste(&hangul).write("b").shows("› a[pasted 2,000 characters]b");
    harness.press(KeyCode::Left).press(KeyCode::Backspace).has_draft("ab").ctrl('_').press(KeyCode::Enter);
    assert_eq!(harness.last_request(), [format!("a{hangul}b")]);
}

#[test]
fn a_paste_that_starts_with_a_slash_is_a_message() {
    for text in ["/exit\nmore", "// a comment", &"/exit\n".repeat(40)] {
        let mut harness = Harness::new();
        harness.paste(text).press(KeyCode::Enter);
        assert_eq!(harness.last_request(), [text.trim_end()]);
    }
}

#[test]
fn editing_goes_by_grapheme() {
    let mut harness = Harness::new();
    harness.write("끝👍🏽").press(KeyCode::Backspace).has_draft("끝");
    harness.write("e\u{301}🇳🇴").ctrl('b').ctrl('b').ctrl('d').has_draft("끝🇳🇴");
}

#[test]
fn readline_keys() {
    let mut harness = Harness::new();
    harness.write("one two-three four").ctrl('w').has_draft("one two-three ");
    harness.key(KeyCode::Char('b'), KeyModifiers::ALT).ctrl('k').has_draft("one two-");
    harness
        .ctrl('a')
        .ctrl('y')
        .has_draft("three one two-")
        .key(KeyCode::Char('d'), KeyModifiers::ALT)
        .has_draft("three  two-");
    harness.key(KeyCode::Char('f'), KeyModifiers::ALT).ctrl('u').has_draft("-").ctrl('_').has_draft("three  two-");
    harness.ctrl('e').ctrl('j').write("x").press(KeyCode::Up).write("!").has_draft("t!hree  two-\nx");
}

#[test]
fn a_cleared_draft_and_earlier_prompts_come_back() {
    let mut harness = Harness::new();
    harness.exchange("first", "ok").write("unsent").ctrl('c').has_draft("");
    harness.write("now").press(KeyCode::Up).has_draft("unsent").press(KeyCode::Up).has_draft("first");
    harness.press(KeyCode::Down).press(KeyCode::Down).has_draft("now");
    harness.ctrl('r').write("FIR").press(KeyCode::Enter).has_draft("first").press(KeyCode::Up).has_draft("now");
}

#[test]
fn a_bad_command_stays_with_its_reason() {
    let cases = [
        ("/modle x", "Did you mean /model?"),
        ("/set temperature nan", "temperature must be from 0 to 100, not NaN"),
        ("/set temprature 1", "Did you mean temperature?"),
        ("/set max-tokens 0", "must be from 1"),
        ("/think maybe", "Usage: /think [on|off|low|medium|high|N]"),
        ("/theme drak", "Did you mean dark?"),
        ("/theme DARK", "Did you mean dark?"),
        ("/retry", "nothing to answer again"),
    ];
    for (typed, reason) in cases {
        let mut harness = Harness::new();
        harness.send(typed).has_draft(typed).shows(reason);
        assert!(harness.requests().is_empty());
    }
}

#[test]
fn two_slashes_send_one() {
    let mut harness = Harness::new();
    assert_eq!(harness.send("//etc").last_request(), ["/etc"]);
}

#[test]
fn commands_and_their_arguments_complete() {
    let mut harness = Harness::new();
    harness.write("/").shows("/model [MODEL]").write("se").hides("/model").press(KeyCode::Tab).has_draft("/set ");
    harness.write("te").press(KeyCode::Tab).send("0.5").shows("temperature is 0.5.");
    harness.write("/attach no").did(Effect::ListPaths("no".into())).input(Input::Paths(vec!["note.txt".into()]));
    harness.press(KeyCode::Tab).has_draft("/attach note.txt");
}

#[test]
fn an_attachment_is_counted_and_goes_with_the_next_message() {
    let mut harness = Harness::new();
    let file = Attachment { name: "note.txt".into(), text: "4711".into(), ..Attachment::default() };
    harness.send("/attach note.txt").send("Code?").attached(file);
    harness.counted(&[9]).shows("› Code?\n  [note.txt · 9 tokens]");
    assert_eq!(harness.last_request(), ["File note.txt:\n4711\n\nCode?"]);
}

#[test]
fn ctrl_c_leaves_only_twice_within_two_seconds() {
    let mut harness = Harness::new();
    harness.ctrl('c').shows("again to leave").now += Duration::from_secs(3);
    harness.input(Input::Tick).hides("again to leave").ctrl('c');
    assert!(!harness.effects.iter().any(|effect| matches!(effect, Effect::Exit(_))));
    harness.ctrl('c').did(Effect::Exit(130));
}

#[test]
fn nothing_takes_a_message_over_its_limit_and_the_draft_stays() {
    let (mut harness, half) = (Harness::new(), "a".repeat(MESSAGE_LIMIT / 2));
    let file = || Attachment { name: "half".into(), text: half.clone(), ..Attachment::default() };
    harness.write("kept").paste(&"a".repeat(MESSAGE_LIMIT)).shows("Nothing was pasted").shows("8 MB").has_draft("kept");
    for _ in 0..2 {
        harness.ctrl('u').send("/attach half").attached(file()).event(Event::Finished(Outcome::Cancelled));
    }
    harness.send("/attach half").attached(file()).shows("over its limit").has_draft("/attach half");
    harness.ctrl('u').send("Well?").shows("over its limit").has_draft("Well?");
    assert!(harness.requests().is_empty());
}

#[test]
fn a_long_line_is_folded_and_a_search_takes_only_its_start() {
    let (mut harness, line) = (Harness::new(), "끝".repeat(10_000));
    harness.paste(&line).press(KeyCode::Enter).shows("▸ 9,667 more characters").finish(FinishReason::Stop);
    harness.send("/resume").paste(&line).did(Effect::Search("끝".repeat(333)));
}

#[test]
fn typing_is_kept_within_half_a_second_even_if_it_never_pauses() {
    let mut harness = Harness::new();
    for _ in 0..5 {
        harness.write("a").now += Duration::from_millis(100);
    }
    assert_eq!(harness.chat.wake_after(), Some(Duration::from_millis(100)));
    harness.write("b").did(Effect::KeepDraft("aaaaab".into())).write("c").now += Duration::from_millis(500);
    assert_eq!(harness.input(Input::Tick).did(Effect::KeepDraft("aaaaabc".into())).chat.wake_after(), None);
}
