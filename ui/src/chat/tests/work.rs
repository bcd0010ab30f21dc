use sconce_protocol::{Code, Diagnostic, Progress, Stage};
use sconce_session::{CompilerOffer, Settings};

use super::*;

fn diagnostic(code: Code) -> Event {
    Event::Diagnostic(Diagnostic::new(code, "the subject", "The message.", "The hint."))
}

fn progress(stage: Stage, done: u64, total: u64) -> Event {
    Event::Progress(Progress { stage, done, total })
}

#[test]
fn a_stopped_reply_keeps_its_text_and_gives_the_queue_back() {
    let mut harness = Harness::new();
    harness.send("Capital?").event(progress(Stage::ReadingPrompt, 512, 2048)).shows("reading prompt 512/2,048");
    harness
        .text("Par")
        .send("And Italy?")
        .shows("queued › And Italy?")
        .write("draft")
        .press(KeyCode::Esc)
        .did(Effect::Cancel);
    harness.finish(FinishReason::Cancelled).shows("Par\n  stopped").has_draft("And Italy?\ndraft");
    assert!(harness.requests().is_empty());
}

#[test]
fn what_is_sent_during_a_load_runs_in_order_after_it() {
    let mut harness = Harness::open(Opening::Model("tiny".into()));
    harness.send("/system Be brief.").send("one").send("/set seed 7").send("two").finish_load();
    harness.text("1").finish(FinishReason::Stop);
    let requests = harness.requests();
    assert_eq!(requests[1].0, ["Be brief.", "one", "1", "two"]);
    assert_eq!((requests[0].1.sampling.seed, requests[1].1.sampling.seed), (None, Some(7)));
}

#[test]
fn a_refused_message_returns_to_the_composer() {
    let mut harness = Harness::new();
    harness.exchange("short", "ok").send("too long").event(diagnostic(Code::ContextExceeded));
    harness.event(Event::Finished(Outcome::Failed)).has_draft("too long");
    harness.shows("× error context-exceeded · the subject\n  The message.\n  Hint: The hint.");
    assert_eq!(harness.effects.iter().filter(|effect| matches!(effect, Effect::RemoveTurn { .. })).count(), 2);
    assert_eq!(harness.ctrl('u').send("again").last_request(), ["short", "ok", "again"]);
}

#[test]
fn a_refused_model_leaves_the_old_one_and_its_settings() {
    let mut harness = Harness::new();
    harness.send("/set context 99").event(diagnostic(Code::MemoryShort)).event(Event::Finished(Outcome::Failed));
    harness.shows("tiny stays loaded").shows("memory-short").send("/model other");
    harness.did(Effect::Load { name: "other".into(), settings: Settings::default(), download: false, if_same: None });
}

#[test]
fn a_load_that_is_stopped_halfway_leaves_no_model() {
    let mut harness = Harness::new();
    harness.send("/model other").event(progress(Stage::Loading, 1, 30)).event(Event::Finished(Outcome::Cancelled));
    harness.shows("Stopped loading other. No model is loaded.").send("hello").has_draft("hello");
}

#[test]
fn a_model_that_is_split_says_what_runs_where() {
    let mut harness = Harness::new();
    harness
        .send("/model other")
        .event(progress(Stage::PreparingGpu, 0, 0))
        .shows("preparing the GPU")
        .shows("Esc stop");
    let (mut report, mut division) = (LoadReport::default(), sconce_protocol::Division::default());
    (division.gpu_memory.weights_bytes, division.host_memory.weights_bytes) = (7_000_000_000, 2_000_000_000);
    division.cpu_expert_layers = 9;
    (report.device, report.threads, report.division) = (Device::Cuda, 8, Some(division));
    harness.event(Event::Finished(Outcome::Loaded(Box::new(report)))).shows("cuda + cpu, 8 threads");
    harness.size = (120, 30);
    harness
        .send("/diagnostics")
        .shows("7.0 GB on the GPU and 2.0 GB on the host, whose CPU runs the experts of 9 layers");
}

#[test]
fn warnings_are_counted_and_notes_fold() {
    let mut harness = Harness::open(Opening::Model("tiny".into()));
    harness.event(diagnostic(Code::GroupMaskSkipped)).event(diagnostic(Code::MtpLayersIgnored)).finish_load();
    harness.shows("! warning group-mask-skipped").shows("▸ 1 note").ctrl('o').shows("· note mtp-layers-ignored");
    harness.size = (40, 10);
    harness.shows("tiny · context 0/8,192 · ! 1 warning").hides("? help");
    harness.send("/model other").finish_load().hides("1 warning");
}

#[test]
fn reasoning_streams_as_four_lines_and_folds_at_the_answer() {
    let mut harness = Harness::new();
    harness.send("Why?").event(Event::Reasoning("one\ntwo\n\nthree\nfour\nfive".into()));
    harness.shows("Ctrl+T answer now\n│ two\n│ three\n│ four\n│ five").hides("one");
    harness.ctrl('t').did(Effect::AnswerNow).text("Because.").shows("▸ Thought").hides("five").ctrl('o').shows("│ one");
}

#[test]
fn retry_and_edit_keep_the_old_versions() {
    let mut harness = Harness::new();
    harness.exchange("Story?", "First tale").exchange("/retry", "Second tale").shows("2/2").hides("First tale");
    harness.press(KeyCode::Esc).press(KeyCode::Esc).has_draft("Story?").ctrl('u').exchange("Colour?", "Red");
    assert_eq!(harness.last_request(), ["Colour?"]);
    harness.shows("› Colour?\n  ‹ 2/2 ›").press(KeyCode::Tab).press(KeyCode::Left).shows("Second tale").hides("Red");
    harness.press(KeyCode::Down).press(KeyCode::Left).shows("First tale").press(KeyCode::Esc);
    assert_eq!(harness.send("More").last_request(), ["Story?", "First tale", "More"]);
}

#[test]
fn continue_extends_the_same_reply() {
    let mut harness = Harness::new();
    harness
        .send("Story?")
        .text("Once up")
        .finish(FinishReason::Length)
        .shows("length")
        .exchange("/continue", "on a time");
    harness.shows("Once upon a time").hides("length");
    let (messages, options) = harness.requests().pop().unwrap();
    assert_eq!((messages, options.continue_last), (vec!["Story?", "Once up"], true));
}

#[test]
fn a_message_is_saved_before_its_request_and_the_reply_each_second() {
    let saved = |harness: &Harness| -> Vec<String> {
        let steps = harness.effects.iter().filter_map(|effect| match effect {
            Effect::Save { turn: Some(turn), .. } => Some(turn.message.content.clone()),
            Effect::Request(_) => Some("(request)".to_owned()),
            _ => None,
        });
        steps.collect()
    };
    let mut harness = Harness::new();
    harness.send("Count").text("1").text("2").now += Duration::from_secs(1);
    harness.text("3").text("4").write("unsent");
    let last = harness.chat.quit(143);
    assert!(last.ends_with(&[Effect::KeepDraft("unsent".into()), Effect::Exit(143)]), "{last:?}");
    harness.effects.extend(last);
    assert_eq!(saved(&harness), ["Count", "", "(request)", "123", "1234"]);
}

fn compiler_offer() -> Input {
    let (name, source, licence) = ("NVRTC 13".into(), "a.test".into(), "https://a.test/licence".into());
    Input::CompilerOffer(CompilerOffer { name, bytes: 90_000_000, source, licence })
}

#[test]
fn typing_never_accepts_the_compiler_and_it_is_offered_once() {
    let mut harness = Harness::open(Opening::Model("tiny".into()));
    harness.send("Queued").input(compiler_offer()).finish_load();
    harness.shows("Download NVRTC 13?").shows("MB from a.test").shows("https://a.test/licence");
    harness.pause(600).press(KeyCode::Down).shows("Enter confirm").send("you there?").shows("Download NVRTC");
    harness.pause(600).press(KeyCode::Enter).hides("Download NVRTC").has_draft("you there?");
    assert_eq!(harness.last_request(), ["Queued"]);
    harness.finish(FinishReason::Stop).ctrl('c').send("/model other").input(compiler_offer()).finish_load();
    harness.shows("other").hides("Download NVRTC");
    assert!(!harness.effects.iter().any(|effect| matches!(effect, Effect::FetchCompiler { .. })));
}

#[test]
fn only_a_choice_that_was_seen_accepts_the_compiler_and_the_draft_stays() {
    let asked = |queued: &str| {
        let mut harness = Harness::open(Opening::Model("tiny".into()));
        harness.send(queued).input(compiler_offer()).event(Event::Finished(Outcome::Failed));
        harness
    };
    let fetches = |it: &mut Harness| it.effects.iter().any(|effect| matches!(effect, Effect::FetchCompiler { .. }));
    let (enter, down, tab) = (KeyCode::Enter, KeyCode::Down, KeyCode::Tab);
    for draft in ["yes", "no"] {
        assert!(!fetches(asked(draft).press(enter).pause(600).press(enter).hides("Download NVRTC").has_draft(draft)));
        assert!(!fetches(asked(draft).pause(600).press(down).shows("NVRTC").press(enter).has_draft(draft)));
        assert!(fetches(asked(draft).pause(600).press(tab).shows("Tab choose").press(enter).has_draft(draft)));
    }
    // These keys come before the pause, in one burst, and around a paste.
    assert!(!fetches(asked("").shows("NVRTC").press(down).shows("NVRTC").press(enter)));
    assert!(!fetches(asked("").pause(600).press(down).key(enter, KeyModifiers::NONE)));
    assert!(!fetches(
        asked("").pause(600).press(down).shows("NVRTC").paste("a").pause(600).press(enter).has_draft("a")
    ));
}

#[test]
fn a_load_that_was_refused_for_want_of_the_compiler_offers_it_too() {
    let mut harness = Harness::open(Opening::Model("tiny".into()));
    harness.input(compiler_offer()).event(Event::Finished(Outcome::Failed));
    harness.pause(600).press(KeyCode::Down).shows("Enter confirm").press(KeyCode::Enter);
    harness.did(Effect::FetchCompiler { name: "tiny".into(), settings: Settings::default() });
    harness.event(progress(Stage::Downloading, 1, 9)).event(Event::Finished(Outcome::Cancelled));
    harness.shows("Stopped downloading NVIDIA's compiler.");
}
