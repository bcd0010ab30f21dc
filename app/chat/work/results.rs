//! What a task on another thread sends back to the chat.

use std::path::PathBuf;

use sconce_protocol::{Event, LoadOptions, Outcome};
use sconce_session::Settings;
use sconce_ui::Input;
use tokio::sync::mpsc::UnboundedSender;

use crate::abort::Abort;
use crate::models::Model;

pub enum TaskResult {
    Input(Input),
    Downloaded(Box<Model>, LoadOptions),
    /// The model of this name has its `mmproj` file or NVRTC now, and is to be loaded again with these settings.
    LoadAgain(String, Box<Settings>),
    /// A quantized copy has been written to this path, and is to be loaded with these settings.
    Quantized(PathBuf, Box<Settings>),
}

/// Sends results from another thread to the chat. They are dropped once the chat has closed.
pub struct ResultSender(pub UnboundedSender<TaskResult>);

impl ResultSender {
    pub fn send(&self, arrival: TaskResult) {
        let _ = self.0.send(arrival);
    }

    pub fn input(&self, input: Input) {
        self.send(TaskResult::Input(input));
    }

    pub fn abort(&self, abort: Abort) {
        let outcome = match abort {
            Abort::Cancelled => Outcome::Cancelled,
            Abort::Failed(diagnostic) => {
                self.input(Input::Work(Event::Diagnostic(diagnostic)));
                Outcome::Failed
            }
        };
        self.input(Input::Work(Event::Finished(outcome)));
    }
}
