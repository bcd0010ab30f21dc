//! The tools that a model may call: the MCP servers of `mcp.json`, and the built-in ones.
//!
//! A [`Toolbox`] works on a thread of its own, so none of its methods waits for a file, a process or a server.

mod builtin;
mod call;
mod environment;
mod mcp;
mod names;
mod output;
mod process;
mod registry;
mod server;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, thread};

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, ToolCall};
use sconce_session::{CallPreview, CallResult, ServerState, ToolServer};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

pub use self::process::isolate;
use self::registry::{Order, Registry};
use crate::paths;

/// The longest wait for servers and commands to end.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a toolbox tells its owner.
#[derive(Debug)]
pub enum ToolEvent {
    /// Every server and built-in group as it is now. It comes once at the start, and after each change.
    Servers(Vec<ToolServer>),
    /// A mistake in `mcp.json`, or the failure of a server.
    Diagnostic(Diagnostic),
    /// The answer to [`Toolbox::preview`]. A call that cannot run, such as an edit of text that is not there, has its
    /// result at once, and the user need not be asked.
    Previewed { call: ToolCall, preview: Result<CallPreview, CallResult> },
    /// The answer to [`Toolbox::run`]. It comes exactly once, also after a cancellation.
    Finished { call: ToolCall, result: CallResult, diagnostics: Vec<Diagnostic> },
}

/// The files that a toolbox works with.
#[derive(Clone, Debug)]
pub struct Places {
    pub config_file: PathBuf,
    pub mcp_file: PathBuf,
    pub working_folder: PathBuf,
    /// This program, a copy of which watches over each child process.
    pub program: PathBuf,
}

impl Places {
    fn usual() -> Self {
        Self {
            config_file: paths::config_file(),
            mcp_file: paths::mcp_file(),
            // If the folder has been removed, each use of it fails with that cause.
            working_folder: env::current_dir().unwrap_or_else(|_| ".".into()),
            program: paths::own_program().unwrap_or_else(|_| "sconce".into()),
        }
    }
}

pub struct Toolbox {
    orders: UnboundedSender<Order>,
    events: UnboundedReceiver<ToolEvent>,
    /// Answers in the place of the toolbox's thread, if that is gone.
    fallback: UnboundedSender<ToolEvent>,
}

impl Toolbox {
    /// Starts what the user has set up and left on. Switches are saved in `config.toml`.
    pub fn for_chat() -> Self {
        Self::start(Places::usual(), None)
    }

    /// Starts only the servers and tools that `names` name. With no name it reads no file.
    pub fn allowing(names: &[String]) -> Self {
        Self::start(Places::usual(), Some(names.to_vec()))
    }

    /// Starts what `allowed` names, or without it what the user's switches say.
    pub fn start(places: Places, allowed: Option<Vec<String>>) -> Self {
        let (orders, inbox) = unbounded_channel();
        let (sender, events) = unbounded_channel();
        let registry = Registry::new(places, allowed, sender.clone());
        let (ready, runtime) = std::sync::mpsc::channel::<tokio::runtime::Runtime>();
        let work = move || {
            if let Ok(runtime) = runtime.recv() {
                runtime.block_on(registry.serve(inbox));
                runtime.shutdown_background();
            }
        };
        // The thread comes first, since a runtime that found no thread could not be dropped inside the caller's.
        let started = thread::Builder::new().name("tools".to_owned()).spawn(work);
        match started.and_then(|_| tokio::runtime::Builder::new_current_thread().enable_all().build()) {
            Ok(runtime) => drop(ready.send(runtime)),
            Err(error) => {
                let (message, hint) = (format!("They could not start: {error}."), "Close other programs.");
                let _ =
                    sender.send(ToolEvent::Diagnostic(Diagnostic::new(Code::InternalError, "tools", message, hint)));
                let _ = sender.send(ToolEvent::Servers(Vec::new()));
            }
        }
        Self { orders, events, fallback: sender }
    }

    /// Waits until the servers of [`Toolbox::allowing`] have started, and passes warnings to `report` meanwhile. It fails
    /// if a name is unknown, or if its server does not start.
    pub async fn ready(&mut self, mut report: impl FnMut(Diagnostic)) -> Result<Vec<ToolServer>, Diagnostic> {
        loop {
            match self.next().await {
                ToolEvent::Diagnostic(diagnostic) if diagnostic.is_error() => return Err(diagnostic),
                ToolEvent::Diagnostic(diagnostic) => report(diagnostic),
                ToolEvent::Servers(servers) if servers.iter().all(|it| it.state != ServerState::Starting) => {
                    return Ok(servers);
                }
                ToolEvent::Servers(_) | ToolEvent::Previewed { .. } | ToolEvent::Finished { .. } => {}
            }
        }
    }

    /// Waits for the next event. No event is lost if the wait is dropped.
    pub async fn next(&mut self) -> ToolEvent {
        self.events.recv().await.expect("the toolbox holds a sender")
    }

    /// Switches a server, a built-in group or one tool, by the name in [`ToolEvent::Servers`]. Switching on a server
    /// that has failed starts it again.
    pub fn switch(&self, name: &str, is_on: bool) {
        let _ = self.orders.send(Order::Switch { name: name.to_owned(), is_on });
    }

    /// Stops a server that is on, and starts it again as `mcp.json` now describes it.
    pub fn restart(&self, name: &str) {
        let _ = self.orders.send(Order::Restart(name.to_owned()));
    }

    /// Reads `mcp.json` and `config.toml` again, and restarts the servers that have changed or failed.
    pub fn reload(&self) {
        let _ = self.orders.send(Order::Reload);
    }

    /// Works out what the user should see before `call` runs. It changes nothing.
    pub fn preview(&self, call: ToolCall) {
        if self.orders.send(Order::Preview(call.clone())).is_err() {
            let _ = self.fallback.send(ToolEvent::Previewed { call, preview: Err(call::lost()) });
        }
    }

    /// Runs a call, which the returned `Control` cancels. If the call was previewed, it is refused when its file or its
    /// tool's definition has changed since. `room` is the most bytes of result that the model's context can take, if
    /// that is known; the user's own limit holds besides.
    pub fn run(&self, call: ToolCall, room: Option<usize>) -> Control {
        let control = Control::default();
        if self.orders.send(Order::Run { call: call.clone(), room, control: control.clone() }).is_err() {
            let _ = self.fallback.send(ToolEvent::Finished { call, result: call::lost(), diagnostics: Vec::new() });
        }
        control
    }

    /// Ends every server and command, and waits up to two seconds for that. Dropping a toolbox ends them without a wait.
    pub async fn close(self) {
        let (done, closed) = oneshot::channel();
        let _ = self.orders.send(Order::Close(done));
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closed).await;
    }
}
