use super::names::{self, MlpNames};
use super::scope::Scope;
use crate::checkpoint::Shape;
use crate::family::ExpertSpec;
use crate::kernels::{Experts, GateUp, Gating, Linear, Mlp};

pub fn load(scope: &Scope, [gate, up, down]: &MlpNames, hidden: usize, width: usize, bias: bool) -> Mlp {
    let gate_up = GateUp::Apart([gate, up].map(|name| scope.linear(name, width, hidden, bias)).into());
    Mlp { gate_up, gating: Gating::Silu, down: scope.linear(down, hidden, width, bias) }
}

pub fn load_experts(scope: &Scope, spec: &ExpertSpec, hidden: usize) -> Experts {
    let is_stacked = names::STACKED.iter().chain([&names::STACKED_GATE_UP]).any(|name| scope.has(name));
    Experts {
        router: scope.linear(&names::ROUTER, spec.count, hidden, spec.router_bias),
        choice_bias: spec.choice_bias.then(|| scope.vector(&names::CHOICE_BIAS, spec.count)),
        routing: spec.routing,
        mlps: if is_stacked || scope.store.is_gguf() && !scope.has(&names::EACH_EXPERT[0]) {
            stacked(scope, spec, hidden)
        } else {
            one_by_one(scope, spec, hidden)
        },
    }
}

fn one_by_one(scope: &Scope, spec: &ExpertSpec, hidden: usize) -> Vec<Mlp> {
    let mut mlps = Vec::new();
    for expert in 0..spec.count {
        let scope = Scope { expert, ..scope.clone() };
        mlps.push(Mlp {
            gating: spec.gating,
            ..load(&scope, &names::EACH_EXPERT, hidden, spec.width, spec.expert_bias)
        });
        // A config may declare millions of tensors that are not there.
        if !scope.has(&names::EACH_EXPERT[0]) && !(Scope { expert: expert + 1, ..scope }).has(&names::EACH_EXPERT[0]) {
            break;
        }
    }
    mlps
}

fn stacked(scope: &Scope, spec: &ExpertSpec, hidden: usize) -> Vec<Mlp> {
    let ([gate, up, down], width) = (&names::STACKED, spec.width);
    let fused = scope.has(&names::STACKED_GATE_UP);
    let interleaved = fused && spec.interleaved && !scope.store.is_gguf();
    let stack = |name, rows, columns| {
        // Unquantized, such a tensor has no `.weight` or `_blocks` in its name.
        let transposed = interleaved && scope.store.has(&scope.module(name));
        scope.linears(name, Shape { stack: Some(spec.count), rows, columns }, transposed, spec.expert_bias).into_iter()
    };
    let gate_ups: Vec<GateUp> = if fused {
        let halves = |both: Linear| GateUp::Apart([both.slice(0..width), both.slice(width..2 * width)].into());
        let split = |both| if interleaved { GateUp::Interleaved(Box::new(both)) } else { halves(both) };
        stack(&names::STACKED_GATE_UP, 2 * width, hidden).map(split).collect()
    } else {
        stack(gate, width, hidden)
            .zip(stack(up, width, hidden))
            .map(|pair| GateUp::Apart(Box::new(pair.into())))
            .collect()
    };
    let mlp = |(gate_up, down)| Mlp { gate_up, gating: spec.gating, down };
    gate_ups.into_iter().zip(stack(down, hidden, width)).map(mlp).collect()
}
