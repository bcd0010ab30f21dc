//! The keeper: a second copy of this program, which starts one child and ends all that comes of it.
//!
//! It holds one end of a socket, the lifeline. The other end closes when sconce ends, even by SIGKILL. Then, or when the
//! child exits, the keeper ends every descendant and writes an [`Ending`] to the lifeline.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use libc::{c_int, pid_t};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use super::Ending;

/// The argument that makes this program act as a keeper. The lifeline, the grace and the command follow it.
pub const ARGUMENT: &str = "--sconce-tool-keeper";
/// How long the processes that a child leaves behind have to finish by themselves.
const LINGER: Duration = Duration::from_millis(100);
/// The time from SIGTERM to SIGKILL, in which a program such as git removes its lock files.
const TERM_GRACE: Duration = Duration::from_millis(500);
/// How long SIGKILL is repeated. Only a process of another user, or one stuck in the kernel, outlasts it.
const KILL_PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

/// Lets this program act as a keeper. Call it at the start of `main`; in a keeper it does not return.
pub fn isolate() {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let [flag, lifeline, grace, program, arguments @ ..] = &arguments[..] else { return };
    let number = |text: &OsString| text.to_str()?.parse::<c_int>().ok();
    let (true, Some(lifeline @ 3..), Some(grace @ 0..)) = (flag == ARGUMENT, number(lifeline), number(grace)) else {
        return;
    };
    // SAFETY: `fcntl` takes no pointer. Its success shows that the descriptor is open, and nothing here owns it yet.
    let mut lifeline = unsafe {
        if libc::fcntl(lifeline, libc::F_SETFD, libc::FD_CLOEXEC) < 0 {
            return;
        }
        UnixStream::from_raw_fd(lifeline)
    };
    let ending = keep(Command::new(program).args(arguments), &lifeline, Duration::from_millis(grace as u64));
    let ending = ending.unwrap_or_else(|error| Ending::Failed(error.to_string()));
    let _ = lifeline.write_all(&serde_json::to_vec(&ending).unwrap_or_default());
    process::exit(0);
}

fn keep(command: &mut Command, lifeline: &UnixStream, grace: Duration) -> io::Result<Ending> {
    // The channel carries the child's status, or `None` when the lifeline closes.
    let (sender, news) = mpsc::channel();
    let (mut lifeline, closed) = (lifeline.try_clone()?, sender.clone());
    thread::Builder::new().spawn(move || {
        let _ = io::copy(&mut lifeline, &mut io::sink());
        closed.send(None)
    })?;
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    #[cfg(target_os = "linux")]
    adopt_orphans(command);
    let child = match command.process_group(0).spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Ending::NotFound),
        spawned => spawned?.id() as pid_t,
    };
    for stream in 0..3 {
        // The pipes must close when the child closes them.
        // SAFETY: `dup2` takes no pointer, and the standard streams stay open.
        unsafe { libc::dup2(nothing.as_raw_fd(), stream) };
    }
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // A signal that is sent to every copy of this program must leave the keeper to its work.
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let reaper = thread::Builder::new().spawn(move || reap(child, &sender));
    let first = if reaper.is_ok() { news.recv().ok().flatten() } else { None };
    let status = first.or_else(|| news.recv_timeout(grace).ok().flatten());
    let left_processes = status.is_none() || !ends_within(LINGER, child, 0);
    if left_processes {
        signal_all(child, libc::SIGTERM);
        let _ = ends_within(TERM_GRACE, child, 0) || ends_within(KILL_PATIENCE, child, libc::SIGKILL);
    }
    reaper?;
    let status = status.or_else(|| news.recv_timeout(LINGER).ok().flatten());
    Ok(Ending::of(status.ok_or_else(|| io::Error::other("it could not be ended"))?, left_processes))
}

/// Makes a process whose parent ends the keeper's child, so that even a daemon stays among its descendants.
#[cfg(target_os = "linux")]
fn adopt_orphans(command: &mut Command) {
    // SAFETY: these forms of `prctl` take no pointer, and the call is async-signal-safe.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
        // If the keeper itself is killed, at least its child goes with it.
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        });
    }
}

fn reap(child: pid_t, news: &Sender<Option<ExitStatus>>) {
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to the local above.
        match unsafe { libc::waitpid(-1, &mut status, 0) } {
            ended if ended == child => _ = news.send(Some(ExitStatus::from_raw(status))),
            -1 if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted => return,
            _ => {}
        }
    }
}

/// Sends `signal` again and again until no process is left. Signal 0 only looks for them.
fn ends_within(patience: Duration, group: pid_t, signal: c_int) -> bool {
    let started = Instant::now();
    while signal_all(group, signal) {
        if started.elapsed() > patience {
            return false;
        }
        thread::sleep(POLL);
    }
    true
}

/// Signals the child's process group, and the descendants that have left it. Returns whether there was any process.
fn signal_all(group: pid_t, signal: c_int) -> bool {
    let descendants = descendants();
    // SAFETY: none of these calls takes a pointer. Each id was the keeper's own descendant a moment ago.
    unsafe {
        for &process in descendants.iter().filter(|&&process| libc::getpgid(process) != group) {
            libc::kill(process, signal);
        }
        libc::killpg(group, signal) == 0 || !descendants.is_empty()
    }
}

fn descendants() -> Vec<pid_t> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, ProcessRefreshKind::nothing().without_tasks());
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for (id, process) in system.processes() {
        if let Some(parent) = process.parent().filter(|_| process.status() != ProcessStatus::Zombie) {
            children.entry(parent.as_u32()).or_default().push(id.as_u32());
        }
    }
    let mut found = Vec::new();
    let mut pending = vec![process::id()];
    while let Some(parent) = pending.pop() {
        let own = children.remove(&parent).unwrap_or_default();
        found.extend(own.iter().map(|&id| id as pid_t));
        pending.extend(own);
    }
    found
}
