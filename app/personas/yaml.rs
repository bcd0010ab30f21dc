//! Restates YAML front matter as TOML with the same line numbers, so that one reader checks the settings of both.

use std::collections::HashSet;

use saphyr_parser::{Event, Parser, ScalarStyle};
use sconce_protocol::{Code, Diagnostic};

/// The keys whose values are text, even if one looks like a number.
const TEXT_KEYS: [&str; 3] = ["description", "system", "stop"];
const MAX_MISTAKES: usize = 20;

/// A key with its value as a TOML literal. The value is unset for `null`.
struct Entry {
    line: usize,
    key: String,
    literal: Option<String>,
}

pub fn to_toml(file_name: &str, yaml: &str, mistakes: &mut Vec<Diagnostic>) -> String {
    let lines: Vec<&str> = yaml.split_inclusive('\n').collect();
    let mut toml = vec![String::new(); lines.len()];
    let mut complain = |index: usize, problem: &str| {
        let start: String = lines[index].trim().chars().take(60).collect();
        let message = format!("`{start}` is ignored: {problem}.");
        let hint = if start.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
            "The line has a no-break space, as text from a web page may. Type a plain one."
        } else {
            "Write `key: value`, with a space after the colon. Text with a colon or a # goes in straight quotes."
        };
        if mistakes.len() < MAX_MISTAKES {
            mistakes.push(Diagnostic::new(Code::SettingsInvalid, format!("{file_name}:{}", index + 1), message, hint));
        }
    };
    let (mut start, mut keys) = (0, HashSet::new());
    // Each key is parsed by itself, so that a mistake costs only that key.
    for chunk in lines.chunk_by(|_, next| next.starts_with([' ', '\t', '\n', '-', '#', ']'])) {
        let first_written = chunk.iter().position(|line| !line.trim().is_empty() && !line.starts_with('#'));
        match entries(&chunk.concat()) {
            Ok(entries) => {
                for Entry { line, key, literal } in entries {
                    let index = start + line.clamp(1, chunk.len()) - 1;
                    if !keys.insert(key.clone()) {
                        complain(index, "this key is set above");
                    } else if let Some(literal) = literal {
                        toml[index] = format!("{} = {literal}", quoted(&key));
                    }
                }
            }
            Err(problem) => complain(start + first_written.unwrap_or(0), &problem),
        }
        start += chunk.len();
    }
    toml.join("\n")
}

fn entries(yaml: &str) -> Result<Vec<Entry>, String> {
    let events: Result<Vec<_>, _> = Parser::new_from_str(yaml).collect();
    let events = events.map_err(|error| format!("it is not valid YAML ({})", error.info()))?;
    let mut events =
        events.into_iter().skip_while(|(event, _)| matches!(event, Event::StreamStart | Event::DocumentStart(_)));
    match events.next() {
        Some((Event::MappingStart(..), _)) => {}
        Some((Event::StreamEnd, _)) | None => return Ok(Vec::new()),
        Some(_) => return Err("it is not a key with a value".to_owned()),
    }
    let mut entries = Vec::new();
    while let Some((Event::Scalar(key, ..), span)) = events.next() {
        let is_text = TEXT_KEYS.contains(&&*key);
        let unfit = || "its value is not a number, a text or a list of texts".to_owned();
        let literal = match events.next().ok_or_else(unfit)?.0 {
            Event::Scalar(text, ScalarStyle::Plain, ..) => match &*text {
                "null" => None,
                "" | "~" => return Err("it has no value".to_owned()),
                _ if is_text => Some(quoted(&text)),
                _ => Some(typed(&text)),
            },
            Event::Scalar(text, ..) => Some(quoted(&text)),
            Event::SequenceStart(..) => {
                let items = events.by_ref().map(|(event, _)| event).take_while(|event| *event != Event::SequenceEnd);
                let item = |event| if let Event::Scalar(text, ..) = event { Ok(quoted(&text)) } else { Err(unfit()) };
                Some(format!("[{}]", items.map(item).collect::<Result<Vec<_>, _>>()?.join(", ")))
            }
            _ => return Err(unfit()),
        };
        entries.push(Entry { line: span.start.line(), key: key.into_owned(), literal });
    }
    Ok(entries)
}

/// The TOML literal of a value without quotes.
fn typed(text: &str) -> String {
    if let Ok(whole) = text.parse::<i128>() {
        whole.to_string()
    } else if let Some(real) = text.parse::<f64>().ok().filter(|real| real.is_finite()) {
        format!("{real:?}")
    } else if let Ok(switch) = text.to_lowercase().parse::<bool>() {
        switch.to_string()
    } else {
        quoted(text)
    }
}

/// JSON's escapes are valid TOML, and keep a text on one line.
fn quoted(text: &str) -> String {
    serde_json::json!(text).to_string().replace('\x7f', "\\u007F")
}
