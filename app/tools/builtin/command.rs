//! `run_command`.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use sconce_protocol::Code;
use sconce_session::format;
use tokio::sync::oneshot;

use crate::attach;
use crate::tools::output::{self, Output, Stop};
use crate::tools::process::{Ending, Process};
use crate::tools::{Places, environment};

/// A command that has written this much is stopped.
const FLOOD_BYTES: u64 = 64_000_000;
/// How much is kept of each end of the output, at least. Colours and progress bars shrink when they become plain text.
const KEPT_BYTES: usize = 256_000;
/// How long the end of the output is awaited, if a process that is not the command's holds the pipe.
const LINGER: Duration = Duration::from_millis(500);

pub fn shell_name() -> String {
    Path::new(attach::shell("").get_program()).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Runs `text` in the user's shell until it ends or `stop` comes. `limit` is the most bytes of its output to return.
pub async fn run_command(
    text: &str,
    places: &Places,
    limit: usize,
    stop: impl Future<Output = Stop>,
) -> Result<Output, String> {
    let not_run = |error: io::Error| format!("The command could not run: {error}.");
    let mut command = attach::shell(text);
    command.current_dir(&places.working_folder).envs(environment::for_command());
    // One pipe for both streams keeps their order.
    let (reader, writer) = io::pipe().map_err(not_run)?;
    let streams = [Stdio::null(), writer.try_clone().map_err(not_run)?.into(), writer.into()];
    let ends = Arc::new(Mutex::new(Ends { room: limit.max(KEPT_BYTES), ..Ends::default() }));
    let (flood, mut read) = oneshot::channel();
    let filled = ends.clone();
    thread::Builder::new().spawn(move || collect(reader, &filled, flood)).map_err(not_run)?;
    let mut process = Process::spawn(&places.program, command, streams, Duration::ZERO).map_err(not_run)?;

    let mut output = Output::default();
    let ending = tokio::select! {
        biased;
        Ok(()) = &mut read => None,
        ending = process.wait() => Some(ending),
        stop = stop => {
            output.stop = Some(stop);
            None
        }
    };
    process.end().await;
    if !read.is_terminated() {
        let _ = tokio::time::timeout(LINGER, read).await;
    }
    let ends = std::mem::take(&mut *ends.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
    ends.describe(&mut output, limit);
    match ending {
        Some(Ending::Exited { how, is_success, left_processes }) => {
            output.is_error = !is_success;
            output.notes.push(how);
            if left_processes {
                let message = "The command left processes running, and they were ended.".to_owned();
                output.tell(Code::ToolIgnored, message, "Start a program that must keep running in another terminal.");
            }
        }
        Some(Ending::NotFound) => return Err(format!("The command could not run: {} was not found.", shell_name())),
        Some(Ending::Failed(reason)) => return Err(not_run(io::Error::other(reason))),
        None if output.stop.is_some() => {}
        None => {
            output.is_error = true;
            let message = format!("The command was stopped after {} of output.", format::bytes(FLOOD_BYTES));
            output.tell(Code::ToolResultCut, message, "Have it write less, or write to a file.");
        }
    }
    Ok(output)
}

/// Reads the pipe to its end, and then drops `flood`. If the command writes too much, `flood` is sent instead.
fn collect(mut pipe: PipeReader, ends: &Mutex<Ends>, flood: oneshot::Sender<()>) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = match pipe.read(&mut buffer) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            _ => return,
        };
        if ends.lock().is_ok_and(|mut ends| ends.add(&buffer[..length]) > FLOOD_BYTES) {
            let _ = flood.send(());
            return;
        }
    }
}

/// The first and the last bytes of a command's output.
#[derive(Default)]
struct Ends {
    room: usize,
    start: Vec<u8>,
    end: VecDeque<u8>,
    total: u64,
}

impl Ends {
    /// Returns the size of the output so far.
    fn add(&mut self, bytes: &[u8]) -> u64 {
        let (start, end) = bytes.split_at(bytes.len().min(self.room - self.start.len()));
        self.start.extend(start);
        self.end.extend(end);
        self.end.drain(..self.end.len().saturating_sub(self.room));
        self.total += bytes.len() as u64;
        self.total
    }

    fn describe(mut self, output: &mut Output, limit: usize) {
        let is_whole = self.total == (self.start.len() + self.end.len()) as u64;
        if is_whole {
            self.start.extend(self.end.drain(..));
        }
        let plain = |bytes: &[u8]| attach::plain_text(&encoding_rs::UTF_8.decode(bytes).0);
        output.text = plain(&self.start);
        if encoding_rs::UTF_8.decode(&self.start).0.contains('\0') {
            output.notes.push("The output has NUL bytes, which are left out.".to_owned());
        }
        if !is_whole {
            output.text = output::excerpt(&output.text, &plain(self.end.make_contiguous()), limit);
            output.cut = Some(output::middle_left_out(self.total));
        }
    }
}
