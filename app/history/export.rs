use std::path::Path;

use sconce_protocol::{Diagnostic, Message, Role};

use crate::files;

/// Writes Markdown or, for `.json`, the list that `ask --messages` reads. An existing file is replaced.
pub fn export(path: &Path, title: &str, messages: &[Message]) -> Result<(), Diagnostic> {
    let text = if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        serde_json::to_string_pretty(messages).map_err(|error| files::write_failed(path, error))? + "\n"
    } else {
        markdown(title, messages)
    };
    files::replace(path, &text).map_err(|error| files::write_failed(path, error))
}

fn markdown(title: &str, messages: &[Message]) -> String {
    let mut text = format!("# {title}\n");
    for message in messages {
        text += match message.role {
            Role::System => "\n## System\n\n",
            Role::User => "\n## User\n\n",
            _ => "\n## Assistant\n\n",
        };
        if !message.reasoning_content.is_empty() {
            text +=
                &format!("<details>\n<summary>Reasoning</summary>\n\n{}\n\n</details>\n\n", message.reasoning_content);
        }
        text += &message.content;
        text += "\n";
    }
    text
}
