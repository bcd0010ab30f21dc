//! Parses a document in a second copy of this program, which can crash or be killed at no cost to the first.
//!
//! The parent writes a [`Request`] as a line of JSON, and then the document. The child answers in JSON, and exits.

use std::io::{self, BufRead, Read, Write};
use std::process::{self, Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, panic, thread};

use sconce_engine::Control;
use sconce_session::{Range, format};
use serde::{Deserialize, Serialize};

use super::{Document, Failure, Format};
use crate::{crash, paths};

/// The argument that makes this program act as the child. It holds the version, since an upgrade may replace the
/// program's file while the program runs.
const ARGUMENT: &str = concat!("--sconce-document-process=", env!("CARGO_PKG_VERSION"));
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// The heap that parsing may take, besides the document itself.
const MEMORY_BYTES: usize = 1_000_000_000;
const STACK_BYTES: usize = 64 << 20;
const CANCEL_POLL: Duration = Duration::from_millis(20);

static AVAILABLE: AtomicBool = AtomicBool::new(false);

type Answer = Result<Document, Failure>;

#[derive(Serialize, Deserialize)]
struct Request {
    format: Format,
    range: Option<Range>,
    length: usize,
}

/// Makes documents be parsed in a child process. Call it at the start of `main`; in the child it does not return.
/// `limit_memory` is called only in the child, with the bytes of heap that it may have from then on.
pub fn isolate(limit_memory: fn(usize)) {
    if env::args_os().nth(1).is_some_and(|argument| argument == ARGUMENT) {
        process::exit(serve(limit_memory).is_err().into());
    }
    AVAILABLE.store(true, Ordering::Relaxed);
}

pub(super) fn extract(format: Format, bytes: Vec<u8>, range: Option<Range>, control: &Control) -> Answer {
    // A unit test's program cannot act as the child.
    if !AVAILABLE.load(Ordering::Relaxed) {
        return super::extract(format, bytes, range);
    }
    let not_started = |error| Failure::Unreadable(format!("the process that reads documents did not start: {error}"));
    let mut child = spawn().map_err(not_started)?;
    let mut input = child.stdin.take().expect("it is piped");
    let mut output = child.stdout.take().expect("it is piped");
    let request = Request { format, range, length: bytes.len() };
    let (sender, receiver) = mpsc::channel();
    let started =
        thread::Builder::new().spawn(move || sender.send(exchange(&mut input, &mut output, &request, &bytes)));
    let answer = loop {
        match receiver.recv_timeout(CANCEL_POLL) {
            Ok(answer) => break answer.ok(),
            Err(RecvTimeoutError::Timeout) if control.is_cancelled() => break Some(Err(Failure::Cancelled)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break None,
        }
    };
    let _ = child.kill();
    let ended = child.wait_with_output()?;
    started.map_err(not_started)?;
    answer.unwrap_or_else(|| Err(cause_of_death(&ended)))
}

fn exchange(input: &mut ChildStdin, output: &mut ChildStdout, request: &Request, bytes: &[u8]) -> io::Result<Answer> {
    writeln!(input, "{}", serde_json::to_string(request)?)?;
    input.write_all(bytes)?;
    let mut answer = Vec::new();
    output.read_to_end(&mut answer)?;
    Ok(serde_json::from_slice(&answer)?)
}

/// Rust's runtime names a stack overflow or a failed allocation on standard error before it aborts.
fn cause_of_death(ended: &process::Output) -> Failure {
    let said = String::from_utf8_lossy(&ended.stderr);
    if said.contains("stack overflow") {
        Failure::Damaged("it is damaged: its parts are nested too deeply to read".to_owned())
    } else if said.contains("memory allocation") {
        let limit = format::bytes(MEMORY_BYTES as u64);
        Failure::TooLarge(format!("reading it ran out of memory, of which it may take {limit}"))
    } else if said.contains("--sconce-document-process") {
        Failure::Unreadable("sconce was upgraded while it ran, and must be started again to read documents".to_owned())
    } else {
        Failure::Unreadable(format!("the process that read it ended without an answer ({})", ended.status))
    }
}

fn spawn() -> io::Result<Child> {
    let mut command = Command::new(paths::own_program()?);
    command.arg(ARGUMENT).env("RUST_BACKTRACE", "0");
    #[cfg(unix)]
    {
        use std::os::unix::process::CommandExt;
        // In a group of its own, the child gets neither Ctrl+C nor Ctrl+Z from the terminal.
        command.process_group(0).arg0(env::args_os().next().unwrap_or_default());
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
}

/// The child's whole life. It keeps the time limit itself, so that the limit holds while the parent is suspended.
fn serve(limit_memory: fn(usize)) -> io::Result<()> {
    crash::leave_no_report();
    // A panic becomes a refusal or a warning. Messages for many pages would fill a pipe that nobody is reading yet.
    panic::set_hook(Box::new(|_| {}));
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    let Request { format, range, length } = serde_json::from_str(&line)?;
    let mut bytes = vec![0; length];
    io::stdin().read_exact(&mut bytes)?;
    // The input closes when the parent ends, however it ends.
    thread::Builder::new().spawn::<_, ()>(|| {
        let _ = io::stdin().read(&mut [0]);
        process::exit(0)
    })?;
    limit_memory(MEMORY_BYTES);
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || sender.send(super::extract(format, bytes, range)))?;
    let answer = receiver.recv_timeout(TIME_LIMIT).unwrap_or_else(|error| {
        Err(match error {
            RecvTimeoutError::Timeout => {
                let advice = if format == Format::Pdf { "; try a range of its pages" } else { "" };
                Failure::TooLarge(format!("reading it took over {} seconds{advice}", TIME_LIMIT.as_secs()))
            }
            RecvTimeoutError::Disconnected => Failure::Damaged("it is damaged, and its parser gave up".to_owned()),
        })
    });
    io::stdout().write_all(&serde_json::to_vec(&answer)?)?;
    io::stdout().flush()
}
