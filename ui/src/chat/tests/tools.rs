//! Calls: the question before them, the loop around them, and the prompts that hold their tools.

use std::time::Duration;

use crossterm::event::KeyCode::{self, Backspace, Down, Enter, Esc, PageDown, Tab};
use crossterm::event::KeyModifiers;
use sconce_protocol::{CallEvent, Event, FinishReason, LoadReport, Outcome, Tool, ToolCall, ToolChoice};
use sconce_session::{CallPreview, CallResult, CallStatus, Schema, ServerState, ServerTool, ToolServer};
use serde_json::{Value, json};

use super::Harness;
use crate::{Effect, Input, Opening, Startup};

fn server(state: ServerState) -> Input {
    let tools = vec![ServerTool { tool: Tool::new("look", "Looks.", json!({"type": "object"})), is_on: true }];
    Input::ToolServers(vec![ToolServer { name: "eyes".into(), origin: "eyes --open".into(), state, tools }])
}

impl Harness {
    /// Opens a chat whose model takes tools, before any list of servers has come.
    fn awaiting_tools() -> Self {
        let (opening, tools_file) = (Opening::Model("tiny".into()), Some("mcp.json".into()));
        let mut harness =
            Self::start(Startup { opening, tools_file, read_ahead: true, auto_compact: true, ..Startup::default() });
        let mut report = LoadReport::default();
        (report.context, report.tools) = (8192, true);
        harness.event(Event::Finished(Outcome::Loaded(Box::new(report))));
        harness
    }

    pub(super) fn with_tool() -> Self {
        let mut harness = Self::awaiting_tools();
        harness.input(server(ServerState::Ready));
        harness
    }

    /// Has the model call the tool, which brings up the question.
    pub(super) fn call(&mut self, arguments: Value) -> &mut Self {
        let call = ToolCall::new("1", "look", arguments);
        self.event(Event::Call(CallEvent::Complete(call.clone()))).finish(FinishReason::ToolCalls);
        let preview = CallPreview { diff: None, scope: "any call of look".into(), scope_key: "look".into() };
        self.input(Input::CallPreviewed(call, Ok(preview)))
    }

    /// Lets time pass, with the frames and ticks of the program.
    pub(super) fn pause(&mut self, milliseconds: u64) -> &mut Self {
        for _ in 0..milliseconds / 100 {
            self.buffer();
            self.now += Duration::from_millis(100);
            self.input(Input::Tick);
        }
        self
    }

    pub(super) fn returns(&mut self, text: &str) -> &mut Self {
        self.input(Input::CallEnded(CallResult { status: CallStatus::Done, text: text.into() }, Vec::new()))
    }

    fn runs(&self) -> usize {
        self.effects.iter().filter(|effect| matches!(effect, Effect::RunCall { .. })).count()
    }
}

#[test]
fn the_question_and_the_folded_call() {
    let mut harness = Harness::with_tool();
    harness.send("Look.").text("Looking.").call(json!({"at": "a\u{200b}b\x1b\u{202e}", "lines": "1\r\nto: 2", "n": 7}));
    harness.pause(600).write("a").size = (60, 24);
    let expected = "\
── Allow this? ─────────────────────────────────────────────
  look  eyes --open
  at: \"a‹U+200B›b␛‹U+202E›\"
  lines:
  │ 1␍
  │ to: 2
  n: 7

  y  Yes, once
› a  Always in this conversation: any call of look
  n  No
────────────────────────────────────────────────────────────
› a
────────────────────────────────────────────────────────────
Enter confirm · ↑↓ choose · Esc stop the reply";
    assert_eq!(harness.lines()[9..].join("\n"), expected);
    harness.press(Enter).shows("╰ running…").returns("first\nsecond needle").text("Seen.").finish(FinishReason::Stop);
    harness.has_draft("").shows("  Looking.\n\n▸ look  at: a").shows("╰ 2 lines · first second needle\n\n  Seen.");
    harness.send("/find needle").shows("│ second needle").shows("1 of 1");
    let (start, end) = (harness.locate("first"), harness.locate("dle"));
    harness.drag(start, (end.0 + 2, end.1)).did(Effect::Copy("first\nsecond needle".into()));
}

/// Keys that come without a pause were not meant for the question, whenever it came up among them.
#[test]
fn no_keys_without_a_pause_answer_or_get_lost() {
    use KeyCode::{Char, Left, Right, Up};
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut harness = Harness::with_tool();
        harness.send("Look.");
        let (comes_at, mut letters) = (random.usize(..4), 0);
        let keys = [Char('y'), Char('a'), Char('n'), Enter, Enter, Tab, Left, Right, Down, Up];
        // The last keys recall prompts and leave the composer, which makes the letters hard to count.
        let keys = &keys[..if seed % 2 == 0 { 5 } else { keys.len() }];
        for step in 0..30 {
            if step == comes_at {
                harness.call(json!({}));
            }
            let key = *random.choice(keys).unwrap();
            letters += usize::from(matches!(key, Char(_)));
            harness.pause(random.u64(..400)).press(key);
        }
        assert!(harness.chat.approval().is_some() && harness.runs() == 0, "seed {seed}");
        let kept: usize =
            harness.chat.queue.iter().map(String::len).sum::<usize>() + harness.chat.composer.text().len();
        assert!(seed % 2 == 1 || kept == letters, "seed {seed}");
    }
}

#[test]
fn after_a_pause_only_a_choice_that_was_seen_answers() {
    let mut harness = Harness::with_tool();
    harness.send("Look.").write("y").call(json!({})).pause(600).press(Enter).shows("typed ahead").has_draft("y");
    harness.press(Backspace).paste("y").pause(600).press(Enter).press(Backspace);
    harness.write("and so").pause(600).press(Enter).shows("queued › and so").pause(600).press(Enter);
    // A burst has no frame between its keys.
    harness.write("y").key(Enter, KeyModifiers::NONE).press(Backspace);
    // A page hides the question, which must then be seen anew.
    harness.write("?").pause(600).shows("A call waits").press(Esc).write("y").press(Enter).press(Backspace);
    assert_eq!(harness.runs(), 0);
    harness.write("a draft").pause(600).press(Tab).press(Enter).has_draft("a draft");
    assert_eq!(harness.runs(), 1);
}

#[test]
fn every_row_of_a_long_call_can_be_reached_on_the_smallest_screen() {
    let mut harness = Harness::with_tool();
    let lines: Vec<String> = (0..40).map(|number| format!("<{number}>")).collect();
    harness.send("Look.").send("Queued").write("draft").call(json!({"text": lines.join("\n")})).size = (40, 10);
    let mut seen = harness.shows("more · PgDn").shows("› draft").screen();
    for _ in 0..40 {
        seen += &harness.press(PageDown).screen();
    }
    assert!(lines.iter().all(|line| seen.contains(line)), "{seen}");
    harness.hides("PgDn").shows("y once");
}

#[test]
fn a_call_is_saved_as_started_before_it_runs_and_no_later_failure_takes_it_back() {
    let mut harness = Harness::with_tool();
    harness.send("Look.").call(json!({})).pause(600).write("y").press(Enter);
    let run = harness.effects.iter().position(|effect| matches!(effect, Effect::RunCall { .. })).unwrap();
    let Effect::Save { turn: Some(turn), .. } = &harness.effects[run - 1] else { panic!("{:?}", harness.effects) };
    assert_eq!(turn.rounds[0].results[0].status, CallStatus::Started);
    harness.returns("A lamp.").event(Event::Finished(Outcome::Failed)).shows("╰ A lamp.\n  failed").has_draft("");
}

#[test]
fn a_full_context_is_summarized_in_the_middle_of_a_loop() {
    let mut harness = Harness::with_tool();
    harness.exchange("First", "One.").send("Look.").call(json!({})).pause(600).write("y").press(Enter);
    harness.returns("A lamp.").event(Event::Finished(Outcome::Overflowed));
    let (_, options) = harness.requests().pop().unwrap();
    assert_eq!((options.tools.len(), &options.tool_choice), (1, &ToolChoice::None));
    harness.text("The gist.").finish(FinishReason::Stop);
    assert_eq!(harness.last_request()[1..], ["The gist.", "Look.", "", "A lamp."]);
    assert_eq!(harness.text("Seen.").finish(FinishReason::Stop).shows("Seen.").runs(), 1);
}

#[test]
fn no_prompt_goes_without_the_tools_of_a_starting_server_or_without_the_schema() {
    let ahead = |harness: &Harness| {
        let unsent =
            harness.effects.iter().filter_map(|it| if let Effect::ReadAhead(it) = it { Some(it) } else { None });
        unsent.map(|unsent| (unsent.options.tools.len(), unsent.options.schema.is_some())).collect::<Vec<_>>()
    };
    let mut harness = Harness::awaiting_tools();
    harness.send("Look.").input(server(ServerState::Starting)).shows("waiting for tools eyes");
    assert!(harness.requests().is_empty() && ahead(&harness).is_empty());
    harness.input(server(ServerState::Ready));
    assert_eq!(harness.requests()[0].1.tools.len(), 1);
    let schema = Schema { name: "it.json".into(), json: json!({"type": "object"}) };
    harness
        .text("Seen.")
        .finish(FinishReason::Stop)
        .send("/schema it.json")
        .input(Input::Schema("it.json".into(), Ok(schema)));
    harness.input(server(ServerState::Off));
    assert_eq!(ahead(&harness), [(1, false), (1, true), (0, true)]);
}

#[test]
fn a_model_without_tools_is_named_and_offered_none() {
    let mut harness = Harness::new();
    harness.input(server(ServerState::Ready)).shows("tiny cannot use tools").send("Hi").shows("· cannot use tools ·");
    assert!(harness.requests()[0].1.tools.is_empty());
}
