//! Scrolling. The scroll position is a row of a block, so nothing above it has to be measured.

use ratatui::layout::Rect;

use super::Transcript;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub block: usize,
    pub row: usize,
}

/// A view that was scrolled away from the end.
#[derive(Clone, Copy)]
pub(super) struct ScrolledView {
    top: Position,
    /// The text at the top. It is kept through any number of resizes, so that going back to a width gives the same top
    /// line.
    pin: Option<Pin>,
    /// The end of the transcript at the time when the reader scrolled away from it.
    seen: Position,
}

/// A row of a block, whatever the width: `rows_below` the one that shows `offset`.
#[derive(Clone, Copy)]
struct Pin {
    offset: usize,
    rows_below: isize,
}

impl Transcript {
    pub fn follow(&mut self) {
        self.held = None;
        self.selection = None;
    }

    pub fn scroll(&mut self, rows: isize) {
        let top = self.top();
        let top = if rows < 0 { self.above(top, rows.unsigned_abs()) } else { self.below(top, rows.unsigned_abs()) };
        self.hold(top);
    }

    /// Whether this line of the screen is the transcript's.
    pub fn has_line(&self, y: u16) -> bool {
        y < self.area.bottom()
    }

    pub fn scroll_pages(&mut self, pages: isize) {
        self.scroll(pages * (self.area.height as isize - 2).max(1));
    }

    pub fn scroll_to_top(&mut self) {
        self.hold(Position::default());
    }

    /// Scrolls as little as it takes to show the block, or its start if it is too tall.
    pub fn reveal_block(&mut self, block: usize) {
        let (start, end) = (Position { block, row: 0 }, Position { block, row: self.sheet(block).rows.len() });
        let lowest = self.above(end, usize::from(self.area.height));
        let top = self.top().max(lowest).min(start);
        self.hold(top);
    }

    /// Scrolls the row that shows `offset` to the middle. Returns false if that text is folded away.
    pub(super) fn reveal_text(&mut self, block: usize, offset: usize) -> bool {
        let row = self.row_showing(block, offset);
        let top = self.above(Position { block, row: row.unwrap_or(0) }, usize::from(self.area.height / 2));
        self.hold(top);
        row.is_some()
    }

    /// The rows added since the reader scrolled up, or `None` if the end is in view.
    pub fn unseen_rows(&mut self) -> Option<usize> {
        let seen = self.held?.seen;
        if self.top() == self.last_top() {
            return None;
        }
        let rows: usize = (seen.block..self.blocks.len()).map(|block| self.sheet(block).rows.len()).sum();
        Some(rows.saturating_sub(seen.row))
    }

    pub(super) fn resize(&mut self, area: Rect) {
        if area.width == self.area.width {
            self.area = area;
            return;
        }
        let held = self.held.map(|held| ScrolledView { pin: held.pin.or_else(|| self.pin(held.top)), ..held });
        self.area = area;
        self.selection = None;
        let Some(ScrolledView { mut top, pin, .. }) = held else { return };
        if let Some(pin) = pin
            && let Some(row) = self.row_showing(top.block, pin.offset)
        {
            top.row = row.saturating_add_signed(pin.rows_below);
        }
        self.held = Some(ScrolledView { top, pin, seen: self.end() });
    }

    /// Pins `top` to the nearest row of its block that shows any source.
    fn pin(&mut self, top: Position) -> Option<Pin> {
        let rows = self.sheet(top.block).rows.iter().enumerate();
        let pins = rows.filter_map(|(index, row)| {
            Some(Pin { offset: row.sources().next()?.start, rows_below: top.row as isize - index as isize })
        });
        pins.min_by_key(|pin| pin.rows_below.abs())
    }

    fn row_showing(&mut self, block: usize, offset: usize) -> Option<usize> {
        self.sheet(block).rows.iter().position(|row| row.sources().any(|source| source.contains(&offset)))
    }

    fn hold(&mut self, top: Position) {
        let seen = match self.held {
            Some(held) => held.seen,
            None => self.end(),
        };
        self.held = (top < self.last_top()).then_some(ScrolledView { top, pin: None, seen });
    }

    /// The first row in view.
    pub(super) fn top(&mut self) -> Position {
        let last = self.last_top();
        let Some(ScrolledView { top, .. }) = self.held else { return last };
        let row = top.row.min(self.sheet(top.block).rows.len().saturating_sub(1));
        Position { row, ..top }.min(last)
    }

    /// The first row in view when the view is at the end.
    fn last_top(&mut self) -> Position {
        let end = self.end();
        self.above(end, usize::from(self.area.height))
    }

    fn end(&mut self) -> Position {
        self.last_block().map_or_else(Position::default, |block| Position { block, row: self.sheet(block).rows.len() })
    }

    fn above(&mut self, mut position: Position, mut rows: usize) -> Position {
        while rows > position.row && position.block > 0 {
            rows -= position.row;
            position.block -= 1;
            position.row = self.sheet(position.block).rows.len();
        }
        Position { row: position.row.saturating_sub(rows), ..position }
    }

    fn below(&mut self, mut position: Position, rows: usize) -> Position {
        position.row += rows;
        while position.block + 1 < self.blocks.len() && position.row >= self.sheet(position.block).rows.len() {
            position.row -= self.sheet(position.block).rows.len();
            position.block += 1;
        }
        position
    }
}
