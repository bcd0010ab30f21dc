//! Selecting with the mouse. What is copied is the source of the selected cells.

use std::ops::Range;

use super::Transcript;
use super::scroll::Position;
use crate::text::Sheet;

/// A row and a column.
type Point = (Position, usize);

#[derive(Clone, Copy)]
pub(super) struct Selection {
    anchor: Point,
    /// The end that follows the mouse, which is unset until the mouse moves.
    head: Option<Point>,
}

impl Selection {
    fn ends(&self) -> Option<(Point, Point)> {
        self.head.map(|head| (self.anchor.min(head), self.anchor.max(head)))
    }

    fn holds(&self, position: Position, columns: &Range<usize>) -> bool {
        self.ends().is_some_and(|(first, last)| (position, columns.end) > first && (position, columns.start) <= last)
    }
}

impl Transcript {
    pub fn press(&mut self, x: u16, y: u16) {
        let point = if self.has_line(y) { self.point(x, y) } else { None };
        self.selection = point.map(|anchor| Selection { anchor, head: None });
    }

    pub fn drag(&mut self, x: u16, y: u16) {
        let Some(selection) = self.selection else { return };
        if y >= self.area.bottom() {
            self.scroll(1);
        } else if y == self.area.top() && selection.head.is_some_and(|(head, _)| head != selection.anchor.0) {
            self.scroll(-1);
        }
        self.selection = Some(Selection { head: self.point(x, y), ..selection });
    }

    /// Ends a drag, and returns the selected text if there is any.
    pub fn release(&mut self) -> Option<String> {
        let selection = self.selection?;
        let (first, last) = selection.ends()?;
        let part = |block| selected_source(self.sheet(block), block, &selection).map(str::to_owned);
        let parts: Vec<String> = (first.0.block..=last.0.block).filter_map(part).collect();
        (!parts.is_empty()).then(|| parts.join("\n\n"))
    }

    pub fn deselect(&mut self) {
        self.selection = None;
    }

    pub(super) fn is_selected(&self, position: Position, columns: &Range<usize>) -> bool {
        self.selection.is_some_and(|selection| selection.holds(position, columns))
    }

    /// The point of the transcript at these screen coordinates. Anywhere below the last row counts as its end.
    fn point(&mut self, x: u16, y: u16) -> Option<Point> {
        let visible = self.visible();
        match visible.get(usize::from(y.saturating_sub(self.area.y))) {
            Some(position) => Some((*position, usize::from(x.saturating_sub(self.area.x)))),
            None => Some((*visible.last()?, usize::MAX)),
        }
    }
}

fn selected_source<'a>(sheet: &'a Sheet, block: usize, selection: &Selection) -> Option<&'a str> {
    let cells = sheet.rows.iter().enumerate().flat_map(|(row, cells)| {
        cells.cells().filter(move |cell| selection.holds(Position { block, row }, &cell.columns))
    });
    let selected = cells.filter_map(|cell| cell.source).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;

    // The marks at the ends of a line, such as `- **`, go with the text next to them.
    let (source, Range { start, end }) = (&sheet.source, selected);
    let line_start = source[..start].rfind('\n').map_or(0, |at| at + 1);
    let line_end = source[end..].find('\n').map_or(source.len(), |at| end + at);
    let hidden = |range: Range<usize>| {
        !sheet.rows.iter().flat_map(|row| row.sources()).any(|shown| shown.start < range.end && range.start < shown.end)
    };
    let start = if hidden(line_start..start) { line_start } else { start };
    let end = if hidden(end..line_end) { line_end } else { end };
    Some(&source[start..end])
}
