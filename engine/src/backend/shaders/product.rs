//! Matrix products. Each row of outputs is a slot: a token, one of its heads, or one of its experts.

use super::arguments::{DOT_ROWS, Product, RUN, Several, TILE_OUTPUTS, TILE_SLOTS};
use super::batches::FAST_KERNEL_SPEEDUP;
use super::check::FastKernel;
use super::dequantizers::Dequantizer;
use super::driver::Driver;
use super::memory::{Memory, Rows};
use super::source::Shader;
use super::weights::{Group, Stack};
use super::{Gpu, by_value};
use crate::backend::Result;
use crate::weights::Linear;

/// From this many slots for one matrix, it pays to dequantize its weights once for all of them.
pub const MANY_SLOTS: usize = 8;
/// The most products in one launch of [`Shader::Several`].
const SEVERAL: usize = 3;

/// Which matrix of a group each slot takes.
pub struct Slots<D: Driver> {
    pub tokens: usize,
    pub per_token: usize,
    /// The index of each slot's matrix. With `None`, slots take the matrices round-robin.
    pub chosen: Option<Memory<D>>,
    /// The slots sorted by their matrix, if there are enough for the tiled kernel.
    pub members: Option<Memory<D>>,
}

impl<D: Driver> Slots<D> {
    pub fn round_robin(tokens: usize, matrices: usize) -> Self {
        Self { tokens, per_token: matrices, chosen: None, members: None }
    }

    pub fn count(&self) -> usize {
        self.tokens * self.per_token
    }

    /// Whether each matrix has so many slots that it pays to work in tiles.
    pub(super) fn are_many(&self) -> bool {
        if self.chosen.is_some() { self.members.is_some() } else { self.tokens >= MANY_SLOTS }
    }

    /// The product's sizes. `x` has a row of inputs for each slot, or one that a token's slots share.
    pub(super) fn product(&self, x: &Rows<D>, group: &Group<D>) -> Product {
        let inputs = group.first.inputs();
        Product {
            first_group: 0,
            tokens: self.tokens,
            inputs,
            outputs: group.first.outputs(),
            matrices: group.count,
            slots_per_input: if x.width == inputs { self.per_token } else { 1 },
            routed: self.chosen.is_some(),
            transposed: group.first.transposed,
        }
    }
}

impl<D: Driver> Gpu<D> {
    /// Projects one input by each of the `linears`.
    pub(super) fn linears(&self, x: &Rows<D>, linears: &[&Linear]) -> Result<Vec<Rows<D>>> {
        let (slots, mut outputs) = (Slots::round_robin(x.tokens, 1), Vec::new());
        for linears in linears.chunks(SEVERAL) {
            let groups = linears.iter().map(|&it| self.group([it].into_iter())).collect::<Result<Vec<_>>>()?;
            let groups: Vec<_> = groups.iter().map(|group| &**group).collect();
            if let Some(dequantizer) = self.takes_one_launch(x, &groups, &slots) {
                outputs.extend(self.multiply_several(x, &groups, dequantizer)?);
                continue;
            }
            for group in groups {
                outputs.push(self.product(x, group, &slots)?);
            }
        }
        Ok(outputs)
    }

    /// Multiplies with a library's kernel if one fits, and otherwise with our shaders.
    pub(super) fn product(&self, x: &Rows<D>, group: &Group<D>, slots: &Slots<D>) -> Result<Rows<D>> {
        match self.library_product(x, group, slots) {
            Some((kernel, call)) => self.multiply_by_library(kernel, call, x, group, slots),
            None => self.multiply(x, group, slots),
        }
    }

    pub(super) fn takes_tiles(&self, slots: &Slots<D>) -> bool {
        slots.are_many() && self.may_run(FastKernel::Shader(Shader::Tiles))
    }

    /// The dequantizer with which `shader` reads this stack by whole words, if it may.
    pub(super) fn by_words(&self, shader: Shader, group: &Group<D>, stack: &Stack<D>) -> Option<Dequantizer> {
        let fits = !group.first.transposed && group.first.inputs().is_multiple_of(RUN);
        stack.dequantizer.by_words().filter(|&words| fits && self.may_run(FastKernel::Words(shader, words)))
    }

    /// Multiplies with our own shaders, which compute in f32.
    pub fn multiply(&self, x: &Rows<D>, group: &Group<D>, slots: &Slots<D>) -> Result<Rows<D>> {
        let product = slots.product(x, group);
        let Product { tokens, outputs, .. } = product;
        let (shader, [across, down, deep], choices) = if self.takes_tiles(slots) {
            (Shader::Tiles, [outputs.div_ceil(TILE_OUTPUTS), tokens.div_ceil(TILE_SLOTS), group.count], &slots.members)
        } else if product.transposed {
            (Shader::Transposed, [outputs.div_ceil(RUN), slots.count(), 1], &slots.chosen)
        } else {
            (Shader::Vector, [outputs.div_ceil(DOT_ROWS), slots.count(), 1], &slots.chosen)
        };
        let out = self.rows(tokens, slots.per_token * outputs)?;
        let work = out.count() * product.inputs / if shader == Shader::Tiles { FAST_KERNEL_SPEEDUP } else { 1 };
        for stack in &group.stacks {
            let words = if shader == Shader::Vector { self.by_words(shader, group, stack) } else { None };
            for (piece, work) in self.pieces(across, work) {
                let product = by_value(Product { first_group: piece.start, ..product })?;
                let mut bindings = vec![product, x.bind(), choices.as_ref().unwrap_or(&self.placeholder).bind()];
                bindings.extend(group.bind(stack).into_iter().chain([out.bind()]));
                self.run_heavy(shader, words.or(Some(stack.dequantizer)), [piece.len(), down, deep], work, bindings)?;
            }
        }
        Ok(out)
    }

    /// The dequantizer with which one launch can multiply by all these single matrices, if there is one.
    fn takes_one_launch(&self, x: &Rows<D>, groups: &[&Group<D>], slots: &Slots<D>) -> Option<Dequantizer> {
        let stack = &groups[0].stacks[0];
        let joins = |group: &&Group<D>| {
            group.stacks[0].dequantizer == stack.dequantizer
                && !group.first.transposed
                && self.library_product(x, group, slots).is_none()
        };
        if groups.len() == 1 || slots.are_many() || !groups.iter().all(joins) {
            return None;
        }
        self.by_words(Shader::Several, groups[0], stack)
    }

    fn multiply_several(&self, x: &Rows<D>, groups: &[&Group<D>], dequantizer: Dequantizer) -> Result<Vec<Rows<D>>> {
        let out = groups.iter().map(|group| self.rows(x.tokens, group.first.outputs())).collect::<Result<Vec<_>>>()?;
        let outputs: [usize; SEVERAL] = std::array::from_fn(|index| out.get(index).map_or(0, |rows| rows.width));
        // An absent product has no outputs, and binds the last one's buffers.
        let places = [0, 1, 2].map(|index: usize| index.min(groups.len() - 1));
        let across = outputs.iter().map(|outputs| outputs.div_ceil(DOT_ROWS)).sum();
        for (piece, work) in self.pieces(across, x.count() * outputs.iter().sum::<usize>()) {
            let mut bindings =
                vec![by_value(Several { first_group: piece.start, inputs: x.width, outputs })?, x.bind()];
            bindings.extend(places.iter().flat_map(|&place| groups[place].bind(&groups[place].stacks[0])));
            bindings.extend(places.map(|place| out[place].bind()));
            self.run_heavy(Shader::Several, Some(dequantizer), [piece.len(), x.tokens, 1], work, bindings)?;
        }
        Ok(out)
    }
}
