//! The chat as a person sees it, with the test in the place of the model and the world.

mod attaching;
mod composer;
mod long;
mod pages;
mod read_ahead;
mod reading;
mod settings;
mod tools;
mod work;

use std::time::Duration;

use crossterm::event::{
    Event as TerminalEvent, KeyCode, KeyEvent, KeyModifiers, MouseButton, MouseEvent, MouseEventKind,
};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use sconce_protocol::{
    BrokenCall, CallEvent, Device, Event, FinishReason, LoadReport, Message, Outcome, Picture, ReplyOptions, Request,
    Role, Usage,
};
use sconce_session::{
    AttachedPicture, Attachment, Gathered, Header, HistoryEvent, ReplyMetadata, SavedConversation, Schema, Turn,
};
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use crate::{Chat, Effect, Input, Opening, PictureSource, Placement, Startup, Time};

struct Harness {
    chat: Chat,
    now: Time,
    size: (u16, u16),
    effects: Vec<Effect>,
}

impl Harness {
    fn open(opening: Opening) -> Self {
        Self::start(Startup { opening, first_id: 1 << 40, read_ahead: true, thumbnails: true, ..Startup::default() })
    }

    fn start(mut startup: Startup) -> Self {
        startup.themes.add("dark", "dark.toml", "accent = \"yellow\"");
        startup.themes.add("light", "light.toml", "accent = \"blue\"");
        let now = Duration::from_secs(1_800_000_000);
        let (chat, effects) = Chat::start(startup, now);
        Self { chat, now, size: (80, 24), effects }
    }

    /// Opens a chat with a model loaded.
    fn new() -> Self {
        let mut harness = Self::open(Opening::Model("tiny".into()));
        harness.finish_load();
        harness
    }

    /// Opens a saved conversation of these messages and replies.
    fn with_turns(texts: impl IntoIterator<Item = String>) -> Self {
        let turn = |(id, text): (i64, String)| {
            let metadata = ReplyMetadata { finish_reason: Some(FinishReason::Stop), ..ReplyMetadata::default() };
            let reply = (id % 2 == 0).then_some(metadata);
            let message = Message::new(if reply.is_some() { Role::Assistant } else { Role::User }, text);
            Turn { reply, ..Turn::new(id, (id > 1).then_some(id - 1), message) }
        };
        let header = Header { model: Some("tiny".into()), ..Header::default() };
        let saved = SavedConversation { header, turns: (1..).zip(texts).map(turn).collect() };
        let mut harness = Self::open(Opening::Conversation { saved: Box::new(saved), model: None });
        harness.finish_load();
        harness
    }

    fn input(&mut self, input: impl Into<Input>) -> &mut Self {
        self.effects.extend(self.chat.update(input.into(), self.now));
        self
    }

    fn key(&mut self, code: KeyCode, modifiers: KeyModifiers) -> &mut Self {
        self.input(Input::Terminal(TerminalEvent::Key(KeyEvent::new(code, modifiers))))
    }

    /// Presses a key after drawing a frame, as the program would.
    fn press(&mut self, code: KeyCode) -> &mut Self {
        self.buffer();
        self.key(code, KeyModifiers::NONE)
    }

    fn ctrl(&mut self, letter: char) -> &mut Self {
        self.key(KeyCode::Char(letter), KeyModifiers::CONTROL)
    }

    fn write(&mut self, text: &str) -> &mut Self {
        text.chars().fold(self, |harness, c| harness.key(KeyCode::Char(c), KeyModifiers::NONE))
    }

    fn paste(&mut self, text: &str) -> &mut Self {
        self.input(Input::Terminal(TerminalEvent::Paste(text.to_owned())))
    }

    fn send(&mut self, text: &str) -> &mut Self {
        self.write(text).press(KeyCode::Enter)
    }

    fn mouse(&mut self, kind: MouseEventKind, (column, row): (u16, u16)) -> &mut Self {
        let event = MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE };
        self.input(Input::Terminal(TerminalEvent::Mouse(event)))
    }

    fn drag(&mut self, from: (u16, u16), to: (u16, u16)) -> &mut Self {
        self.mouse(MouseEventKind::Down(MouseButton::Left), from);
        self.mouse(MouseEventKind::Drag(MouseButton::Left), to).mouse(MouseEventKind::Up(MouseButton::Left), to)
    }

    fn event(&mut self, event: Event) -> &mut Self {
        self.input(Input::Work(event))
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.event(Event::Text(text.to_owned()))
    }

    fn attached(&mut self, file: Attachment) -> &mut Self {
        self.input(Input::Attached(Ok(Gathered { files: vec![file], ..Gathered::default() })))
    }

    fn counted(&mut self, tokens: &[usize]) -> &mut Self {
        self.event(Event::Finished(Outcome::CountedEach { tokens: tokens.to_vec() }))
    }

    fn finish_load(&mut self) -> &mut Self {
        let mut report = LoadReport::default();
        (report.architecture, report.layers, report.format) = ("llama".into(), 30, "bf16".into());
        (report.device, report.threads, report.context, report.load_ms) = (Device::Cpu, 8, 8192, 900);
        (report.memory.weights_bytes, report.memory.cache_bytes) = (1_900_000_000, 600_000_000);
        (report.reasons, report.reasons_by_default) = (true, true);
        self.event(Event::Finished(Outcome::Loaded(Box::new(report))))
    }

    fn finish(&mut self, finish_reason: FinishReason) -> &mut Self {
        let mut usage = Usage::default();
        (usage.prompt_tokens, usage.completion_tokens, usage.reasoning_tokens) = (262, 281, 214);
        (usage.prompt_time, usage.generation_time) = (Duration::from_millis(2100), Duration::from_secs(16));
        usage.reasoning_time = Duration::from_secs(12);
        self.event(Event::Finished(Outcome::Replied { finish_reason, usage }))
    }

    fn exchange(&mut self, message: &str, answer: &str) -> &mut Self {
        self.send(message).text(answer).finish(FinishReason::Stop)
    }

    fn buffer(&mut self) -> Buffer {
        let mut terminal = Terminal::new(TestBackend::new(self.size.0, self.size.1)).unwrap();
        let mut placements = Vec::new();
        let buffer = terminal.draw(|frame| placements = self.chat.draw(frame)).unwrap().buffer.clone();
        // A picture lies on blank cells of the screen, and has all the rows that it is asked for.
        for Placement { thumbnail, area, first_row } in placements {
            assert!(area.positions().all(|position| buffer[position].symbol() == " "));
            assert!(first_row + area.height <= thumbnail.size.height);
        }
        buffer
    }

    fn lines(&mut self) -> Vec<String> {
        let buffer = self.buffer();
        let line = |y| {
            let mut text = String::new();
            while text.width() < usize::from(buffer.area.width) {
                text.push_str(buffer[(text.width() as u16, y)].symbol());
            }
            text.trim_end().to_owned()
        };
        (0..buffer.area.height).map(line).collect()
    }

    fn screen(&mut self) -> String {
        self.lines().join("\n")
    }

    /// The column and row where `text` starts.
    #[track_caller]
    fn locate(&mut self, text: &str) -> (u16, u16) {
        let lines = self.lines();
        let found = (0..).zip(&lines).find_map(|(y, line)| Some((line[..line.find(text)?].width() as u16, y)));
        found.unwrap_or_else(|| panic!("no {text:?} in\n{}", lines.join("\n")))
    }

    #[track_caller]
    fn shows(&mut self, text: &str) -> &mut Self {
        let screen = self.screen();
        assert!(screen.contains(text), "no {text:?} in\n{screen}");
        self
    }

    #[track_caller]
    fn hides(&mut self, text: &str) -> &mut Self {
        let screen = self.screen();
        assert!(!screen.contains(text), "{text:?} in\n{screen}");
        self
    }

    #[track_caller]
    fn has_draft(&mut self, text: &str) -> &mut Self {
        assert_eq!(self.chat.composer.text(), text);
        self
    }

    #[track_caller]
    fn did(&mut self, effect: Effect) -> &mut Self {
        assert!(self.effects.contains(&effect), "no {effect:?} in {:#?}", self.effects);
        self.effects.clear();
        self
    }

    /// The texts and options of each reply that was asked for.
    fn requests(&self) -> Vec<(Vec<&str>, &ReplyOptions)> {
        let requests = self.effects.iter().filter_map(|effect| match effect {
            Effect::Request(Request::Reply { messages, options }) => {
                Some((messages.iter().map(|message| message.content.as_str()).collect(), options))
            }
            _ => None,
        });
        requests.collect()
    }

    fn last_request(&self) -> Vec<&str> {
        self.requests().pop().expect("a reply was asked for").0
    }
}

#[test]
fn the_main_screen() {
    let mut harness = Harness::new();
    harness.send("How do I read a file line by line?").event(Event::Reasoning("The user wants lines.".into()));
    harness.text("Use a `BufReader`:\n\n```rust\nfor line in reader.lines() {}\n```\n- Each item is a **Result**.");
    harness.finish(FinishReason::Stop).size = (72, 22);
    let expected = "\
● Loaded tiny in 0.9 s · llama, 30 layers · bf16
  cpu, 8 threads · weights 1.9 GB + cache 600 MB · context 8,192

› How do I read a file line by line?

▸ Thought for 12 s · 214 tokens                                   Ctrl+O

  Use a BufReader:

  ╭ rust                                                   /copy code 1
  │ for line in reader.lines() {}
  ╰

  • Each item is a Result.
  17.5 tok/s



────────────────────────────────────────────────────────────────────────
› Send a message, or / for commands, @ for files, ! for the shell
────────────────────────────────────────────────────────────────────────
tiny · cpu · think on · context 543/8,192                         ? help";
    assert_eq!(harness.screen(), expected);
    assert_eq!(harness.chat.wake_after(), None);
}

/// Tries any key, paste, click or size at any moment, with a model that answers anything.
#[test]
fn nothing_panics() {
    use KeyCode::*;
    let keys = [Enter, Enter, Esc, Tab, Up, Down, Left, Right, Backspace, Delete, Home, End, PageUp, PageDown];
    let lines = [
        "hi",
        "/retry",
        "/edit",
        "/continue",
        "/new",
        "/model",
        "/model x",
        "/resume",
        "/theme",
        "/find e",
        "/tokens",
        "/why",
        "/help",
        "/set",
        "/set context 9",
        "/delete",
        "/copy code",
        "/diagnostics",
        "/attach a",
        "/attachments",
        "/code",
        "/compare",
        "/compact",
        "/compact undo",
        "/undo",
        "/redo",
        "/fork",
        "/pin",
        "/tools",
        "/schema",
        "/schema a",
        "/retry x",
        "@a",
        "!a",
        "v",
        "y",
        "e",
    ];
    let pieces = [
        "word ",
        "\n",
        "\n\n",
        "```",
        "rust\n",
        "- ",
        "1. ",
        "> ",
        "| a | 漢 |\n|-|-:|\n",
        "**",
        "`",
        "끝👍🏽",
        "\u{301}",
        "\t",
        "\x1b[31m",
        "\r\n",
        "# ",
        "[a](b)",
        "&amp;",
        "    ",
        "<b>",
        "---\n",
        "⚠️ ",
        "\0",
        "/",
    ];
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut harness = if seed % 2 == 0 { Harness::new() } else { Harness::with_tool() };
        for _ in 0..250 {
            let text: String = (0..random.usize(1..30)).map(|_| random.choice(pieces).unwrap()).collect();
            let mut point = || (random.u16(0..90), random.u16(0..30));
            let (from, to) = (point(), point());
            match random.u8(0..16) {
                0..3 => harness.press(random.choice(keys).unwrap()),
                3 => {
                    let others =
                        [BackTab, Insert, F(random.u8(1..13)), Char(random.char(..)), Char(random.char(' '..='~'))];
                    let code = *random.choice(&[&keys[..], &others, &others].concat()).unwrap();
                    harness.key(code, KeyModifiers::from_bits_truncate(random.u8(..8)))
                }
                4 => harness.ctrl(random.choice("abcefhjkortuwy7".chars().collect::<Vec<_>>()).unwrap()),
                5..8 => harness.ctrl('u').send(random.choice(lines).unwrap()),
                8 => harness.paste(&text),
                9 if seed % 2 == 1 => match random.u8(..5) {
                    0 => harness.event(Event::Call(CallEvent::Text(text))),
                    1 => harness.event(Event::Call(CallEvent::Broken(BrokenCall::new(&text, &text)))),
                    2 => harness.input(Input::Schema("a".into(), Ok(Schema { json: json!([text]), name: text }))),
                    3 => harness.call(json!({&text: text, "list": [text]})),
                    _ => harness.call(json!({})).pause(600).press(Tab).press(Enter).returns(&text),
                },
                9 | 10 => harness.text(&text).event(Event::Token(Default::default())),
                11 => harness.event(Event::Reasoning(text)),
                12 if random.u8(..4) == 0 => harness.event(Event::Finished(Outcome::Overflowed)),
                12 => harness.finish(FinishReason::Length),
                13 if random.bool() => {
                    let (width, height) = (random.u32(1..5000), 1 << random.u32(..13));
                    let picture = AttachedPicture::new(Picture::new(text.as_bytes()), "PNG".into(), width, height);
                    let files = vec![Attachment { picture: Some(picture), ..Attachment::default() }];
                    let gathered = Ok(Gathered { files, ..Gathered::default() });
                    harness.ctrl('v').input(Input::PicturesRead(PictureSource::Clipboard, gathered))
                }
                13 if random.bool() => harness.input(Input::SeeingModel(Some(text))),
                13 if random.bool() => harness.attached(Attachment { text, ..Attachment::default() }),
                13 if random.bool() => harness.finish_load(),
                13 => harness.event(Event::Finished(Outcome::Failed)),
                14 => harness.drag(from, to),
                _ => {
                    let sizes = [(from.0 % 4, from.1 % 4), from, (40 + from.0, 10 + from.1), (300, from.1 % 8)];
                    harness.size = random.choice(sizes).unwrap();
                    &mut harness
                }
            };
            assert!(
                !harness.buffer().content.iter().any(|cell| cell.symbol().contains(char::is_control)),
                "seed {seed}"
            );
        }
    }
}
