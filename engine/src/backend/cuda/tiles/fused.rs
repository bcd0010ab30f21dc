//! Our own tensor-core product, for short steps, experts and heads, and for all steps where cuBLAS is not used. One
//! launch takes every matrix of a stack.

use std::ops::Range;

use super::kernels::{
    MULTIPLY, Matrices, Reader, SORT, SORT_THREADS, STEP, SortArgs, TILE_ROWS, TILE_TOKENS, TRANSPOSE, TileArgs,
    TransposeArgs, UNIT,
};
use super::{HalfInputs, MANY_TOKENS};
use crate::backend::Result;
use crate::backend::cuda::pointer::{In, Out};
use crate::backend::cuda::product::Destination;
use crate::backend::cuda::program::Program;
use crate::backend::cuda::{Cuda, Grid, Group, Memory, Slots, Stream};
use crate::backend::shaders::Stack;
use crate::backend::shaders::arguments::WIDE;

/// The number of tiles that run side by side, and so share each weight that comes from memory.
const BAND: usize = 8;
/// The bytes of one tile's entry in the list that `sort_slots` makes.
const LISTED_BYTES: usize = 16;

/// An upper bound on the number of tiles, whatever the routing.
fn most_tiles(slots: &Slots, matrices: usize) -> usize {
    match slots.chosen {
        Some(_) => (slots.count() + matrices.min(slots.count()) * (TILE_TOKENS - 1)) / TILE_TOKENS,
        None => matrices * slots.tokens.div_ceil(TILE_TOKENS),
    }
}

fn multiplier(group: &Group, stack: &Stack<Stream>) -> Program {
    if group.first.transposed { Reader::F16 } else { Reader::of(group, stack) }.program(&MULTIPLY)
}

impl Cuda {
    pub(super) fn may_fuse(&self, slots: &Slots, group: &Group) -> bool {
        let (routed, transposed) = (slots.chosen.is_some(), group.first.transposed);
        let may_read = |stack| {
            (!transposed || self.may_run(&Reader::of(group, stack).program(&TRANSPOSE)))
                && self.may_run(&multiplier(group, stack))
        };
        (!routed || self.may_run(&SORT.program())) && group.stacks.iter().all(may_read)
    }

    /// Sorts many slots once, for all three projections of their experts.
    pub(in super::super) fn with_members(&self, slots: Slots, experts: usize) -> Result<Slots> {
        if slots.chosen.is_none() || slots.tokens < MANY_TOKENS || !self.may_run(&SORT.program()) {
            return Ok(slots);
        }
        Ok(Slots { members: self.members(&slots, experts)?, ..slots })
    }

    /// A buffer with the list of tiles, followed by the slots in the order of their experts. Returns `None` if the
    /// slots are not routed.
    fn members(&self, slots: &Slots, experts: usize) -> Result<Option<Memory>> {
        let (Some(chosen), None) = (&slots.chosen, &slots.members) else { return Ok(slots.members.clone()) };
        let tiles = most_tiles(slots, experts);
        let members = self.portable.scratch(LISTED_BYTES * tiles + 4 * slots.count())?;
        let (listed, order) = (Out::from(&members), Out::at(&members, LISTED_BYTES * tiles));
        let arguments = SortArgs { chosen: chosen.into(), slots: slots.count(), tiles, listed, order };
        self.launch(SORT.program(), Grid { threads: SORT_THREADS, ..Grid::wide([1; 3]) }, &arguments)?;
        Ok(Some(members))
    }

    pub(super) fn multiply_fused(&self, x: &HalfInputs, slots: &Slots, group: &Group, to: Destination) -> Result<()> {
        let (outputs, tiles) = (group.first.outputs(), most_tiles(slots, group.count));
        let (members, across) = (self.members(slots, group.count)?, outputs.div_ceil(TILE_ROWS));
        // A part's results should take fewer bytes than its weights.
        let least_steps = if slots.tokens <= TILE_TOKENS / 2 { 2 } else { 4 };
        let (parts, steps) = self.cut_columns(tiles * across, x.stride.div_ceil(STEP), least_steps);
        let partial = (parts > 1).then(|| self.portable.rows(slots.count(), parts * outputs)).transpose()?;
        let bands = tiles.div_ceil(BAND);
        let grid = Grid::wide([tiles.div_ceil(bands), across, bands * parts]);

        let multiply = |stack, matrices: Range<usize>, transposed_copy: Option<&Memory>| {
            let mut w = Matrices::new(group, stack);
            w.planes[0] = transposed_copy.unwrap_or(&stack.planes[0]).into();
            let arguments = TileArgs {
                x: (&x.values).into(),
                factors: x.factors.as_ref().into(),
                stride: x.stride,
                slots_per_input: slots.count() / x.rows,
                tokens: slots.tokens,
                tiles,
                listed: members.as_ref().into(),
                order: members.as_ref().map(|it| In::at(it, LISTED_BYTES * tiles)).unwrap_or_default(),
                w,
                matrices: group.count,
                outputs,
                first_matrix: matrices.start,
                end_matrix: matrices.end,
                transposed_copy: transposed_copy.is_some(),
                parts,
                steps,
                to: partial.as_ref().map_or(to, |rows| Destination { rows, added: None }).into(),
            };
            self.launch(multiplier(group, stack), grid, &arguments)
        };
        for stack in &group.stacks {
            if !group.first.transposed {
                multiply(stack, 0..group.count, None)?;
                continue;
            }
            let at_once = (self.tiles.copy_bytes / (2 * outputs * x.stride)).clamp(1, group.count);
            let copy = self.portable.scratch(at_once * 2 * outputs * x.stride)?;
            for matrices in (0..group.count).step_by(at_once).map(|first| first..group.count.min(first + at_once)) {
                let (inputs, units) = (group.first.inputs(), outputs.next_multiple_of(STEP) / UNIT);
                let arguments = TransposeArgs {
                    w: Matrices::new(group, stack),
                    first_matrix: matrices.start,
                    chosen: slots.chosen.as_ref().filter(|_| slots.tokens < MANY_TOKENS).into(),
                    slots: slots.count(),
                    inputs,
                    stride: x.stride,
                    units,
                    out: (&copy).into(),
                };
                let grid = Grid::wide([(units * x.stride / 2).div_ceil(WIDE), matrices.len(), 1]);
                self.launch(Reader::of(group, stack).program(&TRANSPOSE), grid, &arguments)?;
                multiply(stack, matrices, Some(&copy))?;
            }
        }
        partial.map_or(Ok(()), |partial| self.sum_parts(&partial, parts, None, to))
    }
}
