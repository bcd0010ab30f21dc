//! How a call's arguments and an edit's diff look, in the question before the call and in the transcript.
//!
//! Nothing in them is hidden, and no value can pass for another argument: only a key starts at the margin.

use ratatui::style::Style;
use serde_json::Value;

use crate::text::{MARGIN, Sheet, Span, spelled_out, wrap};
use crate::theme::{ColorRole, Theme};

/// An array or an object with more bytes of JSON takes several lines.
const LONGEST_INLINE: usize = 48;

/// An argument as it is shown: a string as its own text, and anything else as JSON.
struct Argument {
    key: String,
    value: String,
    is_string: bool,
}

fn listed(arguments: &Value) -> Vec<Argument> {
    let argument = |key: &str, value: &Value| {
        let text = match value {
            Value::String(text) => text.clone(),
            _ if value.to_string().len() > LONGEST_INLINE => format!("{value:#}"),
            _ => value.to_string(),
        };
        Argument { key: key.to_owned(), value: text, is_string: value.is_string() }
    };
    match arguments.as_object() {
        Some(object) => object.iter().map(|(key, value)| argument(key, value)).collect(),
        None => vec![argument("arguments", arguments)],
    }
}

/// The start of the arguments on one line, with at most `most` characters.
pub(crate) fn gist(arguments: &Value, most: usize) -> String {
    let mut text = String::new();
    for Argument { key, value, .. } in listed(arguments) {
        let words = value.split_whitespace().flat_map(|word| " ".chars().chain(word.chars()));
        text.extend(if text.is_empty() { "" } else { " · " }.chars().chain(key.chars()).chain([':']));
        text.extend(words.take(most));
    }
    text.chars().take(most).collect()
}

/// Adds the arguments to the sheet's source, and to its rows too if they are `shown`.
pub(crate) fn lay_out(sheet: &mut Sheet, theme: &Theme, arguments: &Value, shown: bool) {
    let (muted, marked) = (theme.style(ColorRole::Muted), marked(theme));
    for Argument { key, value, is_string } in listed(arguments) {
        let start = sheet.record(&format!("{key}: {value}"));
        if !shown {
            continue;
        }
        let mut spans = spelled_out(&key, start, theme.style(ColorRole::Code), marked);
        spans.push(Span::verbatim(": ", muted, start + key.len()));
        let (start, is_block) = (start + key.len() + 2, value.contains('\n'));
        if !is_block {
            // The quotes tell "7" from 7, and show the spaces at a string's ends.
            let quote = Span::new(if is_string { "\"" } else { "" }, muted);
            spans.extend([vec![quote.clone()], spelled_out(&value, start, Style::new(), marked), vec![quote]].concat());
        }
        for (index, mut row) in wrap(&spans, sheet.width - 2 * MARGIN - 1).into_iter().enumerate() {
            row.spans.insert(0, Span::gap(if index == 0 { MARGIN } else { 2 * MARGIN }));
            sheet.push(row);
        }
        if is_block {
            block(sheet, theme, &value, start, |_| Style::new());
        }
    }
}

pub(crate) fn diff(sheet: &mut Sheet, theme: &Theme, diff: &str) {
    let start = sheet.record(diff);
    block(sheet, theme, diff.strip_suffix('\n').unwrap_or(diff), start, |line| match line.chars().next() {
        Some('+') => theme.style(ColorRole::Success),
        Some('-') => theme.style(ColorRole::Error),
        Some('@' | '\\') => theme.style(ColorRole::Muted),
        _ => Style::new(),
    });
}

/// Adds the lines of `text` behind a bar. It starts at `start` in the sheet's source.
pub(crate) fn block(sheet: &mut Sheet, theme: &Theme, text: &str, mut start: usize, style_of: impl Fn(&str) -> Style) {
    for line in text.split('\n') {
        let spans = spelled_out(line, start, style_of(line), marked(theme));
        for (index, mut row) in wrap(&spans, sheet.width - 2 * MARGIN - 1).into_iter().enumerate() {
            row.spans.insert(0, Span::new(if index == 0 { "  │ " } else { "  ↳ " }, theme.style(ColorRole::Border)));
            sheet.push(row);
        }
        start += line.len() + 1;
    }
}

/// The style of an invisible character's code point.
pub(crate) fn marked(theme: &Theme) -> Style {
    theme.style(ColorRole::Warning).reversed()
}
