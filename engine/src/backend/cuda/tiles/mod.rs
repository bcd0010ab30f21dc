//! Products of many tokens, on the tensor cores. The inputs are cast to 16 bits once. Then a long dense step goes to
//! cuBLAS, and all else to a kernel that dequantizes weights as it multiplies them.

mod blas;
mod fused;
mod kernels;
mod router;

use std::cell::OnceCell;
use std::sync::Arc;

use blas::Blas;
#[cfg(not(target_os = "macos"))]
pub use blas::describe_cublas;
use kernels::{CAST, CAST_THREADS, CastArgs, PIECE, SUM, SumArgs};

use super::operand::FusedInput;
use super::product::{Destination, GatedProduct, Gates, Product};
use super::{Cuda, Grid, Group, Memory, Rows, Slots};
use crate::backend::Result;
use crate::backend::shaders::arguments::{Gate, LANES};

/// Step sizes that together reach every program and every size of tile. During the check, the last one counts as long
/// enough for cuBLAS.
pub const PROBED_TOKENS: &[usize] = &[11, 83, 84];
/// Steps of fewer tokens come here only if `matvec` has declined them.
const MANY_TOKENS: usize = 9;
/// The most bytes that a 16-bit copy of weights takes, unless one transposed matrix is larger.
const MAX_COPY_BYTES: usize = 128 << 20;

/// A product's inputs in 16 bits: a row for each token, or for each slot (one of a token's heads or experts).
struct HalfInputs {
    values: Memory,
    /// For f16, whose rows are scaled to fit its range: the factors that undo the scaling. With `None`, the values are
    /// bf16.
    factors: Option<Memory>,
    rows: usize,
    stride: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Blas,
    Fused,
}

/// The state that the tiled products keep from step to step.
pub struct Tiles {
    /// cuBLAS, which the check starts, or the reason why it cannot be used.
    pub(super) blas: OnceCell<std::result::Result<Blas, String>>,
    pub(super) copy_bytes: usize,
}

impl Default for Tiles {
    fn default() -> Self {
        Self { blas: OnceCell::new(), copy_bytes: MAX_COPY_BYTES }
    }
}

impl Cuda {
    pub(super) fn tiled_product(&self, product: &Product, to: Destination) -> Result<bool> {
        let Product { x, gates, group, slots, weights } = product;
        if weights.is_some() && !self.may_run(&SUM.program()) {
            return Ok(false);
        }
        let Some(path) = self.choose_path(slots, &[group]) else { return Ok(false) };
        let x = self.cast_inputs(x, gates.as_ref(), group.first.inputs(), path)?;
        if weights.is_none() {
            return self.multiply_by(path, &x, slots, group, to).map(|()| true);
        }
        let outputs = self.multiply_anew(path, &x, slots, group)?;
        self.sum_parts(&outputs, slots.per_token, weights.as_ref(), to).map(|()| true)
    }

    pub(super) fn tiled_projections(&self, x: &FusedInput, groups: &[Arc<Group>]) -> Result<Option<Vec<Rows>>> {
        if x.rows.tokens < MANY_TOKENS {
            return Ok(None);
        }
        let groups: Vec<_> = groups.iter().map(|group| &**group).collect();
        self.tiled_products(x, &Slots::round_robin(x.rows.tokens, 1), &groups)
    }

    /// Runs the gate and up projections. The activation is applied later, as they are cast for the down projection.
    pub(super) fn tiled_gated(&self, gated: &GatedProduct) -> Result<Option<(FusedInput, Gates)>> {
        let &GatedProduct { x, gate, up, how, slots } = gated;
        let groups = if std::ptr::eq(gate, up) { &[gate][..] } else { &[gate, up] };
        Ok(self.tiled_products(x, slots, groups)?.map(|outputs| {
            let (gates, up) = (outputs[0].clone(), outputs[outputs.len() - 1].clone());
            (up.into(), Gates { rows: gates, how })
        }))
    }

    /// Multiplies one input by each of the `groups`, and casts it only once.
    fn tiled_products(&self, x: &FusedInput, slots: &Slots, groups: &[&Group]) -> Result<Option<Vec<Rows>>> {
        let Some(path) = self.choose_path(slots, groups) else { return Ok(None) };
        let x = self.cast_inputs(x, None, groups[0].first.inputs(), path)?;
        groups.iter().map(|group| self.multiply_anew(path, &x, slots, group)).collect::<Result<_>>().map(Some)
    }

    fn choose_path(&self, slots: &Slots, groups: &[&Group]) -> Option<Path> {
        if !self.may_run(&CAST.program()) {
            return None;
        }
        if groups.iter().all(|group| self.suits_blas(slots, group)) && self.may_take_blas(groups) {
            return Some(Path::Blas);
        }
        groups.iter().all(|group| self.may_fuse(slots, group)).then_some(Path::Fused)
    }

    fn multiply_by(&self, path: Path, x: &HalfInputs, slots: &Slots, group: &Group, to: Destination) -> Result<()> {
        match path {
            Path::Blas => self.multiply_by_blas(x, group, to),
            Path::Fused => self.multiply_fused(x, slots, group, to),
        }
    }

    fn multiply_anew(&self, path: Path, x: &HalfInputs, slots: &Slots, group: &Group) -> Result<Rows> {
        let rows = self.portable.rows(slots.tokens, slots.per_token * group.first.outputs())?;
        self.multiply_by(path, x, slots, group, Destination { rows: &rows, added: None }).map(|()| rows)
    }

    fn cast_inputs(&self, x: &FusedInput, gates: Option<&Gates>, width: usize, path: Path) -> Result<HalfInputs> {
        let how = gates.map_or(Gate { stride: 1, ..Gate::default() }, |gates| gates.how);
        let (rows, stride) = (x.rows.count() / how.stride / width, width.next_multiple_of(PIECE));
        let values = self.portable.scratch(2 * rows * stride)?;
        let factors = (path == Path::Fused).then(|| self.portable.scratch(4 * rows)).transpose()?;
        let arguments = CastArgs {
            x: x.operand(),
            gates: gates.map(|gates| gates.rows.memory()).into(),
            how,
            width,
            out: (&values).into(),
            factors: factors.as_ref().into(),
        };
        let threads = (stride / PIECE).next_multiple_of(LANES).min(CAST_THREADS);
        self.launch(CAST.program(), Grid { blocks: [rows, 1, 1], threads, shared_bytes: 0 }, &arguments)?;
        Ok(HalfInputs { values, factors, rows, stride })
    }

    /// Sums partial results into the destination. Each row of `from` holds `parts` of them side by side.
    fn sum_parts(&self, from: &Rows, parts: usize, weights: Option<&Memory>, to: Destination) -> Result<()> {
        let (rows, width) = (from.tokens, from.width / parts);
        let arguments =
            SumArgs { from: from.memory().into(), weights: weights.into(), rows, parts, width, to: to.into() };
        self.launch(SUM.program(), Grid::items(rows * width.div_ceil(4)), &arguments)
    }

    /// Split-K: where `blocks` are too few to fill the GPU, cuts the columns into parts of at least `least` of their
    /// `steps`. Returns the number of parts, and the steps in each.
    fn cut_columns(&self, blocks: usize, steps: usize, least: usize) -> (usize, usize) {
        const BLOCKS_AT_ONCE: usize = 3;
        let room = BLOCKS_AT_ONCE * self.stream().device.multiprocessors / blocks.max(1);
        let parts = room.min(steps / least);
        if parts < 2 || !self.may_run(&SUM.program()) {
            return (1, steps);
        }
        let each = steps.div_ceil(parts);
        (steps.div_ceil(each), each)
    }
}
