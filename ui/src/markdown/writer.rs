//! Collects rendered rows, and indents them for the quotes and list items that hold them.

use std::rc::Rc;

use crate::text::{MARGIN, READABLE_WIDTH, Row, Source, Span};

/// Margins stop growing when only so many columns are left for the text.
const NARROWEST_TEXT: usize = 12;

struct Margin {
    /// The list marker, which the first row takes.
    marker: Option<Span>,
    rest: Span,
}

pub struct RowWriter {
    pub rows: Vec<Rc<Row>>,
    /// Whether a blank row goes before the next row.
    pub wants_gap: bool,
    margins: Vec<Margin>,
    /// How many open quotes and items are too deep for a margin.
    too_deep: usize,
    /// The columns that the screen has beside the margins.
    full_width: usize,
    /// How many of those prose leaves empty.
    beyond_prose: usize,
}

impl RowWriter {
    pub fn new(width: usize, rows: Vec<Rc<Row>>) -> Self {
        Self {
            rows,
            wants_gap: true,
            margins: vec![Margin { marker: None, rest: Span::gap(MARGIN) }],
            too_deep: 0,
            full_width: width.saturating_sub(MARGIN),
            beyond_prose: width.saturating_sub(READABLE_WIDTH),
        }
    }

    /// The width at which prose wraps.
    pub fn text_width(&self) -> usize {
        self.full_width - self.beyond_prose
    }

    /// The width that code, tables and formulas may take.
    pub fn full_width(&self) -> usize {
        self.full_width
    }

    /// Puts `marker` in the place of the innermost item's bullet. Returns it if no bullet is waiting.
    pub fn replace_bullet(&mut self, marker: Span) -> Option<Span> {
        match self.margins.last_mut().and_then(|margin| margin.marker.as_mut()) {
            Some(bullet) if self.too_deep == 0 && bullet.text.starts_with(['•', '◦']) => *bullet = marker,
            _ => return Some(marker),
        }
        None
    }

    pub fn open_quote(&mut self, bar: Span) {
        self.gap();
        self.open(Margin { marker: None, rest: bar });
    }

    /// Opens a list item. Returns the marker if there is no room for a margin.
    pub fn open_item(&mut self, marker: Span) -> Option<Span> {
        self.open(Margin { rest: Span::gap(marker.width()), marker: Some(marker) })
    }

    fn open(&mut self, margin: Margin) -> Option<Span> {
        if self.too_deep > 0 || self.text_width() < NARROWEST_TEXT + margin.rest.width() {
            self.too_deep += 1;
            return margin.marker;
        }
        self.full_width -= margin.rest.width();
        self.margins.push(margin);
        None
    }

    /// Ends the innermost quote or item. An empty item still shows its marker.
    pub fn close(&mut self) {
        if self.too_deep > 0 {
            self.too_deep -= 1;
            return;
        }
        if self.margins.last().is_some_and(|margin| margin.marker.is_some()) {
            self.push(Row::default());
        }
        self.full_width += self.margins.pop().map_or(0, |margin| margin.rest.width());
    }

    pub fn push(&mut self, mut row: Row) {
        self.gap();
        let margins = self.margins.iter_mut().map(|margin| margin.marker.take().unwrap_or_else(|| margin.rest.clone()));
        row.spans.splice(..0, margins);
        self.rows.push(Rc::new(row));
    }

    fn gap(&mut self) {
        if std::mem::take(&mut self.wants_gap) && self.rows.last().is_some_and(|row| !is_gap(row)) {
            self.rows.push(Rc::new(Row::new(self.margins.iter().map(|margin| margin.rest.clone()).collect())));
        }
    }
}

/// Whether the row holds nothing but margins.
fn is_gap(row: &Row) -> bool {
    let is_margin = |span: &Span| span.style.bg.is_none() && span.text.chars().all(|c| c == ' ' || c == '│');
    row.spans.iter().all(|span| span.source == Source::None && is_margin(span))
}
