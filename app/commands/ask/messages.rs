//! Reads the file that `ask --messages` names.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use sconce_protocol::{Code, Diagnostic, Message, PlacedPicture, Role};
use sconce_session::{PICTURES_PER_MESSAGE, format};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::attach::{self, STANDARD_INPUT};
use crate::call_form;
use crate::content_parts::{self, Part};
use crate::files::{self, TEXT_LIMIT};

/// The most keys that a warning names.
const NAMED: usize = 10;
/// The most bytes of a file with its pictures. The rest of it is held to [`TEXT_LIMIT`].
const FILE_LIMIT: usize = 256_000_000;
const FORM: &str = r#"Write a JSON list such as [{"role": "user", "content": "Hello"}]."#;
const PART_FORM: &str = r#"A part is {"type": "text", "text": "…"} or {"type": "image_url", "image_url": {"url": "data:image/png;base64,…"}}. --file attaches a picture by its path."#;
const CALL_FORM: &str = r#"A call is {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"x\": 1}"}}, and its result is {"role": "tool", "tool_call_id": "1", "content": "…"}."#;

#[derive(Deserialize)]
struct Entry {
    role: Role,
    #[serde(default)]
    content: Value,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Value>>,
    #[serde(default)]
    tool_call_id: Value,
    /// The keys that sconce does not read, such as `images`.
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
        Some("-") => (Path::new(STANDARD_INPUT), files::read_text_within(io::stdin(), FILE_LIMIT)),
        _ => (path, File::open(path).and_then(|file| files::read_text_within(file, FILE_LIMIT))),
    };
    let text = text.map_err(|error| files::read_failed(path, error))?;
    if bytes_beside_pictures(&text) > TEXT_LIMIT {
        let error = io::Error::other(format!("its text is over the limit of {}", format::bytes(TEXT_LIMIT as u64)));
        return Err(files::read_failed(path, error));
    }
    let parsed = if text.trim_start().starts_with('{') {
        serde_json::from_str(&text)
    } else {
        serde_json::from_str(&text).map(|messages| Envelope { messages, others: Map::new() })
    };
    let Envelope { messages: entries, others } = parsed.map_err(|error| {
        let message = format!("It is not a list of messages: {}.", files::json_fault(&text, &error));
        Diagnostic::new(Code::InputInvalid, path.display().to_string(), message, FORM)
    })?;
    let ignored = others.keys().filter(|key| !EXPORTED_KEYS.contains(&key.as_str())).take(NAMED);
    let ignored = ignored.map(|key| format!("\"{key:.40}\"")).reduce(|all, key| format!("{all}, {key}")).map(|keys| {
        let message = format!("Only \"messages\" is read, and not {keys}.");
        Diagnostic::new(Code::SettingIgnored, path.display().to_string(), message, "Give settings as flags.")
    });
    let warning = unread_keys(&entries).map(|keys| {
        let message = format!("The model does not see {keys}. Only role, content, reasoning_content, tool_calls and tool_call_id are read.");
        let hint = "Put what the model must know into a message's content, as text or as image_url parts.";
        Diagnostic::new(Code::TextDropped, path.display().to_string(), message, hint)
    });
    let mut has_detail = false;
    let messages = (1..).zip(entries).map(|(number, entry)| entry.into_message(path, number, &mut has_detail));
    let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
    call_form::pair_results(&mut messages)
        .map_err(|message| Diagnostic::new(Code::InputInvalid, path.display().to_string(), message, CALL_FORM))?;
    let detail = has_detail.then(|| {
        let (message, hint) =
            ("The \"detail\" of an image part is not read.", "--picture-detail sets it for all pictures.");
        Diagnostic::new(Code::SettingIgnored, path.display().to_string(), message, hint)
    });
    Ok((messages, ignored.into_iter().chain(warning).chain(detail).collect()))
}

impl Entry {
    /// Joins the parts of message `number` of the file at `path`. `has_detail` is set if a part asks for a level of detail.
    fn into_message(self, path: &Path, number: usize, has_detail: &mut bool) -> Result<Message, Diagnostic> {
        let invalid = |message, hint| Diagnostic::new(Code::InputInvalid, path.display().to_string(), message, hint);
        let mut message = Message::new(self.role, "");
        message.reasoning_content = self.reasoning_content.unwrap_or_default();
        message.tool_call_id = call_form::text_of(&self.tool_call_id);
        if !message.tool_call_id.is_empty() && self.role != Role::Tool {
            let problem = format!("Message {number} has a tool_call_id, and its role is {}, not tool.", self.role);
            return Err(invalid(problem, CALL_FORM));
        }
        for (index, call) in (1..).zip(self.tool_calls.iter().flatten()) {
            let call = match self.role {
                Role::Assistant => call_form::read_call(call),
                other => Err(format!("the role is {other}, not assistant")),
            };
            let refused =
                |reason| invalid(format!("Call {index} of message {number} cannot be read: {reason}."), CALL_FORM);
            message.tool_calls.push(call.map_err(refused)?);
        }
        let parts = match self.content {
            Value::Null if !message.tool_calls.is_empty() => return Ok(message),
            Value::String(text) => {
                message.content = text;
                return Ok(message);
            }
            Value::Array(parts) => parts,
            _ => {
                return Err(invalid(
                    format!("The content of message {number} is not a text or a list of parts."),
                    FORM,
                ));
            }
        };
        for (index, part) in (1..).zip(&parts) {
            let refused =
                |reason| invalid(format!("Part {index} of message {number} cannot be read: {reason}."), PART_FORM);
            match content_parts::read(part).map_err(refused)? {
                Part::Text(text) => message.content += text,
                Part::Image(..) if self.role != Role::User => {
                    return Err(refused(format!("it is a picture, and the role is {}, not user", self.role)));
                }
                Part::Image(..) if message.pictures.len() == PICTURES_PER_MESSAGE => {
                    return Err(refused(format!("a message takes {PICTURES_PER_MESSAGE} pictures")));
                }
                Part::Image(bytes, detail) => {
                    let (picture, _) = attach::check_picture(bytes).map_err(|mut cause| {
                        cause.subject = format!("{}, part {index} of message {number}", path.display());
                        cause
                    })?;
                    message.pictures.push(PlacedPicture { offset: message.content.len(), picture });
                    *has_detail |= detail.is_some_and(|detail| detail != "auto");
                }
            }
        }
        Ok(message)
    }
}

/// The size of a JSON text without the data of its `data:` URLs.
fn bytes_beside_pictures(text: &str) -> usize {
    let mut pieces = text.split(";base64,");
    let before = pieces.next().map_or(0, str::len);
    before + pieces.map(|piece| piece.find('"').map_or(0, |end| piece.len() - end)).sum::<usize>()
}

/// Lists the keys that are not read, as `"images" of message 1, "name" of message 2 and of 3 more`. It leaves out empty
/// keys, `model`, in which an export names the author of a reply, and a result's name of its tool, which its call gives.
fn unread_keys(entries: &[Entry]) -> Option<String> {
    let is_empty = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
    // Each key maps to the first message that has it, and to how many messages do.
    let mut uses = BTreeMap::new();
    for (number, entry) in (1..).zip(entries) {
        let is_known = |key: &str| key == "model" || entry.role == Role::Tool && matches!(key, "name" | "tool_name");
        for (key, _) in entry.others.iter().filter(|(key, value)| !is_known(key) && !is_empty(value)) {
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
