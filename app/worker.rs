//! The one background task that owns the model, local or remote. The commands and the chat both speak to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;

use sconce_engine::{Control, Engine};
use sconce_protocol::{Code, Diagnostic, Event, LoadOptions, Outcome, Request, SamplingSource};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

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
}

pub type Events = UnboundedReceiver<(RequestId, Event)>;

/// Runs requests in order. Each ends in exactly one [`Event::Finished`].
pub struct Worker {
    jobs: mpsc::Sender<(RequestHandle, Job)>,
    next_id: AtomicU64,
}

enum Job {
    Load(Box<Model>, Box<LoadOptions>),
    Run(Box<Request>),
}

impl Worker {
    /// Starts the worker on the current tokio runtime. Its task ends when the worker is dropped and its requests are
    /// done.
    pub fn start() -> (Self, Events) {
        let (jobs, queue) = mpsc::channel::<(RequestHandle, Job)>();
        let (sender, events) = unbounded_channel();
        tokio::task::spawn_blocking(move || {
            let mut active = ActiveModel { engine: new_engine(), remote: None };
            for (RequestHandle { id, control }, job) in queue {
                let loads = matches!(job, Job::Load(..));
                let mut emit = |event| {
                    if loads {
                        memory::follow_load(&event);
                    }
                    if sender.send((id, hints::reword_event(event))).is_err() {
                        control.cancel();
                    }
                };
                let outcome = active.finish(job, &control, &mut emit);
                emit(Event::Finished(outcome));
            }
        });
        (Self { jobs, next_id: AtomicU64::new(0) }, events)
    }

    /// Switches to a model that is on this machine or on a server. If that is refused, the old model stays loaded.
    pub fn load(&self, model: &Model, options: LoadOptions) -> RequestHandle {
        self.queue(Job::Load(Box::new(model.clone()), Box::new(options)))
    }

    pub fn send(&self, request: Request) -> RequestHandle {
        self.queue(Job::Run(Box::new(request)))
    }

    fn queue(&self, job: Job) -> RequestHandle {
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let handle = RequestHandle { id, control: Control::default() };
        // The task outlives this sender, unless the runtime is shutting down.
        let _ = self.jobs.send((handle.clone(), job));
        handle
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
            Job::Load(model, options) => self.load(&model, *options, control, emit),
            Job::Run(request) => match (&*request, &self.remote) {
                (Request::Check { .. } | Request::Prompt { .. }, _) | (_, None) => {
                    Ok(self.engine.run(*request, control, emit))
                }
                (_, Some(remote)) => remote.run(*request, control, emit),
            },
        }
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
            *self = Self { engine: new_engine(), remote: Some(remote) };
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
