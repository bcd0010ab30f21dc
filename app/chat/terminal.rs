//! Takes the terminal over, and gives it back on every way out.

use std::io::{self, BufWriter, Stdout, Write};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{panic, thread};

use crossterm::clipboard::CopyToClipboard;
use crossterm::terminal::{BeginSynchronizedUpdate, EndSynchronizedUpdate, disable_raw_mode, enable_raw_mode};
use crossterm::{execute, queue};
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use sconce_ui::Chat;

use super::answers::QUESTIONS;
use super::redraw::{self, AmbiguousRows};
use super::thumbnails::Thumbnails;
use crate::crash;

/// Turns on the alternate screen, bracketed paste and unambiguous key reports, and turns off line wrapping.
const MODES_ON: &str = "\x1b[?1049h\x1b[?7l\x1b[?2004h\x1b[>1u";
/// Ends any half-drawn frame, undoes [`MODES_ON`], and shows the cursor.
const MODES_OFF: &str = "\x1b[?2026l\x1b[0m\x1b[<u\x1b[?2004l\x1b[?7h\x1b[?1049l\x1b[?25h";
/// Turns on reports of mouse buttons and drags. crossterm's command also asks for every movement, which would wake an
/// idle chat.
const MOUSE_ON: &str = "\x1b[?1000h\x1b[?1002h\x1b[?1006h";
const MOUSE_OFF: &str = "\x1b[?1006l\x1b[?1002l\x1b[?1000l";
/// The size of the output buffer, which lets any frame go out in one write.
const FRAME_BYTES: usize = 1 << 20;

/// Whether the chat has taken the terminal over. It is a static because the panic hook needs it.
static TAKEN: AtomicBool = AtomicBool::new(false);

pub struct Screen {
    /// The terminal is never dropped, since that would print to one that may be gone, and panic.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    ambiguous_rows: AmbiguousRows,
    pub(super) thumbnails: Thumbnails,
    mouse: bool,
}

impl Screen {
    pub fn open(mouse: bool) -> io::Result<Self> {
        let backend = CrosstermBackend::new(BufWriter::with_capacity(FRAME_BYTES, io::stdout()));
        let terminal = ManuallyDrop::new(Terminal::new(backend)?);
        let mut screen =
            Self { terminal, ambiguous_rows: AmbiguousRows::default(), thumbnails: Thumbnails::default(), mouse };
        restore_on_panic();
        #[cfg(windows)]
        if !crossterm::ansi_support::supports_ansi() {
            return Err(io::Error::other("it takes no escape sequences; use Windows Terminal"));
        }
        screen.enter()?;
        // Windows would hand the answers over as typed keys.
        if cfg!(unix) {
            screen.write(QUESTIONS)?;
        }
        Ok(screen)
    }

    /// Takes the terminal over, and sets every mode afresh.
    pub fn enter(&mut self) -> io::Result<()> {
        // The system stops a background job at this call, before it can read or change the shell's modes.
        #[cfg(unix)]
        // SAFETY: `tcflow` takes no pointer.
        unsafe {
            libc::tcflow(libc::STDIN_FILENO, libc::TCOON);
        }
        if TAKEN.swap(true, Ordering::SeqCst) {
            // A shell may have changed the modes while this process was stopped.
            disable_raw_mode()?;
        } else {
            crash::guard_terminal(&[MOUSE_OFF, MODES_OFF]);
            self.write(MODES_ON)?;
        }
        enable_raw_mode()?;
        self.set_mouse(self.mouse)?;
        self.repaint()
    }

    /// Makes the next frame a whole one.
    pub fn repaint(&mut self) -> io::Result<()> {
        // `Terminal::clear` would wait for the terminal to say where the cursor is.
        let size = self.terminal.size()?;
        self.ambiguous_rows = AmbiguousRows::default();
        self.clear_graphics()?;
        self.terminal.resize(size.into())
    }

    pub fn leave(&mut self) {
        if TAKEN.load(Ordering::SeqCst) {
            let _ = self.clear_graphics();
        }
        restore();
    }

    fn clear_graphics(&mut self) -> io::Result<()> {
        let sequence = self.thumbnails.clear();
        self.write(&sequence)
    }

    pub fn set_mouse(&mut self, on: bool) -> io::Result<()> {
        self.mouse = on;
        #[cfg(windows)]
        capture_mouse(on);
        self.write(if on { MOUSE_ON } else { MOUSE_OFF })
    }

    pub fn draw(&mut self, chat: &mut Chat) -> io::Result<()> {
        queue!(self.terminal.backend_mut(), BeginSynchronizedUpdate)?;
        let mut graphics = String::new();
        let frame = self.terminal.draw(|frame| {
            let placements = chat.draw(frame);
            graphics = self.thumbnails.paint(frame.buffer_mut(), &placements);
        })?;
        let rows = self.ambiguous_rows.changed(frame.buffer);
        redraw::draw(self.terminal.backend_mut(), &rows)?;
        self.terminal.backend_mut().write_all(graphics.as_bytes())?;
        execute!(self.terminal.backend_mut(), EndSynchronizedUpdate)
    }

    /// Copies `text` to the terminal's clipboard by OSC 52, which also works over ssh.
    pub fn copy(&mut self, text: &str) -> io::Result<()> {
        execute!(self.terminal.backend_mut(), CopyToClipboard::to_clipboard_from(text))
    }

    fn write(&mut self, sequence: &str) -> io::Result<()> {
        let output = self.terminal.backend_mut();
        output.write_all(sequence.as_bytes())?;
        output.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Gives the terminal back. Errors are ignored, as they mean that the terminal is gone.
fn restore() {
    if TAKEN.swap(false, Ordering::SeqCst) {
        let mut output = io::stdout();
        let _ = write!(output, "{MOUSE_OFF}{MODES_OFF}").and_then(|()| output.flush());
        #[cfg(windows)]
        capture_mouse(false);
        let _ = disable_raw_mode();
        crash::release_terminal();
    }
}

/// Sets the Windows console's own mode for the mouse. Ending a capture that never began fails, and does no harm.
#[cfg(windows)]
fn capture_mouse(on: bool) {
    use crossterm::event::{DisableMouseCapture, EnableMouseCapture};
    let _ = if on { execute!(io::stdout(), EnableMouseCapture) } else { execute!(io::stdout(), DisableMouseCapture) };
}

/// Installs the panic hook. A panic on this thread ends the chat and restores the terminal. One on another thread is
/// caught and shown as a diagnostic, so it prints nothing.
fn restore_on_panic() {
    let (chat_thread, print) = (thread::current().id(), panic::take_hook());
    panic::set_hook(Box::new(move |panic| {
        if thread::current().id() == chat_thread {
            restore();
        }
        if !TAKEN.load(Ordering::SeqCst) {
            print(panic);
        }
    }));
}
