//! The segments that a prompt is made of, and the record of those that a KV cache holds.
//!
//! A *slot* is a row's index in the KV cache. A *position* is the number that RoPE rotates the row by. The two are
//! equal until a picture under M-RoPE, which takes only as many positions as its longer side has rows.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A run of a prompt's rows.
#[derive(Clone, Copy)]
pub enum Segment<'a> {
    Tokens(&'a [u32]),
    /// No snapshot or reused prefix ends inside a segment of embeddings.
    Embeddings(&'a Embeddings),
}

/// Rows that enter the first layer in place of token embeddings, such as a vision tower's output.
#[derive(Clone)]
pub struct Embeddings {
    /// A row of the model's hidden width for each token. The model's embedding scale is not applied to the rows.
    pub rows: Vec<f32>,
    /// Further rows like `rows`: the first set is added to the residual after the first layer, and so on.
    pub deepstack: Vec<Vec<f32>>,
    /// The placeholder token of each row.
    pub tokens: Vec<u32>,
    /// Set if the rows take M-RoPE's positions. Otherwise they take consecutive ones, as text does.
    pub grid: Option<Grid>,
    /// A hash of all that the rows were computed from. Equal hashes are trusted to mean equal rows.
    pub source: [u8; 32],
}

/// How the rows of a picture lie in it, line by line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn has_cells(self, count: usize) -> bool {
        self.rows.checked_mul(self.columns) == Some(count)
    }
}

/// A position on each of M-RoPE's axes: time, the row and the column. For text all three are equal.
pub type Position = [usize; 3];

impl<'a> Segment<'a> {
    /// One token for each row: the tokens themselves, or the placeholders of embeddings.
    pub fn tokens(self) -> &'a [u32] {
        match self {
            Self::Tokens(tokens) => tokens,
            Self::Embeddings(embeddings) => &embeddings.tokens,
        }
    }
}

/// The segments that a KV cache holds, without the rows of their embeddings.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    /// The token or placeholder in each slot.
    tokens: Vec<u32>,
    /// The segments of embeddings, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    embeddings: Vec<EmbeddedSpan>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct EmbeddedSpan {
    slots: Range<usize>,
    grid: Option<Grid>,
    source: [u8; 32],
}

impl Contents {
    pub fn of(prompt: &[Segment<'_>]) -> Self {
        let mut contents = Self::default();
        for &segment in prompt {
            contents.push(segment);
        }
        contents
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The tokens without the placeholders of embeddings.
    pub fn text_tokens(&self) -> Vec<u32> {
        let starts = [0].into_iter().chain(self.embeddings.iter().map(|span| span.slots.end));
        let ends = self.embeddings.iter().map(|span| span.slots.start).chain([self.tokens.len()]);
        starts.zip(ends).flat_map(|(start, end)| &self.tokens[start..end]).copied().collect()
    }

    pub fn push(&mut self, segment: Segment<'_>) {
        let start = self.tokens.len();
        self.tokens.extend(segment.tokens());
        if let Segment::Embeddings(Embeddings { grid, source, .. }) = segment
            && start < self.tokens.len()
        {
            let slots = start..self.tokens.len();
            self.embeddings.push(EmbeddedSpan { slots, grid: *grid, source: *source });
        }
    }

    /// Keeps the first `length` slots. `length` must not be inside a segment of embeddings.
    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.embeddings.retain(|span| span.slots.end <= length);
    }

    /// Rounds `length` down to the start of the segment of embeddings that it would cut, if there is one.
    pub fn whole_segments(&self, length: usize) -> usize {
        self.embeddings.iter().find(|span| span.slots.contains(&length)).map_or(length, |span| span.slots.start)
    }

    /// The number of leading slots whose cache entries are the same for both.
    pub fn common_prefix(&self, other: &Self) -> usize {
        let same_tokens = common_prefix(&self.tokens, &other.tokens);
        // All pictures have the same placeholder, so equal tokens are not enough.
        let same_spans = common_prefix(&self.embeddings, &other.embeddings);
        let first_different = [self, other].into_iter().filter_map(|it| it.embeddings.get(same_spans));
        self.whole_segments(first_different.map(|span| span.slots.start).fold(same_tokens, usize::min))
    }

    /// The position of each row of `segment`, if it comes next.
    pub fn positions_of(&self, segment: Segment<'_>) -> Vec<Position> {
        let (start, rows) = (self.next_position(), 0..segment.tokens().len());
        match segment {
            Segment::Embeddings(&Embeddings { grid: Some(Grid { columns, .. }), .. }) => {
                rows.map(|row| [start, start + row / columns, start + row % columns]).collect()
            }
            _ => rows.map(|row| [start + row; 3]).collect(),
        }
    }

    pub fn next_position(&self) -> usize {
        let saved = |span: &EmbeddedSpan| span.grid.map_or(0, |grid| span.slots.len() - grid.rows.max(grid.columns));
        self.tokens.len() - self.embeddings.iter().map(saved).sum::<usize>()
    }

    /// Whether the segments of embeddings are in order and within the tokens. Those read from a file may not be.
    pub fn is_well_formed(&self) -> bool {
        let bounds = self.embeddings.iter().flat_map(|span| [span.slots.start, span.slots.end]);
        let fills_grid =
            |it: &EmbeddedSpan| !it.slots.is_empty() && it.grid.is_none_or(|grid| grid.has_cells(it.slots.len()));
        bounds.chain([self.tokens.len()]).is_sorted() && self.embeddings.iter().all(fills_grid)
    }
}

/// The number of leading items that `a` and `b` share.
pub fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
