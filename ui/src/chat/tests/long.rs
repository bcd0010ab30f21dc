//! Summaries, pins, and moving about in the tree of versions.

use sconce_protocol::{Candidate, Code, Diagnostic, Limit, TokenChoice};

use super::*;

const ASKED: &str = "Summarize our conversation so far.";

/// A conversation of three exchanges, each of which takes a good part of the context.
fn long() -> Harness {
    let mut harness = Harness::with_turns(["a", "A", "b", "B", "c", "C"].map(|text| text.repeat(2000)));
    harness.chat.auto_compact = true;
    harness
}

impl Harness {
    /// The start of each message of the last request.
    fn starts(&self) -> Vec<&str> {
        self.last_request().into_iter().map(|text| if text.len() < 40 { text } else { &text[..1] }).collect()
    }

    fn overflow(&mut self) -> &mut Self {
        assert!(self.requests().pop().unwrap().1.keep_all);
        self.event(Event::Finished(Outcome::Overflowed))
    }
}

#[test]
fn older_turns_are_summarized_before_they_would_be_dropped_and_that_can_be_edited_and_undone() {
    let mut harness = long();
    harness.press(KeyCode::Tab).press(KeyCode::Home).write("p").press(KeyCode::Esc).send("d").overflow();
    assert_eq!(harness.starts(), ["a", "A", "b", "B", "T"]);
    harness.text("Of b.").shows("summarizing").finish(FinishReason::Stop);
    assert_eq!(harness.starts(), ["a", "A", ASKED, "Of b.", "c", "C", "d"]);
    harness.text("D").finish(FinishReason::Stop).shows("in place of 1 exchange\n  Of b.");

    harness.send("/compact edit").has_draft("/compact edit Of b.").send(" Not x.").exchange("e", "E");
    assert_eq!(harness.starts()[2..5], [ASKED, "Of b. Not x.", "c"]);
    harness.size = (200, 200);
    harness.shows("the model's view begins here").send("/compact undo").hides("view begins").send("f");
    assert_eq!(harness.starts()[..5], ["a", "A", "b", "B", "c"]);
}

#[test]
fn a_summary_that_is_stopped_or_fails_changes_nothing() {
    let mut harness = long();
    harness.send("d").overflow().text("Half").press(KeyCode::Esc).finish(FinishReason::Cancelled);
    harness.shows("Nothing has changed").hides("Half").send("/retry").overflow().finish(FinishReason::Stop);
    harness.shows("no usable summary");
    let (texts, options) = harness.requests().pop().unwrap();
    assert_eq!((texts.len(), options.keep_all), (7, false));
}

#[test]
fn dropped_turns_get_one_warning_and_then_only_the_rule() {
    let mut harness = Harness::with_turns(["a", "A"].map(String::from));
    for (first_seen, message) in [(2, "b"), (4, "c")] {
        let mut usage = Usage::default();
        (usage.prompt_tokens, usage.first_seen) = (9, Some(first_seen));
        harness.send(message).event(Event::Diagnostic(Diagnostic::new(Code::ContextTrimmed, "", "Cut.", "")));
        harness.text("Ok").event(Event::Finished(Outcome::Replied { finish_reason: FinishReason::Stop, usage }));
    }
    harness.size = (80, 40);
    let screen = harness.shows("! 1 warning").shows("╌\n\n› c").screen();
    assert_eq!([screen.matches("context-trimmed").count(), screen.matches("view begins").count()], [1, 1]);
}

#[test]
fn an_exchange_that_is_undone_leaves_the_prompt_and_can_be_redone() {
    let mut harness = Harness::new();
    harness.exchange("a", "A").exchange("b", "Wrong").send("/undo").hides("Wrong").send("/redo").shows("Wrong");
    assert_eq!(harness.send("/undo").exchange("c", "C").shows("‹ 2/2 › ←→ switch").last_request(), ["a", "A", "c"]);
    harness.press(KeyCode::Left).shows("Wrong").hides("› c");
}

#[test]
fn a_fork_saves_a_copy_and_leaves_the_original() {
    let mut harness = Harness::new();
    let original = harness.exchange("a", "A").exchange("b", "B").chat.saved_conversation().unwrap();
    harness.effects.clear();
    harness.press(KeyCode::Tab).press(KeyCode::Up).press(KeyCode::Up).write("f").shows("“a (fork)”").send("c");
    assert_eq!(harness.last_request(), ["a", "A", "c"]);
    let saved = harness.effects.iter().filter_map(|effect| match effect {
        Effect::Save { header, turn, .. } => Some((header.id != original, turn.as_ref()?.message.content.as_str())),
        _ => None,
    });
    assert_eq!(saved.collect::<Vec<_>>(), [(true, "a"), (true, "A"), (true, "c"), (true, "")]);
}

#[test]
fn another_model_answers_again_and_the_two_stand_side_by_side() {
    let mut harness = Harness::new();
    harness.exchange("a", "First").send("/retry other").finish_load().text("Second").finish(FinishReason::Stop);
    let lines = harness.send("/compare").lines();
    assert!(lines[2].contains("1 · tiny") && lines[2].contains("2 · other"), "{lines:#?}");
    assert!(lines[5].contains("First") && lines[5].contains("Second"), "{lines:#?}");
    assert_eq!(harness.write("l").send("b").last_request(), ["a", "First", "b"]);
}

#[test]
fn an_alternative_token_starts_a_version_that_goes_on_from_it() {
    let mut harness = Harness::new();
    harness.send("Where?");
    for text in ["In", " Paris", "."] {
        let mut token = TokenChoice::default();
        (token.chosen, token.alternatives) = (Candidate::new(text, 0.9), vec![Candidate::new(" Lyon", 0.1)]);
        harness.event(Event::Token(token)).text(text);
    }
    harness.finish(FinishReason::Stop).send("/tokens").press(KeyCode::Right).press(KeyCode::Down).press(KeyCode::Enter);
    let (texts, options) = harness.requests().pop().unwrap();
    assert_eq!((texts, options.continue_last), (vec!["Where?", "In Lyon"], true));
    harness.text("!").finish(FinishReason::Stop).shows("In Lyon!").press(KeyCode::Left).shows("In Paris.");
}

#[test]
fn a_summary_of_the_last_reply_is_neither_erased_nor_left_in_silence() {
    let mut harness = Harness::new();
    harness
        .send("a")
        .text("Cut")
        .finish(FinishReason::Length)
        .send("/compact")
        .text("Of a.")
        .finish(FinishReason::Stop);
    harness.send("/continue").shows("first use /compact undo").key(KeyCode::Char('u'), KeyModifiers::CONTROL);
    assert_eq!(harness.hides("that you left").send("/retry").shows("version that you left").last_request(), ["a"]);
    harness.text("A").finish(FinishReason::Stop).press(KeyCode::Left).send("b");
    assert_eq!(harness.last_request(), [ASKED, "Of a.", "b"]);
    assert_eq!(harness.requests().pop().unwrap().1.pinned, [0]);
}

#[test]
fn a_first_message_that_is_taken_back_does_not_name_the_conversation() {
    let mut harness = Harness::new();
    harness.exchange("Oops", "A").send("/undo").send("/tokens").shows("it is not shown");
    harness.key(KeyCode::Char('u'), KeyModifiers::CONTROL).send("Better");
    assert_eq!(harness.chat.transcript.header().title, "Better");
}

#[test]
fn versions_side_by_side_lose_no_letter_at_any_width() {
    let mut harness = Harness::new();
    let text = "abc ".repeat(30);
    harness.exchange("Hi", &text).send("/retry").text(&text).finish(FinishReason::Stop).send("/compare");
    for width in 70..80 {
        harness.size = (width, 24);
        assert_eq!(harness.screen().matches("abc").count(), 60, "{}", harness.screen());
    }
}

#[test]
fn a_summary_that_is_cut_keeps_only_its_whole_lines() {
    let mut usage = Usage::default();
    usage.cut_by = Some(Limit::MaxTokens);
    let mut harness = Harness::new();
    harness.exchange("a", "A").send("/compact").text("- Ada\n- Room 2");
    harness.event(Event::Finished(Outcome::Replied { finish_reason: FinishReason::Length, usage }));
    assert_eq!(harness.shows("a part was cut").send("b").last_request(), [ASKED, "- Ada", "b"]);
}

#[test]
fn a_summary_that_only_repeats_the_last_one_gets_a_warning() {
    let mut harness = Harness::new();
    harness.exchange("a", "A").send("/compact").text("Of a.").finish(FinishReason::Stop).hides("only repeated");
    harness.exchange("b", "B").send("/compact").text("Of a.").finish(FinishReason::Stop).shows("only repeated");
}
