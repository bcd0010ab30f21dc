//! Properties that hold for any text. The tests try seeded texts, and the fuzzer its own.

use std::rc::Rc;

use unicode_width::UnicodeWidthStr;

use super::{Markdown, SettledLayout};
use crate::text::{Highlighter, MARGIN, Row, Source, Span};
use crate::theme::Theme;

/// Checks the properties. The first byte of `input` chooses the width and how the text is streamed, and the rest is the
/// text.
pub fn check(input: &[u8]) {
    let Some((&choice, text)) = input.split_first() else { return };
    let text = &format!("{}\n", String::from_utf8_lossy(text));
    let (theme, highlighter, width) = (&Theme::default(), &mut Highlighter::default(), usize::from(choice % 64));
    let mut markdown = Markdown { theme, highlighter, width, offset: 0, copy_labels: true };

    let rows = markdown.render(text);
    rows.iter().for_each(|row| check_row(row, text, width));
    // Cells that wrap share their rows, so only a wide screen has everything in order.
    let (mut wanted, mut shown) = (content(text), shown_text(&rows, text).chars().collect::<Vec<_>>());
    wanted.sort_unstable();
    shown.sort_unstable();
    assert!(is_within(wanted, shown), "text was lost from {text:?}");
    markdown.width = 100 + 4 * text.len();
    let shown = shown_text(&markdown.render(text), text);
    assert!(is_within(content(text), shown.chars()), "{text:?} is shown as {shown:?}");
    markdown.width = width;

    let mut stream = SettledLayout::default();
    for (end, _) in text.char_indices().step_by(1 + text.len() / (8 << (choice / 64))) {
        markdown.render_streaming(&text[..end], &mut stream);
    }
    assert_eq!(markdown.render_streaming(text, &mut stream), rows, "{text:?}");
}

fn check_row(row: &Row, text: &str, width: usize) {
    assert_eq!(row.spans.first(), Some(&Span::gap(MARGIN)), "a row has no margin, from {text:?}");
    for span in &row.spans {
        assert!(!span.text.contains(char::is_control), "{span:?} would drive the terminal, from {text:?}");
        match &span.source {
            Source::Verbatim(start) => {
                // A line break inside a code span or a tag shows as a space, byte for byte.
                assert!(
                    text[*start..].replace("\r\n", "  ").replace('\n', " ").starts_with(&span.text),
                    "{span:?} is not in {text:?}"
                );
            }
            Source::Symbol(bytes) => assert!(text.get(bytes.clone()).is_some(), "{span:?} is not in {text:?}"),
            Source::None => {}
        }
    }
    // The space at a break may hang over, and so may a grapheme that is wider than its column.
    if width >= 12 + MARGIN && text.is_ascii() {
        let shown: String = row.spans.iter().map(|span| span.text.as_str()).collect();
        assert!(shown.trim_end().width() <= width, "{shown:?} is wider than {width}, from {text:?}");
    }
}

/// The text on the screen. A formula, a footnote's mark and a task's box count as the source that they stand for, and
/// the tests of each check that it is the right form of that.
fn shown_text(rows: &[Rc<Row>], text: &str) -> String {
    let (mut shown, mut last) = (String::new(), None);
    for span in rows.iter().flat_map(|row| &row.spans) {
        match &span.source {
            Source::Symbol(bytes) if text[bytes.clone()].trim_start().starts_with(['$', '\\', '[']) => {
                if last.replace(bytes) != Some(bytes) {
                    shown += &text[bytes.clone()];
                }
            }
            _ => shown += &span.text,
        }
    }
    shown
}

/// Whether all of `wanted` comes in `shown`, in its order.
pub fn is_within(wanted: impl IntoIterator<Item = char>, shown: impl IntoIterator<Item = char>) -> bool {
    let mut shown = shown.into_iter();
    wanted.into_iter().all(|c| shown.any(|it| it == c))
}

/// The characters that are never markup, without asking the parser. Line breaks in tables are markup with letters, and
/// so is an address that repeats its link's text.
fn content(text: &str) -> Vec<char> {
    let (mut kept, text) =
        (String::new(), ["<br>", "<br/>", "<br />"].iter().fold(text.to_owned(), |it, tag| it.replace(tag, "")));
    for piece in text.split_inclusive("](") {
        let repeats = |&end: &usize| kept.ends_with(&format!("[{}](", &piece[..end]));
        kept += &piece[piece.match_indices(')').map(|(end, _)| end).find(repeats).unwrap_or(0)..];
    }
    kept.chars().filter(|&c| c.is_alphanumeric() || "+^%/&${},;?@".contains(c)).collect()
}
