//! What tells a patch where it is: its embedding from a learned table, and RoPE's angles. The host computes both.

use std::collections::HashMap;

use super::order::Place;
use super::weights::Table;
use crate::family::vision::{AxialRope, Resampling, RopeAxes, TableSpec};

/// An entry of a table, and its share of a patch's embedding.
type Tap = (usize, f32);

impl Table {
    /// The embedding of each of the `patches`, in a view that has a `grid` of them.
    pub fn embeddings(&self, spec: TableSpec, grid: Place, patches: &[Place]) -> Vec<f32> {
        let (height, width) = (self.matrices[0].rows(), self.matrices[0].columns());
        let mut entries = HashMap::new();
        let mut sums = vec![0.0; patches.len() * width];
        for (&patch, sum) in patches.iter().zip(sums.chunks_mut(width)) {
            for (entry, share) in self.taps(spec, grid, patch) {
                let row = entry % height;
                let read = || self.matrices[entry / height].slice(row..row + 1).to_floats();
                sum.iter_mut().zip(entries.entry(entry).or_insert_with(read)).for_each(|(sum, it)| *sum += share * *it);
            }
        }
        sums
    }

    fn taps(&self, spec: TableSpec, grid: Place, (row, column): Place) -> Vec<Tap> {
        match spec {
            TableSpec::Axes { .. } if self.axes_alternate => vec![(2 * column, 1.0), (2 * row + 1, 1.0)],
            TableSpec::Axes { length } => vec![(column, 1.0), (length + row, 1.0)],
            TableSpec::Grid { rows, columns, resampling } => {
                let (down, across) =
                    (resample(resampling, row, grid.0, rows), resample(resampling, column, grid.1, columns));
                let line = |&(y, of_y): &Tap| across.iter().map(move |&(x, of_x)| (y * columns + x, of_y * of_x));
                down.iter().flat_map(line).collect()
            }
        }
    }
}

/// The taps of place `index` of `size`, on an axis that has so many `entries`.
fn resample(resampling: Resampling, index: usize, size: usize, entries: usize) -> Vec<Tap> {
    let around = |source: f32, radius: isize, kernel: fn(f32) -> f32| {
        let tap = |offset: isize| {
            let entry = source.floor() as isize + offset;
            (entry.clamp(0, entries as isize - 1) as usize, kernel((source - entry as f32).abs()))
        };
        (1 - radius..=radius).map(tap).collect()
    };
    match resampling {
        Resampling::Nearest => vec![(index * entries / size, 1.0)],
        Resampling::Bilinear => around((index * (entries - 1)) as f32 / (size - 1).max(1) as f32, 1, |it| 1.0 - it),
        Resampling::Bicubic => around((index as f32 + 0.5) * entries as f32 / size as f32 - 0.5, 2, cubic),
    }
}

/// Keys' cubic kernel, with PyTorch's parameter.
fn cubic(distance: f32) -> f32 {
    const A: f32 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        ((A * distance - 5.0 * A) * distance + 8.0 * A) * distance - 4.0 * A
    }
}

/// The cosines and sines of the `patches`, as [`Backend::rotate`](crate::backend::Backend::rotate) takes them: one table
/// for the whole head, or one for each half that is rotated by itself.
pub fn angles(rope: AxialRope, head_width: usize, patches: &[Place]) -> Vec<Vec<f32>> {
    let count = head_width / 4;
    let frequencies: Vec<f32> = (0..count).map(|index| rope.base.powf(index as f32 / count as f32).recip()).collect();
    let turns = |position: usize| frequencies.iter().map(move |frequency| position as f32 * frequency);
    let table = |angles_at: &dyn Fn(Place) -> Vec<f32>| {
        let mut values = Vec::new();
        for angles in patches.iter().copied().map(angles_at) {
            values.extend(angles.iter().map(|it| it.cos()).chain(angles.iter().map(|it| it.sin())));
        }
        values
    };
    match rope.axes {
        RopeAxes::RowThenColumn => vec![table(&|(row, column)| turns(row).chain(turns(column)).collect())],
        RopeAxes::Alternating => {
            vec![table(&|(row, column)| turns(column).zip(turns(row)).flat_map(<[f32; 2]>::from).collect())]
        }
        RopeAxes::HalfEach => {
            vec![table(&|(_, column)| turns(column).collect()), table(&|(row, _)| turns(row).collect())]
        }
    }
}
