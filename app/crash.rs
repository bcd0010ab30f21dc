//! The last steps of a process that cannot go on: it gives the terminal back, names the cause, and ends by the signal.
//!
//! The handler interrupts any code, perhaps with a lock held or the stack used up. So it neither allocates nor locks.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Whether an allocation has failed. Rust answers that with a plain abort, which the handler cannot tell from any
/// other.
static ALLOCATION_FAILED: AtomicBool = AtomicBool::new(false);

pub fn note_failed_allocation() {
    ALLOCATION_FAILED.store(true, SeqCst);
}

#[cfg(unix)]
pub use unix::{guard_terminal, install, leave_no_report, release_terminal};

/// Windows has no such signals, and ends an aborted process without running any of its code.
#[cfg(not(unix))]
pub fn install() {}

#[cfg(not(unix))]
pub fn guard_terminal(_reset: &[&'static str]) {}

#[cfg(not(unix))]
pub fn release_terminal() {}

#[cfg(not(unix))]
pub fn leave_no_report() {}

#[cfg(unix)]
mod unix {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::{mem, ptr};

    use super::{ALLOCATION_FAILED, AtomicBool, SeqCst};

    const BUG: &str = "Unless another program sent that signal, this is a bug in sconce; please report it.";
    const OUT_OF_MEMORY: [&str; 2] =
        ["a failed allocation: memory ran out", "Close other programs, or raise the limit that `ulimit -v` shows."];
    /// Each signal, what it means, and what the user can do.
    const FAULTS: [(c_int, [&str; 2]); 7] = [
        (
            libc::SIGBUS,
            [
                "SIGBUS: the model's file, or another file in use, was cut short or became unreadable",
                "Check that file and its disk, and start sconce again.",
            ],
        ),
        (libc::SIGSEGV, ["SIGSEGV: an invalid memory access", BUG]),
        (libc::SIGABRT, ["SIGABRT: an abort", BUG]),
        (libc::SIGILL, ["SIGILL: an instruction that this processor lacks", BUG]),
        (libc::SIGFPE, ["SIGFPE: an arithmetic fault", BUG]),
        (libc::SIGTRAP, ["SIGTRAP: a trap", BUG]),
        (libc::SIGSYS, ["SIGSYS: a forbidden system call", "Check the sandbox that sconce runs in."]),
    ];

    type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

    /// For each of [`FAULTS`], the handler that was there before. Rust's own recognises a stack overflow.
    static EARLIER: OnceLock<[Option<Handler>; FAULTS.len()]> = OnceLock::new();
    /// The terminal's modes as they were found, and the escape sequences that undo the rest.
    static TERMINAL: OnceLock<(libc::termios, String)> = OnceLock::new();
    static GUARDED: AtomicBool = AtomicBool::new(false);
    static CRASHING: AtomicBool = AtomicBool::new(false);

    pub fn install() {
        extern "C" fn do_nothing(_: c_int) {}
        EARLIER.get_or_init(|| FAULTS.map(|(signal, _)| replace_handler(signal)));
        // SAFETY: both functions are safe to run at any moment.
        unsafe {
            // A write past `ulimit -f` then fails with an error. Unlike SIG_IGN, a handler is not passed on to children.
            libc::signal(libc::SIGXFSZ, do_nothing as extern "C" fn(c_int) as libc::sighandler_t);
            // A driver's library may call `exit`.
            libc::atexit(restore_terminal);
        }
    }

    /// Turns an abort into a plain exit, for a child process that is expected to abort on bad input. The system then
    /// writes no crash report, and no core dump with the user's text in it.
    pub fn leave_no_report() {
        extern "C" fn exit(signal: c_int) {
            // SAFETY: `_exit` takes no pointers, and is async-signal-safe.
            unsafe { libc::_exit(128 + signal) }
        }
        // SAFETY: the pointer is to a value that outlives the call, and the handler is safe to run at any moment.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::signal(libc::SIGABRT, exit as extern "C" fn(c_int) as libc::sighandler_t);
        }
    }

    /// Records the terminal's modes, so call it before they are changed. Until [`release_terminal`], a crash writes
    /// `reset` and puts the modes back.
    pub fn guard_terminal(reset: &[&'static str]) {
        // SAFETY: all zeros is a valid `termios`, and the pointer is to that local.
        let modes = unsafe {
            let mut modes: libc::termios = mem::zeroed();
            (libc::tcgetattr(libc::STDIN_FILENO, &mut modes) == 0).then_some(modes)
        };
        if let Some(modes) = modes {
            TERMINAL.get_or_init(|| (modes, reset.concat()));
            GUARDED.store(true, SeqCst);
        }
    }

    pub fn release_terminal() {
        GUARDED.store(false, SeqCst);
    }

    fn replace_handler(signal: c_int) -> Option<Handler> {
        // SAFETY: all zeros is a valid `sigaction`, and the pointers are to locals. A handler that was installed with
        // SA_SIGINFO has the type `Handler`.
        unsafe {
            let (mut action, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = on_fault as Handler as libc::sighandler_t;
            // Rust gives each of its threads a second stack, on which a handler can run after an overflow.
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigfillset(&mut action.sa_mask);
            libc::sigaction(signal, &action, &mut earlier);
            let is_function = ![libc::SIG_DFL, libc::SIG_IGN].contains(&earlier.sa_sigaction);
            (is_function && earlier.sa_flags & libc::SA_SIGINFO != 0)
                .then(|| mem::transmute::<libc::sighandler_t, Handler>(earlier.sa_sigaction))
        }
    }

    extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        // A cut file faults in every thread of a kernel at once. The first reports it, and ends the others.
        while CRASHING.swap(true, SeqCst) {
            // SAFETY: `pause` takes no arguments.
            unsafe { libc::pause() };
        }
        restore_terminal();
        let Some(place) = FAULTS.iter().position(|fault| fault.0 == signal) else { return };
        let ran_out = signal == libc::SIGABRT && ALLOCATION_FAILED.load(SeqCst);
        let [cause, hint] = if ran_out { OUT_OF_MEMORY } else { FAULTS[place].1 };
        for text in ["sconce: ended by ", cause, ".\n", hint, "\n"] {
            write_all(libc::STDERR_FILENO, text);
        }
        // SAFETY: these calls take no pointers, and are async-signal-safe.
        unsafe { libc::signal(libc::SIGABRT, libc::SIG_DFL) };
        if let Some(earlier) = EARLIER.get().and_then(|handlers| handlers[place]) {
            // After a stack overflow, Rust's handler names the thread and aborts. Otherwise it returns.
            earlier(signal, info, context);
        }
        // SAFETY: these calls take no pointers, and are async-signal-safe. The signal is blocked in its handler, and
        // ends the process when this returns.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }

    extern "C" fn restore_terminal() {
        let Some((modes, reset)) = TERMINAL.get().filter(|_| GUARDED.swap(false, SeqCst)) else { return };
        // SAFETY: the pointers are to a static and to a literal, and each call is async-signal-safe.
        unsafe {
            // Another thread may still be drawing. The rest of its frame must not reach the restored screen.
            let terminal = libc::dup(libc::STDOUT_FILENO);
            if terminal >= 0 {
                libc::dup2(libc::open(c"/dev/null".as_ptr(), libc::O_WRONLY), libc::STDOUT_FILENO);
            }
            write_all(terminal.max(libc::STDOUT_FILENO), reset);
            libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, ptr::from_ref(modes));
        }
    }

    fn write_all(file: c_int, text: &str) {
        let mut rest = text.as_bytes();
        // SAFETY: the pointer and the length are those of `rest`.
        while let written @ 1.. = unsafe { libc::write(file, rest.as_ptr().cast(), rest.len()) } {
            rest = &rest[written as usize..];
        }
    }
}
