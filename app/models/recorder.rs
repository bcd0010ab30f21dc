//! Notes down what the chat learns about models, their paths and their speeds, off the screen's thread.

use std::sync::mpsc;

use sconce_protocol::{Diagnostic, LoadReport, Usage};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::{Model, Source, Stopwatch, remembered};

type Job = Box<dyn FnOnce() -> Result<(), Diagnostic> + Send>;

/// Runs its writes in order on one background task.
pub struct Recorder {
    jobs: mpsc::Sender<Job>,
    /// The stopwatch of the loaded model, if its speed is worth keeping.
    stopwatch: Option<Stopwatch>,
}

impl Recorder {
    /// Starts the task on the current tokio runtime. `report` hears of each distinct failure once, so that a full disk
    /// does not bring an error after every reply.
    pub fn start(report: impl Fn(Diagnostic) + Send + 'static) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        spawn_blocking(move || {
            let mut reported = Vec::new();
            for failure in queue.into_iter().filter_map(|job| job().err()) {
                if !reported.contains(&failure.subject) {
                    reported.push(failure.subject.clone());
                    report(failure);
                }
            }
        });
        Self { jobs, stopwatch: None }
    }

    pub fn loaded(&mut self, model: &Model, report: &LoadReport) {
        self.stopwatch = Stopwatch::new(model, report);
        // A model with a name of its own is listed by the catalogue or by its store.
        if matches!(&model.source, Source::Path(path) if path.to_str() == Some(&model.name)) {
            let path = model.name.clone();
            self.queue(move || remembered::remember(&path));
        }
    }

    pub fn replied(&self, usage: &Usage) {
        if let Some(stopwatch) = self.stopwatch.clone() {
            let usage = usage.clone();
            self.queue(move || stopwatch.record_reply(&usage));
        }
    }

    pub fn forget(&self, path: String) {
        self.queue(move || remembered::forget(&path));
    }

    /// Returns a receiver that is answered once all that was asked so far is on disk.
    pub fn written(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.queue(move || {
            let _ = sender.send(());
            Ok(())
        });
        receiver
    }

    fn queue(&self, job: impl FnOnce() -> Result<(), Diagnostic> + Send + 'static) {
        // The task outlives this sender, unless the runtime is shutting down.
        let _ = self.jobs.send(Box::new(job));
    }
}
