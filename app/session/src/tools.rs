//! The tools that the user has set up, as the front ends see them.

use sconce_protocol::Tool;

/// An MCP server, or a group of built-in tools.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolServer {
    pub name: String,
    /// What the server is, in a line: its command, its address, or what the built-in tools do.
    pub origin: String,
    pub state: ServerState,
    pub tools: Vec<ServerTool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServerState {
    Off,
    Starting,
    Ready,
    /// The server did not start or has died, for this reason.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServerTool {
    /// The tool as the model is offered it. Its name is unique among all servers.
    pub tool: Tool,
    pub is_on: bool,
}

/// What the user is shown of a call besides its arguments, before it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallPreview {
    /// The unified diff of an edit.
    pub diff: Option<String>,
    /// What "for this conversation" would allow, in words.
    pub scope: String,
    /// Equal for the calls that one such approval covers. It changes with the tool's definition.
    pub scope_key: String,
}

impl ToolServer {
    /// The tools that a model is offered: those that are on, of the servers that are ready.
    pub fn offered(servers: &[Self]) -> Vec<Tool> {
        let ready = servers.iter().filter(|server| server.state == ServerState::Ready);
        ready.flat_map(|server| &server.tools).filter(|it| it.is_on).map(|it| it.tool.clone()).collect()
    }
}
