//! Spells out the characters that a reader would not see, for text that the user is asked to judge.

use ratatui::style::Style;

use super::Span;

/// Splits a line into spans, in which each invisible character is its code point in the style `marked`. The line starts
/// at `offset` in its source. Wrapping gives the ASCII control characters their own symbols.
pub(crate) fn spelled_out(line: &str, offset: usize, style: Style, marked: Style) -> Vec<Span> {
    let (mut spans, mut start) = (Vec::new(), 0);
    for (at, c) in line.char_indices().filter(|(_, c)| is_invisible(*c)) {
        spans.push(Span::verbatim(&line[start..at], style, offset + start));
        start = at + c.len_utf8();
        spans.push(Span::symbol(format!("‹U+{:04X}›", u32::from(c)), marked, offset + at..offset + start));
    }
    spans.push(Span::verbatim(&line[start..], style, offset + start));
    spans
}

/// Whether a character beyond ASCII is a control, a space, a blank, or one of Unicode's default ignorable code points.
fn is_invisible(c: char) -> bool {
    let is_ignorable = matches!(c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}'
        | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{2800}' | '\u{3164}'
        | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{ffa0}' | '\u{fff0}'..='\u{fffc}' | '\u{1bca0}'..='\u{1bca3}'
        | '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}');
    !c.is_ascii() && (is_ignorable || c.is_control() || c.is_whitespace())
}
