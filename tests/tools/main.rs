//! The toolbox, as the chat and `ask` drive it, with real child processes and servers on loopback.
#![cfg(unix)]

mod calls;
mod children;
mod commands;
mod edits;
mod entries;
mod failures;
mod files;
mod http;
mod real;
mod switches;

use std::fs;

use sconce::tools::{Places, ToolEvent, Toolbox};
use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, ToolCall};
use sconce_session::{CallPreview, CallResult, CallStatus, ServerState, ToolServer};
use sconce_test_support as support;
use serde_json::{Value, json};
use support::Sandbox;
use support::mcp::{Act, Mock};

/// A toolbox whose working folder is the sandbox's `work`, and all that it has told.
struct Bench {
    sandbox: Sandbox,
    runtime: tokio::runtime::Runtime,
    toolbox: Toolbox,
    servers: Vec<ToolServer>,
    diagnostics: Vec<Diagnostic>,
}

fn places(sandbox: &Sandbox) -> Places {
    fs::create_dir_all(sandbox.path("work")).unwrap();
    Places {
        config_file: sandbox.path("sconce/config.toml"),
        mcp_file: sandbox.path("sconce/mcp.json"),
        working_folder: sandbox.path("work"),
        program: support::program().into(),
    }
}

fn call(name: &str, arguments: Value) -> ToolCall {
    ToolCall::new("id", name, arguments)
}

impl Bench {
    /// Starts a toolbox, and waits until no server is starting.
    fn start(sandbox: Sandbox, allowed: Option<&[&str]>) -> Self {
        let allowed = allowed.map(|names| names.iter().map(|name| name.to_string()).collect());
        let toolbox = Toolbox::start(places(&sandbox), allowed);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut bench = Self { sandbox, runtime, toolbox, servers: Vec::new(), diagnostics: Vec::new() };
        bench.settle();
        bench
    }

    /// A toolbox with these `mcpServers` and this `config.toml`.
    fn configured(servers: Value, config: &str) -> Self {
        let sandbox = Sandbox::new();
        sandbox.write("sconce/mcp.json", json!({"mcpServers": servers}).to_string());
        sandbox.write("sconce/config.toml", config);
        Self::start(sandbox, None)
    }

    /// A toolbox whose one server is called `mock`.
    fn with(entry: Value) -> Self {
        Self::configured(json!({"mock": entry}), "")
    }

    /// A toolbox with all built-in tools on.
    fn built_in(config: &str) -> Self {
        Self::configured(json!({}), &format!("{config}\n[tools]\nfiles = true\nedit = true\nshell = true"))
    }

    /// Takes the next event. It returns those that answer a call.
    fn next(&mut self) -> Option<ToolEvent> {
        let event = self.runtime.block_on(async { tokio::time::timeout(support::TIMEOUT, self.toolbox.next()).await });
        match event.unwrap_or_else(|_| panic!("no event came: {:#?} {:#?}", self.servers, self.diagnostics)) {
            ToolEvent::Servers(servers) => self.servers = servers,
            ToolEvent::Diagnostic(diagnostic) => self.diagnostics.push(diagnostic),
            answer => return Some(answer),
        }
        None
    }

    fn until(&mut self, condition: impl Fn(&Self) -> bool) {
        while !condition(self) {
            assert!(self.next().is_none());
        }
    }

    /// Waits until all orders so far are carried out, and no server is starting.
    fn settle(&mut self) {
        self.preview("no_such_tool", json!({})).unwrap_err();
        self.until(|bench| bench.servers.iter().all(|server| server.state != ServerState::Starting));
    }

    fn switch(&mut self, name: &str, is_on: bool) {
        self.toolbox.switch(name, is_on);
        self.settle();
    }

    fn server(&self, name: &str) -> &ToolServer {
        self.servers.iter().find(|server| server.name == name).unwrap_or_else(|| panic!("{:#?}", self.servers))
    }

    fn offered(&self) -> Vec<String> {
        ToolServer::offered(&self.servers).into_iter().map(|tool| tool.name).collect()
    }

    fn preview(&mut self, name: &str, arguments: Value) -> Result<CallPreview, CallResult> {
        self.toolbox.preview(call(name, arguments));
        loop {
            if let Some(ToolEvent::Previewed { preview, .. }) = self.next() {
                return preview;
            }
        }
    }

    fn begin(&self, name: &str, arguments: Value) -> Control {
        self.toolbox.run(call(name, arguments), None)
    }

    fn finish(&mut self) -> CallResult {
        loop {
            if let Some(ToolEvent::Finished { result, diagnostics, .. }) = self.next() {
                self.diagnostics.extend(diagnostics);
                return result;
            }
        }
    }

    #[track_caller]
    fn ends(&mut self, status: CallStatus, name: &str, arguments: Value) -> String {
        self.begin(name, arguments);
        let result = self.finish();
        assert_eq!(result.status, status, "{result:?} {:#?}", self.diagnostics);
        result.text
    }

    #[track_caller]
    fn done(&mut self, name: &str, arguments: Value) -> String {
        self.ends(CallStatus::Done, name, arguments)
    }

    #[track_caller]
    fn failed(&mut self, name: &str, arguments: Value) -> String {
        self.ends(CallStatus::Failed, name, arguments)
    }

    /// Takes the only diagnostic so far, which must have this code.
    #[track_caller]
    fn told(&mut self, code: Code) -> String {
        let [only] = &std::mem::take(&mut self.diagnostics).try_into().unwrap_or_else(|all| panic!("{all:#?}"));
        let Diagnostic { subject, message, hint, .. } = only;
        assert!(only.code == code && !hint.is_empty(), "{only:?}");
        format!("{subject} | {message} | {hint}")
    }

    /// Waits until the server `mock` has failed, and returns its diagnostic.
    #[track_caller]
    fn failure(&mut self) -> String {
        self.until(|bench| matches!(bench.server("mock").state, ServerState::Failed(_)));
        assert_eq!(self.offered(), [""; 0]);
        self.told(Code::ToolServerFailed)
    }

    fn close(self) -> Sandbox {
        self.runtime.block_on(self.toolbox.close());
        self.sandbox
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in {text:?}");
}

/// A shell line that leaves two processes behind, and writes their ids to `file`. One ignores SIGTERM. On Linux the other
/// is a daemon, which has left its session and its parent.
fn litter(file: &std::path::Path) -> String {
    let detach = if cfg!(target_os = "linux") { "setsid" } else { "" };
    let file = file.display();
    format!(
        "(trap '' TERM; sleep 300 & echo $! >'{file}.part'); ({detach} sleep 300 & echo $! >>'{file}.part'); mv '{file}.part' '{file}'"
    )
}

/// Waits for the ids that [`litter`] writes.
fn littered(file: &std::path::Path) -> Vec<u32> {
    support::wait_until("the processes have started", || file.exists());
    fs::read_to_string(file).unwrap().lines().map(|id| id.parse().unwrap()).collect()
}

#[track_caller]
fn wait_until_gone(processes: &[u32]) {
    assert!(!processes.is_empty());
    support::wait_until("the processes are gone", || !processes.iter().copied().any(support::mcp::is_running));
}
