//! The one background task that owns the model, local or remote. The commands, the chat and the server speak to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use sconce_engine::{Control, Engine};
use sconce_protocol::{
    Code, Diagnostic, Event, LoadOptions, LoadReport, Outcome, Progress, Request, SamplingSource, Stage,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::abort::Abort;
use crate::models::{Model, Source};
use crate::openai::RemoteModel;
use crate::{hints, memory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId(u64);

/// A request's id and its own `Control`, so that a late cancellation cannot hit the next request.
#[derive(Clone)]
pub struct RequestHandle {
    pub id: RequestId,
    pub control: Control,
    /// The job, until the worker begins it or it is withdrawn.
    job: Waiting,
}

type Waiting = Arc<Mutex<Option<Job>>>;

pub type Events = UnboundedReceiver<(RequestId, Event)>;

/// The model that the worker has loaded, with what its load reported.
pub struct LoadedModel {
    pub model: Model,
    pub report: LoadReport,
    pub diagnostics: Vec<Diagnostic>,
}

/// Runs requests in order. Each ends in exactly one [`Event::Finished`].
pub struct Worker {
    client: Client,
    events: UnboundedSender<(RequestId, Event)>,
    next_id: AtomicU64,
}

/// A second user of the worker, whose jobs take turns with the owner's and have channels of their own.
#[derive(Clone)]
pub struct Client {
    jobs: mpsc::Sender<(Waiting, Control, EventSink)>,
    loaded: Arc<Mutex<Option<Arc<LoadedModel>>>>,
}

/// A [`Client`]'s job. Dropping it cancels the job.
pub struct Running {
    pub control: Control,
    pub events: UnboundedReceiver<Event>,
}

/// Takes a job's events, and returns false once nobody listens.
type EventSink = Box<dyn Fn(Event) -> bool + Send>;

enum Job {
    Load(Box<Model>, Box<LoadOptions>),
    /// A request, and the load that must still be in place for it, if it depends on one.
    Run(Box<Request>, Option<Arc<LoadedModel>>),
    Release,
}

impl Worker {
    /// Starts the worker on the current tokio runtime. Its task ends when the worker and its clients are dropped and
    /// their requests are done.
    pub fn start() -> (Self, Events) {
        let (jobs, queue) = mpsc::channel::<(Waiting, Control, EventSink)>();
        let (sender, events) = unbounded_channel();
        let client = Client { jobs, loaded: Arc::default() };
        let loaded = client.loaded.clone();
        tokio::task::spawn_blocking(move || {
            let mut active = ActiveModel { engine: new_engine(), remote: None, loaded };
            for (waiting, control, sink) in queue {
                let Some(job) = waiting.lock().unwrap().take() else { continue };
                let loads = matches!(job, Job::Load(..));
                let mut emit = |event| {
                    if loads {
                        memory::follow_load(&event);
                    }
                    if !sink(hints::reword_event(event)) {
                        control.cancel();
                    }
                };
                let outcome = active.finish(job, &control, &mut emit);
                emit(Event::Finished(outcome));
            }
        });
        (Self { client, events: sender, next_id: AtomicU64::new(0) }, events)
    }

    /// Switches to a model that is on this machine or on a server. If that is refused, the old model stays loaded.
    pub fn load(&self, model: &Model, options: LoadOptions) -> RequestHandle {
        self.queue(Job::Load(Box::new(model.clone()), Box::new(options)))
    }

    pub fn send(&self, request: Request) -> RequestHandle {
        self.queue(Job::Run(Box::new(request), None))
    }

    /// Ends a request at once if the worker has not begun it.
    pub fn withdraw(&self, handle: &RequestHandle) {
        if handle.job.lock().unwrap().take().is_some() {
            let _ = self.events.send((handle.id, Event::Finished(Outcome::Cancelled)));
        }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    fn queue(&self, job: Job) -> RequestHandle {
        let (id, events) = (RequestId(self.next_id.fetch_add(1, Ordering::Relaxed)), self.events.clone());
        let (job, control) = self.client.queue(job, Box::new(move |event| events.send((id, event)).is_ok()));
        RequestHandle { id, control, job }
    }
}

impl Client {
    pub fn loaded(&self) -> Option<Arc<LoadedModel>> {
        self.loaded.lock().unwrap().clone()
    }

    pub fn load(&self, model: &Model, options: LoadOptions) -> Running {
        self.start(Job::Load(Box::new(model.clone()), Box::new(options)))
    }

    /// Sends a request that fails if, by its turn, another load has replaced the one that it is meant `for_load`.
    pub fn send(&self, for_load: Option<Arc<LoadedModel>>, request: Request) -> Running {
        self.start(Job::Run(Box::new(request), for_load))
    }

    /// Unloads the model, and frees its memory.
    pub async fn release(&self) {
        self.start(Job::Release).events.recv().await;
    }

    fn start(&self, job: Job) -> Running {
        let (sender, events) = unbounded_channel();
        Running { control: self.queue(job, Box::new(move |event| sender.send(event).is_ok())).1, events }
    }

    fn queue(&self, job: Job, sink: EventSink) -> (Waiting, Control) {
        let (job, control) = (Arc::new(Mutex::new(Some(job))), Control::default());
        // The task outlives this sender, unless the runtime is shutting down.
        let _ = self.jobs.send((job.clone(), control.clone(), sink));
        (job, control)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.control.cancel();
    }
}

fn new_engine() -> Engine {
    // Other systems swap where Linux kills a process, and do not count mapped weights as available.
    if cfg!(target_os = "linux") { Engine::with_memory_gauge(memory::available) } else { Engine::new() }
}

/// The model that answers requests: the engine's, or one on a server.
struct ActiveModel {
    engine: Engine,
    /// The model on a server, if one is chosen. It then answers in the engine's place.
    remote: Option<RemoteModel>,
    loaded: Arc<Mutex<Option<Arc<LoadedModel>>>>,
}

impl ActiveModel {
    fn finish(&mut self, job: Job, control: &Control, emit: &mut dyn FnMut(Event)) -> Outcome {
        let result = catch_unwind(AssertUnwindSafe(|| self.run(job, control, emit))).unwrap_or_else(|_| {
            let hint = "This is a bug in sconce; please report it.";
            Err(Diagnostic::new(Code::InternalError, "worker", "The request ended in a panic.", hint).into())
        });
        match result {
            Ok(outcome) => outcome,
            Err(Abort::Cancelled) => Outcome::Cancelled,
            Err(Abort::Failed(diagnostic)) => {
                emit(Event::Diagnostic(diagnostic));
                Outcome::Failed
            }
        }
    }

    fn run(&mut self, job: Job, control: &Control, emit: &mut dyn FnMut(Event)) -> Result<Outcome, Abort> {
        match job {
            Job::Load(model, options) => self.load_and_publish(*model, *options, control, emit),
            Job::Release => {
                (self.engine, self.remote, *self.loaded.lock().unwrap()) = (new_engine(), None, None);
                memory::note_release();
                Ok(Outcome::Cancelled)
            }
            Job::Run(_, Some(meant))
                if !self.loaded.lock().unwrap().as_ref().is_some_and(|it| Arc::ptr_eq(it, &meant)) =>
            {
                let message = "The chat loaded another model while the request waited.";
                Err(Diagnostic::new(Code::ModelChanged, "model", message, "Ask again.").into())
            }
            Job::Run(request, _) => match (&*request, &self.remote) {
                (Request::Check { .. } | Request::Prompt { .. }, _) | (_, None) => {
                    Ok(self.engine.run(*request, control, emit))
                }
                (_, Some(remote)) => remote.run(*request, control, emit),
            },
        }
    }

    /// Loads the model, and keeps what the clients know of the loaded one up to date.
    fn load_and_publish(
        &mut self,
        model: Model,
        options: LoadOptions,
        control: &Control,
        emit: &mut dyn FnMut(Event),
    ) -> Result<Outcome, Abort> {
        let (loaded, mut diagnostics) = (self.loaded.clone(), Vec::new());
        let mut watch = |event: Event| {
            match &event {
                Event::Diagnostic(diagnostic) => diagnostics.push(hints::reword(diagnostic.clone())),
                // The engine has let go of the old model.
                Event::Progress(Progress { stage: Stage::Loading, .. }) => *loaded.lock().unwrap() = None,
                _ => {}
            }
            emit(event);
        };
        let outcome = self.load(&model, options, control, &mut watch)?;
        if let Outcome::Loaded(report) = &outcome {
            *loaded.lock().unwrap() = Some(Arc::new(LoadedModel { model, report: (**report).clone(), diagnostics }));
        }
        Ok(outcome)
    }

    fn load(
        &mut self,
        model: &Model,
        mut options: LoadOptions,
        control: &Control,
        emit: &mut dyn FnMut(Event),
    ) -> Result<Outcome, Abort> {
        if let Source::Server(server) = &model.source {
            let remote = RemoteModel::connect(server, control)?;
            let report = remote.report();
            (self.engine, self.remote) = (new_engine(), Some(remote));
            return Ok(Outcome::Loaded(Box::new(report)));
        }
        let hint = "Download it with `sconce pull`.";
        let absent = || Diagnostic::new(Code::ModelNotFound, &model.name, "It is not on this machine.", hint);
        let path = model.path().ok_or_else(absent)?;
        model.modelfile.notices.iter().for_each(|notice| emit(Event::Diagnostic(notice.clone())));
        options.advised_sampling = model.advised_sampling.clone();
        options.renderer = model.modelfile.renderer.clone();
        model.projector().add_to(&mut options);
        let mut outcome = self.engine.run(Request::Load { path, options }, control, emit);
        if let Outcome::Loaded(report) = &mut outcome {
            self.remote = None;
            report.prefer_sampling(&model.modelfile.settings.sampling, SamplingSource::Modelfile);
            report.prefer_sampling(&model.entry.sampling, SamplingSource::ModelsToml);
        }
        Ok(outcome)
    }
}
