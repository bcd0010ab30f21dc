//! Elementwise operations, norms and RoPE, on one row.

use crate::backend::{Gating, Norm, Pairing, Pointwise};
use crate::simd::{InstructionSet, Isa, vectorized};

/// `x += scale · y`
pub fn add(set: InstructionSet, x: &mut [f32], y: &[f32], scale: f32) {
    vectorized!(set, |_isa| {
        for (x, y) in x.iter_mut().zip(y) {
            *x += scale * y;
        }
    })
}

pub fn map(set: InstructionSet, x: &mut [f32], function: Pointwise) {
    vectorized!(set, |isa| {
        let (whole, rest) = x.as_chunks_mut::<8>();
        for eight in whole {
            *eight = isa.to_array(mapped(isa, isa.load(eight), function));
        }
        for x in rest {
            *x = isa.to_array(mapped(isa, isa.splat(*x), function))[0];
        }
    })
}

#[inline(always)]
fn mapped<I: Isa>(isa: I, x: I::Floats, function: Pointwise) -> I::Floats {
    match function {
        Pointwise::Scale(scale) => isa.mul(x, isa.splat(scale)),
        Pointwise::SoftCap(cap) => capped(isa, x, cap),
        Pointwise::Gelu => gelu(isa, x),
        Pointwise::ExactGelu => exact_gelu(isa, x),
        Pointwise::Clamp { least, most } => isa.at_most(isa.at_least(x, isa.splat(least)), isa.splat(most)),
    }
}

#[inline(always)]
fn gelu<I: Isa>(isa: I, x: I::Floats) -> I::Floats {
    // Half of `1 + tanh(u)` is `sigmoid(2u)`.
    const SLOPE: f32 = -std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let factor = isa.mul_add(isa.mul(x, x), isa.splat(0.044715 * SLOPE), isa.splat(SLOPE));
    over_one_plus_exp(isa, x, isa.mul(x, factor))
}

/// `relu(x) − |x| · Φ(−|x|)`. The tail of `Φ` is formula 26.2.17 of Abramowitz and Stegun, whose error is under 1e-7.
#[inline(always)]
fn exact_gelu<I: Isa>(isa: I, x: I::Floats) -> I::Floats {
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    let size = isa.abs(x);
    let t = isa.div(isa.splat(1.0), isa.mul_add(size, isa.splat(0.231_641_9), isa.splat(1.0)));
    let mut series = isa.zero();
    for coefficient in [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = isa.mul(isa.add(series, isa.splat(coefficient * DENSITY_AT_ZERO)), t);
    }
    let tail = isa.mul(series, isa.exp(isa.mul(isa.mul(x, x), isa.splat(-0.5))));
    isa.sub(isa.at_least(x, isa.zero()), isa.mul(size, tail))
}

/// `cap · tanh(x / cap)`
#[inline(always)]
pub fn capped<I: Isa>(isa: I, x: I::Floats, cap: f32) -> I::Floats {
    isa.sub(over_one_plus_exp(isa, isa.splat(2.0 * cap), isa.mul(x, isa.splat(-2.0 / cap))), isa.splat(cap))
}

/// Normalizes `x`, and applies the norm's weights from `first` on.
pub fn norm(set: InstructionSet, x: &[f32], norm: &Norm, first: usize, out: &mut [f32]) {
    let (weights, length) = (&norm.weights.values()[first..], x.len() as f32);
    let mean = if norm.bias.is_some() { x.iter().sum::<f32>() / length } else { 0.0 };
    vectorized!(set, |isa| {
        let (whole, rest) = x.as_chunks::<8>();
        let mut squares = isa.zero();
        for eight in whole {
            let centred = isa.sub(isa.load(eight), isa.splat(mean));
            squares = isa.mul_add(centred, centred, squares);
        }
        let squares = isa.sum(squares) + rest.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>();
        let factor = (squares / length + norm.epsilon).sqrt().recip();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weights) {
            *out = (x - mean) * factor * weight;
        }
    });
    if let Some(bias) = &norm.bias {
        add(set, out, &bias.values()[first..], 1.0);
    }
}

pub fn rotate(set: InstructionSet, x: &mut [f32], head_width: usize, angles: &[f32], pairing: Pairing) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    vectorized!(set, |_isa| {
        for head in x.chunks_exact_mut(head_width) {
            match pairing {
                Pairing::Halves => {
                    let (first, second) = head.split_at_mut(cos.len());
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
                Pairing::Adjacent => {
                    for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(cos.iter().zip(sin)) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
            }
        }
    })
}

/// Applies the gated activation, and leaves the result in `gate`.
pub fn gate(set: InstructionSet, gate: &mut [f32], up: &[f32], gating: Gating) {
    vectorized!(set, |isa| {
        let ((gates, last_gates), (ups, last_ups)) = (gate.as_chunks_mut::<8>(), up.as_chunks::<8>());
        for (gate, up) in gates.iter_mut().zip(ups) {
            *gate = isa.to_array(gated(isa, isa.load(gate), isa.load(up), gating));
        }
        for (gate, up) in last_gates.iter_mut().zip(last_ups) {
            *gate = isa.to_array(gated(isa, isa.splat(*gate), isa.splat(*up), gating))[0];
        }
    })
}

#[inline(always)]
fn gated<I: Isa>(isa: I, gate: I::Floats, up: I::Floats, gating: Gating) -> I::Floats {
    match gating {
        Gating::Silu => isa.mul(swish(isa, gate, 1.0), up),
        Gating::Gelu => isa.mul(gelu(isa, gate), up),
        Gating::Sigmoid => over_one_plus_exp(isa, up, isa.sub(isa.zero(), gate)),
        Gating::Relu => isa.mul(isa.at_least(gate, isa.zero()), up),
        Gating::Product => isa.mul(gate, up),
        Gating::ClippedSilu { limit } => isa.mul(isa.at_most(swish(isa, gate, 1.0), isa.splat(limit)), up),
        Gating::Shifted { alpha, limit } => {
            let up = isa.at_least(isa.at_most(up, isa.splat(limit)), isa.splat(-limit));
            isa.mul(swish(isa, isa.at_most(gate, isa.splat(limit)), alpha), isa.add(up, isa.splat(1.0)))
        }
    }
}

/// `x · sigmoid(alpha · x)`
#[inline(always)]
pub fn swish<I: Isa>(isa: I, x: I::Floats, alpha: f32) -> I::Floats {
    over_one_plus_exp(isa, x, isa.mul(x, isa.splat(-alpha)))
}

#[inline(always)]
fn over_one_plus_exp<I: Isa>(isa: I, x: I::Floats, exponent: I::Floats) -> I::Floats {
    isa.div(x, isa.add(isa.splat(1.0), isa.exp(exponent)))
}
