//! Markdown tables: a grid where there is room, else a list.

use pulldown_cmark::Alignment;

use crate::text::{Row, Source, Span, fit, unwrapped_width, wrap};
use crate::theme::{ColorRole, Theme};

/// A column is not squeezed below this width.
const NARROWEST: usize = 14;
const LONGEST_NAME: usize = 120;
const DIVIDER: &str = " │ ";
const DIVIDER_WIDTH: usize = 3;

#[derive(Default)]
pub(super) struct Table {
    pub alignments: Vec<Alignment>,
    /// The head, then the rows of the body. Each has a cell for every column.
    pub records: Vec<Vec<Vec<Span>>>,
}

impl Table {
    /// A grid may take `full_width`. A list is prose, and wraps at `text_width`.
    pub fn rows(&self, text_width: usize, full_width: usize, theme: &Theme) -> Vec<Row> {
        match self.column_widths(full_width) {
            Some(widths) => self.grid(&widths, theme),
            None => self.list(text_width, theme),
        }
    }

    /// Narrows the widest columns until all fit.
    fn column_widths(&self, width: usize) -> Option<Vec<usize>> {
        let widest = |column| {
            let cells = self.records.iter().filter_map(|record| record.get(column));
            cells.map(|cell: &Vec<Span>| unwrapped_width(cell).min(width)).max().unwrap_or(0).max(1)
        };
        let natural: Vec<usize> = (0..self.alignments.len()).map(widest).collect();
        let spare = width.checked_sub(DIVIDER_WIDTH * natural.len().saturating_sub(1))?;
        let capped = |cap: usize| natural.iter().map(move |width| cap.min(*width));
        let cap = (NARROWEST..=width).rev().find(|cap| capped(*cap).sum::<usize>() <= spare)?;
        Some(capped(cap).collect())
    }

    fn grid(&self, widths: &[usize], theme: &Theme) -> Vec<Row> {
        let border = theme.style(ColorRole::Border);
        let rule: Vec<String> = widths.iter().map(|width| "─".repeat(*width)).collect();
        let rule = Row::new(vec![Span::new(rule.join("─┼─"), border)]);
        let wrapped = |record: &Vec<Vec<Span>>| record.iter().zip(widths).map(|(c, width)| wrap(c, *width)).collect();
        let records: Vec<Vec<Vec<Row>>> = self.records.iter().map(wrapped).collect();
        let any_wraps = records.iter().skip(1).flatten().any(|cell| cell.len() > 1);

        let mut rows = Vec::new();
        for (index, record) in records.iter().enumerate() {
            if index == 1 || index > 1 && any_wraps {
                rows.push(rule.clone());
            }
            for line in 0..record.iter().map(Vec::len).max().unwrap_or(0) {
                let cells = record.iter().zip(widths).zip(&self.alignments).map(|((cell, width), alignment)| {
                    aligned(cell.get(line).cloned().unwrap_or_default(), *width, *alignment)
                });
                rows.push(Row::new(cells.collect::<Vec<_>>().join(&Span::new(DIVIDER, border))));
            }
        }
        rows
    }

    fn list(&self, width: usize, theme: &Theme) -> Vec<Row> {
        let Some((head, body)) = self.records.split_first() else { return Vec::new() };
        let muted = theme.style(ColorRole::Muted);
        // Each record repeats the names, so long ones would multiply the text. They stand whole only once.
        let is_needed = body.is_empty() || head.iter().any(|cell| unwrapped_width(cell) > LONGEST_NAME);
        let mut rows = if is_needed { wrap(&head.join(&Span::new(" · ", muted)), width) } else { Vec::new() };
        let mut names: Vec<Vec<Span>> = head.iter().map(|cell| fit(cell, LONGEST_NAME).spans).collect();
        for record in body {
            let mut marker = Some(Span::new("• ", muted));
            for (name, cell) in names.iter().zip(record) {
                let mut line = name.clone();
                line.push(Span::new(": ", muted));
                line.extend_from_slice(cell);
                for mut row in wrap(&line, width.saturating_sub(2)) {
                    row.spans.insert(0, marker.take().unwrap_or_else(|| Span::gap(2)));
                    rows.push(row);
                }
            }
            // Only the first record's names stand for the head, so that selecting a later one copies no more than itself.
            names.iter_mut().flatten().for_each(|span| span.source = Source::None);
        }
        rows
    }
}

fn aligned(mut row: Row, width: usize, alignment: Alignment) -> Vec<Span> {
    if let Some(last) = row.spans.last_mut() {
        last.text.truncate(last.text.trim_end_matches(' ').len());
    }
    let spare = width.saturating_sub(row.width());
    let before = match alignment {
        Alignment::Right => spare,
        Alignment::Center => spare / 2,
        Alignment::Left | Alignment::None => 0,
    };
    row.spans.insert(0, Span::gap(before));
    row.spans.push(Span::gap(spare - before));
    row.spans
}
