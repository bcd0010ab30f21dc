use sconce_protocol::{Code, Diagnostic, Unread, UnsentMessage};
use sconce_session::{Attachment, ModelInfo};

use super::*;

impl Harness {
    /// Lets the typing settle, and takes what the model has been told since the last call.
    fn told(&mut self) -> Vec<UnsentMessage> {
        self.told_after(1000)
    }

    fn told_after(&mut self, millis: u64) -> Vec<UnsentMessage> {
        self.now += Duration::from_millis(millis);
        let effects = self.input(Input::Tick).effects.drain(..);
        effects.filter_map(|it| if let Effect::ReadAhead(unsent) = it { Some(*unsent) } else { None }).collect()
    }

    /// Whether each request until then spares the KV cache.
    fn spares_after(&mut self, millis: u64) -> Vec<bool> {
        self.told_after(millis).iter().map(|unsent| unsent.spare_cache).collect()
    }

    fn spared(&mut self) -> &mut Self {
        self.input(Input::ReadAhead(Event::Finished(Outcome::CacheSpared)))
    }

    fn caught_up(&mut self) -> &mut Self {
        self.input(Input::ReadAhead(Event::Finished(Outcome::ReadAhead { tokens: 0 })))
    }

    fn unread(&mut self, tokens: usize, millis: Option<u64>) -> &mut Self {
        self.input(Input::ReadAhead(Event::Unread(Unread { tokens, time: millis.map(Duration::from_millis) })))
    }

    fn read_ahead_meets(&mut self, code: Code) -> &mut Self {
        self.input(Input::ReadAhead(Event::Diagnostic(Diagnostic::new(code, "", "The message.", "The hint."))))
    }

    /// Checks that Enter sends what the model was last told of.
    #[track_caller]
    fn sends_what_was_told(&mut self) -> UnsentMessage {
        let UnsentMessage { messages, options, .. } = &self.caught_up().told().pop().unwrap();
        let mut options = options.clone();
        options.token_probabilities = true;
        let request = Effect::Request(Request::Reply { messages: messages.clone(), options });
        self.press(KeyCode::Enter);
        assert!(self.effects.contains(&Effect::StopReadingAhead));
        self.did(request).text("Answer").finish(FinishReason::Stop);
        self.told().pop().unwrap()
    }
}

fn texts(unsent: &UnsentMessage) -> Vec<&str> {
    unsent.messages.iter().map(|message| message.content.as_str()).collect()
}

#[test]
fn the_model_is_told_exactly_what_enter_will_send() {
    let mut harness = Harness::new();
    let file = Attachment { name: "a".into(), text: "Text".into(), is_fresh: true, ..Attachment::default() };
    harness.send("/system Be brief.").send("/attach a").attached(file);
    harness.counted(&[1]).write("//usr is?  ");
    let next = harness.sends_what_was_told();
    assert_eq!(texts(&next), ["Be brief.", "File a:\nText\n\n/usr is?", "Answer", ""]);
    harness.paste("/pasted\nlines").sends_what_was_told();
    assert_eq!(harness.send("/edit").write(" more").sends_what_was_told().messages.len(), 6);
}

#[test]
fn typing_waits_for_the_running_request_a_paste_does_not_and_then_the_chat_sleeps() {
    let mut harness = Harness::new();
    assert_eq!(harness.told().len(), 1);
    assert_eq!(harness.write("Why").told(), []);
    assert_eq!(texts(&harness.caught_up().told()[0]), ["Why"]);
    let pasted = harness.paste(&"line\n".repeat(100)).write("so?").told();
    assert_eq!((pasted.len(), pasted[0].typed_bytes), (1, 3));
    assert_eq!(harness.caught_up().told(), []);
    assert_eq!(harness.chat.wake_after(), None);
    assert_eq!(texts(&harness.ctrl('c').write("/system secret").told()[0]), [""]);
}

#[test]
fn a_server_hears_nothing_and_with_the_setting_off_the_model_only_counts() {
    let mut harness = Harness::new();
    assert!(!harness.told()[0].only_count);
    harness.send("/set read-ahead off").shows("read-ahead is off.");
    assert!(harness.effects.contains(&Effect::SaveReadAhead(false)) && harness.told()[0].only_count);
    let server = ModelInfo { server: Some("host".into()), ..ModelInfo::default() };
    harness.send("/set read-ahead on").send("/model far").input(Input::Resolved(Box::new(server))).effects.clear();
    assert_eq!(harness.finish_load().write("secret").told(), []);
}

#[test]
fn a_cut_reply_a_stopped_reply_and_browsed_versions_keep_their_cache() {
    let mut harness = Harness::new();
    let cut = harness.send("Story?").text("Once").finish(FinishReason::Length).told().pop().unwrap();
    assert_eq!((texts(&cut), cut.options.continue_last), (vec!["Story?", "Once"], true));
    assert_eq!(harness.send("/retry").text("Twice").press(KeyCode::Esc).finish(FinishReason::Cancelled).told(), []);
    assert_eq!(harness.press(KeyCode::Tab).press(KeyCode::Left).told(), []);
    assert_eq!(texts(&harness.press(KeyCode::Esc).told()[0]), ["Story?", "Once"]);
    assert_eq!(texts(&harness.caught_up().write("So").told()[0]), ["Story?", "Once", "So"]);
}

#[test]
fn the_status_line_shows_a_long_prompt_until_it_is_read() {
    let mut harness = Harness::new();
    harness.unread(1512, None).shows("context 0/8,192 · 1,512 tokens unread  ");
    harness.unread(1480, Some(10_600)).shows("1,480 tokens unread, about 11 s");
    harness.size = (40, 10);
    harness.shows("tiny · 1,480 tokens unread, about 11 s").unread(40, Some(300)).hides("unread");
    harness.unread(40, Some(9000)).shows("40 tokens unread, about 9 s").send("Hi").hides("unread");
}

#[test]
fn a_warning_shows_and_an_error_is_left_to_the_reply_and_not_met_again() {
    let mut harness = Harness::new();
    harness.read_ahead_meets(Code::KernelFallback).shows("warning kernel-fallback");
    harness.read_ahead_meets(Code::MemoryShort).input(Input::ReadAhead(Event::Finished(Outcome::Failed))).told();
    assert_eq!(harness.hides("memory-short").write("Why not?").told(), []);
    assert_eq!(harness.exchange("", "Because.").told().len(), 1);
    harness.read_ahead_meets(Code::ContextExceeded).input(Input::ReadAhead(Event::Finished(Outcome::Failed)));
    assert_eq!(harness.write("Shorter").told().len(), 1);
}

#[test]
fn only_a_long_history_that_was_read_to_its_end_is_saved() {
    let finished = |tokens| Input::ReadAhead(Event::Finished(Outcome::ReadAhead { tokens }));
    let open = || Harness::with_turns(["Why?", "Because."].map(String::from));
    let saves = |harness: &mut Harness| harness.chat.quit(0).contains(&Effect::SaveCache(0));
    assert!(saves(open().input(finished(500))));
    assert!(!saves(open().input(finished(10))));
    assert!(!saves(open().unread(1000, None).unread(500, None)));
    assert!(!saves(open().send("/edit").input(finished(500))));
    let mut harness = open();
    harness.caught_up().write("So").told();
    assert!(!saves(harness.input(finished(500))));
}

#[test]
fn a_changed_setting_costs_the_cache_only_once_it_has_stood_for_some_seconds() {
    let mut harness = Harness::with_turns(["Why?", "Because."].map(String::from));
    harness.told();
    for system in ["/system One", "/system Two"] {
        assert_eq!(harness.send(system).spares_after(0), [true]);
        assert!(harness.spared().spares_after(4000).is_empty());
    }
    assert_eq!(harness.spares_after(1000), [false]);
    assert!(harness.caught_up().spares_after(60_000).is_empty());
}

#[test]
fn an_edit_or_an_unfinished_reply_gives_up_the_cache_only_to_a_draft_that_is_being_written() {
    let mut harness = Harness::new();
    harness.send("Tell me a long story, please.").text("Once").finish(FinishReason::Length).told();
    assert_eq!(harness.caught_up().press(KeyCode::Up).spares_after(300), [true]);
    assert!(harness.spared().spares_after(60_000).is_empty());
    assert_eq!(harness.ctrl('c').write("c").spares_after(300), [true]);
    assert!(harness.spared().spares_after(60_000).is_empty());
    assert_eq!(harness.write("an you tell another").spares_after(300), [true]);
    assert_eq!(harness.spared().write(" one").spares_after(300), [false]);

    assert_eq!(harness.ctrl('c').send("/edit").spares_after(0), [true]);
    assert!(harness.spared().spares_after(60_000).is_empty());
    assert_eq!(harness.write(" Now.").spares_after(300), [false]);
}

#[test]
fn typing_is_counted_less_often_when_that_is_slow_and_only_in_pauses_with_the_setting_off() {
    let mut harness = Harness::new();
    harness.spares_after(200);
    assert!(harness.unread(9, None).caught_up().write("a").spares_after(1900).is_empty());
    assert_eq!(harness.spares_after(100).len(), 1);

    harness.ctrl('c').send("/set read-ahead off").caught_up().told();
    for _ in 0..5 {
        assert!(harness.write("a").spares_after(900).is_empty());
    }
    assert_eq!(harness.spares_after(100).len(), 1);
    assert_eq!(harness.caught_up().paste(&"line\n".repeat(100)).spares_after(300).len(), 1);
}
