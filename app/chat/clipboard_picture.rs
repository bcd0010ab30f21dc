//! Takes a picture from the system's clipboard. A terminal pastes only text, so this asks the system's own programs.

use std::io::{ErrorKind, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sconce_engine::Control;
use sconce_engine::picture::MAX_BYTES;
use sconce_session::{Gathered, format};

use super::clipboard::is_over_ssh;
use crate::attach;
use crate::paths::from_env;

/// How long a program may take. It waits for the application that owns the clipboard, which may hang.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const URI_LIST: &str = "text/uri-list";
/// The types that can be read, with the lossless one first.
const TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const NO_PICTURE: &str = "The clipboard holds no picture. To paste text, use the terminal's own key.";

/// A program that lists the clipboard's MIME types, and gives the one that is named after the arguments of `get`.
struct Program {
    /// The variable that is set if its window system runs.
    display: &'static str,
    list: &'static [&'static str],
    get: &'static [&'static str],
}

const PROGRAMS: [Program; 2] = [
    Program {
        display: "WAYLAND_DISPLAY",
        list: &["wl-paste", "--list-types"],
        get: &["wl-paste", "--no-newline", "--type"],
    },
    Program {
        display: "DISPLAY",
        list: &["xclip", "-selection", "clipboard", "-o", "-t", "TARGETS"],
        get: &["xclip", "-selection", "clipboard", "-o", "-t"],
    },
];

/// Writes the clipboard's picture to standard output as a PNG, or nothing if there is none.
const POWERSHELL: &str = "Add-Type -AssemblyName System.Windows.Forms, System.Drawing; \
    $image = [Windows.Forms.Clipboard]::GetImage(); if ($image) { $png = New-Object IO.MemoryStream; \
    $image.Save($png, [Drawing.Imaging.ImageFormat]::Png); $png.WriteTo([Console]::OpenStandardOutput()) }";

enum Content {
    Picture(Vec<u8>),
    /// Files that were copied in a file manager.
    Files(Vec<String>),
}

enum Failure {
    NotInstalled,
    /// A sentence for the user.
    Reason(String),
}

/// Returns the clipboard's picture, or the files that were copied to it. The error is a sentence.
pub fn read() -> Result<Gathered, String> {
    if is_over_ssh() {
        return Err(
            "Over ssh, sconce cannot reach your clipboard. Copy the file to this machine, and /attach it.".into()
        );
    }
    let content = if cfg!(target_os = "macos") {
        on_macos()
    } else if cfg!(windows) || from_env("WSL_DISTRO_NAME").is_some() {
        on_windows()
    } else {
        on_wayland_or_x11()
    };
    match content {
        Ok(Content::Picture(bytes)) if bytes.is_empty() => Err(NO_PICTURE.to_owned()),
        Ok(Content::Picture(bytes)) => {
            let picture = attach::picture_from("The clipboard's picture".to_owned(), bytes)?;
            Ok(Gathered { files: vec![picture], ..Gathered::default() })
        }
        Ok(Content::Files(paths)) if paths.iter().all(|path| attach::names_pictures(path)) => {
            attach::gather(&paths, &Control::default())
        }
        Ok(Content::Files(_)) => {
            Err("The clipboard holds files that are not pictures. /attach takes those.".to_owned())
        }
        Err(Failure::Reason(reason)) => Err(reason),
        Err(Failure::NotInstalled) => Err("To read the clipboard, sconce needs wl-paste on Wayland, xclip on X11, \
            osascript on macOS, or PowerShell on Windows."
            .to_owned()),
    }
}

fn on_wayland_or_x11() -> Result<Content, Failure> {
    let mut programs = PROGRAMS.iter().filter(|program| from_env(program.display).is_some()).peekable();
    if programs.peek().is_none() {
        return Err(Failure::Reason("There is no clipboard here, since neither Wayland nor X11 is running.".into()));
    }
    let mut contents = programs.map(Program::read);
    contents.find(|content| !matches!(content, Err(Failure::NotInstalled))).unwrap_or(Err(Failure::NotInstalled))
}

impl Program {
    fn read(&self) -> Result<Content, Failure> {
        let types = output(self.list, MAX_BYTES)?;
        let types = String::from_utf8_lossy(&types);
        let has = |wanted: &str| types.lines().any(|offered| offered == wanted);
        let get = |wanted: &str| output(&[self.get, &[wanted]].concat(), MAX_BYTES);
        if let Some(best) = TYPES.into_iter().find(|wanted| has(wanted)) {
            return get(best).map(Content::Picture);
        }
        if has(URI_LIST) {
            let list = String::from_utf8_lossy(&get(URI_LIST)?).into_owned();
            let files: Vec<_> = list.lines().filter(|line| line.starts_with("file://")).map(str::to_owned).collect();
            if !files.is_empty() {
                return Ok(Content::Files(files));
            }
        }
        Err(Failure::Reason(match types.lines().find(|offered| offered.starts_with("image/")) {
            Some(other) => format!("The clipboard's picture is {other}, and sconce reads PNG, JPEG, WebP and GIF."),
            None => NO_PICTURE.to_owned(),
        }))
    }
}

fn on_macos() -> Result<Content, Failure> {
    // AppleScript prints data in hexadecimal, which doubles its size.
    let script = |line| output(&["osascript", "-e", line], 2 * MAX_BYTES);
    // A file that was copied in the Finder comes with its icon, which is not what the user means.
    if String::from_utf8_lossy(&script("clipboard info")?).contains("furl") {
        let path = script("POSIX path of (the clipboard as «class furl»)")?;
        return Ok(Content::Files(vec![String::from_utf8_lossy(&path).trim_end_matches('\n').to_owned()]));
    }
    Ok(Content::Picture(png_in_applescript(&script("the clipboard as «class PNGf»")?).unwrap_or_default()))
}

/// The bytes in AppleScript's `«data PNGf89504E47…»`.
fn png_in_applescript(printed: &[u8]) -> Option<Vec<u8>> {
    let hex = str::from_utf8(printed).ok()?.trim_end().strip_prefix("«data PNGf")?.strip_suffix('»')?;
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok()).collect()
}

fn on_windows() -> Result<Content, Failure> {
    output(&["powershell.exe", "-NoProfile", "-NonInteractive", "-STA", "-Command", POWERSHELL], MAX_BYTES)
        .map(Content::Picture)
}

/// Runs a program, and returns what it wrote. These programs fail, and write nothing, if the clipboard has nothing for
/// them.
fn output(program: &[&str], most_bytes: usize) -> Result<Vec<u8>, Failure> {
    let name = program[0];
    let mut command = Command::new(name);
    command.args(&program[1..]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => Failure::NotInstalled,
        _ => Failure::Reason(format!("{name} could not read the clipboard: {error}.")),
    })?;
    let (pipe, (sender, receiver)) = (child.stdout.take().expect("the output is piped"), mpsc::channel());
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = sender.send(pipe.take(most_bytes as u64 + 1).read_to_end(&mut bytes).map(|_| bytes));
    });
    let result = receiver.recv_timeout(TIME_LIMIT);
    let _ = child.kill();
    let _ = child.wait();
    Err(Failure::Reason(match result {
        Ok(Ok(bytes)) if bytes.len() <= most_bytes => return Ok(bytes),
        Ok(Ok(_)) => format!("The clipboard's picture is over the limit of {}.", format::bytes(MAX_BYTES as u64)),
        Ok(Err(error)) => format!("{name} could not read the clipboard: {error}."),
        Err(_) => format!("{name} did not give the clipboard within {} s.", TIME_LIMIT.as_secs()),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn applescripts_data_is_read_and_anything_else_is_not() {
        assert_eq!(png_in_applescript("«data PNGf89504E470D0A»\n".as_bytes()).unwrap(), b"\x89PNG\r\n");
        for other in ["", "some text\n", "«data PNGf895»", "«data TIFF4D4D»"] {
            assert_eq!(png_in_applescript(other.as_bytes()), None, "{other}");
        }
    }
}
