//! Copies to the clipboards that OSC 52 may not reach: tmux's and the system's.

use std::io::Write;
use std::process::{Command, Stdio};

use sconce_session::format::plural;

use crate::paths::from_env;

/// Copies `text` to tmux and to the system's clipboard, where they exist. Returns a message that says where it is known
/// to have arrived.
pub fn copy(text: &str) -> String {
    let is_set = |name| from_env(name).is_some();
    let in_tmux = is_set("TMUX") && feed(&["tmux", "load-buffer", "-w", "-"], text);
    let programs: [(bool, &[&str]); 4] = [
        (cfg!(target_os = "macos"), &["pbcopy"]),
        (is_set("WAYLAND_DISPLAY"), &["wl-copy"]),
        (is_set("DISPLAY"), &["xclip", "-selection", "clipboard"]),
        (is_set("DISPLAY"), &["xsel", "--clipboard", "--input"]),
    ];
    let size = plural(text.chars().count(), "character");
    if !is_over_ssh() && programs.iter().any(|(applies, program)| *applies && feed(program, text)) {
        format!("Copied {size}")
    } else if in_tmux {
        format!("Copied {size} to tmux's buffer")
    } else {
        format!("Sent {size} to the terminal's clipboard")
    }
}

/// Whether this machine's clipboard is not the user's.
pub fn is_over_ssh() -> bool {
    from_env("SSH_CONNECTION").is_some() || from_env("SSH_TTY").is_some()
}

/// Pipes `text` into a program, and returns whether the program took it.
fn feed(program: &[&str], text: &str) -> bool {
    let mut command = Command::new(program[0]);
    command.args(&program[1..]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().is_ok_and(|mut child| {
        let written = child.stdin.take().is_some_and(|mut input| input.write_all(text.as_bytes()).is_ok());
        child.wait().is_ok_and(|status| status.success()) && written
    })
}
