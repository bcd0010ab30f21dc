//! The chat's event loop. It feeds `sconce_ui` its inputs, executes its effects and shows its frames.

mod answers;
mod clipboard;
mod clipboard_picture;
mod effects;
mod external_editor;
mod keyboard;
mod redraw;
mod signals;
mod startup;
mod terminal;
mod thumbnails;
mod tools;
mod work;

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use sconce_protocol::LoadOptions;
use sconce_ui::{Chat, Effect, Input, Opening, Time};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until, timeout};

use self::keyboard::{Heard, Keyboard};
use self::signals::{Signal, Signals};
pub use self::terminal::Screen;
use self::thumbnails::{Choice, Thumbnails};
use self::tools::Tools;
use self::work::{Caches, Work};
use crate::attach::FileIndex;
use crate::config::Config;
use crate::history::{Resume, Storage, code};
use crate::models::Catalogue;

/// The least time between two frames, which leaves the processor to the model. A key is drawn at once.
const FRAME: Duration = Duration::from_millis(33);
/// The longest that a frame waits for the disk before it shows a message as sent. A key ends the wait at once.
const DISK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a chat that is continued in the background waits for a signal to leave, before it stops again.
const BACKGROUND_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Options {
    pub model: Option<String>,
    /// The conversation to reopen.
    pub resume: Option<Resume>,
    /// The persona that the command line names, which may be `off`.
    pub persona: Option<String>,
    /// The draft model of the first model, as it was named.
    pub draft: Option<String>,
    /// The adapter of the first model, as it was named.
    pub lora: Option<String>,
    pub load: LoadOptions,
}

pub fn run(options: Options) -> ExitCode {
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        print_error("the chat needs a terminal. For pipes and scripts, use `sconce ask`.");
        return ExitCode::from(2);
    }
    if std::env::var_os("TERM").is_some_and(|term| term == "dumb") {
        print_error("the chat needs a terminal that can place its cursor, and TERM is dumb. Use `sconce ask`.");
        return ExitCode::from(2);
    }
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
        let outcome = runtime.block_on(async { EventLoop::open(options)?.run().await });
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        print_error(&format!("the terminal failed: {error}"));
        1
    }))
}

/// Prints a message on standard error. Unlike `eprintln!`, it does not panic when the terminal is gone.
fn print_error(text: &str) {
    let text = text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), " ");
    let _ = writeln!(io::stderr(), "sconce: {text}");
}

fn now() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

struct EventLoop {
    chat: Chat,
    /// The effects that have not been executed yet.
    effects: VecDeque<Effect>,
    screen: Screen,
    keyboard: Keyboard,
    signals: Signals,
    work: Work,
    tools: Tools,
    storage: Storage,
    file_index: FileIndex,
    /// While this is set, the next frame waits for the journal's answer, at most until the given time.
    held_frame: Option<(oneshot::Receiver<bool>, Instant)>,
    wants_suspension: bool,
    exit_status: Option<u8>,
}

impl EventLoop {
    fn open(options: Options) -> io::Result<Self> {
        let signals = Signals::listen()?;
        let (config, config_mistakes) = Config::load();
        let (catalogue, catalogue_mistakes) = Catalogue::load();
        let (storage, past, unsent) = Storage::start(options.resume, config.cache_limit_bytes)?;
        let thumbnails = Choice::from_env();
        let choice = thumbnails.clone().unwrap_or_default();
        let mut startup = startup::gather(&options, &config, &catalogue, past, unsent, choice);
        startup
            .diagnostics
            .extend(config_mistakes.into_iter().chain(catalogue_mistakes.clone()).chain(thumbnails.err()));

        let mut screen = Screen::open(config.mouse)?;
        screen.thumbnails = Thumbnails::new(choice, startup.color_depth, startup.light_terminal);
        let finds_nothing = options.resume.is_some() && !matches!(startup.opening, Opening::Conversation { .. });
        let (mut chat, mut effects) = Chat::start(startup, now());
        if finds_nothing {
            effects.extend(chat.update(Input::Note("There is no conversation to continue.".to_owned()), now()));
        }
        let caches = Caches { limit_bytes: config.cache_limit_bytes, trim: Box::new(storage.cache_trimmer()) };
        let work = Work::start(catalogue_mistakes, options.load.kernels, caches);
        Ok(Self {
            chat,
            effects: effects.into(),
            screen,
            keyboard: Keyboard::start(),
            signals,
            work,
            tools: Tools::start(),
            storage,
            file_index: FileIndex::default(),
            held_frame: None,
            wants_suspension: false,
            exit_status: None,
        })
    }

    async fn run(mut self) -> io::Result<u8> {
        let outcome = self.run_until_exit().await;
        if outcome.is_err() {
            self.quit(1);
            while self.execute_effects().is_err() {}
        }
        drop(self.screen);
        if let Some(cause) = self.signals.cause() {
            print_error(&cause);
        }
        // No signal cuts the last save short, since a closing terminal often sends two.
        let unsaved = self.storage.finish().await;
        unsaved.iter().for_each(|problem| print_error(problem));
        if let Some(id) = self.chat.saved_conversation().filter(|_| unsaved.is_empty()) {
            let _ = writeln!(io::stderr(), "To resume this conversation: sconce --resume {}", code::short(id));
        }
        self.tools.toolbox.close().await;
        tokio::select! {
            notes = self.work.finish() => notes.iter().for_each(|note| print_error(&note.message)),
            _ = self.signals.interrupted() => {}
        }
        self.storage.close().await;
        outcome.map(|status| if unsaved.is_empty() { status } else { 1 })
    }

    async fn run_until_exit(&mut self) -> io::Result<u8> {
        let mut next_frame = Instant::now();
        loop {
            self.execute_effects()?;
            if let Some(status) = self.exit_status {
                return Ok(status);
            }
            if std::mem::take(&mut self.wants_suspension) {
                self.suspend().await?;
                continue;
            }
            self.keyboard.go_on();
            let frame_time = self.held_frame.as_ref().map_or(next_frame, |(_, until)| *until);
            let is_due = frame_time <= Instant::now();
            if is_due {
                self.held_frame = None;
                self.screen.draw(&mut self.chat)?;
                next_frame = Instant::now() + FRAME;
                if let Some(job) = self.chat.take_highlighting() {
                    self.work.in_background(|| Input::Highlighted(job.run()));
                }
            }
            let wake = if is_due { self.chat.wake_after().map(|wait| Instant::now() + wait) } else { Some(frame_time) };
            tokio::select! {
                biased;
                signal = self.signals.next() => {
                    match signal {
                        Signal::Leave(status) => self.quit(status),
                        Signal::Suspend => self.effects.push_back(Effect::Suspend),
                        Signal::Continued => self.screen.enter()?,
                    }
                    next_frame = Instant::now();
                }
                burst = self.keyboard.next() => {
                    self.held_frame = None;
                    for heard in burst? {
                        self.hear(heard);
                        self.execute_effects()?;
                    }
                    next_frame = Instant::now();
                }
                Some(_) = async { Some((&mut self.held_frame.as_mut()?.0).await) } => self.held_frame = None,
                event = self.storage.next() => self.update(event.into()),
                input = self.tools.next() => self.update(input),
                input = self.work.next() => self.update(input),
                () = self.screen.thumbnails.rendered() => {}
                () = sleep_until(wake.unwrap_or(next_frame)), if wake.is_some() => self.update(Input::Tick),
            }
        }
    }

    /// Stops the process until it is in the foreground again. The shell also continues a job after `bg` and `kill`, and
    /// then keeps the terminal for itself.
    async fn suspend(&mut self) -> io::Result<()> {
        let _ = timeout(DISK_TIMEOUT, self.storage.sync()).await;
        self.screen.leave();
        loop {
            signals::suspend();
            if signals::is_in_background()
                && let Ok(status) = timeout(BACKGROUND_TIMEOUT, self.signals.interrupted()).await
            {
                self.quit(status);
                return Ok(());
            }
            if !signals::is_in_background() {
                return self.screen.enter();
            }
        }
    }

    fn hear(&mut self, heard: Heard) {
        match heard {
            Heard::TerminalName(name) => self.screen.thumbnails.set_terminal(&name),
            Heard::Input(input) => {
                if let Input::Background { light } = input {
                    self.screen.thumbnails.set_background(light);
                }
                self.update(input);
            }
        }
    }

    fn update(&mut self, input: Input) {
        if self.exit_status.is_none() {
            self.effects.extend(self.chat.update(input, now()));
        }
    }

    fn hold_frame(&mut self) {
        let until = self.held_frame.take().map_or(Instant::now() + DISK_TIMEOUT, |(_, until)| until);
        self.held_frame = Some((self.storage.sync(), until));
    }

    fn quit(&mut self, status: u8) {
        self.effects.extend(self.chat.quit(status));
    }
}
