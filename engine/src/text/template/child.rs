//! Runs a template in a second copy of this program, which can crash or be killed at no cost to the first.
//!
//! The two exchange lines of JSON over the child's standard streams: first the template, then one conversation at a
//! time. Each line is answered with a text or a [`Failure`].

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, mpsc};
use std::{env, thread};

use serde::Serialize;

use super::jinja::{Compiled, Definition};
use super::{Failure, Parts, TemplateInput, TemplateOptions};
use crate::checkpoint::excerpt;

/// The argument that makes this program act as the child. It holds the version, since an upgrade may replace the
/// program's file while the program runs.
const ARGUMENT: &str = concat!("--sconce-template-process=", env!("CARGO_PKG_VERSION"));
const STACK_BYTES: usize = 16 << 20;
/// The memory that a template may take besides [`MEMORY_PER_BYTE`] times the conversation.
const MEMORY_BYTES: usize = 128 << 20;
/// The memory for each byte of the conversation. It covers the longest output allowed, in a buffer that grows by
/// doubling, and the copies of the conversation itself.
const MEMORY_PER_BYTE: usize = 40;

static AVAILABLE: AtomicBool = AtomicBool::new(false);

type Answer = Result<String, Failure>;

/// Makes chat templates run in a child process, so that none can crash this program or go on running once refused.
///
/// Call this function first in `main`. The child is this same program, and in the child the call does not return.
/// `limit_memory` is called only in the child, with the bytes of heap that it may have from then on.
pub fn isolate_templates(limit_memory: fn(usize)) {
    if env::args_os().nth(1).is_some_and(|argument| argument == ARGUMENT) {
        process::exit(serve(limit_memory).is_err().into());
    }
    AVAILABLE.store(true, Ordering::Relaxed);
}

pub fn is_available() -> bool {
    AVAILABLE.load(Ordering::Relaxed)
}

/// A template and its child process. Starting a process takes longer than a rendering, so it is kept until a rendering
/// fails.
pub struct Isolated {
    definition: Definition,
    child: Mutex<Option<Child>>,
}

impl Isolated {
    pub fn new(definition: Definition) -> Result<Self, Failure> {
        Ok(Self { child: Mutex::new(Some(Child::start(&definition)?)), definition })
    }

    pub fn render(&self, input: &TemplateInput, options: TemplateOptions, parts: &Parts) -> Answer {
        let mut slot = self.child.lock().unwrap_or_else(PoisonError::into_inner);
        let request = (input, options, parts);
        // A used child may have been killed while it was idle, or be full of cycles that earlier renderings leaked.
        // So only the death of a new one counts against the template.
        let used = slot.take().and_then(|mut child| Some((child.ask(&request).ok()?, child)));
        let (answer, child) = match used {
            Some(answered) => answered,
            None => {
                let mut child = Child::start(&self.definition)?;
                (child.ask(&request).unwrap_or_else(|_| Err(child.cause_of_death())), child)
            }
        };
        *slot = answer.is_ok().then_some(child);
        answer
    }
}

/// A child process that is killed when this value is dropped.
struct Child(process::Child);

impl Child {
    fn start(definition: &Definition) -> Result<Self, Failure> {
        let mut child = Self(spawn().map_err(|error| Failure::NoResources(error.to_string()))?);
        child.ask(definition).unwrap_or_else(|_| Err(child.cause_of_death()))?;
        Ok(child)
    }

    /// Sends a request and waits for the answer. The child enforces the time limit, so it answers or dies in time.
    fn ask(&mut self, request: &impl Serialize) -> io::Result<Answer> {
        write_line(self.0.stdin.as_mut().expect("it is piped"), request)?;
        let mut line = Vec::new();
        BufReader::new(self.0.stdout.as_mut().expect("it is piped")).read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }

    /// Rust's runtime names a stack overflow or a failed allocation on standard error before it aborts.
    fn cause_of_death(&mut self) -> Failure {
        let _ = self.0.kill();
        let mut said = String::new();
        let _ = self.0.stderr.as_mut().expect("it is piped").read_to_string(&mut said);
        Failure::Template(if said.contains("stack overflow") {
            "nested its values too deeply, and overflowed its stack.".to_owned()
        } else if said.contains("memory allocation") || said.contains("capacity overflow") {
            let megabytes = MEMORY_BYTES >> 20;
            format!("ran out of memory. Its limit is {megabytes} MB, plus {MEMORY_PER_BYTE} times the conversation.")
        } else {
            let status = self.0.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
            format!("crashed ({status}). {}", excerpt(said.trim().replace('\n', " "))).trim_end().to_owned()
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn spawn() -> io::Result<process::Child> {
    // On Linux, `/proc/self/exe` still leads to the running program after its file is replaced or removed.
    let own = Path::new("/proc/self/exe");
    let program = if cfg!(target_os = "linux") && own.exists() { PathBuf::from(own) } else { env::current_exe()? };
    let mut command = Command::new(program);
    command.arg(ARGUMENT).env("RUST_BACKTRACE", "0");
    #[cfg(unix)]
    {
        use std::os::unix::process::CommandExt;
        // In a group of its own, the child gets neither Ctrl+C nor Ctrl+Z from the terminal.
        command.process_group(0).arg0(env::args_os().next().unwrap_or_default());
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
}

fn write_line(output: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    output.write_all(&line)?;
    output.flush()
}

/// The child's main loop: it compiles the template, and then renders each conversation that arrives.
fn serve(limit_memory: fn(usize)) -> io::Result<()> {
    #[cfg(unix)]
    // SAFETY: the pointer is to a value that outlives the call. A core dump would put the conversation on disk.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    }
    let answer = |answer: Answer| write_line(&mut io::stdout(), &answer);
    let (sender, lines) = mpsc::channel();
    // The input closes when the parent ends, however it ends. That must stop a rendering too, so a thread watches it.
    let read = move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let _ = sender.send(line);
        }
        process::exit(0);
    };
    if let Err(error) = thread::Builder::new().spawn::<_, ()>(read) {
        io::stdin().read_line(&mut String::new())?;
        return answer(Err(Failure::NoResources(error.to_string())));
    }
    let mut template: Option<Compiled> = None;
    for line in lines {
        limit_memory(MEMORY_BYTES.saturating_add(MEMORY_PER_BYTE.saturating_mul(line.len())));
        let result = match &template {
            Some(template) => {
                let (input, options, parts): (TemplateInput, TemplateOptions, Parts) = serde_json::from_str(&line)?;
                template.render(&input, options, &parts)
            }
            None => Compiled::new(serde_json::from_str(&line)?, STACK_BYTES).map(|compiled| {
                template = Some(compiled);
                String::new()
            }),
        };
        if result.is_err() {
            return answer(result);
        }
        // The next request is read without a limit, since its size is not known yet.
        limit_memory(usize::MAX);
        answer(result)?;
    }
    Ok(())
}
