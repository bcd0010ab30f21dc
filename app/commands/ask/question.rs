//! Gathers what `ask` sends: the prompt, the piped input, the files, and the messages of `--messages`.

use std::io::{self, IsTerminal, Read};
use std::path::Path;

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Message, Role};
use sconce_session::{Attachment, Turn};

use super::{attachments, messages};
use crate::attach::{self, ALL_LINES, Pipe, Reading, STANDARD_INPUT};
use crate::cli::Ask;
use crate::commands::runner::Runner;
use crate::commands::{CommandError, usage};
use crate::documents::{self, Document, Refusal};
use crate::{files, history};

/// Returns the messages of `--messages`, and the user's turn that follows them. At least one of the two is there.
pub async fn gather(runner: &mut Runner<'_>, arguments: &Ask) -> Result<(Vec<Message>, Option<Turn>), CommandError> {
    let file = arguments.messages.clone();
    let has_piped_messages = file.as_deref() == Some(Path::new("-"));
    let has_piped_file =
        arguments.files.iter().filter_map(|typed| Pipe::parse(typed)).any(|pipe| pipe.is_standard_input());
    if has_piped_messages && has_piped_file {
        return Err(usage("Only one of --messages and --file can read standard input."));
    }
    let reminder = "Waiting for the end of the file that --messages names.";
    let read = move || file.as_deref().map(messages::read).transpose();
    let (messages, unread) = runner.read(reminder.into(), read).await?.unwrap_or_default();
    unread.into_iter().for_each(|warning| runner.console.report(warning));
    let mut attachments = attachments::gather(runner, arguments).await?;
    let piped = if has_piped_messages || has_piped_file { Reading::default() } else { piped(runner).await? };
    if piped.picture.is_some() {
        attachments.push(Attachment {
            name: STANDARD_INPUT.to_owned(),
            picture: piped.picture,
            ..Attachment::default()
        });
    }
    let parts = [arguments.prompt.join(" "), piped.document.text];
    let prompt = parts.into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n");
    if prompt.is_empty() && attachments.is_empty() {
        if messages.is_empty() {
            return Err(usage("There is nothing to ask: give a PROMPT, pipe text in, or use --file or --messages."));
        }
        return Ok((messages, None));
    }
    let message = Message::new(Role::User, prompt);
    Ok((messages, Some(Turn { attachments, from_ask: true, ..Turn::new(history::random_id(), None, message) })))
}

async fn piped(runner: &mut Runner<'_>) -> Result<Reading, CommandError> {
    let reminder = "Waiting for standard input to end. If nothing is to be piped in, add `< /dev/null`.";
    let Some(bytes) = runner.read(reminder.into(), read_piped).await? else { return Ok(Reading::default()) };
    let work = move |control: &Control, _: &dyn Fn(_)| Ok(extract(&bytes, control));
    let reading = match runner.blocking(work).await? {
        Ok(reading) => reading,
        Err(Refusal::Cancelled) => return Err(CommandError::Interrupted),
        Err(Refusal::Refused { kind, reason }) => return Err(refused(kind, &reason).into()),
    };
    if let Some(format) = &reading.document.extracted_from {
        let source = if format == "HTML" { " To send its source, add --file /dev/stdin:1-." } else { "" };
        runner.console.tell(&format!("Standard input is a document ({format}), and its text is sent.{source}"));
    }
    for warning in &reading.document.warnings {
        runner.console.report(attachments::incomplete(STANDARD_INPUT, warning.clone()));
    }
    Ok(reading)
}

/// The text or the picture of piped input. A web page that has no text can be meant only as its source.
fn extract(bytes: &[u8], control: &Control) -> Result<Reading, Refusal> {
    match attach::read_source(bytes, None, None, control) {
        Err(Refusal::Refused { kind: "needs scripts" | "empty", .. }) if documents::is_page(bytes) => {
            let warnings = vec!["It is a web page without text, so its source is sent.".to_owned()];
            let document = Document { warnings, ..documents::read(bytes, None, Some(ALL_LINES), control)? };
            Ok(Reading { document, picture: None })
        }
        other => other,
    }
}

/// Reads standard input up to just past the limit for its kind. Returns `None` if it holds nothing.
fn read_piped() -> Result<Option<Vec<u8>>, Diagnostic> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    let mut read = |limit: usize| -> Result<documents::Kind, Diagnostic> {
        let read = io::stdin().take((limit - bytes.len()) as u64).read_to_end(&mut bytes);
        read.map_err(|error| refused("unreadable", &error.to_string()))?;
        Ok(documents::sniff(&bytes[..bytes.len().min(documents::SNIFF_BYTES)], None))
    };
    match read(documents::SNIFF_BYTES)? {
        documents::Kind::Document => read(documents::FILE_LIMIT + 1)?,
        documents::Kind::Picture => read(sconce_engine::picture::MAX_BYTES + 1)?,
        documents::Kind::Text | documents::Kind::Binary => read(files::TEXT_LIMIT + 1)?,
    };
    // A byte order mark alone is what some programs write for no text.
    let mark = encoding_rs::Encoding::for_bom(&bytes).map_or(0, |(_, length)| length);
    Ok((bytes.len() > mark).then_some(bytes))
}

fn refused(kind: &str, reason: &str) -> Diagnostic {
    let hint = match kind {
        "binary" => {
            "Pipe in text, a picture, or a PDF, Word or HTML file. Text that is not UTF-8 text needs converting, as with \
             `iconv -f WINDOWS-1252 -t UTF-8`."
        }
        _ => "Pipe in text, a PNG, JPEG, WebP or GIF picture, or a document that has text, within the limit.",
    };
    Diagnostic::new(Code::InputInvalid, STANDARD_INPUT, format!("It could not be read: {reason}."), hint)
}
