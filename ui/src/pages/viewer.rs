//! Shows a text of any size, of which only the lines in view are laid out.

use std::ops::Range;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::style::Style;

use super::{Page, list_step};
use crate::text::{Row, Sheet, Span, wrap};

/// A longer line is wrapped in pieces, so that a frame costs the same in any text.
const LONGEST_LINE: usize = 8192;

pub(crate) struct Viewer {
    text: String,
    lines: Vec<Range<usize>>,
    /// The line at the top, and how many of its rows are above the view.
    top: (usize, usize),
    /// The width and the rows of the body when it was drawn last.
    size: (usize, usize),
}

impl Viewer {
    pub fn new(text: String) -> Self {
        let (mut lines, mut start) = (Vec::new(), 0);
        while start < text.len() || lines.is_empty() {
            let most = text.floor_char_boundary(start + LONGEST_LINE);
            let end = text[start..most].find('\n').map_or(most, |at| start + at + 1);
            lines.push(start..end);
            start = end;
        }
        Self { text, lines, top: (0, 0), size: (80, 20) }
    }

    fn rows(&self, line: usize) -> Vec<Row> {
        let text = self.text[self.lines[line].clone()].trim_end_matches(['\r', '\n']);
        wrap(&[Span::new(text, Style::new())], self.size.0)
    }

    pub fn key(&mut self, key: KeyEvent) {
        let page = self.size.1.saturating_sub(1).max(1);
        self.top = match (key.code, list_step(key)) {
            (KeyCode::Home, _) => (0, 0),
            (KeyCode::End, _) => self.last_top(),
            (KeyCode::PageUp, _) => self.above(self.top, page),
            (KeyCode::PageDown | KeyCode::Char(' '), _) => self.below(page),
            (_, Some(..0)) => self.above(self.top, 1),
            (_, Some(_)) => self.below(1),
            _ => self.top,
        };
    }

    fn above(&self, (mut line, mut row): (usize, usize), mut rows: usize) -> (usize, usize) {
        while rows > row && line > 0 {
            rows -= row;
            line -= 1;
            row = self.rows(line).len();
        }
        (line, row.saturating_sub(rows))
    }

    fn below(&self, rows: usize) -> (usize, usize) {
        let (mut line, mut row) = (self.top.0, self.top.1 + rows);
        while line + 1 < self.lines.len()
            && let Some(left) = row.checked_sub(self.rows(line).len())
        {
            (line, row) = (line + 1, left);
        }
        (line, row)
    }

    fn last_top(&self) -> (usize, usize) {
        let last = self.lines.len() - 1;
        self.above((last, self.rows(last).len()), self.size.1)
    }

    /// The rows in view, and how far through the text they reach, as `40%`.
    pub fn view(&mut self, width: usize, height: usize) -> (Sheet, String) {
        self.size = (width, height - Page::FRAME_ROWS);
        self.top = self.top.min(self.last_top());
        let (mut body, mut end) = (Sheet::new(width), 0);
        let rows =
            (self.top.0..self.lines.len()).flat_map(|line| self.rows(line).into_iter().map(move |row| (line, row)));
        for (line, row) in rows.skip(self.top.1).take(self.size.1) {
            body.push(row);
            end = self.lines[line].end;
        }
        (body, format!("{}%", (100 * end as u64).div_euclid(self.text.len().max(1) as u64)))
    }
}
