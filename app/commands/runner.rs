//! The steps that commands share. Every wait here ends when the user interrupts.

use std::path::PathBuf;
use std::time::Duration;
use std::{io, process, thread};

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Event, Kernels, LoadOptions, LoadReport, Outcome};
use sconce_session::settings::{self, NO_DRAFT, Phase};
use sconce_session::{Settings, format};
use tokio::sync::mpsc::unbounded_channel;

use super::console::{Console, INTERRUPTED};
use super::{CommandError, internal};
use crate::abort::Abort;
use crate::load_options::load_options;
use crate::models::hub::{self, DownloadPlan, HubId};
use crate::models::{Catalogue, Model, Source, adapter_for, unused_on_server};
use crate::worker::{Events, RequestHandle, Worker};

/// How long an interrupted request may take to finish and report its usage.
pub const GRACE: Duration = Duration::from_secs(1);
/// How long an interrupted command may take to print its result, before the process is ended.
const LAST_GRACE: Duration = Duration::from_secs(5);
/// How long an input may stay open before the user is told that the command waits for it.
const REMINDER_DELAY: Duration = Duration::from_millis(1500);

/// What every command works with: the console, the catalogue and the worker.
pub struct Runner<'a> {
    pub console: &'a mut Console,
    pub catalogue: Catalogue,
    pub worker: Worker,
    events: Events,
    signals: Signals,
    interrupted: bool,
}

impl<'a> Runner<'a> {
    pub fn start(console: &'a mut Console, catalogue: Catalogue) -> Result<Self, CommandError> {
        let signals = Signals::listen().map_err(internal)?;
        let (worker, events) = Worker::start();
        Ok(Self { console, catalogue, worker, events, signals, interrupted: false })
    }

    /// Runs work that blocks, and shows the progress and the diagnostics that it reports.
    pub async fn blocking<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Control, &dyn Fn(Event)) -> Result<T, Abort> + Send + 'static,
    ) -> Result<T, CommandError> {
        self.blocking_with_reminder(work, None).await
    }

    /// Reads an input that may be a pipe. If that stays open, `reminder` tells the user what the command waits for.
    pub async fn read<T: Send + 'static>(
        &mut self,
        reminder: String,
        read: impl FnOnce() -> Result<T, Diagnostic> + Send + 'static,
    ) -> Result<T, CommandError> {
        self.blocking_with_reminder(|_, _| Ok(read()?), Some(reminder)).await
    }

    pub async fn blocking_with_reminder<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&Control, &dyn Fn(Event)) -> Result<T, Abort> + Send + 'static,
        mut reminder: Option<String>,
    ) -> Result<T, CommandError> {
        let (sender, mut events) = unbounded_channel();
        let control = Control::default();
        let inner = control.clone();
        let task = tokio::task::spawn_blocking(move || work(&inner, &|event| _ = sender.send(event)));
        loop {
            tokio::select! {
                biased;
                () = self.signals.next() => {
                    control.cancel();
                    return Err(CommandError::Interrupted);
                }
                event = events.recv() => match event {
                    Some(Event::Progress(progress)) => self.console.progress(progress),
                    Some(Event::Diagnostic(diagnostic)) => self.console.report(diagnostic),
                    Some(Event::Reasoning(_) | Event::Text(_) | Event::Call(_) | Event::Token(_) | Event::Unread(_) | Event::Finished(_)) => {}
                    // The work has ended and dropped its sender, and every event has been shown.
                    None => return Ok(task.await.map_err(internal)??),
                },
                () = tokio::time::sleep(REMINDER_DELAY), if reminder.is_some() => {
                    self.console.tell(&reminder.take().unwrap_or_default());
                }
            }
        }
    }

    pub async fn plan(&mut self, id: &HubId) -> Result<DownloadPlan, CommandError> {
        let id = id.clone();
        self.blocking(move |control, emit| hub::plan(&id, control, emit)).await
    }

    pub async fn download(&mut self, plan: DownloadPlan) -> Result<PathBuf, CommandError> {
        if let missing @ 1.. = plan.missing_bytes() {
            self.console.tell(&format!("Downloading {} ({}, {})", plan.id(), plan.format(), format::bytes(missing)));
        }
        self.blocking(move |control, emit| plan.download(control, emit)).await
    }

    /// Downloads the model if it is missing.
    pub async fn fetch(&mut self, model: &Model) -> Result<(), CommandError> {
        if let Some(id) = model.missing() {
            let plan = self.plan(id).await?;
            self.download(plan).await?;
        }
        Ok(())
    }

    /// Returns the folder or file of a model, downloaded if need be. A model on a server is refused, as `purpose` needs
    /// files.
    pub async fn files_of(&mut self, model: &Model, purpose: &str) -> Result<PathBuf, CommandError> {
        self.fetch(model).await?;
        let message = format!("It runs on a server, and {purpose} needs a model's own files.");
        let remote = || Diagnostic::new(Code::InputInvalid, &model.name, message, "Name a model on this machine.");
        Ok(model.path().ok_or_else(remote)?)
    }

    /// Loads a model for replies, with its draft model. `flags` win over the model's own settings.
    pub async fn load(
        &mut self,
        model: &Model,
        flags: &Settings,
        kernels: Kernels,
    ) -> Result<LoadReport, CommandError> {
        let draft = self.catalogue.draft_for(model, flags)?.and_then(|draft| draft.path());
        if let Some(warning) = unused_on_server(model, flags) {
            self.console.report(warning);
        }
        self.load_with(model, flags, kernels, |options| options.draft = draft).await
    }

    /// Loads a model to score or time it, with no drafter and a default context of at least so many `tokens`.
    pub async fn load_for(
        &mut self,
        tokens: usize,
        model: &Model,
        flags: &Settings,
        kernels: Kernels,
    ) -> Result<LoadReport, CommandError> {
        if let Some(draft) = flags.draft.as_ref().filter(|draft| *draft != NO_DRAFT) {
            let (message, hint) = ("Only replies use a draft model.", "To time it, use `sconce ask --timings`.");
            self.console.report(Diagnostic::new(Code::DraftUnused, draft, message, hint));
        }
        self.load_with(model, flags, kernels, |options| (options.min_context, options.skip_own_head) = (tokens, true))
            .await
    }

    /// Loads a model, downloaded if need be.
    async fn load_with(
        &mut self,
        model: &Model,
        flags: &Settings,
        kernels: Kernels,
        adjust: impl FnOnce(&mut LoadOptions),
    ) -> Result<LoadReport, CommandError> {
        let adapter = adapter_for(model, flags)?;
        if matches!(model.source, Source::Server(_)) {
            // A draft model has a warning of its own, and an adapter was refused.
            self.report_loading_flags(&Settings { draft: None, lora: None, ..flags.clone() }, kernels);
        }
        self.fetch(model).await?;
        let mut options = load_options(&flags.or(&model.settings()), kernels);
        options.adapter = adapter.map(|adapter| adapter.path);
        adjust(&mut options);
        let handle = self.worker.load(model, options);
        match self.outcome(&handle).await? {
            Outcome::Loaded(report) => Ok(*report),
            other => Err(CommandError::from(other)),
        }
    }

    fn report_loading_flags(&mut self, flags: &Settings, kernels: Kernels) {
        let loading = settings::all().filter(|setting| setting.phase == Phase::Load && setting.show(flags).is_some());
        let mut given: Vec<_> = loading.map(|setting| setting.name).collect();
        if kernels != Kernels::default() {
            given.push("kernels");
        }
        if !given.is_empty() {
            let (message, hint) = ("The server decides how its model runs.", "Set it where the server is started.");
            self.console.report(Diagnostic::new(Code::SettingIgnored, given.join(", "), message, hint));
        }
    }

    pub async fn outcome(&mut self, handle: &RequestHandle) -> Result<Outcome, CommandError> {
        loop {
            if let Event::Finished(outcome) = self.next(handle).await? {
                return self.unless_interrupted().map(|()| outcome);
            }
        }
    }

    /// Waits for the request's next event. Progress and diagnostics are shown instead of returned, and an interruption
    /// cancels the request.
    pub async fn next(&mut self, handle: &RequestHandle) -> Result<Event, CommandError> {
        loop {
            tokio::select! {
                biased;
                () = self.signals.next(), if !self.interrupted => {
                    self.interrupted = true;
                    handle.control.cancel();
                }
                event = self.events.recv() => match event.ok_or_else(|| internal("the engine's task ended"))? {
                    (id, _) if id != handle.id => {}
                    (_, Event::Progress(progress)) => self.console.progress(progress),
                    (_, Event::Diagnostic(diagnostic)) => self.console.report(diagnostic),
                    (_, event) => return Ok(event),
                },
                () = tokio::time::sleep(GRACE), if self.interrupted => return Err(CommandError::Interrupted),
            }
        }
    }

    /// Waits for `work`, unless the user interrupts or has done so.
    pub async fn until_interrupted<T>(&mut self, work: impl Future<Output = T>) -> Result<T, CommandError> {
        self.unless_interrupted()?;
        tokio::select! {
            biased;
            () = self.signals.next() => {
                self.interrupted = true;
                Err(CommandError::Interrupted)
            }
            done = work => Ok(done),
        }
    }

    pub fn unless_interrupted(&self) -> Result<(), CommandError> {
        if self.interrupted { Err(CommandError::Interrupted) } else { Ok(()) }
    }
}

/// Converts an outcome that is not the result that was asked for.
impl From<Outcome> for CommandError {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Failed => Self::Failed,
            Outcome::Cancelled => Self::Interrupted,
            other => internal(format!("the engine answered {other:?}")),
        }
    }
}

/// Starts a thread that ends the process some time after an interruption, because a write to a pipe that nobody reads
/// cannot be interrupted.
pub fn end_if_stuck() -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = runtime.block_on(async { Signals::listen() })?;
    let watch = move || {
        runtime.block_on(signals.next());
        thread::sleep(LAST_GRACE);
        process::exit(INTERRUPTED.into());
    };
    thread::Builder::new().spawn::<_, ()>(watch).map(drop)
}

/// The signals that interrupt a command: SIGINT and SIGTERM.
#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn listen() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn listen() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
