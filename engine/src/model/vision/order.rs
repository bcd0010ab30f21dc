//! The order in which a tower takes a view's patches, and the chunks that it takes them in.
//!
//! The patches of a cell follow each other, and so do the cells of a window. Each merge then joins neighbouring rows, and
//! attention within windows is attention within runs of rows.

use std::cmp::Reverse;

use super::weights::PixelLayout;
use crate::family::vision::VisionSpec;

/// The most patches in a chunk, unless one window has more. Only keys, values, queries and the residual are kept for the
/// whole view, so this bounds all other working memory.
pub const CHUNK: usize = 1024;

/// A row and a column, counted from the top left corner.
pub type Place = (usize, usize);

/// Patches that pass through each operation together: whole cells, and whole windows of one size.
pub struct Chunk {
    pub patches: Vec<Place>,
    /// The number of patches in each of its windows. Without windows, that of a cell.
    pub window: usize,
}

/// Cuts a grid of cells into chunks of at `most` so many patches.
pub fn chunks(spec: &VisionSpec, (rows, columns): Place, most: usize) -> Vec<Chunk> {
    let (side, within) = (spec.blocks.windows.as_ref().map_or(1, |it| it.side), within_a_cell(&spec.merges));
    let corners = (0..rows).step_by(side).flat_map(|top| (0..columns).step_by(side).map(move |left| (top, left)));
    let window = |(top, left): Place| -> Vec<Place> {
        let cells = (top..rows.min(top + side)).flat_map(|y| (left..columns.min(left + side)).map(move |x| (y, x)));
        let cell = spec.cell_patches();
        cells.flat_map(|(y, x)| within.iter().map(move |(down, across)| (y * cell + down, x * cell + across))).collect()
    };
    let mut windows: Vec<Vec<Place>> = corners.map(window).collect();
    windows.sort_by_key(|window| Reverse(window.len()));

    let mut chunks = Vec::new();
    for alike in windows.chunk_by(|a, b| a.len() == b.len()) {
        let window = alike[0].len();
        // The chunks are made even, so that the last is not left with a few rows.
        let count = alike.len().div_ceil((most / window).max(1));
        chunks.extend(alike.chunks(alike.len().div_ceil(count)).map(|it| Chunk { patches: it.concat(), window }));
    }
    chunks
}

/// The places of a cell's patches. Those of each merge follow each other, row by row.
fn within_a_cell(merges: &[usize]) -> Vec<Place> {
    let Some((&side, earlier)) = merges.split_last() else { return vec![(0, 0)] };
    let (inner, step) = (within_a_cell(earlier), earlier.iter().product::<usize>());
    let square = |part: usize| inner.iter().map(move |(y, x)| (part / side * step + y, part % side * step + x));
    (0..side * side).flat_map(square).collect()
}

impl Chunk {
    /// A row of values for each patch. The view's `pixels` are three planes, each with rows of `width`.
    pub fn pixels(&self, pixels: &[f32], width: usize, patch: usize, layout: PixelLayout) -> Vec<f32> {
        let plane = pixels.len() / 3;
        let mut values = Vec::with_capacity(self.patches.len() * 3 * patch * patch);
        for (row, column) in &self.patches {
            let lines = (0..patch).map(|line| (row * patch + line) * width + column * patch);
            if layout.channels_last {
                for pixel in lines.flat_map(|start| start..start + patch) {
                    values.extend([0, 1, 2].map(|colour| pixels[colour * plane + pixel]));
                }
            } else {
                for colour in pixels.chunks(plane) {
                    lines.clone().for_each(|start| values.extend_from_slice(&colour[start..start + patch]));
                }
            }
        }
        if layout.centred {
            values.iter_mut().for_each(|value| *value = 2.0 * *value - 1.0);
        }
        values
    }
}

/// Puts rows of `width`, one for each cell of the `chunks`, in the order of reading. The grid has so many `columns`.
pub fn in_reading_order(spec: &VisionSpec, chunks: &[Chunk], columns: usize, rows: &[f32]) -> Vec<f32> {
    let (cell, width) = (spec.cell_patches(), spec.output);
    let corners = chunks.iter().flat_map(|chunk| chunk.patches.iter().step_by(cell * cell));
    let mut ordered = vec![0.0; rows.len()];
    for ((y, x), row) in corners.zip(rows.chunks(width)) {
        ordered[(y / cell * columns + x / cell) * width..][..width].copy_from_slice(row);
    }
    ordered
}
