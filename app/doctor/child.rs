//! Does each of the doctor's tasks in a second copy of this program. A driver that crashes, or that refuses all work
//! after a kernel's fault, then costs one line of the report.
//!
//! The child gets its task as an argument. It prints each diagnostic at once as a line of JSON, and its answer as soon
//! as it has one. A later answer replaces an earlier one.

use std::io::{self, Read};
use std::path::Path;
use std::process::{self, Stdio};
use std::time::Duration;
use std::{env, thread};

use sconce_engine::{GpuDescription, describe_gpu};
use sconce_protocol::{Code, Device, Diagnostic, Kernels};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

use super::trial::{self, Measured, Trial};
use crate::{crash, paths};

/// The argument that makes this program act as the child.
const ARGUMENT: &str = concat!("--sconce-doctor-process=", env!("CARGO_PKG_VERSION"));
/// How many of its last lines of standard error a crashed child gets in the report.
const LAST_LINES: usize = 12;
/// After this long a child counts as hung. It is ample for compiling a model's kernels on one core.
const DEADLINE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
enum Task {
    FindGpu(Device),
    Run(Trial),
}

#[derive(Serialize, Deserialize)]
enum Line<T> {
    Diagnostic(Diagnostic),
    Answer(T),
}

/// What a child has said. If it crashed or hung, the last diagnostic says so.
pub struct Ended<T> {
    pub answer: Option<T>,
    pub diagnostics: Vec<Diagnostic>,
    pub has_crashed: bool,
}

impl<T> Default for Ended<T> {
    fn default() -> Self {
        Self { answer: None, diagnostics: Vec::new(), has_crashed: false }
    }
}

/// Call this at the start of `main`. In the child it does not return.
pub fn isolate() {
    let mut arguments = env::args_os().skip(1);
    if arguments.next().is_none_or(|argument| argument != ARGUMENT) {
        return;
    }
    let task = arguments.next().and_then(|task| serde_json::from_slice(task.as_encoded_bytes()).ok());
    let Some(task) = task else { process::exit(2) };
    crash::leave_no_report();
    // The input closes when the parent ends, however it ends.
    thread::spawn::<_, ()>(|| {
        let _ = io::stdin().read(&mut [0]);
        process::exit(1)
    });
    let mut report = |diagnostic| say(&Line::<()>::Diagnostic(diagnostic));
    match task {
        Task::FindGpu(device) => {
            let (gpu, diagnostics) = describe_gpu(&trial::options(device, Kernels::Fast));
            diagnostics.into_iter().for_each(report);
            if let Some(gpu) = gpu {
                say(&Line::Answer(gpu));
            }
        }
        Task::Run(trial) => {
            let folder = arguments.next().unwrap_or_default();
            trial.run(Path::new(&folder), &mut report, &|measured| say(&Line::Answer(measured)));
        }
    }
    process::exit(0)
}

fn say<T: Serialize>(line: &Line<T>) {
    // A driver may have left a line of its own open.
    println!("\n{}", serde_json::to_string(line).expect("it is plain data"));
}

pub async fn find_gpu(device: Device, ended: &mut Ended<GpuDescription>) -> io::Result<()> {
    ask(&Task::FindGpu(device), Path::new(""), device, ended).await
}

pub async fn run(trial: Trial, folder: &Path, ended: &mut Ended<Measured>) -> io::Result<()> {
    ask(&Task::Run(trial), folder, trial.device, ended).await
}

/// Dropping the future kills the child. What it has said until then stays in `ended`.
async fn ask<T: DeserializeOwned>(task: &Task, folder: &Path, device: Device, ended: &mut Ended<T>) -> io::Result<()> {
    let mut command = Command::new(paths::own_program()?);
    command.arg(ARGUMENT).arg(serde_json::to_string(task)?).arg(folder).env("RUST_BACKTRACE", "0");
    // In a group of its own, the child does not get Ctrl+C, which would look like a crash.
    #[cfg(unix)]
    command.process_group(0).arg0(env::args_os().next().unwrap_or_default());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn()?;
    let _open_input = child.stdin.take();
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n');
    let (mut stderr, mut said) = (child.stderr.take().expect("it is piped"), Vec::new());
    let listen = async {
        while let Some(line) = lines.next_segment().await? {
            match serde_json::from_slice(&line) {
                Ok(Line::Diagnostic(diagnostic)) => ended.diagnostics.push(diagnostic),
                Ok(Line::Answer(answer)) => ended.answer = Some(answer),
                // A driver may print lines of its own.
                Err(_) => {}
            }
        }
        child.wait().await
    };
    let both = async { tokio::try_join!(listen, stderr.read_to_end(&mut said)) };
    let ending = match tokio::time::timeout(DEADLINE, both).await {
        Ok(Ok((status, _))) if status.success() => return Ok(()),
        Ok(ended) => format!("crashed ({})", ended?.0),
        Err(_) => format!("hung, and was ended after {} minutes", DEADLINE.as_secs() / 60),
    };

    let said = String::from_utf8_lossy(&said);
    let lines: Vec<_> = said.lines().filter(|line| !line.trim().is_empty()).collect();
    let last: String = lines[lines.len().saturating_sub(LAST_LINES)..].iter().map(|it| format!("\n  {it}")).collect();
    let message = format!("The process that ran this check {ending}.{last}");
    let code = if device == Device::Cpu { Code::InternalError } else { Code::DeviceFailed };
    ended.diagnostics.push(Diagnostic::new(code, "doctor", message, "Please report this, with the whole report."));
    ended.has_crashed = true;
    Ok(())
}
