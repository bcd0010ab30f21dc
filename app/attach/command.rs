//! Runs a command that the user typed, and makes an attachment of its output.

use std::io::{self, PipeReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use sconce_engine::Control;
use sconce_session::{Attachment, Gathered, format};

use super::{CANCELLED, terminal_text};

/// The most bytes of output. It is half of a message, which leaves room for the rest.
const OUTPUT_LIMIT: usize = 4_000_000;
/// How many reads of the pipe may wait to be collected.
const CHUNKS_AHEAD: usize = 16;
const POLL: Duration = Duration::from_millis(10);
/// How long output is awaited after the shell has ended, if something else still holds the pipe.
const LINGER: Duration = Duration::from_millis(500);

enum End {
    Exited(ExitStatus),
    /// The shell has exited, and left a process that may write more.
    LeftRunning(ExitStatus),
    TooMuchOutput,
    Cancelled,
}

/// Runs `text` in the user's shell, without a terminal or input. A command that fails is attached like any other.
pub fn run_command(text: &str, control: &Control) -> Result<Gathered, String> {
    let text = text.trim();
    let mut output = Vec::new();
    let mut warnings = Vec::new();
    let ending = match run(text, &mut output, control)
        .map_err(|error| format!("The command could not run: {error}."))?
    {
        End::Cancelled => return Err(CANCELLED.to_owned()),
        End::Exited(status) => describe_exit(status),
        End::LeftRunning(status) => {
            warnings
                .push("The command left a process running. What that writes from now on is not attached.".to_owned());
            describe_exit(status)
        }
        End::TooMuchOutput => {
            let limit = format::bytes(OUTPUT_LIMIT as u64);
            let whole_lines = output[..OUTPUT_LIMIT].iter().rposition(|&byte| byte == b'\n');
            output.truncate(whole_lines.filter(|&end| end > OUTPUT_LIMIT / 2).unwrap_or(OUTPUT_LIMIT));
            warnings.push(format!("The command was stopped after {limit} of output, and only that is attached."));
            format!("stopped, with its output cut at {limit}")
        }
    };
    let (decoded, _, has_bad_bytes) = encoding_rs::UTF_8.decode(&output);
    if decoded.contains('\0') {
        return Err(format!("The command ran ({ending}), but its output is binary, not text."));
    }
    if has_bad_bytes {
        warnings.push("Some of the output is not UTF-8, and is replaced by \u{FFFD}.".to_owned());
    }
    let attachment = Attachment {
        name: text.to_owned(),
        ending: Some(ending),
        text: terminal_text::plain(&decoded),
        is_fresh: true,
        ..Attachment::default()
    };
    Ok(Gathered { files: vec![attachment], warnings, ..Gathered::default() })
}

fn run(text: &str, output: &mut Vec<u8>, control: &Control) -> io::Result<End> {
    // One pipe for both streams keeps their order.
    let (reader, writer) = io::pipe()?;
    let chunks = read_in_background(reader)?;
    let mut command = shell(text);
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let spawned = command.spawn();
    let mut child =
        spawned.map_err(|error| io::Error::other(format!("{}: {error}", command.get_program().display())))?;
    // The pipe ends only once this process's copies of it are closed.
    drop(command);
    let end = watch(&mut child, &chunks, output, control);
    drop(chunks);
    if !matches!(end, Ok(End::Exited(_) | End::LeftRunning(_))) {
        kill_all(&mut child);
        child.wait()?;
    }
    end
}

fn watch(child: &mut Child, chunks: &Receiver<Vec<u8>>, output: &mut Vec<u8>, control: &Control) -> io::Result<End> {
    let mut exited_at = None;
    loop {
        let chunk = chunks.recv_timeout(POLL);
        output.extend(chunk.as_deref().unwrap_or_default());
        if control.is_cancelled() {
            return Ok(End::Cancelled);
        }
        if output.len() > OUTPUT_LIMIT {
            return Ok(End::TooMuchOutput);
        }
        let is_closed = chunk == Err(RecvTimeoutError::Disconnected);
        match child.try_wait()? {
            Some(status) if is_closed => return Ok(End::Exited(status)),
            Some(status) if exited_at.get_or_insert_with(Instant::now).elapsed() > LINGER => {
                output.extend(chunks.try_iter().take(CHUNKS_AHEAD).flatten());
                return Ok(End::LeftRunning(status));
            }
            None if is_closed => thread::sleep(POLL),
            _ => {}
        }
    }
}

/// Reads the pipe to its end even if nobody listens any more, so that a process left in the background can go on writing.
fn read_in_background(mut pipe: PipeReader) -> io::Result<Receiver<Vec<u8>>> {
    let (sender, receiver) = mpsc::sync_channel(CHUNKS_AHEAD);
    thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        loop {
            match pipe.read(&mut buffer) {
                Ok(length @ 1..) => _ = sender.send(buffer[..length].to_vec()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break,
            }
        }
    })?;
    Ok(receiver)
}

pub fn describe_exit(status: ExitStatus) -> String {
    status.code().map_or_else(|| format!("ended by {status}").replace(':', ""), |code| format!("exit status {code}"))
}

#[cfg(unix)]
pub fn shell(text: &str) -> Command {
    use std::os::unix::process::CommandExt;
    let mut command = Command::new(crate::paths::from_env("SHELL").unwrap_or_else(|| "/bin/sh".into()));
    command.arg("-c").arg(text);
    // In a session of its own, the command cannot open the chat's terminal, and its process group can be killed whole.
    // SAFETY: between fork and exec the closure only calls `setsid`, which is async-signal-safe, and reads `errno`.
    unsafe { command.pre_exec(|| if libc::setsid() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }) };
    command
}

/// Ends the shell's process group. SIGTERM comes first, so that a program such as git can remove its lock files.
#[cfg(unix)]
fn kill_all(child: &mut Child) {
    const GRACE: Duration = Duration::from_millis(300);
    let group = child.id() as libc::pid_t;
    // SAFETY: `killpg` takes no pointer. The group is the child's own, and its id is not reused while it has a member.
    let signal = |number| unsafe { libc::killpg(group, number) } == 0;
    let started = Instant::now();
    let mut is_alive = signal(libc::SIGTERM);
    while is_alive && started.elapsed() < GRACE {
        thread::sleep(POLL);
        let _ = child.try_wait();
        is_alive = signal(0);
    }
    if is_alive {
        signal(libc::SIGKILL);
    }
}

#[cfg(windows)]
pub fn shell(text: &str) -> Command {
    use std::os::windows::process::CommandExt;
    const CREATE_NO_WINDOW: u32 = 0x0800_0000;
    let mut command = Command::new("cmd");
    // With `/S`, cmd removes the outer quotes and leaves the rest as it was typed.
    command.args(["/S", "/C"]).raw_arg(format!("\"{text}\"")).creation_flags(CREATE_NO_WINDOW);
    command
}

#[cfg(windows)]
fn kill_all(child: &mut Child) {
    let _ = Command::new("taskkill").args(["/T", "/F", "/PID", &child.id().to_string()]).output();
    let _ = child.kill();
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::attach::tests::Tree;

    /// Runs `script` in `sh`, whatever the user's shell is.
    fn run_script(script: &str, control: &Control) -> Result<(Attachment, Vec<String>), String> {
        let mut gathered = run_command(&format!("sh -c '{script}'"), control)?;
        Ok((gathered.files.remove(0), gathered.warnings))
    }

    /// Makes a named pipe. Reading it ends only when every process that has it open is gone.
    fn fifo(tree: &Tree) -> String {
        assert!(Command::new("mkfifo").arg(tree.path("fifo")).status().unwrap().success());
        tree.path("fifo")
    }

    #[test]
    fn both_streams_come_in_order_with_the_exit_status() {
        let script = r#"echo one; echo two >&2; cat; printf "1%%\r\033[31mthree\n"; exit 3"#;
        let (output, warnings) = run_script(script, &Control::default()).unwrap();
        assert_eq!(output.text, "one\ntwo\nthree\n");
        assert_eq!(output.ending.as_deref(), Some("exit status 3"));
        assert_eq!(warnings, [""; 0]);
    }

    #[test]
    fn a_signal_is_named() {
        assert_eq!(describe_exit(std::os::unix::process::ExitStatusExt::from_raw(9)), "ended by signal 9 (SIGKILL)");
    }

    #[test]
    fn output_that_is_not_text_says_so() {
        let (output, warnings) = run_script(r#"printf "caf\351""#, &Control::default()).unwrap();
        assert_eq!(output.text, "caf\u{FFFD}");
        assert!(warnings[0].contains("not UTF-8"));
        assert!(run_script(r#"printf "a\000b""#, &Control::default()).unwrap_err().contains("binary"));
    }

    #[test]
    fn endless_output_is_cut() {
        let (output, warnings) = run_script("yes line", &Control::default()).unwrap();
        assert!(output.text.len() <= OUTPUT_LIMIT && output.text.ends_with("line\nline"));
        assert_eq!(output.ending.as_deref(), Some("stopped, with its output cut at 4 MB"));
        assert_eq!(warnings.len(), 1);
    }

    #[test]
    fn cancelling_ends_even_a_child_that_ignores_sigterm() {
        let tree = Tree::of("");
        let fifo = fifo(&tree);
        let control = Control::default();
        let script = format!(r#"trap "" TERM; (sleep 30; echo survived) > {fifo} & wait"#);
        thread::scope(|scope| {
            let running = scope.spawn(|| run_script(&script, &control));
            let held = File::open(&fifo).unwrap();
            control.cancel();
            assert_eq!(io::read_to_string(held).unwrap(), "");
            assert_eq!(running.join().unwrap(), Err(CANCELLED.to_owned()));
        });
    }

    #[test]
    fn a_process_left_in_the_background_holds_nothing_up() {
        let tree = Tree::of("");
        let fifo = fifo(&tree);
        let (output, warnings) = run_script(&format!("cat {fifo} & echo started"), &Control::default()).unwrap();
        std::fs::write(&fifo, "late").unwrap();
        assert_eq!(output.text, "started\n");
        assert!(warnings[0].contains("left a process running"));
    }
}
