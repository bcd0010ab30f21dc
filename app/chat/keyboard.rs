//! Reads the terminal on a thread of its own, a burst at a time.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::terminal::supports_keyboard_enhancement;
use sconce_session::MESSAGE_LIMIT;
use sconce_ui::Input;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::answers::{Answer, Answers};

/// Events that come closer together than this were pasted, not typed.
const BURST_GAP: Duration = Duration::from_millis(2);
/// A burst of more events is a paste even without a line break, and ends only at a gap of [`FLOOD_GAP`].
const LONGEST_TYPED: usize = 20_000;
const FLOOD_GAP: Duration = Duration::from_millis(100);

type Burst = io::Result<Vec<Heard>>;

pub enum Heard {
    Input(Input),
    /// The name that the terminal gives itself.
    TerminalName(String),
}

/// The source of key events. After each burst its thread waits for [`Self::go_on`], so that it never takes keys from an
/// editor that the burst opened.
pub struct Keyboard {
    bursts: UnboundedReceiver<Burst>,
    go_on: mpsc::Sender<()>,
    is_waiting: bool,
}

impl Keyboard {
    pub fn start() -> Self {
        let ((sender, bursts), (go_on, permits)) = (unbounded_channel(), mpsc::channel());
        #[cfg(unix)]
        watch_for_hangup(sender.downgrade());
        thread::spawn(move || read_bursts(&sender, &permits));
        Self { bursts, go_on, is_waiting: false }
    }

    pub async fn next(&mut self) -> Burst {
        let burst = self.bursts.recv().await;
        self.is_waiting = true;
        burst.unwrap_or_else(|| Err(io::Error::other("its keys could not be read")))
    }

    pub fn go_on(&mut self) {
        if std::mem::take(&mut self.is_waiting) {
            let _ = self.go_on.send(());
        }
    }
}

fn read_bursts(sender: &UnboundedSender<Burst>, permits: &mpsc::Receiver<()>) {
    let mut answers = Answers::default();
    loop {
        let burst = read_burst().map(|events| {
            let (keys, answers) = answers.take_from(events);
            let mut heard: Vec<Heard> = join_pastes(keys).into_iter().map(Input::Terminal).map(Heard::Input).collect();
            for answer in answers {
                match answer {
                    Answer::Name(name) => heard.push(Heard::TerminalName(name)),
                    Answer::Background { light } => {
                        heard.push(Heard::Input(Input::Background { light }));
                        // Only now is the terminal known to answer: a silent one would hold the keys up for seconds.
                        if supports_keyboard_enhancement().unwrap_or(false) {
                            heard.push(Heard::Input(Input::ShiftEnterWorks));
                        }
                    }
                }
            }
            heard
        });
        if sender.send(burst).is_err() || permits.recv().is_err() {
            return;
        }
    }
}

fn read_burst() -> io::Result<Vec<Event>> {
    let mut events = vec![event::read()?];
    // The mouse reports for as long as it moves.
    while !matches!(events.last(), Some(Event::Mouse(_))) && event::poll(BURST_GAP)? {
        events.push(event::read()?);
        if events.len() > LONGEST_TYPED {
            return Ok(vec![Event::Paste(read_flood(&events)?)]);
        }
    }
    events.retain(|event| !is_release(event));
    Ok(events)
}

/// Reads the rest of a long paste that came without brackets. It keeps just enough of one over the limit to show that.
fn read_flood(start: &[Event]) -> io::Result<String> {
    let mut text = String::new();
    let mut add = |event: &Event| match event {
        _ if text.len() > MESSAGE_LIMIT || is_release(event) => {}
        Event::Paste(pasted) => text += pasted,
        key => text.extend(pasted_char(key)),
    };
    start.iter().for_each(&mut add);
    while event::poll(FLOOD_GAP)? {
        add(&event::read()?);
    }
    Ok(text)
}

fn is_release(event: &Event) -> bool {
    matches!(event, Event::Key(key) if key.kind == KeyEventKind::Release)
}

/// Reports a terminal that has closed. crossterm spins on one, and no signal comes unless it was the controlling
/// terminal.
#[cfg(unix)]
fn watch_for_hangup(sender: tokio::sync::mpsc::WeakUnboundedSender<Burst>) {
    thread::spawn(move || {
        let mut input = libc::pollfd { fd: libc::STDIN_FILENO, events: 0, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`, which outlives the call.
        while unsafe { libc::poll(&mut input, 1, -1) } < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
        if let Some(sender) = sender.upgrade().filter(|_| input.revents & libc::POLLHUP != 0) {
            let _ = sender.send(Err(io::Error::other("it was closed")));
        }
    });
}

/// The character of a key that a paste could have made.
pub(super) fn pasted_char(event: &Event) -> Option<char> {
    let Event::Key(key) = event else { return None };
    match (key.code, key.modifiers.difference(KeyModifiers::SHIFT)) {
        (KeyCode::Char(c), KeyModifiers::NONE) => Some(c),
        (KeyCode::Char('j'), KeyModifiers::CONTROL) => Some('\n'),
        (KeyCode::Enter, _) if key.modifiers.is_empty() => Some('\r'),
        (KeyCode::Tab, KeyModifiers::NONE) => Some('\t'),
        _ => None,
    }
}

/// Joins each run of keys with a line break inside it into a paste, for terminals without bracketed paste.
fn join_pastes(events: Vec<Event>) -> Vec<Event> {
    let runs = events.chunk_by(|a, b| pasted_char(a).is_some() && pasted_char(b).is_some());
    let joined = runs.flat_map(|run| {
        let text: String = run.iter().filter_map(pasted_char).collect();
        let is_paste = text.trim_end_matches(['\r', '\n']).contains(['\r', '\n']) || text.ends_with("\r\n");
        if is_paste { vec![Event::Paste(text)] } else { run.to_vec() }
    });
    joined.collect()
}
