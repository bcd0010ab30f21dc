//! Renders Markdown to rows. Rendering may hide markup, and never content.

mod code;
#[cfg(test)]
mod content_tests;
mod footnotes;
#[cfg(test)]
mod formula_tests;
mod formulas;
mod heuristics;
mod json;
mod latex;
mod mask;
mod maths;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod renderer;
mod table;
#[cfg(test)]
mod tests;
mod writer;

use std::ops::Range;
use std::rc::Rc;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use self::mask::masked;
use crate::text::{Highlighter, Row};
use crate::theme::Theme;

fn events(masked: &str) -> impl Iterator<Item = (Event<'_>, Range<usize>)> {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS | Options::ENABLE_FOOTNOTES;
    Parser::new_ext(masked, options).into_offset_iter()
}

/// A piece of a code block as it was written. Returns `None` for the spaces that the parser makes of part of a tab.
fn code_as_written<'a>(text: &'a str, parsed: &str, range: Range<usize>) -> Option<&'a str> {
    (range.len() == parsed.len() || !parsed.trim_start_matches(' ').is_empty()).then(|| &text[range])
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CodeBlock {
    /// The first word after the opening fence. It may be empty.
    pub language: String,
    /// The code, without its fences.
    pub text: String,
}

pub(crate) fn code_blocks(text: &str) -> Vec<CodeBlock> {
    let mut blocks = Vec::new();
    let mut open: Option<CodeBlock> = None;
    for (event, range) in events(&masked(text, 0).text) {
        match (event, &mut open) {
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))), _) => {
                let language = info.split_whitespace().next().unwrap_or_default().to_owned();
                open = Some(CodeBlock { language, text: String::new() });
            }
            (Event::Start(Tag::CodeBlock(_)), _) => open = Some(CodeBlock::default()),
            (Event::Text(parsed), Some(code)) => code.text += code_as_written(text, &parsed, range).unwrap_or(&parsed),
            (Event::End(TagEnd::CodeBlock), _) => blocks.extend(open.take()),
            _ => {}
        }
    }
    blocks
}

/// The part of a growing text that can no longer change, already laid out.
#[derive(Default)]
pub(crate) struct SettledLayout {
    /// The width and offset that the rows are for.
    laid_at: (usize, usize),
    settled_bytes: usize,
    rows: Vec<Rc<Row>>,
    code_blocks: usize,
}

pub(crate) struct Markdown<'a> {
    pub theme: &'a Theme,
    pub highlighter: &'a mut Highlighter,
    pub width: usize,
    /// Where the text starts in its sheet's source.
    pub offset: usize,
    /// Whether code blocks name the command that copies them.
    pub copy_labels: bool,
}

impl Markdown<'_> {
    pub fn render(&mut self, text: &str) -> Vec<Rc<Row>> {
        self.render_after(text, &SettledLayout::default(), false).rows
    }

    /// Renders a text that is still growing. Only its last block is laid out again.
    pub fn render_streaming(&mut self, text: &str, stream: &mut SettledLayout) -> Vec<Rc<Row>> {
        if stream.laid_at != (self.width, self.offset) {
            *stream = SettledLayout::default();
        }
        let (closed, open) = text.split_at(text.rfind('\n').map_or(0, |at| at + 1));
        if let more @ 1.. = settled_bytes(&masked(closed, stream.settled_bytes).text) {
            *stream = self.render_after(&text[..stream.settled_bytes + more], stream, false);
        }
        // Half a fence or a lone dash would flash as something else.
        let only_markers = open.chars().all(|c| "`~-=*_#>|: ".contains(c));
        self.render_after(if only_markers { closed } else { text }, stream, true).rows
    }

    fn render_after(&mut self, text: &str, before: &SettledLayout, is_growing: bool) -> SettledLayout {
        let (rows, code_blocks) = renderer::render(self, text, before, is_growing);
        SettledLayout { laid_at: (self.width, self.offset), settled_bytes: text.len(), rows, code_blocks }
    }
}

/// The offset of the line that opens the last top-level block. The text before it can no longer change.
fn settled_bytes(text: &str) -> usize {
    let (mut depth, mut last) = (0, 0);
    for (event, range) in events(text) {
        match event {
            Event::Start(_) => {
                let before = text[..range.start].trim_end_matches([' ', '\t']);
                last = if depth == 0 && before.ends_with('\n') { before.len() } else { last };
                depth += 1;
            }
            Event::End(_) => depth -= 1,
            _ => {}
        }
    }
    last
}
