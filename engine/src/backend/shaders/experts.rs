//! Routing and experts, all on the device.

use super::arguments::{MAX_EXPERTS, Members, Mixture, Routes};
use super::driver::Driver;
use super::memory::{Memory, Rows};
use super::product::{MANY_SLOTS, Slots};
use super::source::Shader;
use super::{Gpu, by_value};
use crate::backend::{Error, Experts, GroupScore, Result, Scoring};

pub fn require_routable(experts: &Experts) -> Result<()> {
    match experts.mlps.len() {
        ..=MAX_EXPERTS => Ok(()),
        count => {
            Err(Error::failed(format!("a layer has {count} experts, and the shader routes at most {MAX_EXPERTS}")))
        }
    }
}

pub fn routes(experts: &Experts) -> Result<Routes> {
    require_routable(experts)?;
    let Experts { routing, choice_bias, output_scales, .. } = experts;
    let (group_size, groups_kept, score) = routing.mask.map_or((0, 0, GroupScore::Best), |mask| mask.parts());
    Ok(Routes {
        experts: experts.router.outputs(),
        chosen: routing.chosen,
        softmax: routing.scoring == Scoring::Softmax,
        normalized: routing.normalize,
        scale: routing.scale,
        group_size,
        groups_kept,
        best_two: score == GroupScore::BestTwo,
        has_choice_bias: choice_bias.is_some(),
        has_output_scales: output_scales.is_some(),
    })
}

impl<D: Driver> Gpu<D> {
    pub(super) fn mix_experts(&self, x: &Rows<D>, routed_by: &Rows<D>, experts: &Experts) -> Result<Rows<D>> {
        let router = self.group([&experts.router].into_iter())?;
        let (slots, weights) =
            self.route(&self.multiply(routed_by, &router, &Slots::round_robin(x.tokens, 1))?, experts)?;
        self.stage_chosen(&experts.mlps, &slots)?;
        let down = self.group(experts.mlps.iter().map(|mlp| &mlp.down))?;
        let outputs = self.product(&self.gated(x, &experts.mlps, &slots)?, &down, &slots)?;
        self.sum_experts(&outputs, &slots, &weights)
    }

    pub fn sum_experts(&self, outputs: &Rows<D>, slots: &Slots<D>, weights: &Memory<D>) -> Result<Rows<D>> {
        let out = self.rows(slots.tokens, outputs.width / slots.per_token)?;
        let mixture = by_value(Mixture { count: out.count(), width: out.width, chosen: slots.per_token })?;
        self.run_items(Shader::Sum, out.count(), vec![mixture, outputs.bind(), weights.bind(), out.bind()])?;
        Ok(out)
    }

    /// Chooses each token's experts, and returns the slots with a buffer of their weights.
    pub fn route(&self, logits: &Rows<D>, experts: &Experts) -> Result<(Slots<D>, Memory<D>)> {
        let (Experts { routing, choice_bias, output_scales, .. }, tokens) = (experts, logits.tokens);
        let routes = routes(experts)?;
        let (bias, scales) = (self.vector(choice_bias.as_ref())?, self.vector(output_scales.as_ref())?);
        let slots = tokens * routing.chosen;
        let (chosen, weights) = (self.scratch(4 * slots)?, self.scratch(4 * slots)?);
        let bindings =
            vec![by_value(routes)?, logits.bind(), bias.bind(), scales.bind(), chosen.bind(), weights.bind()];
        self.run(Shader::Route, [tokens, 1, 1], bindings)?;
        Ok((self.routed_slots(tokens, routing.chosen, routes.experts, chosen)?, weights))
    }

    /// The slots that have `chosen` among `count` experts.
    pub(super) fn routed_slots(
        &self,
        tokens: usize,
        per_token: usize,
        count: usize,
        chosen: Memory<D>,
    ) -> Result<Slots<D>> {
        let (slots, mut members) = (tokens * per_token, None);
        if D::HAS_FAST_SHADERS && slots >= MANY_SLOTS * count {
            let members = members.insert(self.scratch(4 * count * (tokens + 1))?);
            let bindings = vec![by_value(Members { count, tokens, slots })?, chosen.bind(), members.bind()];
            self.run_items(Shader::Members, count, bindings)?;
        }
        Ok(Slots { tokens, per_token, chosen: Some(chosen), members })
    }
}
