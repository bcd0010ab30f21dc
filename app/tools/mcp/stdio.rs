//! The stdio transport: one JSON message on each line of a child's standard input and output.
//!
//! The SDK's own transport drops a line that is no message, and reads an endless one for ever. Here the first is kept for
//! diagnostics, and the second ends the server.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::timeout;

use super::entry::Program;
use super::link::{CHECK, Link, MESSAGE_LIMIT, Problem};
use crate::tools::environment;
use crate::tools::process::{Ending, Process};

/// How long a server has to end by itself, once its input is closed.
const GRACE: Duration = Duration::from_millis(500);
/// How long the exit of a server is awaited, once its output is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How many messages may wait for a server that does not read.
const UNSENT_LIMIT: usize = 256;

pub struct Pipes {
    outgoing: Sender<Vec<u8>>,
    incoming: Receiver<ServerJsonRpcMessage>,
}

impl Transport<RoleClient> for Pipes {
    type Error = io::Error;

    fn send(&mut self, message: ClientJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let queued = serde_json::to_vec(&message).map_err(io::Error::from).and_then(|mut line| {
            line.push(b'\n');
            self.outgoing.try_send(line).map_err(|_| io::Error::other("the server does not read its input"))
        });
        std::future::ready(queued)
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.incoming.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the server. The returned task ends it, once `link` has failed.
pub fn start(program: &Program, own_program: &Path, link: Link) -> Result<(Pipes, JoinHandle<()>), Problem> {
    if !program.folder.is_dir() {
        return Err(Problem::new(format!("Its cwd, {}, is not a folder.", program.folder.display()), CHECK));
    }
    let mut command = Command::new(&program.command);
    command.args(&program.arguments).current_dir(&program.folder);
    command.envs(environment::for_server()).envs(program.variables.iter().cloned());
    let name = program.command.clone();
    let mut process = Process::spawn(own_program, command, [(); 3].map(|()| Stdio::piped()), GRACE)
        .map_err(|error| explain(&name, Ending::Failed(error.to_string())))?;
    let input = process.child.stdin.take().expect("it is piped");
    let output = process.child.stdout.take().expect("it is piped");
    let errors = tokio::spawn(read_errors(process.child.stderr.take().expect("it is piped"), link.clone()));
    let (outgoing, mut unsent) = mpsc::channel(UNSENT_LIMIT);
    let (received, incoming) = mpsc::channel(1);
    let pump = async move {
        tokio::select! {
            () = read_messages(output, &received, &link) => {}
            () = write_messages(input, &mut unsent) => {}
            _ = link.failed() => {}
        }
        if link.fault().is_none() {
            let exit = timeout(EXIT_TIMEOUT, async { tokio::join!(process.wait(), errors).0 }).await;
            link.fail(exit.map_or(Problem::new("It closed its output.", CHECK), |ending| explain(&name, ending)));
        }
        // The SDK sees the channels close only now, when the link can tell why.
        drop((received, unsent));
        process.end().await;
    };
    Ok((Pipes { outgoing, incoming }, tokio::spawn(pump)))
}

fn explain(command: &str, ending: Ending) -> Problem {
    match ending {
        Ending::Exited { how, .. } => Problem::new(format!("It has stopped ({how})."), CHECK),
        Ending::NotFound => {
            let hint = "Install it, or give its full path in mcp.json. npx comes with Node.js, and uvx with uv.";
            Problem::new(format!("Its command, {command}, was not found."), hint)
        }
        Ending::Failed(reason) => Problem::new(format!("Its command, {command}, could not run: {reason}."), CHECK),
    }
}

/// Returns when the output ends, or when the link has failed.
async fn read_messages(output: ChildStdout, received: &Sender<ServerJsonRpcMessage>, link: &Link) {
    let mut output = BufReader::with_capacity(1 << 16, output);
    loop {
        let mut line = Vec::new();
        let Ok(length @ 1..) = (&mut output).take(MESSAGE_LIMIT as u64 + 1).read_until(b'\n', &mut line).await else {
            return;
        };
        if length > MESSAGE_LIMIT {
            return link.fail(Problem::too_long());
        }
        // A server on Windows may write a byte order mark, or its own code page.
        let value: Value =
            serde_json::from_str(&encoding_rs::UTF_8.decode_with_bom_removal(&line).0).unwrap_or_default();
        if !link.count(length, Some(&value)) {
            return;
        }
        match sort(value, &line, link) {
            Some(message) => drop(received.send(message).await),
            None => yield_now().await,
        }
    }
}

/// Returns the line's message if it is one for the SDK. The server's log goes to the link, in whatever form it comes.
fn sort(value: Value, line: &[u8], link: &Link) -> Option<ServerJsonRpcMessage> {
    match value["method"].as_str() {
        Some("notifications/progress") => None,
        Some("notifications/message") => {
            let data = &value["params"]["data"];
            link.log((data.as_str().map_or_else(|| data.to_string(), str::to_owned) + "\n").as_bytes());
            None
        }
        // The SDK would drop an error that names no request.
        None if value["id"].is_null() => {
            link.log(line);
            None
        }
        _ => serde_json::from_value(value).inspect_err(|_| link.log(line)).ok(),
    }
}

/// Never returns: a server that has closed its input may still answer, or end with a cause.
async fn write_messages(mut input: ChildStdin, unsent: &mut Receiver<Vec<u8>>) {
    while let Some(line) = unsent.recv().await {
        let _ = input.write_all(&line).await;
    }
    std::future::pending().await
}

async fn read_errors(mut errors: ChildStderr, link: Link) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = errors.read(&mut buffer).await {
        link.log(&buffer[..length]);
        if !link.count(length, None) {
            return;
        }
    }
}
