//! Rectangles of text, which are put beside and on top of each other to lay out a display.

use unicode_width::UnicodeWidthStr;

use super::node::Alignment;

pub struct Block {
    /// The rows, each of which fills the width.
    pub rows: Vec<String>,
    pub width: usize,
    /// The row that lines up with the text on both sides.
    pub baseline: usize,
}

impl Block {
    pub fn text(text: impl Into<String>) -> Self {
        let text = text.into();
        Self { width: text.width(), rows: vec![text], baseline: 0 }
    }

    pub fn gap(width: usize) -> Self {
        Self::text(" ".repeat(width))
    }

    pub fn height(&self) -> usize {
        self.rows.len()
    }

    pub fn is_tall(&self) -> bool {
        self.height() > 1
    }

    pub fn with_baseline(self, baseline: usize) -> Self {
        Self { baseline, ..self }
    }

    /// Joins blocks from left to right, along their baselines.
    pub fn beside(blocks: &[Self]) -> Self {
        let baseline = blocks.iter().map(|block| block.baseline).max().unwrap_or(0);
        let depth = blocks.iter().map(|block| block.height() - block.baseline).max().unwrap_or(1);
        let mut rows = vec![String::new(); baseline + depth];
        for block in blocks {
            for (index, row) in rows.iter_mut().enumerate() {
                match (index + block.baseline).checked_sub(baseline).and_then(|own| block.rows.get(own)) {
                    Some(text) => row.push_str(text),
                    None => row.extend(std::iter::repeat_n(' ', block.width)),
                }
            }
        }
        Self { rows, width: blocks.iter().map(|block| block.width).sum(), baseline }
    }

    /// Joins blocks from top to bottom. The baseline is the middle row.
    pub fn stack(blocks: Vec<Self>, alignment: Alignment) -> Self {
        let width = blocks.iter().map(|block| block.width).max().unwrap_or(0);
        let rows: Vec<String> = blocks.into_iter().flat_map(|block| block.widened(width, alignment).rows).collect();
        Self { baseline: rows.len().saturating_sub(1) / 2, rows, width }
    }

    /// Pads the block to `width`, which is at least its own.
    pub fn widened(self, width: usize, alignment: Alignment) -> Self {
        let spare = width - self.width;
        let left = match alignment {
            Alignment::Left => 0,
            Alignment::Center => spare / 2,
            Alignment::Right => spare,
        };
        Self::beside(&[Self::gap(left), self, Self::gap(spare - left)])
    }

    /// A delimiter that is as tall as this block.
    pub fn delimiter(&self, delimiter: char) -> Self {
        let [top, side, middle, bottom] = match delimiter {
            _ if !self.is_tall() => [delimiter; 4],
            '(' => ['⎛', '⎜', '⎜', '⎝'],
            ')' => ['⎞', '⎟', '⎟', '⎠'],
            '[' => ['⎡', '⎢', '⎢', '⎣'],
            ']' => ['⎤', '⎥', '⎥', '⎦'],
            '{' => ['⎧', '⎪', '⎨', '⎩'],
            '}' => ['⎫', '⎪', '⎬', '⎭'],
            '⌊' => ['⎢', '⎢', '⎢', '⎣'],
            '⌋' => ['⎥', '⎥', '⎥', '⎦'],
            '⌈' => ['⎡', '⎢', '⎢', '⎢'],
            '⌉' => ['⎤', '⎥', '⎥', '⎥'],
            '|' | '│' => ['│'; 4],
            '‖' => ['║'; 4],
            _ => return Self::text(delimiter),
        };
        let part = |row: usize| match row {
            0 => top,
            _ if row + 1 == self.height() => bottom,
            _ if row == (self.height() - 1) / 2 => middle,
            _ => side,
        };
        Self { rows: (0..self.height()).map(|row| part(row).to_string()).collect(), width: 1, baseline: self.baseline }
    }
}
