//! The real binary on a pseudo-terminal, and the screen that it draws there.

use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZeroU16;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Instant;

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use super::{Sandbox, TIMEOUT, program};

pub const ENTER: &str = "\r";
pub const ESC: &str = "\x1b";
pub const TAB: &str = "\t";
pub const UP: &str = "\x1b[A";
pub const DOWN: &str = "\x1b[B";
pub const LEFT: &str = "\x1b[D";
pub const PAGE_UP: &str = "\x1b[5~";
pub const CTRL_END: &str = "\x1b[1;5F";
/// What the composer shows when a model is loaded and nothing is going on.
pub const IDLE: &str = "› Send a message";

const FRAME_START: &[u8] = b"\x1b[?2026h";
const FRAME_END: &[u8] = b"\x1b[?2026l";

pub struct Pty {
    /// The master end of the terminal, which is unset once the terminal is closed.
    ends: Option<(Box<dyn MasterPty + Send>, File)>,
    child: Box<dyn Child + Send + Sync>,
    parser: vt100::Parser,
    /// Every byte of output so far. The screen shows the first `parsed` of them, which are whole frames.
    output: Vec<u8>,
    parsed: usize,
    modes_before: String,
}

impl Pty {
    /// Starts the program on a terminal of 80×24, in the sandbox's folder.
    pub fn start(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        Self::start_program(sandbox, program(), arguments)
    }

    pub fn start_program(sandbox: &Sandbox, program: &str, arguments: &[&str]) -> Self {
        let mut command = CommandBuilder::new(program);
        command.args(arguments);
        command.env_clear();
        sandbox.env().into_iter().for_each(|(name, value)| command.env(name, value));
        command.env("TERM", "xterm-256color");
        command.cwd(sandbox.path(""));
        let pair = native_pty_system().openpty(PtySize::default()).unwrap();
        let modes_before = format!("{:?}", pair.master.get_termios().unwrap());
        // SAFETY: the master is open for the whole statement.
        let file = unsafe { BorrowedFd::borrow_raw(pair.master.as_raw_fd().unwrap()) }.try_clone_to_owned().unwrap();
        let (child, parser) = (pair.slave.spawn_command(command).unwrap(), vt100::Parser::default());
        Self { ends: Some((pair.master, file.into())), child, parser, output: Vec::new(), parsed: 0, modes_before }
    }

    /// Moves the screen on by one frame, so that none is missed. Returns false once the program has closed the
    /// terminal.
    fn read(&mut self) -> bool {
        let new = &self.output[self.parsed..];
        let find = |mark: &[u8]| new.windows(mark.len()).position(|window| window == mark);
        let whole = find(FRAME_END).map(|end| end + FRAME_END.len()).or(find(FRAME_START)).unwrap_or(new.len());
        self.parser.process(&new[..whole]);
        self.parsed += whole;
        whole > 0 || self.receive()
    }

    fn receive(&mut self) -> bool {
        let Some((_, file)) = &mut self.ends else { return false };
        let mut readable = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one `pollfd`, which outlives the call.
        if unsafe { libc::poll(&mut readable, 1, 20) } <= 0 {
            return true;
        }
        let mut buffer = [0; 1 << 16];
        let length = file.read(&mut buffer).unwrap_or(0);
        self.output.extend_from_slice(&buffer[..length]);
        length > 0
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) -> &mut Self {
        // Only silence counts, since a large model takes its time and shows that it is busy.
        let mut heard = (Instant::now(), self.output.len());
        let deadline = Instant::now() + 5 * TIMEOUT;
        while !condition(self) {
            let is_open = self.read();
            if self.output.len() != heard.1 {
                heard = (Instant::now(), self.output.len());
            }
            let goes_on = is_open && heard.0.elapsed() < TIMEOUT / 4 && Instant::now() < deadline;
            assert!(goes_on || condition(self), "gave up waiting for {what} on\n{}", self.screen());
        }
        self
    }

    /// Waits for `text`, wherever its lines break.
    #[track_caller]
    pub fn see(&mut self, text: &str) -> &mut Self {
        self.wait_until(&format!("{text:?}"), |pty| pty.shows(text))
    }

    #[track_caller]
    pub fn see_no(&mut self, text: &str) -> &mut Self {
        self.wait_until(&format!("the end of {text:?}"), |pty| !pty.shows(text))
    }

    pub fn shows(&self, text: &str) -> bool {
        squeezed(&self.screen()).contains(&squeezed(text))
    }

    pub fn lines(&self) -> Vec<String> {
        self.parser.screen().rows(0, u16::MAX).map(|line| line.trim_end().to_owned()).collect()
    }

    pub fn screen(&self) -> String {
        self.lines().join("\n")
    }

    pub fn terminal(&self) -> &vt100::Screen {
        self.parser.screen()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output).into_owned()
    }

    /// The composer's text: the lines between the last two rules.
    pub fn composer(&self) -> String {
        let lines = self.lines();
        lines.rsplit(|line| line.starts_with("──")).nth(1).unwrap_or_default().join("\n")
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.ends.as_mut().unwrap().1.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn ctrl(&mut self, letter: char) -> &mut Self {
        self.press(&char::from(letter as u8 & 0x1f).to_string())
    }

    pub fn paste(&mut self, text: &str) -> &mut Self {
        self.press(&format!("\x1b[200~{text}\x1b[201~"))
    }

    /// Types the text, and presses Enter once it shows. Wait for its result before typing more, or that is a paste.
    #[track_caller]
    pub fn send(&mut self, text: &str) -> &mut Self {
        let end = squeezed(&text[text.floor_char_boundary(text.len().saturating_sub(60))..]);
        self.press(text).wait_until("the draft", |pty| squeezed(&pty.composer()).ends_with(&end)).press(ENTER)
    }

    /// Sends the text and waits until all that it started is done.
    #[track_caller]
    pub fn run(&mut self, text: &str) -> &mut Self {
        self.send(text).see(IDLE)
    }

    pub fn resize(&mut self, cols: u16, rows: u16) -> &mut Self {
        self.parser.set_size(NonZeroU16::new(rows).unwrap(), NonZeroU16::new(cols).unwrap());
        self.ends.as_ref().unwrap().0.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        self
    }

    /// Resizes, and waits for a frame of the new size.
    #[track_caller]
    pub fn resize_and_wait(&mut self, cols: u16, rows: u16) -> &mut Self {
        let is_whole = |pty: &Self| {
            let rule = &pty.lines()[usize::from(rows) - 2];
            *rule == "─".repeat(usize::from(cols))
        };
        self.resize(cols, rows).wait_until("a frame of the new size", is_whole)
    }

    pub fn id(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn signal(&mut self, signal: libc::c_int) -> &mut Self {
        // SAFETY: `kill` takes no pointer, and the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.id() as libc::pid_t, signal) }, 0);
        self
    }

    pub fn hang_up(&mut self) -> &mut Self {
        self.ends = None;
        self
    }

    #[track_caller]
    pub fn exit_status(&mut self) -> portable_pty::ExitStatus {
        let deadline = Instant::now() + TIMEOUT;
        while self.read() {
            assert!(Instant::now() < deadline, "it did not exit from\n{}", self.screen());
        }
        super::wait_until("it exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// Waits for the program to end with `status`, and to leave the terminal as it found it.
    #[track_caller]
    pub fn exits_with(&mut self, status: u32) {
        let ended = self.exit_status();
        assert_eq!((ended.signal(), ended.exit_code()), (None, status), "{}", self.screen());
        assert!(self.is_restored(), "the terminal is not restored");
    }

    pub fn is_restored(&self) -> bool {
        let (screen, output) = (self.terminal(), self.output());
        let modes = format!("{:?}", self.ends.as_ref().unwrap().0.get_termios().unwrap());
        !(screen.alternate_screen() || screen.hide_cursor() || screen.bracketed_paste())
            && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
            && output.matches("\x1b[>1u").count() == output.matches("\x1b[<u").count()
            && output.matches("\x1b[?7l").count() == output.matches("\x1b[?7h").count()
            && modes == self.modes_before
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.signal(libc::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect()
}
