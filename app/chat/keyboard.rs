//! Reads the terminal on a thread of its own, a burst at a time.

use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use crossterm::terminal::supports_keyboard_enhancement;
use sconce_ui::Input;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Events closer together than this were not typed.
const BURST_GAP: Duration = Duration::from_millis(2);
const BACKGROUND_REPLY: &str = "11;rgb";

type Burst = io::Result<Vec<Input>>;

/// After each burst the thread waits for [`Self::go_on`], so it never takes keys from an editor that the burst opened.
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
    let mut background = BackgroundReply::default();
    loop {
        let burst = read_burst().map(|events| {
            let (keys, light) = background.take_from(events);
            let mut inputs: Vec<Input> = join_pastes(keys).into_iter().map(Input::Terminal).collect();
            if let Some(light) = light {
                inputs.push(Input::Background { light });
                // Only now is the terminal known to answer: a silent one would hold the keys up for seconds.
                inputs.extend(supports_keyboard_enhancement().unwrap_or(false).then_some(Input::ShiftEnterWorks));
            }
            inputs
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
    }
    events.retain(|event| !matches!(event, Event::Key(key) if key.kind == KeyEventKind::Release));
    Ok(events)
}

/// crossterm spins on a terminal that has closed, and no signal comes unless it was the controlling one.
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
fn pasted_char(event: &Event) -> Option<char> {
    let Event::Key(key) = event else { return None };
    match (key.code, key.modifiers.difference(KeyModifiers::SHIFT)) {
        (KeyCode::Char(c), KeyModifiers::NONE) => Some(c),
        (KeyCode::Char('j'), KeyModifiers::CONTROL) => Some('\n'),
        (KeyCode::Enter, _) if key.modifiers.is_empty() => Some('\r'),
        (KeyCode::Tab, KeyModifiers::NONE) => Some('\t'),
        _ => None,
    }
}

/// Without bracketed paste, a run of text with a line break inside it is a paste.
fn join_pastes(events: Vec<Event>) -> Vec<Event> {
    let runs = events.chunk_by(|a, b| pasted_char(a).is_some() && pasted_char(b).is_some());
    let joined = runs.flat_map(|run| {
        let text: String = run.iter().filter_map(pasted_char).collect();
        let is_paste = text.trim_end_matches(['\r', '\n']).contains(['\r', '\n']) || text.ends_with("\r\n");
        if is_paste { vec![Event::Paste(text)] } else { run.to_vec() }
    });
    joined.collect()
}

/// Picks the terminal's answer about its background out of the keys. crossterm reads `ESC ] 11;rgb:…  ESC \` as Alt+],
/// letters and Alt+\.
#[derive(Default)]
struct BackgroundReply {
    /// The keys since Alt+].
    held: Option<Vec<Event>>,
}

impl BackgroundReply {
    /// The keys that are left, and whether the background is light if the answer was among them.
    fn take_from(&mut self, events: Vec<Event>) -> (Vec<Event>, Option<bool>) {
        let is = |event: &Event, c, modifiers| *event == Event::Key(KeyEvent::new(KeyCode::Char(c), modifiers));
        let (mut keys, mut light) = (Vec::new(), None);
        for event in events {
            let Some(mut held) = self.held.take() else {
                if is(&event, ']', KeyModifiers::ALT) {
                    self.held = Some(Vec::new())
                } else {
                    keys.push(event)
                }
                continue;
            };
            let text: String = held.iter().chain([&event]).filter_map(pasted_char).collect();
            let fits = text.starts_with(BACKGROUND_REPLY) || BACKGROUND_REPLY.starts_with(&text);
            if is(&event, '\\', KeyModifiers::ALT) || is(&event, 'g', KeyModifiers::CONTROL) {
                light = is_light(&text);
            } else if fits && pasted_char(&event).is_some() {
                held.push(event);
                self.held = Some(held);
            } else {
                keys.extend(held.into_iter().chain([event]));
            }
        }
        (keys, light)
    }
}

/// Of `11;rgb:RRRR/GGGG/BBBB`, where each part has one to four digits.
fn is_light(reply: &str) -> Option<bool> {
    let share = |hex: &str| Some(f64::from(u16::from_str_radix(hex, 16).ok()?) / (16_f64.powi(hex.len() as i32) - 1.0));
    let mut parts = reply.split_once(':')?.1.split('/').map(share);
    let luma: f64 = [0.299, 0.587, 0.114].into_iter().map(|weight| Some(weight * parts.next()??)).sum::<Option<_>>()?;
    Some(luma > 0.5)
}
