//! Chooses which of a model's own weights the probes use.
//!
//! A kernel that writes nothing agrees with the reference on rows of zeros, which often pad a vocabulary, and a wrong
//! kernel agrees on damaged rows. So the probes look for informative rows, on which a fault would show.

use std::collections::HashSet;
use std::hash::Hash;
use std::ops::Range;

use crate::weights::{Linear, Matrix};

/// The number of rows in a probe, which is more than one tile.
const ROWS: usize = 72;
/// How many places in a matrix are tried, evenly spaced from its end to its start.
const PLACES: usize = 8;
/// Smaller weights lose their precision in f16, to which library kernels round them.
const MIN_WEIGHT: f32 = 1e-4;

/// Picks one item of each kind: the first informative one, or else the first.
pub fn one_of_each<'a, T, K: Eq + Hash>(
    all: &[&'a T],
    kind: impl Fn(&T) -> K,
    informative: impl Fn(&T) -> bool,
) -> Vec<&'a T> {
    let (all, mut seen) = (all.iter().copied(), HashSet::new());
    let mut chosen: Vec<_> =
        all.clone().filter(|it| !seen.contains(&kind(it)) && informative(it) && seen.insert(kind(it))).collect();
    chosen.extend(all.filter(|it| seen.insert(kind(it))));
    chosen
}

pub fn is_informative(linear: &Linear) -> bool {
    informative_rows(&linear.matrix).is_some()
}

pub fn probe_rows(linear: &Linear) -> Linear {
    let rows = informative_rows(&linear.matrix).unwrap_or_else(|| last_rows(&linear.matrix));
    if linear.transposed { Linear { matrix: linear.matrix.slice(rows), ..linear.clone() } } else { linear.slice(rows) }
}

/// The matrix's last rows. Their count has the same remainder by eight as the whole matrix's, since that decides which
/// kernels fit.
fn last_rows(matrix: &Matrix) -> Range<usize> {
    matrix.rows().saturating_sub(ROWS) / 8 * 8..matrix.rows()
}

fn informative_rows(matrix: &Matrix) -> Option<Range<usize>> {
    let informative = |row: &&[f32]| row.iter().all(|it| it.is_finite()) && row.iter().any(|it| it.abs() >= MIN_WEIGHT);
    let last = last_rows(matrix);
    #[cfg(test)]
    if super::PLANS_ONLY.get() {
        return Some(last);
    }
    let starts = (0..PLACES).rev().map(|place| last.start * place / (PLACES - 1) / 8 * 8);
    starts.map(|start| start..start + last.len()).find(|rows| {
        2 * matrix.slice(rows.clone()).to_floats().chunks(matrix.columns()).filter(informative).count() > rows.len()
    })
}
