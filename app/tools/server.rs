//! One MCP server or group of built-in tools, and the state that it is in.

use sconce_protocol::Tool;
use sconce_session::ServerState;
use tokio::sync::oneshot;

use super::builtin::{BuiltIn, GROUPS};
use super::mcp::{Connection, Entry};

pub struct Server {
    pub name: String,
    pub origin: String,
    /// The server's entry in `mcp.json`. A built-in group has none.
    pub entry: Option<Entry>,
    pub state: ServerState,
    pub offers: Vec<Offer>,
    pub run: Option<Run>,
}

/// One start of an MCP server. Dropping it stops the server.
pub struct Run {
    pub id: u64,
    pub connection: Option<Connection>,
    pub _stop: oneshot::Sender<()>,
}

/// A tool, and the way to call it.
#[derive(Clone)]
pub struct Offer {
    pub tool: Tool,
    pub handler: Handler,
    /// A hash of the tool's definition and of its server's entry.
    pub version: String,
}

#[derive(Clone)]
pub enum Handler {
    BuiltIn(BuiltIn),
    Mcp { connection: Connection, own_name: String },
}

impl Server {
    pub fn built_in() -> Vec<Self> {
        let offer = |&it: &BuiltIn| Offer { tool: it.tool(), handler: Handler::BuiltIn(it), version: String::new() };
        let server = |&(name, about, tools): &(&str, &str, &[BuiltIn])| Self {
            name: name.to_owned(),
            origin: about.to_owned(),
            entry: None,
            state: ServerState::Off,
            offers: tools.iter().map(offer).collect(),
            run: None,
        };
        GROUPS.iter().map(server).collect()
    }

    pub fn of(name: String, entry: Entry) -> Self {
        let origin = entry.origin.clone();
        Self { name, origin, entry: Some(entry), state: ServerState::Off, offers: Vec::new(), run: None }
    }

    pub fn stop(&mut self, state: ServerState) {
        self.state = state;
        if self.run.take().is_some() {
            self.offers.clear();
        }
    }

    pub fn offer(&self, name: &str) -> Option<&Offer> {
        self.offers.iter().find(|offer| offer.tool.name == name)
    }

    /// Whether `name` is, or could be, the name of one of this server's tools.
    pub fn owns(&self, name: &str) -> bool {
        match self.entry {
            Some(_) => super::names::server_of(name) == Some(&self.name),
            None => self.offer(name).is_some(),
        }
    }

    /// Whether the server or the tool of this name is on while the user has not switched it.
    pub fn is_on_by_default(&self, name: &str) -> bool {
        match (&self.entry, self.offer(name).map(|offer| &offer.handler)) {
            (Some(entry), Some(Handler::Mcp { own_name, .. })) => !entry.disabled_tools.contains(own_name),
            (Some(entry), _) => !entry.is_disabled,
            (None, tool) => tool.is_some(),
        }
    }
}
