//! The chat's background work: the model's requests, and tasks on other threads. The results come back as inputs.

mod listing;
mod loading;
mod quantizing;
mod results;
mod serving;

use std::path::PathBuf;
use std::time::Duration;

use sconce_engine::Control;
use sconce_protocol::{Diagnostic, Event, Kernels, Outcome, Picture, PictureDetail, Request, Tool, UnsentMessage};
use sconce_session::{Digest, Id, Settings};
use sconce_ui::Input;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

use self::results::{ResultSender, TaskResult};
use crate::models::{self, Catalogue, Model, Recorder};
use crate::serve::Server;
use crate::worker::{Events, RequestHandle, RequestId, Worker};
use crate::{hints, history, memory};

/// How long leaving waits for a cancelled task, which may be stuck on a slow disk.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);

/// How the saved KV caches are kept within their limit.
pub struct Caches {
    pub limit_bytes: u64,
    pub trim: Box<dyn Fn()>,
}

pub struct Work {
    /// The mistakes in `models.toml` that the chat has been told of.
    known_mistakes: Vec<Diagnostic>,
    kernels: Kernels,
    caches: Caches,
    worker: Worker,
    events: Events,
    sender: UnboundedSender<TaskResult>,
    arrivals: UnboundedReceiver<TaskResult>,
    /// The control of the one load or request that the chat waits for.
    control: Control,
    /// The last task that was started with that control.
    task: Option<JoinHandle<()>>,
    faults_at_start: Option<u64>,
    /// The running requests that save or restore a KV cache. The chat hears only their diagnostics.
    cache_requests: Vec<RequestId>,
    /// The unfinished requests that read ahead, oldest first. All but the last have been cancelled.
    reading_ahead: Vec<RequestHandle>,
    /// The running requests that measure a picture, each with that picture.
    measuring: Vec<(RequestId, Digest)>,
    /// The running requests that measure tools, each with their names.
    measuring_tools: Vec<(RequestId, Vec<String>)>,
    /// The control that stops the reading of headers for an older list of models.
    listing: Control,
    /// The end of a reply, which is held back until its page faults have been passed on.
    held: Option<Event>,
    /// The model that the worker was last asked to load.
    loading: Option<Model>,
    recorder: Recorder,
    /// The last load or request that was given to the worker for the chat to wait for.
    awaited: Option<RequestHandle>,
    server: Option<Server>,
}

impl Work {
    pub fn start(known_mistakes: Vec<Diagnostic>, kernels: Kernels, caches: Caches) -> Self {
        let ((worker, events), (sender, arrivals)) = (Worker::start(), unbounded_channel());
        let results = ResultSender(sender.clone());
        Self {
            known_mistakes,
            kernels,
            caches,
            worker,
            events,
            sender,
            arrivals,
            control: Control::default(),
            task: None,
            faults_at_start: None,
            cache_requests: Vec::new(),
            reading_ahead: Vec::new(),
            measuring: Vec::new(),
            measuring_tools: Vec::new(),
            listing: Control::default(),
            held: None,
            loading: None,
            awaited: None,
            server: None,
            recorder: Recorder::start(move |failure| results.input(Input::Problem(failure))),
        }
    }

    /// Waits for the next result. It is cancel-safe: nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Input {
        if let Some(event) = self.held.take() {
            return Input::Work(event);
        }
        loop {
            let input = tokio::select! {
                biased;
                Some(arrival) = self.arrivals.recv() => self.on_result(arrival),
                Some((id, event)) = self.events.recv() => self.on_event(id, event),
            };
            if let Some(input) = input {
                return input;
            }
        }
    }

    /// Waits until the KV caches and the models' paths and speeds are written, and returns the caches' diagnostics.
    pub async fn finish(&mut self) -> Vec<Diagnostic> {
        self.listing.cancel();
        self.stop_serving();
        // A shell command would outlive the chat if its task had no time to kill it.
        if let Some(task) = self.task.take() {
            let _ = timeout(CANCEL_TIMEOUT, task).await;
        }
        let mut notes = Vec::new();
        while !self.cache_requests.is_empty()
            && let Some((id, event)) = self.events.recv().await
        {
            if let Some(Input::Problem(note)) = self.on_event(id, event) {
                notes.push(note);
            }
        }
        let _ = self.recorder.written().await;
        notes
    }

    fn on_result(&mut self, arrival: TaskResult) -> Option<Input> {
        match arrival {
            // Esc may have come just as a step was done.
            TaskResult::Input(Input::Offer(_))
            | TaskResult::Downloaded(..)
            | TaskResult::LoadAgain(..)
            | TaskResult::Quantized(..)
                if self.control.is_cancelled() =>
            {
                Some(Input::Work(Event::Finished(Outcome::Cancelled)))
            }
            TaskResult::Input(input) => Some(input),
            TaskResult::Downloaded(model, mut options) => {
                // Other programs have come and gone during the download.
                options.memory_free = memory::free();
                self.start_load(*model, options);
                None
            }
            TaskResult::LoadAgain(name, settings) => {
                self.load(&name, &settings, None, false);
                None
            }
            TaskResult::Quantized(path, settings) => {
                self.load_copy(&path, &settings);
                None
            }
        }
    }

    /// Keeps what an outcome tells about a model, for the picker.
    fn record(&mut self, outcome: &Outcome) {
        match (outcome, &self.loading) {
            (Outcome::Loaded(report), Some(model)) => self.recorder.loaded(model, report),
            (Outcome::Replied { usage, .. }, _) => self.recorder.replied(usage),
            _ => {}
        }
    }

    fn on_event(&mut self, id: RequestId, event: Event) -> Option<Input> {
        if let Some(index) = self.reading_ahead.iter().position(|request| request.id == id) {
            let is_wanted = !self.reading_ahead[index].control.is_cancelled() || matches!(event, Event::Diagnostic(_));
            if matches!(event, Event::Finished(_)) {
                self.reading_ahead.remove(index);
            }
            return is_wanted.then_some(Input::ReadAhead(event));
        }
        if let Some(index) = self.measuring.iter().position(|(request, _)| *request == id) {
            let digest = self.measuring[index].1;
            if matches!(event, Event::Finished(_)) {
                self.measuring.remove(index);
            }
            let size = match event {
                Event::Finished(Outcome::MeasuredPictures { sizes }) => Ok(*sizes.first()?),
                Event::Diagnostic(diagnostic) if diagnostic.is_error() => Err(diagnostic),
                // The reply that reads the picture gives its notes.
                _ => return None,
            };
            return Some(Input::PictureMeasured(digest, size));
        }
        if let Some(index) = self.measuring_tools.iter().position(|(request, _)| *request == id) {
            return match event {
                Event::Finished(outcome) => {
                    let (_, names) = self.measuring_tools.remove(index);
                    let Outcome::MeasuredTools { tokens, overhead } = outcome else { return None };
                    Some(Input::ToolsMeasured { tokens: names.into_iter().zip(tokens).collect(), overhead })
                }
                Event::Diagnostic(diagnostic) => Some(Input::Problem(diagnostic)),
                _ => None,
            };
        }
        if let Event::Finished(outcome) = &event {
            self.record(outcome);
        }
        match (self.cache_requests.contains(&id), event) {
            (true, Event::Diagnostic(diagnostic)) => Some(Input::Problem(diagnostic)),
            (true, Event::Finished(_)) => {
                self.cache_requests.retain(|request| *request != id);
                (self.caches.trim)();
                None
            }
            (true, _) => None,
            (false, event @ Event::Finished(Outcome::Replied { .. })) => {
                let Some((before, after)) = self.faults_at_start.zip(memory::major_faults()) else {
                    return Some(Input::Work(event));
                };
                self.held = Some(event);
                Some(Input::PageFaults(after.saturating_sub(before)))
            }
            (false, event) => {
                if matches!(&event, Event::Diagnostic(diagnostic) if hints::asks_for_compiler(diagnostic)) {
                    self.offer_compiler();
                }
                Some(Input::Work(event))
            }
        }
    }

    pub fn request(&mut self, request: Request) {
        self.faults_at_start = memory::major_faults();
        self.await_worker(self.worker.send(request));
    }

    fn await_worker(&mut self, handle: RequestHandle) {
        self.control = self.awaited.insert(handle).control.clone();
    }

    pub fn measure(&mut self, picture: Picture, detail: PictureDetail) {
        let digest = Digest(picture.digest());
        self.measuring
            .push((self.worker.send(Request::MeasurePictures { pictures: vec![picture], detail }).id, digest));
    }

    pub fn measure_tools(&mut self, tools: Vec<Tool>) {
        let names = tools.iter().map(|tool| tool.name.clone()).collect();
        self.measuring_tools.push((self.worker.send(Request::MeasureTools { tools }).id, names));
    }

    pub fn read_ahead(&mut self, unsent: UnsentMessage) {
        self.reading_ahead.push(self.worker.send(Request::ReadAhead(unsent)));
    }

    pub fn stop_reading_ahead(&self) {
        if let Some(request) = self.reading_ahead.last() {
            request.control.cancel();
        }
    }

    pub fn cancel(&self) {
        self.control.cancel();
        // The request may be waiting behind a long one of the server's clients.
        if let Some(handle) = self.awaited.as_ref().filter(|handle| handle.control.is_cancelled()) {
            self.worker.withdraw(handle);
        }
    }

    pub fn answer_now(&self) {
        self.control.answer_now();
    }

    pub fn save_cache(&mut self, conversation: Id) {
        if self.caches.limit_bytes > 0 {
            let (path, limit_bytes) = (history::cache_file(conversation), Some(self.caches.limit_bytes));
            self.cache_requests.push(self.worker.send(Request::SaveCache { path, limit_bytes }).id);
        }
    }

    pub fn restore_cache(&mut self, conversation: Id) {
        self.cache_requests
            .push(self.worker.send(Request::RestoreCache { path: history::cache_file(conversation) }).id);
    }

    /// Reads `models.toml` afresh, as the user may have changed it, and reports the mistakes that are new.
    fn catalogue(&mut self) -> Catalogue {
        let (catalogue, mistakes) = Catalogue::load();
        for mistake in mistakes.iter().filter(|mistake| !self.known_mistakes.contains(mistake)) {
            ResultSender(self.sender.clone()).input(Input::Problem(mistake.clone()));
        }
        self.known_mistakes = mistakes;
        catalogue
    }

    /// Saves `settings` as the model's defaults, and returns the file that holds them.
    pub fn save_settings(&mut self, model: &str, settings: &Settings) -> Result<PathBuf, Diagnostic> {
        models::save_settings(&self.catalogue().resolve(model)?, settings)
    }

    /// Runs a task that the chat waits for, and that [`Self::cancel`] stops.
    pub fn cancellable(&mut self, task: impl FnOnce(&Control) -> Input + Send + 'static) {
        self.control = Control::default();
        let (control, results) = (self.control.clone(), ResultSender(self.sender.clone()));
        self.task = Some(spawn_blocking(move || results.input(task(&control))));
    }

    pub fn in_background(&self, task: impl FnOnce() -> Input + Send + 'static) {
        let results = ResultSender(self.sender.clone());
        spawn_blocking(move || results.input(task()));
    }
}

#[cfg(test)]
mod tests {
    use sconce_protocol::{Device, LoadOptions};

    use super::*;

    #[tokio::test]
    async fn free_memory_is_measured_again_after_a_download() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/cases/gguf-llama/model.gguf");
        let model = Catalogue::default().resolve(path).unwrap();
        let mut before = LoadOptions::default();
        (before.device, before.memory_free) = (Device::Cpu, Some(1));
        let mut work = Work::start(Vec::new(), Kernels::default(), Caches { limit_bytes: 0, trim: Box::new(|| {}) });
        ResultSender(work.sender.clone()).send(TaskResult::Downloaded(Box::new(model), before));
        loop {
            if let Input::Work(Event::Finished(outcome)) = work.next().await {
                return assert!(matches!(outcome, Outcome::Loaded(_)), "{outcome:?}");
            }
        }
    }
}
