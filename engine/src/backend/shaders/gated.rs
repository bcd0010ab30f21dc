//! The first half of an MLP: its gate and up projections, and the activation.

use super::arguments::{DOT_ROWS, Gate, Product};
use super::check::FastKernel;
use super::dequantizers::Dequantizer;
use super::driver::Driver;
use super::memory::Rows;
use super::product::Slots;
use super::source::Shader;
use super::weights::Group;
use super::{Gpu, by_value};
use crate::backend::{Backend, GateUp, Mlp, Result};

impl<D: Driver> Gpu<D> {
    /// Computes the gated activation that the down projections take. `mlps` are the experts, or one dense MLP.
    pub fn gated(&self, x: &Rows<D>, mlps: &[Mlp], slots: &Slots<D>) -> Result<Rows<D>> {
        let gate_up = &mlps[0].gate_up;
        let how = Gate::new(mlps[0].gating, if matches!(gate_up, GateUp::Interleaved(_)) { 2 } else { 1 });
        let group = |which: usize| self.group(mlps.iter().map(|mlp| &mlp.gate_up.linears()[which]));
        let (gate, up) = (group(0)?, group(gate_up.linears().len() - 1)?);

        if matches!(gate_up, GateUp::Separate(_) | GateUp::Interleaved(_))
            && let Some(dequantizer) = self.takes_one_pass(x, &gate, &up, slots)
        {
            let product = Product { outputs: gate.first.outputs() / how.stride, ..slots.product(x, &gate) };
            let out = self.rows(x.tokens, slots.per_token * product.outputs)?;
            let chosen = slots.chosen.as_ref().unwrap_or(&self.placeholder);
            for (piece, work) in self.pieces(product.outputs.div_ceil(DOT_ROWS / 2), 2 * out.count() * product.inputs) {
                let product = by_value(Product { first_group: piece.start, ..product })?;
                let mut bindings = vec![product, by_value(how)?, x.bind(), chosen.bind()];
                bindings.extend([&gate, &up].into_iter().flat_map(|group| group.bind(&group.stacks[0])));
                bindings.push(out.bind());
                self.run_heavy(Shader::Gated, Some(dequantizer), [piece.len(), slots.count(), 1], work, bindings)?;
            }
            return Ok(out);
        }

        let gate = self.product(x, &gate, slots)?;
        match gate_up {
            GateUp::Separate(_) => self.gated_activation(&gate, &self.product(x, &up, slots)?, how),
            GateUp::Interleaved(_) | GateUp::UpOnly(_) => self.gated_activation(&gate, &gate, how),
            GateUp::Halves(both) => {
                let width = both.outputs() / 2;
                let half = |first: usize| self.columns(&gate, slots.per_token, first..first + width);
                self.gated_activation(&half(0)?, &half(width)?, how)
            }
        }
    }

    /// The dequantizer with which one kernel does all three steps, unless a faster kernel takes the products.
    fn takes_one_pass(&self, x: &Rows<D>, gate: &Group<D>, up: &Group<D>, slots: &Slots<D>) -> Option<Dequantizer> {
        let ([stack], [up_stack]) = (&gate.stacks[..], &up.stacks[..]) else { return None };
        if stack.dequantizer != up_stack.dequantizer
            || gate.first.transposed
            || self.library_product(x, gate, slots).is_some()
            || self.takes_tiles(slots)
        {
            return None;
        }
        self.by_words(Shader::Gated, gate, stack)
            .or_else(|| self.may_run(FastKernel::Shader(Shader::Gated)).then_some(stack.dequantizer))
    }
}
