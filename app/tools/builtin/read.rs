//! `read_file`.

use std::io::ErrorKind;

use sconce_engine::Control;
use sconce_protocol::Code;
use sconce_session::format;
use serde::Deserialize;

use super::folder::{Folder, Place};
use crate::attach;
use crate::documents::{self, Document, Refusal};
use crate::tools::output::Output;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Arguments {
    pub path: String,
    first_line: Option<usize>,
    last_line: Option<usize>,
}

/// Reads a whole file, so that no range of lines can take a key out in pieces. A web page is read as its source.
pub fn document(folder: &Folder, place: &Place, control: &Control) -> Result<Document, Refusal> {
    let file = folder.read(place).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            Refusal::Refused { kind: attach::UNREADABLE, reason: "there is no such file".to_owned() }
        }
        _ => attach::unreadable(error),
    })?;
    let range = attach::is_html(place.path()).then_some(attach::ALL_LINES);
    match documents::read(file, Some(place.path()), range, control) {
        Err(Refusal::Refused { kind: "empty", .. }) => Ok(Document::default()),
        read => read.and_then(|document| attach::refuse_secret(&document.text).map(|()| document)),
    }
}

pub fn read(
    folder: &Folder,
    place: &Place,
    arguments: &Arguments,
    limit: usize,
    control: &Control,
) -> Result<Output, String> {
    let document = document(folder, place, control).map_err(|refusal| match refusal {
        Refusal::Cancelled => "The reading was stopped.".to_owned(),
        Refusal::Refused { reason, .. } => format!("{place} cannot be read: {reason}."),
    })?;
    let mut output = Output::default();
    for warning in document.warnings {
        output.tell(Code::ToolIgnored, format!("{place}: {warning}"), "The answer may lack that part of the file.");
    }
    let lines = document.text.lines().count();
    let first = arguments.first_line.unwrap_or(1).max(1);
    let last = arguments.last_line.unwrap_or(lines).min(lines);
    if lines == 0 {
        output.notes.push("The file is empty.".to_owned());
        return Ok(output);
    }
    if first > last {
        return Err(format!("{place} has {}, and none of them is in that range.", format::plural(lines, "line")));
    }
    for (number, line) in (first..=last).zip(document.text.split_inclusive('\n').skip(first - 1)) {
        if output.text.len() + line.len() <= limit {
            output.text += line;
            continue;
        }
        output.cut = Some(if number == first {
            output.text = line[..line.floor_char_boundary(limit)].to_owned();
            format!("It has only the start of line {first} of {lines}.")
        } else {
            format!("It has lines {first} to {} of {lines}, and first_line {number} reads on.", number - 1)
        });
        return Ok(output);
    }
    if first > 1 || last < lines {
        output.notes.push(format!("Lines {first} to {last} of {lines}."));
    }
    Ok(output)
}
