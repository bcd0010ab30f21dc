//! Exports a conversation as a file for people or for other programs.

use sconce_protocol::{Code, Diagnostic, Message, Role};
use sconce_session::{Export, HistoryEvent, Turn};
use serde::Serialize;

use crate::{files, paths};

/// Writes Markdown or, for `.json`, the list that `ask --messages` reads. Returns the event for the chat.
pub fn export(export: Export) -> Result<HistoryEvent, Diagnostic> {
    let file = paths::expand(&export.path);
    let extension = file.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    let text = match extension.as_deref() {
        Some("json") => format!("{:#}\n", messages(&export)),
        None | Some("md" | "markdown" | "txt") => markdown(&export),
        Some(other) => {
            let message = format!("Nothing was written: an export is Markdown or JSON, not a .{other} file.");
            return Err(Diagnostic::new(Code::WriteFailed, export.path, message, "End the name in .md or .json."));
        }
    };
    if file.is_file() && !export.overwrite {
        return Ok(HistoryEvent::FileExists(export.path));
    }
    files::replace(&file, &text).map_err(|error| files::write_failed(&file, error))?;
    Ok(HistoryEvent::Exported(export.path))
}

pub fn messages(export: &Export) -> serde_json::Value {
    #[derive(Serialize)]
    struct Entry {
        #[serde(flatten)]
        message: Message,
        #[serde(skip_serializing_if = "Option::is_none")]
        model: Option<String>,
    }
    let system = export.system.iter().map(|text| Entry { message: Message::new(Role::System, text), model: None });
    let turns = export.turns.iter().map(|turn| Entry { message: turn.to_message(), model: turn.author() });
    serde_json::json!(system.chain(turns).collect::<Vec<_>>())
}

pub fn markdown(export: &Export) -> String {
    let mut text = format!("# {}\n", export.title);
    text.extend(export.persona.iter().map(|name| format!("\nPersona: {name}\n")));
    text.extend(export.system.iter().map(|system| format!("\n## System\n\n{system}\n")));
    text.extend(export.turns.iter().map(section));
    text
}

pub(super) fn section(turn: &Turn) -> String {
    let mut text = format!("\n## {}\n\n", turn.heading());
    text.extend(turn.attachments.iter().map(|file| file.fenced()));
    let Message { reasoning_content, content, .. } = &turn.message;
    if !reasoning_content.is_empty() {
        text += &format!("<details>\n<summary>Reasoning</summary>\n\n{reasoning_content}\n\n</details>\n\n");
    }
    text + content + "\n"
}
