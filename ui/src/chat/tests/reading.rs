use super::*;

fn numbered(words: usize) -> String {
    (0..words).map(|number| format!("word{number} ")).collect()
}

#[test]
fn control_characters_show_as_symbols_and_are_saved_exactly() {
    let (mut harness, answer) = (Harness::new(), "```\n\x1b[31mred\x07\ta\u{9b}\u{202e}\n```");
    harness.send("hi").text(answer).finish(FinishReason::Stop).shows("␛[31mred␇   a��");
    harness.send("/copy").did(Effect::Copy(answer.into()));
    harness.paste("a\0\x1b").shows("› a␀␛");
}

#[test]
fn new_text_does_not_move_a_reader_who_scrolled_up() {
    let mut harness = Harness::new();
    let top = harness.send("Go").text(&"line\n\n".repeat(30)).press(KeyCode::PageUp).lines()[..15].to_vec();
    harness.text(&"more\n\n".repeat(6)).shows("↓ 12 new lines");
    assert_eq!(harness.lines()[..15], top);
    harness.key(KeyCode::End, KeyModifiers::CONTROL).shows("more").hides("new lines");
}

#[test]
fn resizing_keeps_the_top_line_even_during_a_reply() {
    let mut harness = Harness::new();
    harness.size = (120, 40);
    let before = harness.send("Go").text(&numbered(2000)).press(KeyCode::PageUp).lines();
    let first_word = before[0].trim_start().split_inclusive(' ').next().unwrap();
    for size in [(50, 16), (1, 1), (0, 0), (39, 9), (61, 12)] {
        harness.size = size;
        let lines = harness.lines();
        assert!(size.0 < 40 || format!("{} ", lines[0]).contains(first_word), "{first_word} in {lines:#?}");
    }
    harness.size = (39, 9);
    harness.shows("more room").text("still going").size = (120, 40);
    assert_eq!(harness.lines()[..30], before[..30]);
}

#[test]
fn a_frame_lays_out_only_what_is_in_view() {
    let mut harness =
        Harness::with_turns((0..2000).map(|turn| format!("turn {turn}{}", "\nrow".repeat(turn % 2 * 70))));
    harness.send("Go").text("streaming").write("typed").shows("streaming").shows("› typed");
    harness.key(KeyCode::Home, KeyModifiers::CONTROL).shows("› turn 0").text(" on").shows("› turn 0");
    assert!(harness.chat.transcript.blocks_laid_out() < 10);

    // An exchange takes 74 rows, so this is past what 16 bits can count.
    harness.chat.transcript.scroll(74 * 950);
    assert_eq!(harness.lines()[0], "› turn 1900");
}

#[test]
fn old_layouts_are_dropped_as_a_conversation_grows() {
    let mut harness = Harness::new();
    for turn in 0..80 {
        harness.exchange(&format!("turn {turn}"), "ok");
    }
    assert!(harness.chat.transcript.blocks_laid_out() < 110);
    harness.key(KeyCode::Home, KeyModifiers::CONTROL).shows("› turn 0");
}

#[test]
fn dragging_copies_the_source() {
    let mut harness = Harness::new();
    let long = numbered(30);
    harness.exchange("Go", &format!("- **Bold** {long}`end`\n\n```python\nif x:\n\treturn 1\n```"));
    let (start, end) = (harness.locate("• Bold"), harness.locate("end"));
    harness.drag(start, (79, end.1)).did(Effect::Copy(format!("- **Bold** {long}`end`")));
    let (start, end) = (harness.locate("word3 "), harness.locate("word20"));
    harness.drag((end.0 + 5, end.1), start).did(Effect::Copy(long[18..long.find(" word21").unwrap()].into()));
    let code = harness.locate("if x:");
    harness.drag(code, (40, code.1 + 1)).did(Effect::Copy("if x:\n\treturn 1".into()));
    harness
        .send("/copy code 1")
        .did(Effect::Copy("if x:\n\treturn 1".into()))
        .send("/copy code 2")
        .shows("has 1 code block.");
}

#[test]
fn find_goes_through_the_matches_and_unfolds_them() {
    let mut harness = Harness::new();
    harness.send("Go").event(Event::Reasoning("a hidden Needle".into())).text("ok").finish(FinishReason::Stop);
    harness.exchange("More", &format!("the needle\n\n{}", "hay\n\n".repeat(40))).hides("needle");
    harness.send("/find NEEDLE").shows("the needle").shows("2 of 2").hides("hidden");
    harness.press(KeyCode::Up).shows("a hidden Needle").shows("1 of 2");
}

#[test]
fn browsing_copies_and_edits_any_turn() {
    let mut harness = Harness::new();
    harness.exchange("one", "**1**").exchange("two", "2").press(KeyCode::Tab).press(KeyCode::Up).press(KeyCode::Up);
    harness.shows("▌   1").write("y").did(Effect::Copy("**1**".into())).write("e").has_draft("one");
    assert_eq!(harness.send("!").last_request(), ["one!"]);
}
