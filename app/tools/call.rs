//! One call of a tool: its preview, and its run within the limits of time and size.

use std::time::Duration;

use sconce_engine::Control;
use sconce_protocol::Diagnostic;
use sconce_session::{CallPreview, CallResult, CallStatus};
use serde_json::Value;

use super::builtin::{self, Edit, Folder, Task};
use super::output::{Output, SizeLimit, Stop};
use super::server::{Handler, Offer};
use super::{Places, names};
use crate::config::ToolSettings;
use crate::net;

pub const BUG: &str = "This is a bug in sconce; please report it.";

pub struct Call {
    offer: Offer,
    arguments: Value,
    places: Places,
    time: Duration,
    size: SizeLimit,
}

/// What the user's approval of a call was based on.
pub struct Shown {
    version: String,
    /// The planned change, or why it cannot be made.
    edit: Option<Result<Edit, String>>,
}

pub fn failed(text: impl Into<String>) -> CallResult {
    CallResult { status: CallStatus::Failed, text: text.into() }
}

pub fn lost() -> CallResult {
    failed(format!("The call was lost. {BUG}"))
}

impl Call {
    pub fn new(offer: Offer, arguments: Value, places: &Places, settings: &ToolSettings, room: Option<usize>) -> Self {
        let size = SizeLimit::new(settings.result_bytes, room);
        Self { offer, arguments, places: places.clone(), time: settings.call_time, size }
    }

    pub async fn preview(self) -> Result<(CallPreview, Shown), CallResult> {
        let name = &self.offer.tool.name;
        let mut edit = None;
        let (scope, subject) = match self.offer.handler {
            Handler::Mcp { .. } => (format!("every call of {name}"), String::new()),
            Handler::BuiltIn(tool) => match tool.task(&self.arguments).map_err(failed)? {
                Task::Look(look) => {
                    self.in_folder(move |folder, _| folder.resolve(look.path())).await.map_err(failed)?;
                    (format!("every call of {name} in the working folder"), String::new())
                }
                Task::Change(change) => {
                    // A fault that depends on the file's text waits for the approval, or calls that fail could read it.
                    let plan =
                        |folder: &Folder, _: &Control| Ok((folder.resolve(change.path())?, Edit::plan(folder, change)));
                    let (place, planned) = self.in_folder(plan).await.map_err(failed)?;
                    let path = edit.insert(planned).as_ref().map_or_else(|_| place.to_string(), Edit::path);
                    (format!("every call of {name} on {path}"), path)
                }
                Task::Command(text) => ("this exact command".to_owned(), text),
            },
        };
        let version = self.offer.version.clone();
        let scope_key = names::hash(&serde_json::json!([name, version, subject]).to_string());
        let diff = edit.as_ref().map(|edit| match edit {
            Ok(edit) => edit.diff.clone(),
            Err(fault) => format!("The call will fail, and tell the model: {fault}\n"),
        });
        Ok((CallPreview { diff, scope, scope_key }, Shown { version, edit }))
    }

    pub async fn run(self, shown: Option<Shown>, control: &Control) -> (CallResult, Vec<Diagnostic>) {
        let output = if control.is_cancelled() {
            Output::stopped(Stop::Cancelled)
        } else if shown.as_ref().is_some_and(|shown| shown.version != self.offer.version) {
            Output::error("The call was not run: the tool's definition has changed since the user was asked.")
        } else {
            self.output(shown.and_then(|shown| shown.edit), control).await.unwrap_or_else(Output::error)
        };
        output.finish(&self.offer.tool.name, self.size)
    }

    async fn output(&self, edit: Option<Result<Edit, String>>, control: &Control) -> Result<Output, String> {
        let stop = self.stop(control);
        let task = match &self.offer.handler {
            Handler::BuiltIn(tool) => tool.task(&self.arguments)?,
            Handler::Mcp { connection, own_name } => {
                return Ok(tokio::select! {
                    output = connection.call(own_name, &self.arguments) => output,
                    stop = stop => connection.stopped(stop),
                });
            }
        };
        let size = self.size;
        match task {
            Task::Look(look) => tokio::select! {
                output = self.in_folder(move |folder, control| look.run(folder, size.bytes, control)) => output,
                stop = stop => Ok(Output::stopped(stop)),
            },
            // A write is never left half way, so its result is always the truth.
            Task::Change(change) => {
                self.in_folder(|folder, _| edit.unwrap_or_else(|| Edit::plan(folder, change))?.apply(folder)).await
            }
            Task::Command(text) => builtin::run_command(&text, &self.places, size.bytes, stop).await,
        }
    }

    /// Waits until the user cancels the call, or its time is up.
    async fn stop(&self, control: &Control) -> Stop {
        let cancelled = async {
            while !control.is_cancelled() {
                tokio::time::sleep(net::POLL).await;
            }
        };
        tokio::time::timeout(self.time, cancelled).await.map_or(Stop::TimedOut(self.time), |()| Stop::Cancelled)
    }

    /// Works on files, on another thread. Dropping the future cancels the work's `Control`.
    async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder, &Control) -> Result<T, String> + Send + 'static,
    ) -> Result<T, String> {
        let guard = CancelOnDrop::default();
        let (places, control) = (self.places.clone(), guard.0.clone());
        let done = tokio::task::spawn_blocking(move || work(&Folder::open(&places)?, &control)).await;
        done.unwrap_or_else(|_| Err(lost().text))
    }
}

/// Lets blocking work end with the future that waits for it.
#[derive(Default)]
pub struct CancelOnDrop(pub Control);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
