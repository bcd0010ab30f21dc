//! Lays out an answer that is JSON, indented and coloured. It may be unfinished or invalid: only white space between
//! tokens is ever dropped.

use std::ops::Range;
use std::rc::Rc;

use super::Markdown;
use super::code::Panel;
use crate::text::{MARGIN, READABLE_WIDTH, Row, Span};
use crate::theme::ColorRole;

const PUNCTUATION: [char; 6] = ['{', '}', '[', ']', ',', ':'];
/// Deeper levels get no more indentation, which would leave no room for their text.
const DEEPEST_INDENT: usize = 10;

impl Markdown<'_> {
    pub fn render_json(&self, text: &str) -> Vec<Rc<Row>> {
        let tokens = tokens(text);
        if tokens.is_empty() {
            return Vec::new();
        }
        let token = |index: usize| tokens.get(index).map_or("", |range| &text[range.clone()]);
        let (mut lines, mut line, mut depth) = (Vec::new(), Vec::new(), 0_usize);
        for (index, range) in tokens.iter().enumerate() {
            let (before, this) = (token(index.wrapping_sub(1)), token(index));
            let (has_opened, closes) = (matches!(before, "{" | "["), matches!(this, "}" | "]"));
            depth = (depth + usize::from(has_opened)).saturating_sub(usize::from(closes));
            if has_opened != closes || before == "," && depth > 0 {
                lines.push(std::mem::replace(&mut line, vec![Span::gap(2 * depth.min(DEEPEST_INDENT))]));
            } else if before == ":" && depth > 0 || index > 0 && tokens[index - 1].end < range.start && !closes {
                line.push(Span::gap(1));
            }
            let role = match this.starts_with('"') {
                _ if this.starts_with(PUNCTUATION) => ColorRole::Muted,
                true if token(index + 1) == ":" => ColorRole::Code,
                true => ColorRole::String,
                false => ColorRole::Number,
            };
            line.push(Span::verbatim(this, self.theme.style(role), self.offset + range.start));
        }
        lines.push(line);
        let label = if self.copy_labels { "/copy" } else { "" }.to_owned();
        let panel = Panel { info: Span::new("json", self.theme.style(ColorRole::Muted)), label, lines };
        let rows = panel.rows(self.width.min(READABLE_WIDTH) - MARGIN, self.width - MARGIN, self.theme);
        let indented = |mut row: Row| {
            row.spans.insert(0, Span::gap(MARGIN));
            Rc::new(row)
        };
        rows.into_iter().map(indented).collect()
    }
}

/// The strings, the punctuation marks, and the words between them.
fn tokens(text: &str) -> Vec<Range<usize>> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => {
                let mut is_escaped = false;
                let closes = |&byte: &u8| {
                    let was_escaped = is_escaped;
                    is_escaped = byte == b'\\' && !was_escaped;
                    byte == b'"' && !was_escaped
                };
                rest.as_bytes()[1..].iter().position(closes).map(|at| at + 2)
            }
            _ if PUNCTUATION.contains(&first) => Some(1),
            _ => rest.find(|c: char| c == '"' || c.is_whitespace() || PUNCTUATION.contains(&c)),
        };
        let (start, length) = (text.len() - rest.len(), length.unwrap_or(rest.len()));
        tokens.push(start..start + length);
        rest = rest[length..].trim_start();
    }
    tokens
}
