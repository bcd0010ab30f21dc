//! The toolbox's own thread: it keeps the servers in the state that the switches ask for, and hands out calls.

use std::collections::VecDeque;
use std::mem;
use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, ToolCall};
use sconce_session::{CallPreview, CallResult, ServerState, ServerTool, ToolServer, did_you_mean, format};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::call::{self, Call, Shown};
use super::mcp::{self, Problem, Update};
use super::server::{Handler, Offer, Run, Server};
use super::{CLOSE_TIMEOUT, Places, ToolEvent, names};
use crate::config::{self, Config, ToolSettings};

/// How many previews are kept for calls that have not run.
const PREVIEWS_KEPT: usize = 16;

pub enum Order {
    Switch { name: String, is_on: bool },
    Restart(String),
    Reload,
    Preview(ToolCall),
    Run { call: ToolCall, room: Option<usize>, control: Control },
    Close(oneshot::Sender<()>),
}

/// What the registry's tasks tell it.
enum News {
    Server { run: u64, update: Update },
    Previewed(ToolCall, Result<(CallPreview, Shown), CallResult>),
    Finished(ToolCall, (CallResult, Vec<Diagnostic>)),
}

pub struct Registry {
    places: Places,
    /// The names that the command line allows, which stand in for the servers' switches.
    allowed: Option<Vec<String>>,
    settings: ToolSettings,
    servers: Vec<Server>,
    published: Option<Vec<ToolServer>>,
    previews: VecDeque<(ToolCall, Shown)>,
    running: Vec<(ToolCall, Control)>,
    runs_started: u64,
    tasks: JoinSet<()>,
    news: (UnboundedSender<News>, UnboundedReceiver<News>),
    events: UnboundedSender<ToolEvent>,
}

impl Registry {
    pub fn new(places: Places, allowed: Option<Vec<String>>, events: UnboundedSender<ToolEvent>) -> Self {
        Self {
            places,
            allowed,
            settings: ToolSettings::default(),
            servers: Server::built_in(),
            published: None,
            previews: VecDeque::new(),
            running: Vec::new(),
            runs_started: 0,
            tasks: JoinSet::new(),
            news: unbounded_channel(),
            events,
        }
    }

    pub async fn serve(mut self, mut orders: UnboundedReceiver<Order>) {
        if self.allowed.as_ref().is_none_or(|names| !names.is_empty()) {
            self.load();
            self.check_allowed();
        }
        let closing = loop {
            self.follow_switches();
            self.publish();
            tokio::select! {
                order = orders.recv() => match order {
                    Some(Order::Switch { name, is_on }) => self.switch(&name, is_on),
                    Some(Order::Restart(name)) => self.reload(|server| server.name == name),
                    Some(Order::Reload) => self.reload(|server| matches!(server.state, ServerState::Failed(_))),
                    Some(Order::Preview(call)) => self.preview(call),
                    Some(Order::Run { call, room, control }) => self.run(call, room, control),
                    Some(Order::Close(done)) => break Some(done),
                    None => break None,
                },
                Some(news) = self.news.1.recv() => self.hear(news),
                Some(_) = self.tasks.join_next() => {}
            }
        };
        self.servers.clear();
        self.running.iter().for_each(|(_, control)| control.cancel());
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, async { while self.tasks.join_next().await.is_some() {} }).await;
        drop(closing);
    }

    fn report(&self, diagnostic: Diagnostic) {
        let _ = self.events.send(ToolEvent::Diagnostic(diagnostic));
    }

    /// Reads the user's files. A server whose entry is unchanged keeps running, and so do all if `mcp.json` is broken.
    fn load(&mut self) {
        // The toolbox's owner reads `config.toml` too, and reports its mistakes.
        self.settings = Config::load_from(&self.places.config_file).0.tools;
        let (entries, mistakes) = mcp::read_entries(&self.places);
        mistakes.into_iter().for_each(|mistake| self.report(mistake));
        let Some(entries) = entries else { return };
        let (built_in, mut old): (Vec<_>, Vec<_>) =
            mem::take(&mut self.servers).into_iter().partition(|server| server.entry.is_none());
        self.servers = built_in;
        let names = names::for_servers(entries.iter().map(|entry| entry.name.as_str()), &self.names());
        for (name, entry) in names.into_iter().zip(entries) {
            let is_same = |it: &Server| it.name == name && it.entry.as_ref().is_some_and(|it| it.is_same(&entry));
            let server = match old.iter().position(is_same) {
                Some(index) => Server { entry: Some(entry), ..old.swap_remove(index) },
                None => Server::of(name, entry),
            };
            self.servers.push(server);
        }
    }

    fn reload(&mut self, restarts: impl Fn(&Server) -> bool) {
        self.load();
        self.servers.iter_mut().filter(|server| restarts(server)).for_each(|server| server.stop(ServerState::Off));
    }

    /// The names of all servers, and of the tools that are known.
    fn names(&self) -> Vec<&str> {
        let tools = self.servers.iter().flat_map(|server| &server.offers).map(|offer| offer.tool.name.as_str());
        self.servers.iter().map(|server| server.name.as_str()).chain(tools).collect()
    }

    /// Settles which server each allowed name belongs to. If one is unknown, nothing is allowed.
    fn check_allowed(&mut self) {
        let Some(typed) = self.allowed.take() else { return };
        let names: Result<Vec<_>, _> = typed.iter().map(|name| self.settle(name)).collect();
        self.allowed = Some(names.map_err(|unknown| self.report(unknown)).unwrap_or_default());
    }

    fn settle(&self, typed: &str) -> Result<String, Diagnostic> {
        let listed = self.servers.iter().find(|server| server.name == typed || server.owns(typed));
        let written = self.servers.iter().find(|server| server.entry.as_ref().is_some_and(|it| it.name == typed));
        match (listed, written) {
            (Some(listed), Some(written)) if listed.entry.is_none() => {
                let tools: Vec<_> = listed.offers.iter().map(|offer| offer.tool.name.as_str()).collect();
                let hint = format!("Write {} for the server, or name the built-in {}.", written.name, tools.join(", "));
                let message = "It is the name of built-in tools, and also of a server in mcp.json.";
                Err(Diagnostic::new(Code::InputInvalid, typed, message, hint))
            }
            (_, Some(written)) => Ok(written.name.clone()),
            (Some(_), None) => Ok(typed.to_owned()),
            (None, None) => Err(self.unknown(typed)),
        }
    }

    fn unknown(&self, typed: &str) -> Diagnostic {
        let message = format!("No server or tool has this name.{}", did_you_mean(typed, self.names(), ""));
        let hint = match self.servers.iter().find(|server| server.owns(typed) && !server.offers.is_empty()) {
            Some(server) => {
                let tools: Vec<_> = server.offers.iter().map(|offer| offer.tool.name.clone()).collect();
                format!("The tools of {} are {}.", server.name, format::listed(&tools))
            }
            None => {
                let servers: Vec<_> = self.servers.iter().map(|server| server.name.clone()).collect();
                let (servers, file) = (format::listed(&servers), self.places.mcp_file.display());
                format!("Name one of {servers}, or one tool as SERVER__TOOL. Servers are added in {file}.")
            }
        };
        Diagnostic::new(Code::InputInvalid, typed, message, hint)
    }

    fn is_switched_on(&self, server: &Server, name: &str) -> bool {
        self.settings.switches.get(name).copied().unwrap_or_else(|| server.is_on_by_default(name))
    }

    fn is_server_on(&self, server: &Server) -> bool {
        match &self.allowed {
            Some(names) => names.iter().any(|name| *name == server.name || server.owns(name)),
            None => self.is_switched_on(server, &server.name),
        }
    }

    fn is_tool_on(&self, server: &Server, name: &String) -> bool {
        match &self.allowed {
            Some(names) => names.contains(name) || (names.contains(&server.name) && self.is_switched_on(server, name)),
            None => self.is_switched_on(server, name),
        }
    }

    fn switch(&mut self, name: &str, is_on: bool) {
        let Some(index) = self.servers.iter().position(|server| server.name == name || server.offer(name).is_some())
        else {
            return self.report(self.unknown(name));
        };
        let server = &self.servers[index];
        let mut changes = vec![(name.to_owned(), is_on)];
        // One tool of a group that is off comes on alone.
        if is_on && server.name != name && !self.is_server_on(server) {
            let others = server.offers.iter().filter(|offer| offer.tool.name != name);
            changes.extend(others.map(|offer| (offer.tool.name.clone(), false)));
            changes.push((server.name.clone(), true));
        }
        // A switch that agrees with the default is not kept, so that a later `disabled` in `mcp.json` takes effect.
        let unless_default = |(name, is_on): (String, bool)| {
            let kept = Some(is_on).filter(|&is_on| is_on != server.is_on_by_default(&name));
            (name, kept)
        };
        let changes: Vec<_> = changes.into_iter().map(unless_default).collect();
        if let Err(unsaved) = config::save_tool_switches(&self.places.config_file, &changes) {
            self.report(unsaved);
        }
        for (name, is_on) in changes {
            match is_on {
                Some(is_on) => self.settings.switches.insert(name, is_on),
                None => self.settings.switches.remove(&name),
            };
        }
        if matches!(self.servers[index].state, ServerState::Failed(_)) {
            self.servers[index].stop(ServerState::Off);
        }
    }

    fn follow_switches(&mut self) {
        for index in 0..self.servers.len() {
            if !self.is_server_on(&self.servers[index]) {
                self.servers[index].stop(ServerState::Off);
            } else if self.servers[index].state == ServerState::Off {
                self.start(index);
            }
        }
    }

    fn start(&mut self, index: usize) {
        let Some(entry) = self.servers[index].entry.clone() else {
            self.servers[index].state = ServerState::Ready;
            return;
        };
        entry.warnings.iter().for_each(|warning| self.report(warning.clone()));
        self.runs_started += 1;
        let run = self.runs_started;
        let (stop, stopped) = oneshot::channel();
        let server = &mut self.servers[index];
        server.state = ServerState::Starting;
        server.run = Some(Run { id: run, connection: None, _stop: stop });
        let news = self.news.0.clone();
        let report = move |update| _ = news.send(News::Server { run, update });
        let (program, patience) = (self.places.program.clone(), self.settings.start_time);
        self.tasks.spawn(async move {
            let serving = mcp::serve(&entry, &program, patience, stopped, &report);
            if AssertUnwindSafe(serving).catch_unwind().await.is_err() {
                report(Update::Failed(Problem::new("Its connection ended in a panic.", call::BUG)));
            }
        });
    }

    fn publish(&mut self) {
        let describe = |server: &Server| {
            let tool = |it: &Offer| ServerTool { tool: it.tool.clone(), is_on: self.is_tool_on(server, &it.tool.name) };
            let tools = server.offers.iter().map(tool).collect();
            ToolServer { name: server.name.clone(), origin: server.origin.clone(), state: server.state.clone(), tools }
        };
        let servers: Vec<_> = self.servers.iter().map(describe).collect();
        if self.published.as_ref() != Some(&servers) {
            self.published = Some(servers.clone());
            let _ = self.events.send(ToolEvent::Servers(servers));
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Server { run, update } => {
                let is_its = |server: &Server| server.run.as_ref().is_some_and(|it| it.id == run);
                if let Some(index) = self.servers.iter().position(is_its) {
                    self.update(index, update);
                }
            }
            News::Previewed(call, outcome) => {
                let preview = outcome.map(|(preview, shown)| {
                    self.previews.truncate(PREVIEWS_KEPT - 1);
                    self.previews.push_front((call.clone(), shown));
                    preview
                });
                let _ = self.events.send(ToolEvent::Previewed { call, preview });
            }
            News::Finished(call, (result, diagnostics)) => {
                if let Some(index) = self.running.iter().position(|(running, _)| *running == call) {
                    self.running.remove(index);
                }
                // The owner must know of a server's death before it offers the model tools again.
                for index in 0..self.servers.len() {
                    let connection = self.servers[index].run.as_ref().and_then(|run| run.connection.as_ref());
                    if let Some(problem) = connection.and_then(|connection| connection.fault()) {
                        self.update(index, Update::Failed(problem));
                    }
                }
                self.publish();
                let _ = self.events.send(ToolEvent::Finished { call, result, diagnostics });
            }
        }
    }

    fn update(&mut self, index: usize, update: Update) {
        let server = &mut self.servers[index];
        let name = server.name.clone();
        match update {
            Update::Warning(Problem { message, hint }) => {
                self.report(Diagnostic::new(Code::ToolIgnored, name, message, hint));
            }
            Update::Failed(Problem { message, hint }) => {
                server.stop(ServerState::Failed(message.clone()));
                self.report(Diagnostic::new(Code::ToolServerFailed, name, message, hint));
            }
            Update::Tools(connection, tools) => {
                let names = names::for_tools(&name, tools.iter().map(|tool| tool.name.as_str()));
                let fingerprint = server.entry.as_ref().map_or("", |entry| &entry.fingerprint);
                let offer = |(mut tool, name): (sconce_protocol::Tool, String)| {
                    let version = names::hash(&format!("{fingerprint} {}", serde_json::json!(tool)));
                    let own_name = mem::replace(&mut tool.name, name);
                    Offer { tool, handler: Handler::Mcp { connection: connection.clone(), own_name }, version }
                };
                server.offers = tools.into_iter().zip(names).map(offer).collect();
                if let Some(run) = &mut server.run {
                    run.connection = Some(connection);
                }
                if mem::replace(&mut server.state, ServerState::Ready) == ServerState::Starting {
                    let server = &self.servers[index];
                    let absent =
                        self.allowed.iter().flatten().filter(|it| server.owns(it) && server.offer(it).is_none());
                    absent.for_each(|name| self.report(self.unknown(name)));
                }
            }
        }
    }

    /// Finds the tool of a call, which must be on.
    fn prepare(&self, call: &ToolCall, room: Option<usize>) -> Result<Call, CallResult> {
        let server = self.servers.iter().find(|server| server.owns(&call.name));
        let problem = match server.map(|server| (server, &server.state, server.offer(&call.name))) {
            Some((server, ServerState::Ready, Some(offer))) if self.is_tool_on(server, &call.name) => {
                return Ok(Call::new(offer.clone(), call.arguments.clone(), &self.places, &self.settings, room));
            }
            Some((_, ServerState::Failed(cause), _)) => {
                format!("its server has failed. {}", cause.trim_end_matches('.'))
            }
            Some((_, ServerState::Starting, _)) => "its server is still starting".to_owned(),
            Some((_, ServerState::Off, _) | (_, _, Some(_))) => "it is switched off".to_owned(),
            Some((_, ServerState::Ready, None)) | None => "there is no such tool".to_owned(),
        };
        Err(call::failed(format!("{} was not run: {problem}.", call.name)))
    }

    fn preview(&mut self, call: ToolCall) {
        self.previews.retain(|(previewed, _)| *previewed != call);
        let prepared = self.prepare(&call, None);
        let news = self.news.0.clone();
        self.tasks.spawn(async move {
            let outcome = AssertUnwindSafe(async { prepared?.preview().await }).catch_unwind().await;
            let _ = news.send(News::Previewed(call, outcome.unwrap_or_else(|_| Err(call::lost()))));
        });
    }

    fn run(&mut self, call: ToolCall, room: Option<usize>, control: Control) {
        let previewed = self.previews.iter().position(|(previewed, _)| *previewed == call);
        let shown = previewed.and_then(|index| self.previews.remove(index)).map(|(_, shown)| shown);
        let prepared = self.prepare(&call, room);
        self.running.push((call.clone(), control.clone()));
        let news = self.news.0.clone();
        self.tasks.spawn(async move {
            let outcome = match prepared {
                Ok(prepared) => AssertUnwindSafe(prepared.run(shown, &control)).catch_unwind().await,
                Err(refusal) => Ok((refusal, Vec::new())),
            };
            let _ = news.send(News::Finished(call, outcome.unwrap_or_else(|_| (call::lost(), Vec::new()))));
        });
    }
}
