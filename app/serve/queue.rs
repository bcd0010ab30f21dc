//! Gives requests their turn on the worker, first come first served. It loads their models, and releases an idle one.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sconce_protocol::{Code, Diagnostic, Event, Outcome, Severity};
use sconce_session::format;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;

use super::api::Asked;
use super::log::Log;
use super::models::{self, Offer, public_name};
use crate::models::Model;
use crate::worker::{Client, LoadedModel, Running};

/// The most requests that are running, waiting or still arriving.
const MOST_REQUESTS: usize = 32;

pub struct Queue {
    worker: Client,
    offer: Offer,
    log: Log,
    /// Its holder has the worker. tokio's lock is fair.
    turn: tokio::sync::Mutex<()>,
    requests: watch::Sender<usize>,
    /// The last name that was asked for, with its model. Looking a name up lists every store.
    last_found: Mutex<Option<(Option<String>, Model)>>,
}

/// A request's place in the queue, which is given up when this is dropped.
pub struct Place(Arc<Queue>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.requests.send_modify(|count| *count -= 1);
        self.0.log.requests(*self.0.requests.borrow());
    }
}

impl Queue {
    pub fn new(worker: Client, offer: Offer, log: Log) -> Self {
        Self {
            worker,
            offer,
            log,
            turn: Default::default(),
            requests: watch::Sender::new(0),
            last_found: Mutex::default(),
        }
    }

    pub fn enter(self: &Arc<Self>) -> Result<Place, Diagnostic> {
        if *self.requests.borrow() >= MOST_REQUESTS {
            let message = format!("{MOST_REQUESTS} requests are already waiting, and sconce answers one at a time.");
            return Err(Diagnostic::new(Code::QueueFull, "queue", message, "Send fewer requests at once."));
        }
        self.requests.send_modify(|count| *count += 1);
        self.log.requests(*self.requests.borrow());
        Ok(Place(self.clone()))
    }

    /// The names of the models, each with its context if it is loaded. It reads the disk.
    pub fn models(&self) -> Vec<(String, Option<usize>)> {
        let loaded = self.worker.loaded().filter(|loaded| loaded.model.path().is_some());
        let loaded = loaded.map(|it| (public_name(&it.model.name).to_owned(), Some(it.report.context)));
        let Offer::Installed(installed) = &self.offer else { return loaded.into_iter().collect() };
        let with_context = |name: String| loaded.clone().filter(|(own, _)| *own == name).unwrap_or((name, None));
        installed.names().into_iter().map(with_context).collect()
    }

    /// The model that a request names. It may read the disk.
    pub fn find(&self, asked: Option<String>) -> Result<Model, Diagnostic> {
        let loaded = self.worker.loaded();
        if let (Some((name, model)), Some(loaded)) = (&*self.last_found.lock().unwrap(), &loaded)
            && *name == asked
            && *model == loaded.model
        {
            return Ok(model.clone());
        }
        let model = match &self.offer {
            Offer::Installed(installed) => installed.find(asked.as_deref())?,
            Offer::Loaded => {
                let model = &loaded.as_ref().filter(|it| it.model.path().is_some()).ok_or_else(nothing_shared)?.model;
                models::require_same(model, asked.as_deref())?;
                model.clone()
            }
        };
        *self.last_found.lock().unwrap() = Some((asked, model.clone()));
        Ok(model)
    }

    pub async fn release_when_idle(&self, idle: Option<Duration>) {
        let (Some(idle), Offer::Installed(_)) = (idle, &self.offer) else { return std::future::pending().await };
        let mut requests = self.requests.subscribe();
        loop {
            let is_quiet = tokio::time::timeout(idle, requests.changed()).await.is_err();
            if is_quiet
                && let Ok(_turn) = self.turn.try_lock()
                && let Some(loaded) = self.worker.loaded()
            {
                self.worker.release().await;
                self.log.line(format!("Released {}, which was idle.", public_name(&loaded.model.name)));
            }
        }
    }

    /// Returns the model once it is loaded, or how the load ended instead.
    async fn load(&self, model: &Model, client: &UnboundedSender<Event>) -> Result<Arc<LoadedModel>, Outcome> {
        if let Some(loaded) = self.worker.loaded().filter(|loaded| loaded.model == *model) {
            return Ok(loaded);
        }
        let tell = |diagnostic: Diagnostic| {
            self.log.diagnostic(diagnostic.clone());
            // The warnings of a load that works go out with each reply.
            if diagnostic.is_error() {
                let _ = client.send(Event::Diagnostic(diagnostic));
            }
        };
        let options = match &self.offer {
            Offer::Installed(installed) => installed.load_options(model),
            Offer::Loaded => Err(nothing_shared()),
        };
        let options = options.map_err(|cause| {
            tell(cause);
            Outcome::Failed
        })?;
        let show = |event| {
            if let Event::Diagnostic(diagnostic) = event {
                tell(diagnostic);
            }
        };
        match (follow(self.worker.load(model, options), client, show).await, self.worker.loaded()) {
            (Outcome::Loaded(report), Some(loaded)) => {
                self.log.line(format::loaded(public_name(&model.name), &report));
                Ok(loaded)
            }
            (outcome, _) => Err(outcome),
        }
    }

    async fn run(&self, model: &Model, asked: Asked, client: &UnboundedSender<Event>) -> Outcome {
        let _turn = tokio::select! {
            biased;
            () = client.closed() => return Outcome::Cancelled,
            turn = self.turn.lock() => turn,
        };
        let mut must_reload = false;
        let mut pass_on = |event: Event| {
            if let Event::Diagnostic(diagnostic) = &event {
                must_reload |= matches!(diagnostic.code, Code::ModelChanged | Code::DeviceFailed);
                self.log.about_request(diagnostic);
            }
            let _ = client.send(event);
        };
        let running = if asked.only_count {
            self.worker.send(None, asked.into_count(model))
        } else {
            let loaded = match self.load(model, client).await {
                Ok(loaded) => loaded,
                Err(outcome) => return outcome,
            };
            for warning in loaded.diagnostics.iter().filter(|it| it.severity == Severity::Warning) {
                let _ = client.send(Event::Diagnostic(warning.clone()));
            }
            let (request, warnings) = asked.into_request(&loaded);
            warnings.into_iter().map(Event::Diagnostic).for_each(&mut pass_on);
            self.worker.send(Some(loaded), request)
        };
        let outcome = follow(running, client, pass_on).await;
        if must_reload && matches!(self.offer, Offer::Installed(_)) {
            self.worker.release().await;
        }
        outcome
    }
}

impl Place {
    /// Runs the request when its turn comes, and returns its events. Dropping them cancels it.
    pub fn run(self, route: &'static str, model: Model, asked: Asked) -> UnboundedReceiver<Event> {
        let (client, events) = unbounded_channel();
        tokio::spawn(async move {
            let start = Instant::now();
            let outcome = self.0.run(&model, asked, &client).await;
            self.0.log.finished(route, public_name(&model.name), &outcome, start.elapsed());
            drop(self);
            let _ = client.send(Event::Finished(outcome));
        });
        events
    }
}

/// Passes on the events of the worker's job until it ends, and cancels it if the client leaves.
async fn follow(mut running: Running, client: &UnboundedSender<Event>, mut pass_on: impl FnMut(Event)) -> Outcome {
    loop {
        tokio::select! {
            biased;
            () = client.closed(), if !running.control.is_cancelled() => running.control.cancel(),
            event = running.events.recv() => match event {
                Some(Event::Finished(outcome)) => return outcome,
                Some(event) => pass_on(event),
                None => return Outcome::Cancelled,
            },
        }
    }
}

fn nothing_shared() -> Diagnostic {
    let message = "The chat that shares its model does not have it loaded on this machine now.";
    Diagnostic::new(Code::ModelNotFound, "model", message, "Load it in the chat with /model, and ask again.")
}
