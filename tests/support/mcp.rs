//! A scripted MCP server, for stdio and for HTTP.
//!
//! Its logic runs in the test. For stdio, sconce starts a shell that passes its input on through one named pipe, and runs
//! the commands that come through another. So the server is a real process, and can misbehave in any way that a shell can.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Gate, MockServer, Response, Sandbox, Step, openai, wait_until};

const RELAY: &str = r#"mkfifo "$0/$$.in" "$0/$$.do"
exec 3<&0
cat <&3 >"$0/$$.in" &
echo $$ >>"$0/started"
while IFS= read -r step; do eval "$step"; done <"$0/$$.do""#;

/// One step of the server's answer to a message. With no steps, it never answers.
#[derive(Clone)]
pub enum Act {
    Result(Value),
    Error(i64, &'static str),
    /// Sends a notification without parameters.
    Notify(&'static str),
    Send(Value),
    /// Runs one line in the stdio server's shell.
    Shell(String),
}

impl Act {
    /// A call's result of one text.
    pub fn text(text: &str) -> Self {
        Self::Result(json!({"content": [{"type": "text", "text": text}]}))
    }

    pub fn shell(line: &str) -> Self {
        Self::Shell(line.to_owned())
    }

    /// The message that this step sends in answer to `request`, if it is no shell command.
    pub fn message(self, request: &Value) -> Result<Value, String> {
        match self {
            Self::Result(result) => Ok(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})),
            Self::Error(code, message) => {
                Ok(json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": code, "message": message}}))
            }
            Self::Notify(method) => Ok(json!({"jsonrpc": "2.0", "method": method})),
            Self::Send(message) => Ok(message),
            Self::Shell(line) => Err(line),
        }
    }
}

type Script = dyn Fn(&Value) -> Option<Vec<Act>> + Send + Sync;

/// A server with the tools `echo{text}`, `add{a,b}`, `big{bytes}`, `fail`, `hang` and `die`.
pub struct Mock {
    folder: Arc<TempDir>,
    state: Arc<State>,
}

struct State {
    script: Box<Script>,
    messages: Mutex<Vec<Value>>,
}

impl Default for Mock {
    fn default() -> Self {
        Self::new()
    }
}

impl Mock {
    pub fn new() -> Self {
        Self::scripted(|_| None)
    }

    /// A server that gives `script` each message first. Where that returns `None`, the server answers as usual.
    pub fn scripted(script: impl Fn(&Value) -> Option<Vec<Act>> + Send + Sync + 'static) -> Self {
        let state = Arc::new(State { script: Box::new(script), messages: Mutex::default() });
        let mock = Self { folder: Arc::new(TempDir::new().unwrap()), state: state.clone() };
        let folder = Arc::downgrade(&mock.folder);
        thread::spawn(move || {
            let mut served = 0;
            while let Some(folder) = folder.upgrade().map(|folder| folder.path().to_owned()) {
                for process in started(&folder).into_iter().skip(served) {
                    let (stem, state) = (folder.join(process.to_string()), state.clone());
                    thread::spawn(move || state.serve_stdio(&stem));
                    served += 1;
                }
                thread::sleep(Duration::from_millis(10));
            }
        });
        mock
    }

    /// A server that answers each request of one method with these steps.
    pub fn answering(method: &'static str, acts: Vec<Act>) -> Self {
        Self::scripted(move |message| (message["method"] == method).then(|| acts.clone()))
    }

    /// The stdio server's entry for `mcp.json`.
    pub fn entry(&self) -> Value {
        json!({"command": "sh", "args": ["-c", RELAY, self.folder.path()]})
    }

    /// Writes an `mcp.json` with this server alone, as `mock`.
    pub fn install(&self, sandbox: &Sandbox) {
        sandbox.write("sconce/mcp.json", json!({"mcpServers": {"mock": self.entry()}}).to_string());
    }

    /// Serves streamable HTTP. A call is answered with events, and any other request with plain JSON.
    pub fn serve_http(&self) -> MockServer {
        let answer = self.http();
        MockServer::start(move |request| answer(request))
    }

    /// The answers of [`Self::serve_http`], for a server that changes some of them.
    pub fn http(&self) -> impl Fn(&super::Request) -> Response + Send + Sync + use<> {
        let state = self.state.clone();
        move |request| {
            if request.method != "POST" {
                return Response::new(405, "");
            }
            let message = request.json();
            let answers: Vec<_> = state.answer(&message).into_iter().flat_map(|act| act.message(&message)).collect();
            let response = match &answers[..] {
                _ if message["id"].is_null() => Response::new(202, ""),
                [answer] if answer["id"] == message["id"] && message["method"] != "tools/call" => {
                    Response::new(200, answer.to_string()).with("content-type", "application/json")
                }
                _ => openai::stream(answers.iter().map(|it| Step::send(openai::event(it))))
                    .then(Step::Wait(Gate::default())),
            };
            if message["method"] == "initialize" { response.with("mcp-session-id", "session-1") } else { response }
        }
    }

    /// Every message that the server has received.
    pub fn messages(&self) -> Vec<Value> {
        self.state.messages.lock().unwrap().clone()
    }

    /// The tool's own name and the arguments of each call so far.
    pub fn calls(&self) -> Vec<(String, Value)> {
        let call = |it: &Value| (it["params"]["name"].as_str().unwrap().to_owned(), it["params"]["arguments"].clone());
        self.messages().iter().filter(|message| message["method"] == "tools/call").map(call).collect()
    }

    #[track_caller]
    pub fn wait_for(&self, method: &str) {
        wait_until(&format!("the server gets {method}"), || self.messages().iter().any(|it| it["method"] == method));
    }

    #[track_caller]
    pub fn wait_for_call(&self) {
        self.wait_for("tools/call");
    }

    /// The id of each process that has been started as this server.
    pub fn processes(&self) -> Vec<u32> {
        started(self.folder.path())
    }

    pub fn is_running(&self) -> bool {
        self.processes().into_iter().any(is_running)
    }
}

/// Whether a process that a test has caused is still there.
pub fn is_running(process: u32) -> bool {
    #[cfg(target_os = "linux")]
    return super::process::is_alive(process);
    // SAFETY: `kill` takes no pointer, and signal 0 is not delivered.
    #[cfg(not(target_os = "linux"))]
    return unsafe { libc::kill(process as libc::pid_t, 0) } == 0;
}

fn started(folder: &Path) -> Vec<u32> {
    fs::read_to_string(folder.join("started")).unwrap_or_default().lines().map(|id| id.parse().unwrap()).collect()
}

/// A tool as a server lists it, with required arguments of these names and types.
pub fn tool(name: &str, arguments: &[(&str, &str)]) -> Value {
    let properties: serde_json::Map<_, _> =
        arguments.iter().map(|&(it, kind)| (it.into(), json!({"type": kind}))).collect();
    let required: Vec<_> = properties.keys().cloned().collect();
    let schema = json!({"type": "object", "properties": properties, "required": required});
    json!({"name": name, "description": format!("The mock's {name}."), "inputSchema": schema})
}

impl State {
    fn serve_stdio(&self, stem: &Path) -> std::io::Result<()> {
        let input = File::open(stem.with_extension("in"))?;
        let mut shell = File::options().write(true).open(stem.with_extension("do"))?;
        let mut sent = 0;
        for line in BufReader::new(input).lines() {
            let message = serde_json::from_str(&line?)?;
            for act in self.answer(&message) {
                match act.message(&message) {
                    Ok(answer) => {
                        sent += 1;
                        let file = stem.with_extension(sent.to_string());
                        fs::write(&file, format!("{answer}\n"))?;
                        writeln!(shell, "cat '{}'", file.display())?;
                    }
                    Err(line) => writeln!(shell, "{line}")?,
                }
            }
        }
        Ok(())
    }

    fn answer(&self, message: &Value) -> Vec<Act> {
        self.messages.lock().unwrap().push(message.clone());
        (self.script)(message).unwrap_or_else(|| usual_answer(message))
    }
}

fn usual_answer(message: &Value) -> Vec<Act> {
    let arguments = &message["params"]["arguments"];
    let act = match (message["method"].as_str(), message["params"]["name"].as_str()) {
        (None, _) | (_, Some("hang")) => return Vec::new(),
        _ if message["id"].is_null() => return Vec::new(),
        (Some("initialize"), _) => Act::Result(json!({
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {"listChanged": true}},
            "serverInfo": {"name": "mock", "version": "1"},
        })),
        (Some("tools/list"), _) => Act::Result(json!({"tools": [
            tool("echo", &[("text", "string")]),
            tool("add", &[("a", "integer"), ("b", "integer")]),
            tool("big", &[("bytes", "integer")]),
            tool("fail", &[]),
            tool("hang", &[]),
            tool("die", &[]),
        ]})),
        (_, Some("echo")) => Act::text(arguments["text"].as_str().unwrap_or_default()),
        (_, Some("add")) => {
            Act::text(&["a", "b"].iter().flat_map(|it| arguments[it].as_i64()).sum::<i64>().to_string())
        }
        (_, Some("big")) => Act::text(&"x".repeat(arguments["bytes"].as_u64().unwrap_or_default() as usize)),
        (_, Some("fail")) => {
            Act::Result(json!({"content": [{"type": "text", "text": "It went wrong."}], "isError": true}))
        }
        (_, Some("die")) => Act::shell("echo 'mock: out of cheese' >&2; exit 3"),
        _ => Act::Error(-32601, "Method not found"),
    };
    vec![act]
}
