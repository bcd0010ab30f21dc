//! The signals that end or stop the chat. Each leaves the terminal as it was found.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal as Stream, SignalKind, signal};

#[cfg_attr(not(unix), expect(dead_code))]
pub enum Signal {
    /// With this exit status.
    Leave(u8),
    Suspend,
    Continued,
}

#[cfg(unix)]
pub struct Signals {
    streams: Vec<(libc::c_int, Stream)>,
}

#[cfg(unix)]
impl Signals {
    pub fn listen() -> io::Result<Self> {
        let numbers = [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP, libc::SIGTSTP, libc::SIGCONT];
        let streams = numbers.into_iter().map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        Ok(Self { streams: streams.collect::<io::Result<_>>()? })
    }

    pub async fn next(&mut self) -> Signal {
        let number = std::future::poll_fn(|context| {
            let mut streams = self.streams.iter_mut();
            let ready = streams.find_map(|(number, stream)| stream.poll_recv(context).is_ready().then_some(*number));
            ready.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        });
        match number.await {
            libc::SIGTSTP => Signal::Suspend,
            libc::SIGCONT => Signal::Continued,
            number => Signal::Leave(128 + number as u8),
        }
    }
}

/// Stops this process until the shell continues it.
#[cfg(unix)]
pub fn suspend() {
    with_plain_job_control(|| {
        // SAFETY: `kill` takes no pointer. The process group is what the terminal itself stops on Ctrl+Z.
        unsafe { libc::kill(0, libc::SIGTSTP) };
    });
}

/// Leaves Ctrl+C and Ctrl+Z to the program that `wait` waits for: the first is not for the chat, and the second stops both.
#[cfg(unix)]
pub fn while_another_has_the_terminal<T>(wait: impl FnOnce() -> T) -> T {
    with_plain_job_control(|| with_handler(libc::SIGINT, libc::SIG_IGN, wait))
}

/// The caller takes the terminal again by itself. Doing so once more on SIGCONT would drop a key typed just then.
#[cfg(unix)]
fn with_plain_job_control<T>(run: impl FnOnce() -> T) -> T {
    with_handler(libc::SIGTSTP, libc::SIG_DFL, || with_handler(libc::SIGCONT, libc::SIG_DFL, run))
}

#[cfg(unix)]
fn with_handler<T>(number: libc::c_int, handler: libc::sighandler_t, run: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid `sigaction`, the handler is one of the two built in, and both pointers are to locals.
    let before = unsafe {
        let (mut action, mut before): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        action.sa_sigaction = handler;
        libc::sigaction(number, &action, &mut before);
        before
    };
    let result = run();
    // SAFETY: this puts back the action that the call above gave.
    unsafe { libc::sigaction(number, &before, std::ptr::null_mut()) };
    result
}

/// Elsewhere Ctrl+C arrives as a key, and there is no job control.
#[cfg(not(unix))]
pub struct Signals;

#[cfg(not(unix))]
impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self)
    }

    pub async fn next(&mut self) -> Signal {
        std::future::pending().await
    }
}

#[cfg(not(unix))]
pub fn suspend() {}

#[cfg(not(unix))]
pub fn while_another_has_the_terminal<T>(wait: impl FnOnce() -> T) -> T {
    wait()
}

impl Signals {
    /// Waits for a signal that means "leave".
    pub async fn interrupted(&mut self) {
        while !matches!(self.next().await, Signal::Leave(_)) {}
    }
}
