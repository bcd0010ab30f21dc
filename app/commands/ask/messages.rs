//! Reads the file that `ask --messages` names.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use sconce_protocol::{Code, Diagnostic, Message};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::attach::STANDARD_INPUT;
use crate::files;

/// The most keys that a warning names.
const NAMED: usize = 10;

#[derive(Deserialize)]
struct Entry {
    #[serde(flatten)]
    message: Message,
    /// The keys that sconce does not read, such as `images` and `tool_calls`.
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// A list of messages under its key, as in a request to a server and in `sconce history export --json`.
#[derive(Deserialize)]
struct Envelope {
    messages: Vec<Entry>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// The keys that `sconce history export --json` prints beside the messages.
const EXPORTED_KEYS: [&str; 5] = ["id", "title", "model", "persona", "diagnostics"];

/// Returns the messages of a file, or of standard input for `-`, and warnings of what they hold that is not read.
pub fn read(path: &Path) -> Result<(Vec<Message>, Vec<Diagnostic>), Diagnostic> {
    let (path, text) = match path.to_str() {
        Some("-") => (Path::new(STANDARD_INPUT), files::read_text(io::stdin())),
        _ => (path, files::read_text_file(path)),
    };
    let text = text.map_err(|error| files::read_failed(path, error))?;
    let parsed = if text.trim_start().starts_with('{') {
        serde_json::from_str(&text)
    } else {
        serde_json::from_str(&text).map(|messages| Envelope { messages, others: Map::new() })
    };
    let Envelope { messages: entries, others } = parsed.map_err(|error| {
        let message = format!("It is not a list of messages: {}.", cause(&text, &error));
        let hint = r#"Write a JSON list such as [{"role": "user", "content": "Hello"}]. Each content is one text."#;
        Diagnostic::new(Code::InputInvalid, path.display().to_string(), message, hint)
    })?;
    let ignored = others.keys().filter(|key| !EXPORTED_KEYS.contains(&key.as_str())).take(NAMED);
    let ignored = ignored.map(|key| format!("\"{key:.40}\"")).reduce(|all, key| format!("{all}, {key}")).map(|keys| {
        let message = format!("Only \"messages\" is read, and not {keys}.");
        Diagnostic::new(Code::SettingIgnored, path.display().to_string(), message, "Give settings as flags.")
    });
    let warning = unread_keys(&entries).map(|keys| {
        let message = format!("The model does not see {keys}. Only role, content and reasoning_content are read.");
        let hint = "Put what the model must know into a message's content, as text.";
        Diagnostic::new(Code::TextDropped, path.display().to_string(), message, hint)
    });
    Ok((entries.into_iter().map(|entry| entry.message).collect(), ignored.into_iter().chain(warning).collect()))
}

/// The parser's error, after its cause if that is a common one which the parser does not name.
fn cause(text: &str, error: &serde_json::Error) -> String {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    match rest.chars().next().filter(|_| error.is_syntax()) {
        _ if text.trim().is_empty() => "it is empty".to_owned(),
        Some('`') => format!("JSON takes no Markdown fence around it ({error})"),
        Some('/' | '#') => format!("JSON has no comments ({error})"),
        Some('\'' | '“' | '”') => format!("JSON needs straight double quotes ({error})"),
        _ => error.to_string(),
    }
}

/// Lists the keys that are not read, as `"images" of message 1, "name" of message 2 and of 3 more`. It leaves out empty
/// keys, and `model`, in which an export names the author of a reply.
fn unread_keys(entries: &[Entry]) -> Option<String> {
    let is_empty = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
    // Each key maps to the first message that has it, and to how many messages do.
    let mut uses = BTreeMap::new();
    for (number, entry) in (1..).zip(entries) {
        for (key, _) in entry.others.iter().filter(|(key, value)| *key != "model" && !is_empty(value)) {
            uses.entry(key).or_insert((number, 0)).1 += 1;
        }
    }
    let name = |(key, &(first, count)): (&&String, &(usize, usize))| {
        let more = if count > 1 { format!(" and of {} more", count - 1) } else { String::new() };
        format!("\"{key:.40}\" of message {first}{more}")
    };
    let mut names: Vec<_> = uses.iter().take(NAMED).map(name).collect();
    if uses.len() > NAMED {
        names.push(format!("{} other keys", uses.len() - NAMED));
    }
    (!names.is_empty()).then(|| names.join(", "))
}
