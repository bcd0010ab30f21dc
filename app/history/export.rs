//! Exports a conversation as a file for people or for other programs.

use std::path::Path;
use std::{fs, io};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sconce_engine::picture::{self, Format};
use sconce_protocol::{Code, Diagnostic, Message, Picture, Role};
use sconce_session::format::fenced;
use sconce_session::{AttachedPicture, Attachment, CallStatus, Export, HistoryEvent, Round, Turn};
use serde_json::{Value, json};

use crate::{call_form, content_parts, files, paths};

/// The characters that are escaped in a link's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Writes Markdown or, for `.json`, the list that `ask --messages` reads. Returns the event for the chat.
pub fn export(export: Export) -> Result<HistoryEvent, Diagnostic> {
    let file = paths::expand(&export.path);
    let extension = file.extension().map(|extension| extension.to_string_lossy().to_lowercase());
    let is_json = match extension.as_deref() {
        Some("json") => true,
        None | Some("md" | "markdown" | "txt") => false,
        Some(other) => {
            let message = format!("Nothing was written: an export is Markdown or JSON, not a .{other} file.");
            return Err(Diagnostic::new(Code::WriteFailed, export.path, message, "End the name in .md or .json."));
        }
    };
    if file.is_file() && !export.overwrite {
        return Ok(HistoryEvent::FileExists(export.path));
    }
    let text = if is_json {
        format!("{:#}\n", messages(&export))
    } else {
        let name = pictures_folder(&file);
        let folder = file.with_file_name(&name);
        let pictures = export.turns.iter().flat_map(Turn::pictures);
        write_pictures(&folder, pictures).map_err(|error| files::write_failed(&folder, error))?;
        markdown(&export, Some(&name))
    };
    files::replace(&file, &text).map_err(|error| files::write_failed(&file, error))?;
    Ok(HistoryEvent::Exported(export.path))
}

/// The messages in OpenAI's form, with the files of their pictures in them.
pub fn messages(export: &Export) -> Value {
    let image_url =
        |file: &Picture| json!({"url": content_parts::data_url(format_of(file).media_type(), file.bytes())});
    let entry = |message: Message, model: Option<String>| {
        let mut entry = json!({"role": message.role, "content": content_parts::write(&message, image_url)});
        if !message.reasoning_content.is_empty() {
            entry["reasoning_content"] = json!(message.reasoning_content);
        }
        call_form::write_calls(&message, &mut entry);
        if let Some(model) = model.filter(|_| message.role != Role::Tool) {
            entry["model"] = json!(model);
        }
        entry
    };
    let system = export.system.iter().map(|text| entry(Message::new(Role::System, text), None));
    let of_turn =
        |turn: &Turn| -> Vec<_> { turn.to_messages().into_iter().map(|it| entry(it, turn.author())).collect() };
    system.chain(export.turns.iter().flat_map(of_turn)).collect()
}

/// The conversation as Markdown. Its pictures are links into the folder of the name `pictures`, or else only named.
pub fn markdown(export: &Export, pictures: Option<&str>) -> String {
    let mut text = format!("# {}\n", export.title);
    text.extend(export.persona.iter().map(|name| format!("\nPersona: {name}\n")));
    text.extend(export.system.iter().map(|system| format!("\n## System\n\n{system}\n")));
    text.extend(export.turns.iter().map(|turn| section(turn, pictures)));
    text
}

pub(super) fn section(turn: &Turn, pictures: Option<&str>) -> String {
    let mut text = format!("\n## {}\n\n", turn.heading());
    text.extend(turn.attachments.iter().map(|file| attachment(file, pictures)));
    text.extend(turn.rounds.iter().map(round));
    text += &(said(&turn.message) + "\n");
    for broken in turn.reply.iter().flat_map(|reply| &reply.broken_calls) {
        let body = format!("{}\n\n{}", fenced(&broken.text), fenced(&broken.reason));
        text += &format!("\n{}\n", folded("A broken call, which was not run", &body).trim_end());
    }
    text
}

/// The reasoning and the text of a message.
fn said(Message { reasoning_content, content, .. }: &Message) -> String {
    if reasoning_content.is_empty() { content.clone() } else { folded("Reasoning", reasoning_content) + content }
}

fn round(round: &Round) -> String {
    let mut text = said(&round.message).trim_end().to_owned();
    if !text.is_empty() {
        text += "\n\n";
    }
    for (call, result) in round.calls() {
        let ending = match result.map(|result| result.status) {
            Some(CallStatus::Done) => "",
            Some(CallStatus::Failed) => " (failed)",
            Some(CallStatus::Refused) => " (refused)",
            Some(CallStatus::Cancelled) => " (stopped)",
            Some(CallStatus::Started) => " (started, with no result)",
            None => " (not run)",
        };
        let name = call.name.replace('&', "&amp;").replace('<', "&lt;");
        let result = result.map(|result| format!("\n\nResult:\n\n{}", fenced(&result.text))).unwrap_or_default();
        text += &folded(&format!("Call of {name}{ending}"), &(fenced(&format!("{:#}", call.arguments)) + &result));
    }
    text
}

fn folded(summary: &str, body: &str) -> String {
    format!("<details>\n<summary>{summary}</summary>\n\n{body}\n\n</details>\n\n")
}

pub(super) fn attachment(file: &Attachment, pictures: Option<&str>) -> String {
    let (Some(picture), Some(folder)) = (&file.picture, pictures) else { return file.fenced() };
    let Some(name) = file_name(picture) else { return format!("{} is lost.\n\n", file.fenced().trim_end()) };
    let mut label = String::new();
    for character in file.name.chars().filter(|character| !character.is_control()) {
        label.extend("\\[]<>`".contains(character).then_some('\\').into_iter().chain([character]));
    }
    format!("![{label}]({}/{name})\n\n", utf8_percent_encode(folder, ESCAPED))
}

/// The name of the folder that holds the pictures of a Markdown file, beside it.
pub(super) fn pictures_folder(markdown: &Path) -> String {
    format!("{}-pictures", markdown.file_stem().unwrap_or_default().to_string_lossy())
}

/// Writes the pictures into `folder`, which is made only if there are any.
pub(super) fn write_pictures<'a>(folder: &Path, pictures: impl Iterator<Item = &'a AttachedPicture>) -> io::Result<()> {
    for (name, file) in pictures.filter_map(|picture| file_name(picture).zip(picture.file())) {
        if !folder.is_dir() {
            fs::create_dir(folder)?;
        }
        files::replace(&folder.join(name), file.bytes())?;
    }
    Ok(())
}

/// A name that follows from the contents, so that no picture overwrites another.
fn file_name(picture: &AttachedPicture) -> Option<String> {
    Some(format!("{:.16}.{}", picture.digest().to_string(), format_of(picture.file()?).extension()))
}

/// The format of a picture that was read when it was attached.
fn format_of(file: &Picture) -> Format {
    picture::probe(file.bytes()).map_or(Format::Png, |header| header.format)
}
