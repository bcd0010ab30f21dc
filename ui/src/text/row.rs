//! Spans and rows of styled text, which remember the bytes of the source that they show.

use std::ops::Range;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use crate::thumbnail::{Placement, Strip};

/// The bytes of the source that a span shows. Selection, search, the cursor and resizing all go by them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Source {
    /// A margin, rule or label.
    #[default]
    None,
    /// The text itself, from this offset on.
    Verbatim(usize),
    /// A stand-in for all of these bytes.
    Symbol(Range<usize>),
}

impl Source {
    /// The bytes behind `part` of the span's text.
    pub fn of(&self, part: Range<usize>) -> Option<Range<usize>> {
        match self {
            Self::None => None,
            Self::Verbatim(start) => Some(start + part.start..start + part.end),
            Self::Symbol(range) => Some(range.clone()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    pub text: String,
    pub style: Style,
    pub source: Source,
}

impl Span {
    pub fn new(text: impl Into<String>, style: Style) -> Self {
        Self { text: text.into(), style, source: Source::None }
    }

    pub fn verbatim(text: impl Into<String>, style: Style, start: usize) -> Self {
        Self { text: text.into(), style, source: Source::Verbatim(start) }
    }

    pub fn symbol(text: impl Into<String>, style: Style, source: Range<usize>) -> Self {
        Self { text: text.into(), style, source: Source::Symbol(source) }
    }

    pub fn gap(width: usize) -> Self {
        Self::new(" ".repeat(width), Style::new())
    }

    pub fn width(&self) -> usize {
        self.text.width()
    }
}

/// One line of the screen. Rows from `wrap`, `fit` and `spread` hold no control character.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub spans: Vec<Span>,
    /// The style that lies under the spans, across the whole width.
    pub fill: Style,
    /// The parts of pictures that lie on this row.
    pub strips: Vec<Strip>,
}

/// One grapheme of a row.
pub(crate) struct Cell {
    pub columns: Range<usize>,
    pub source: Option<Range<usize>>,
}

impl Row {
    pub fn new(spans: Vec<Span>) -> Self {
        Self { spans, ..Self::default() }
    }

    pub fn filled(self, fill: Style) -> Self {
        Self { fill, ..self }
    }

    pub fn width(&self) -> usize {
        self.spans.iter().map(Span::width).sum()
    }

    pub fn sources(&self) -> impl Iterator<Item = Range<usize>> {
        self.spans.iter().filter_map(|span| span.source.of(0..span.text.len()))
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell> {
        let graphemes = self.spans.iter().flat_map(|span| span.text.grapheme_indices(true).map(move |g| (span, g)));
        graphemes.scan(0, |column, (span, (at, grapheme))| {
            let start = *column;
            *column += grapheme.width();
            Some(Cell { columns: start..*column, source: span.source.of(at..at + grapheme.len()) })
        })
    }

    /// Paints line `line` of `area`, if it has one, and adds its pictures to `placements`.
    pub fn paint(&self, buffer: &mut Buffer, area: Rect, line: usize, placements: &mut Vec<Placement>) {
        let Some(area) = area.rows().nth(line) else { return };
        buffer.set_style(area, self.fill);
        let mut x = area.x;
        for span in &self.spans {
            x = buffer.set_stringn(x, area.y, &span.text, usize::from(area.right() - x), span.style).0;
        }
        for strip in &self.strips {
            strip.place(area, placements);
        }
    }
}
