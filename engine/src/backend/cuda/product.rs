//! Chooses a product's kernels: `matvec` for a few tokens, `tiles` for more, and the portable shaders for what both
//! decline.

use std::sync::Arc;

use super::operand::FusedInput;
use super::{Cuda, Group, Memory, Rows, Slots};
use crate::backend::shaders::arguments::Gate;
use crate::backend::{Experts, GateUp, Mlp, Result};
use crate::weights::Linear;

/// The operands of a product, which can be stored to new rows or added to a residual. Its input may have a norm over
/// whole rows, but no RoPE.
pub struct Product {
    pub x: FusedInput,
    /// If gates are given, `x` is an MLP's up projection, and the gated activation is still to be applied.
    pub gates: Option<Gates>,
    pub group: Arc<Group>,
    pub slots: Slots,
    /// Each slot's weight, if a token's slots are its experts, whose outputs are summed.
    pub weights: Option<Memory>,
}

/// An MLP's gate projection. If gate and up are interleaved, the rows hold both.
pub struct Gates {
    pub rows: Rows,
    pub how: Gate,
}

impl Product {
    pub fn width(&self) -> usize {
        self.group.first.outputs() * if self.weights.is_some() { 1 } else { self.slots.per_token }
    }
}

/// Where a product's results go.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub rows: &'a Rows,
    /// With a scale, the results are multiplied by it and added to the rows. Without one, they overwrite the rows.
    pub added: Option<f32>,
}

/// An MLP's gate and up projections. If they are interleaved, or if there is no gate, the two groups are the same.
pub struct GatedProduct<'a> {
    pub x: &'a FusedInput,
    pub gate: &'a Group,
    pub up: &'a Group,
    pub how: Gate,
    pub slots: &'a Slots,
}

impl Cuda {
    pub(super) fn finish(&self, product: &Product) -> Result<Rows> {
        let rows = self.portable.rows(product.slots.tokens, product.width())?;
        if self.fast_product(product, Destination { rows: &rows, added: None })? {
            return Ok(rows);
        }
        self.portable_product(product)
    }

    pub(super) fn add_product(&self, rows: &Rows, product: &Product, scale: f32) -> Result<()> {
        if self.fast_product(product, Destination { rows, added: Some(scale) })? {
            return Ok(());
        }
        self.portable.add_scaled(rows, &self.finish(product)?, scale)
    }

    /// Runs the product on a fast kernel, or returns false if none takes it.
    fn fast_product(&self, product: &Product, to: Destination) -> Result<bool> {
        Ok(product.gates.is_none() && self.matvec_product(product, to)? || self.tiled_product(product, to)?)
    }

    fn portable_product(&self, Product { x, gates, group, slots, weights }: &Product) -> Result<Rows> {
        let mut x = self.apply_norm(x)?;
        if let Some(Gates { rows, how }) = gates {
            x = self.portable.gated_activation(rows, &x, *how)?;
        }
        let outputs = self.portable.multiply(&x, group, slots)?;
        match weights {
            Some(weights) => self.portable.sum_experts(&outputs, slots, weights),
            None => Ok(outputs),
        }
    }

    pub(super) fn projections<const N: usize>(&self, x: FusedInput, linears: [&Linear; N]) -> Result<[Rows; N]> {
        let mut outputs = self.project_all(&x, &linears)?.into_iter();
        Ok(std::array::from_fn(|_| outputs.next().expect("there is one for each linear")))
    }

    /// Projects one input by each of the `linears`, in as few launches as their formats allow.
    pub(super) fn project_all(&self, x: &FusedInput, linears: &[&Linear]) -> Result<Vec<Rows>> {
        if let [linear] = linears {
            return Ok(vec![self.finish(&self.linear_product(x.clone(), linear)?)?]);
        }
        let groups = &linears.iter().map(|&it| self.portable.group([it].into_iter())).collect::<Result<Vec<_>>>()?;
        if let Some(outputs) = self.matvec_projections(x, groups)? {
            return Ok(outputs);
        }
        if let Some(outputs) = self.tiled_projections(x, groups)? {
            return Ok(outputs);
        }
        let x = FusedInput::from(self.apply_norm(x)?);
        groups.iter().map(|group| self.finish(&self.dense(x.clone(), group.clone()))).collect()
    }

    pub(super) fn linear_product(&self, x: FusedInput, linear: &Linear) -> Result<Product> {
        Ok(self.dense(x, self.portable.group([linear].into_iter())?))
    }

    pub(super) fn dense(&self, x: FusedInput, group: Arc<Group>) -> Product {
        Product { slots: Slots::round_robin(x.rows.tokens, group.count), x, gates: None, group, weights: None }
    }

    /// Runs the gate and up projections, and returns the down projection for the caller to run. `mlps` are the experts,
    /// or one dense MLP.
    fn gated_product(&self, x: &FusedInput, mlps: &[Mlp], slots: Slots, weights: Option<Memory>) -> Result<Product> {
        let interleaved = matches!(mlps[0].gate_up, GateUp::Interleaved(_));
        let group = |which: usize| self.portable.group(mlps.iter().map(|mlp| &mlp.gate_up.linears()[which]));
        let (gate, up) = (&*group(0)?, &*group(mlps[0].gate_up.linears().len() - 1)?);
        let how = Gate::new(mlps[0].gating, if interleaved { 2 } else { 1 });
        let slots = self.with_members(slots, mlps.len())?;
        let gated = GatedProduct { x, gate, up, how, slots: &slots };
        // The fast kernels take gate and up from rows of weights, which a transposed matrix does not have.
        let fits = !matches!(mlps[0].gate_up, GateUp::Halves(_));
        let (x, gates) = if fits && let Some(hidden) = self.matvec_gated(&gated)? {
            (hidden.into(), None)
        } else if fits && let Some((up, gates)) = self.tiled_gated(&gated)? {
            (up, Some(gates))
        } else {
            (self.portable.gated(&self.apply_norm(x)?, mlps, &slots)?.into(), None)
        };
        Ok(Product { x, gates, group: self.portable.group(mlps.iter().map(|mlp| &mlp.down))?, slots, weights })
    }

    pub(super) fn mlp_product(&self, x: &FusedInput, mlp: &Mlp) -> Result<Product> {
        self.gated_product(x, std::slice::from_ref(mlp), Slots::round_robin(x.rows.tokens, 1), None)
    }

    pub(super) fn experts_product(&self, x: &FusedInput, routed_by: FusedInput, experts: &Experts) -> Result<Product> {
        let router = self.linear_product(routed_by, &experts.router)?;
        let (slots, weights) = self.route(&self.route_logits(&router)?, experts)?;
        self.portable.stage_chosen(&experts.mlps, &slots)?;
        self.gated_product(x, &experts.mlps, slots, Some(weights))
    }

    /// Computes a router's logits in f32, since rounding would change the choice of experts.
    fn route_logits(&self, router: &Product) -> Result<Rows> {
        if let Some(logits) = self.matvec_logits(router)? {
            return Ok(logits);
        }
        self.tiled_logits(router)?.map_or_else(|| self.portable_product(router), Ok)
    }
}
