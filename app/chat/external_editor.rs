//! Opens the draft in the user's own editor.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::{NamedTempFile, TempPath};

use super::signals;
use crate::files;

/// The result of running the user's editor.
#[derive(Default)]
pub struct Edited {
    /// The new text, or `None` if the draft stays as it was.
    pub text: Option<String>,
    pub mistake: Option<String>,
    /// The editor's file, which is removed when this is dropped.
    pub file: Option<TempPath>,
}

pub fn edit(draft: &str, new_file: impl FnOnce() -> io::Result<NamedTempFile>) -> Edited {
    let failed = |mistake: String| Edited { mistake: Some(mistake), ..Edited::default() };
    let named = ["VISUAL", "EDITOR"].into_iter().filter_map(|name| std::env::var(name).ok());
    let Some(editor) = named.into_iter().find(|editor| !editor.trim().is_empty()) else {
        return failed("Set VISUAL or EDITOR to the editor that should open the draft.".to_owned());
    };
    let edited = new_file().and_then(|file| run_editor(&editor, draft, file));
    edited.unwrap_or_else(|error| failed(format!("The draft is unchanged: {editor} failed ({error}).")))
}

fn run_editor(editor: &str, draft: &str, mut file: NamedTempFile) -> io::Result<Edited> {
    if !draft.is_empty() {
        writeln!(file, "{draft}")?;
    }
    let path = file.into_temp_path();
    let mut child = editor_command(editor, &path).spawn()?;
    let status = signals::while_another_has_the_terminal(|| child.wait())?;
    let text = match files::read_text_file(&path) {
        Ok(text) => text.trim_end_matches('\n').to_owned(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(error),
        Err(error) => return Err(io::Error::other(format!("{} is kept, but {error}", keep_apart(path)?.display()))),
    };
    if !status.success() && (text.is_empty() || text == draft.trim_end_matches('\n')) {
        return Err(io::Error::other(status.to_string()));
    }
    let mistake = format!("{editor} failed ({status}). This is what it had saved; Ctrl+_ brings the old draft back.");
    Ok(Edited { text: Some(text), mistake: (!status.success()).then_some(mistake), file: Some(path) })
}

/// Moves a file that cannot become a draft to the system's temporary files, or else leaves it where it is.
fn keep_apart(path: TempPath) -> io::Result<PathBuf> {
    let copy = tempfile::Builder::new().prefix("sconce-").suffix(".md").tempfile().map(NamedTempFile::into_temp_path);
    let copy = copy.and_then(|copy| std::fs::copy(&path, &copy).map(|_| copy));
    Ok(copy.unwrap_or(path).keep()?)
}

/// Builds the command that opens `file`. `editor` may hold arguments, as `code --wait` does, so the shell reads it.
fn editor_command(editor: &str, file: &Path) -> Command {
    let mut command = Command::new(if cfg!(windows) { "cmd" } else { "sh" });
    if cfg!(windows) {
        command.args(["/C", editor]);
    } else {
        command.args(["-c", &format!("{editor} \"$1\""), "sh"]);
    }
    command.arg(file);
    command
}
