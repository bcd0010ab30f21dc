//! Hands products to a library's kernels.

use super::Gpu;
use super::arguments::MatrixLayout;
use super::check::FastKernel;
use super::driver::Driver;
use super::library::{LibraryKernel, ProductCall, StackedExperts};
use super::memory::Rows;
use super::product::Slots;
use super::weights::Group;
use crate::backend::Result;

/// The distance from each matrix to the next, if it is always the same, as in a tensor of stacked experts.
fn stride(layouts: &[MatrixLayout]) -> Option<usize> {
    let mut distances = layouts.windows(2).map(|pair| pair[1].code_start().checked_sub(pair[0].code_start()));
    let first = distances.next().unwrap_or(Some(0));
    first.filter(|_| distances.all(|distance| distance == first))
}

impl<D: Driver> Gpu<D> {
    /// The library's kernel for a product with one matrix or with routed experts, if one fits and may run.
    pub(super) fn library_product<'a>(
        &self,
        x: &Rows<D>,
        group: &'a Group<D>,
        slots: &Slots<D>,
    ) -> Option<(D::Library, ProductCall<'a>)> {
        let [stack] = &group.stacks[..] else { return None };
        let experts = match slots.chosen {
            Some(_) if stack.layouts.iter().any(|layout| layout.has_bias) => return None,
            Some(_) => Some(StackedExperts {
                count: group.count,
                stride: stride(&stack.layouts)?,
                per_token: slots.per_token,
                inputs_per_token: x.width / group.first.inputs(),
            }),
            None if group.count == 1 => None,
            None => return None,
        };
        let (linear, offset) = (&group.first, stack.layouts[0].code_start());
        let call = ProductCall { linear, offset, tokens: slots.tokens, in_tiles: slots.are_many(), experts };
        let kernel = D::Library::for_product(&call)?;
        self.may_run(FastKernel::Library(kernel)).then_some((kernel, call))
    }

    pub(super) fn multiply_by_library(
        &self,
        kernel: D::Library,
        call: ProductCall,
        x: &Rows<D>,
        group: &Group<D>,
        slots: &Slots<D>,
    ) -> Result<Rows<D>> {
        let out = self.rows(slots.tokens, slots.per_token * group.first.outputs())?;
        for (tokens, work) in self.library_pieces(slots.tokens, out.count() * group.first.inputs()) {
            let mut bindings = vec![group.stacks[0].planes[0].bind_from(call.offset)];
            bindings.extend([x, &out].map(|rows| rows.memory.bind_from(4 * tokens.start * rows.width)));
            bindings.extend(slots.chosen.as_ref().map(|chosen| chosen.bind_from(4 * tokens.start * slots.per_token)));
            self.launch(kernel.product(&ProductCall { tokens: tokens.len(), ..call }, work, bindings))?;
        }
        if group.first.bias.is_some() {
            self.add_repeated(&out.memory, &group.added, 1.0)?;
        }
        Ok(out)
    }
}
