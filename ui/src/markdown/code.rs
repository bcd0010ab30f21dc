//! Lays a code block out as a panel: tinted if the theme has a surface colour, and otherwise framed on the left.

use ratatui::style::Style;

use crate::text::{Row, Span, unwrapped_width, wrap};
use crate::theme::{ColorRole, Theme};

const GUTTER: usize = 2;
/// The gutter, and a column on the right for the space that hangs over at a break.
const PADDING: usize = GUTTER + 1;
/// The gutter of a row that continues the line above it.
const WRAPPED: &str = "↳ ";

pub struct Panel {
    /// The info string, which follows the opening fence.
    pub info: Span,
    /// The command that copies the block. It may be empty.
    pub label: String,
    pub lines: Vec<Vec<Span>>,
}

impl Panel {
    /// The panel is `narrowest` columns wide, or up to `widest` if its code needs that.
    pub fn rows(&self, narrowest: usize, widest: usize, theme: &Theme) -> Vec<Row> {
        let longest = self.lines.iter().map(|line| unwrapped_width(line)).max().unwrap_or(0);
        let width = (longest + PADDING).clamp(narrowest, widest);
        let inner = width.saturating_sub(PADDING);
        let (tint, muted) = (theme.style(ColorRole::Surface), theme.style(ColorRole::Muted));
        let edges = if tint.bg.is_some() { ["  "; 3] } else { ["╭ ", "│ ", "╰ "] };
        let [top, side, bottom] = edges.map(|edge| Span::new(edge, theme.style(ColorRole::Border)));

        let mut head = wrap(std::slice::from_ref(&self.info), inner);
        if let Some(gap) = inner.checked_sub(head[0].width() + self.label.len()).filter(|gap| *gap >= 2) {
            head[0].spans.extend([Span::gap(gap), Span::new(&self.label, muted)]);
        }
        let mut rows = Vec::new();
        for (index, row) in head.into_iter().enumerate() {
            rows.push(padded(if index == 0 { &top } else { &side }, row, width, tint));
        }
        let wrapped = Span::new(WRAPPED, muted);
        for line in &self.lines {
            for (index, row) in wrap(line, inner).into_iter().enumerate() {
                rows.push(padded(if index == 0 { &side } else { &wrapped }, row, width, tint));
            }
        }
        rows.push(padded(&bottom, Row::default(), width, tint));
        rows
    }
}

fn padded(gutter: &Span, mut row: Row, width: usize, tint: Style) -> Row {
    row.spans.insert(0, gutter.clone());
    row.spans.push(Span::gap(width.saturating_sub(row.width())));
    for span in &mut row.spans {
        span.style = tint.patch(span.style);
    }
    row
}
