//! The probes that the shaders are checked on. Those of matrix products are in `product_probes`.

use fastrand::Rng;

use super::check::FastKernel;
use super::driver::Driver;
use super::library::{LEAST_VIEW, QUERY_BLOCK};
use super::{Gpu, product_probes};
use crate::backend::check::{Checker, Heads, ROUNDED_TOLERANCE, Random, Workload};
use crate::backend::{
    Attend, Backend, CacheShape, Convolution, DeltaRule, Experts, GateUp, Gating, GroupScore, HeadRows, KeysAndValues,
    Mlp, Norm, Pairing, Pointwise, Reference, Result, Rope, Routing, Scan, Scoring, Selection, plan_group_mask,
};
use crate::weights::Vector;

/// A token count that is more than a tile or a block of queries, and no multiple of either.
pub const MANY_TOKENS: usize = QUERY_BLOCK + 3;

/// Runs `$body` with `$backend` as the reference and then as the GPU, and compares the results.
macro_rules! probe {
    ($checker:expr, $what:expr, |$backend:ident| $body:expr) => {{
        let expected = |$backend: &Reference| -> Result<Vec<f32>> { $body };
        let $backend = $checker.backend;
        $checker.check_each(&$what, FastKernel::tolerance, &expected(&Reference)?, &|| $body)
    }};
}

pub fn run<D: Driver>(checker: &Checker<Gpu<D>>, workload: &Workload) -> Result<()> {
    let random = &mut Random(Rng::with_seed(1));
    activations(checker, random)?;
    product_probes::run(checker, random, workload)?;
    for (place, heads) in workload.attention.iter().enumerate() {
        if !workload.attention[..place].contains(heads) {
            attention(checker, random, *heads, workload.sees_views)?;
            if D::HAS_FAST_SHADERS {
                fused_heads(checker, random, *heads)?;
            }
        }
    }
    workload.indexers.first().map_or(Ok(()), |&shape| indexer(checker, random, shape))?;
    workload.convolutions.first().map_or(Ok(()), |real| convolution(checker, random, real))?;
    workload.scans.first().map_or(Ok(()), |real| scan(checker, random, real))?;
    workload.rules.first().map_or(Ok(()), |rule| delta_rule(checker, random, rule))?;
    if workload.experts.is_empty() { Ok(()) } else { experts(checker) }
}

fn activations<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random) -> Result<()> {
    let (width, angles) = (2 * 150, random.values(3 * 40));
    let (x, y) = (random.values(3 * width), random.values(3 * width));
    for (pairing, centred) in [(Pairing::Halves, false), (Pairing::Adjacent, true)] {
        let bias = centred.then(|| random.vector(150)).transpose()?;
        let norm = Norm { weights: random.vector(150)?, epsilon: 0.01, bias };
        probe!(checker, "a norm and a rotation", |backend| {
            let (mut x, y) = (backend.upload(&x, width)?, backend.upload(&y, width)?);
            backend.add(&mut x, &y, 0.7)?;
            let mut normed = backend.norm(&x, &norm)?;
            backend.rotate(&mut normed, 2, &backend.upload(&angles, 40)?, pairing)?;
            backend.add(&mut normed, &x, -0.4)?;
            backend.map(&mut normed, Pointwise::Scale(3.0))?;
            backend.map(&mut normed, Pointwise::SoftCap(4.0))?;
            let joined = backend.join(&normed, &backend.columns(&y, 2, 5..9)?, 2)?;
            Ok([backend.download(&backend.tokens(&joined, 1..3)?)?, backend.download(&joined)?].concat())
        })?;
    }
    for function in [Pointwise::Gelu, Pointwise::ExactGelu, Pointwise::Clamp { least: -0.5, most: 1.5 }] {
        probe!(checker, format!("the function {function:?}"), |backend| {
            let mut x = backend.upload(&x, width)?;
            backend.map(&mut x, Pointwise::Scale(3.0))?;
            backend.map(&mut x, function)?;
            backend.download(&x)
        })?;
    }
    let limited = [Gating::ClippedSilu { limit: 0.2 }, Gating::Shifted { alpha: 1.7, limit: 0.5 }];
    for gating in
        [Gating::Silu, Gating::Gelu, Gating::Sigmoid, Gating::Relu, Gating::Product].into_iter().chain(limited)
    {
        probe!(checker, format!("the gate {gating:?}"), |backend| {
            backend.download(&backend.gate(backend.upload(&x, width)?, &backend.upload(&y, width)?, gating)?)
        })?;
    }
    Ok(())
}

/// A cache with `length` positions filled and room to spare. With a `span` it is a sliding window's, and is filled in
/// steps of that length. RoPE is applied to the keys as they are stored.
pub fn filled_cache<B: Backend>(
    backend: &B,
    shape: CacheShape,
    length: usize,
    span: Option<usize>,
    numbers: &[f32],
) -> Result<B::Cache> {
    let mut cache = backend.sliding_cache(shape, length + 5, span.unwrap_or(length + 5))?;
    let step = span.unwrap_or(length);
    for start in (0..length).step_by(step) {
        let end = length.min(start + step);
        let rows = |skip: usize, width: usize| backend.upload(&numbers[skip..][start * width..end * width], width);
        let angles = rows(2, 2)?;
        let rope =
            (shape.key_width > 1).then_some(Rope { heads: shape.heads, angles: &angles, pairing: Pairing::Halves });
        let keys = HeadRows { rows: rows(0, shape.heads * shape.key_width)?, norm: None, rope };
        let value_width = shape.heads * shape.stored_value_width();
        let values = (value_width > 0).then(|| rows(1, value_width)).transpose()?.map(HeadRows::new);
        backend.rotate_store(&mut cache, start, KeysAndValues { keys, values })?;
    }
    Ok(cache)
}

/// Causal attention from position zero, with a soft cap and sinks if the layer has them.
fn causal(heads: Heads, scale: f32, sinks: &Vector) -> Attend<'_> {
    let (soft_cap, sinks) = (heads.soft_cap.then_some(1.0), heads.sinks.then_some(sinks));
    Attend { position: 0, block: 1, two_way_end: 0, scale, soft_cap, window: None, sinks, selection: None }
}

fn attention<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, heads: Heads, sees_views: bool) -> Result<()> {
    const LONGEST: usize = 300;
    // A few heads exercise the kernels as well as all of them would.
    let shape = CacheShape { heads: heads.cache.heads.min(2), ..heads.cache };
    let count = shape.heads * (heads.queries / heads.cache.heads).min(3);
    let (width, sinks) = (count * shape.key_width, random.vector(count)?);
    let numbers = random.values(2 + LONGEST * shape.heads * shape.key_width.max(shape.value_width()));
    let selection = Selection::best((70..70 + 3).map(|last| &numbers[..=last]), 40);

    let at = |position| Attend { position, ..causal(heads, 3.0 / (shape.key_width as f32).sqrt(), &sinks) };
    let trials = [
        (1, at(2)),
        (1, Attend { window: Some(LONGEST - 7), ..at(LONGEST - 1) }),
        (MANY_TOKENS, at(0)),
        (MANY_TOKENS, at(37)),
        // These two have a ring of 64 slots. The first window lies in its second lap, and the other wraps.
        (1, Attend { window: Some(5), ..at(72) }),
        (3, Attend { window: Some(50), selection: Some(&selection), ..at(70) }),
        (4, Attend { block: 4, ..at(8) }),
        (5, Attend { two_way_end: 14, window: Some(3), ..at(9) }),
    ];
    // The second view ends within a block of keys.
    let views = [LEAST_VIEW, LEAST_VIEW + 7].map(|block| (MANY_TOKENS, Attend { block, ..at(block - MANY_TOKENS) }));
    for (tokens, how) in trials.into_iter().chain(views.into_iter().filter(|_| sees_views)) {
        let queries = random.values(tokens * width);
        let what = format!("attention of {tokens} tokens after {} with {shape:?}", how.position);
        probe!(checker, what, |backend| {
            let span = how.window.map(|window| window + tokens);
            let cache = filled_cache(backend, shape, how.position + tokens, span, &numbers)?;
            backend.download(&backend.attend(&backend.upload(&queries, width)?, &cache, &how)?)
        })?;
    }
    Ok(())
}

/// Probes the norms, RoPE and the write to the cache as one operation, over a step of three tokens and then one.
fn fused_heads<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, heads: Heads) -> Result<()> {
    let shape = CacheShape { heads: heads.cache.heads.min(2), ..heads.cache };
    let (width, value_width) = (shape.key_width, shape.value_width());
    let mut norm = |width| random.vector(width).map(|weights| Norm { weights, epsilon: 0.01, bias: None });
    let norms = [norm(width)?, norm(width)?, norm(value_width)?];
    let (numbers, sinks) =
        (random.values(9 + 6 * shape.heads * width.max(value_width)), random.vector(2 * shape.heads)?);
    let how = causal(heads, 9.0 / (width as f32).sqrt(), &sinks);

    let (what, expected) = (format!("the heads of {shape:?}"), fused_steps(&Reference, shape, &how, &norms, &numbers)?);
    let probe = || fused_steps(checker.backend, shape, &how, &norms, &numbers);
    checker.check_each(&what, FastKernel::tolerance, &expected, &probe)?;
    // The queries' copy in f16 is read only if a library's kernel runs too.
    checker.check_together(&what, ROUNDED_TOLERANCE, &expected, &probe)
}

fn fused_steps<B: Backend>(
    backend: &B,
    shape: CacheShape,
    how: &Attend,
    norms: &[Norm; 3],
    numbers: &[f32],
) -> Result<Vec<f32>> {
    let (mut cache, mut found) = (backend.cache(shape, 9)?, Vec::new());
    for (position, tokens, pairing) in [(0, 3, Pairing::Halves), (3, 1, Pairing::Adjacent)] {
        let rows = |skip: usize, width: usize| backend.upload(&numbers[position + skip..][..tokens * width], width);
        let angles = rows(5, shape.key_width.div_ceil(4) * 2)?;
        let rotated = |skip: usize, heads: usize| -> Result<_> {
            let rope = (shape.key_width > 1).then_some(Rope { heads, angles: &angles, pairing });
            Ok(HeadRows { rows: rows(skip, heads * shape.key_width)?, norm: Some(&norms[skip]), rope })
        };
        let value_width = shape.heads * shape.stored_value_width();
        let values = (value_width > 0).then(|| rows(2, value_width)).transpose()?;
        let values = values.map(|rows| HeadRows { rows, norm: Some(&norms[2]), rope: None });
        let (queries, new) = (rotated(0, 2 * shape.heads)?, KeysAndValues { keys: rotated(1, shape.heads)?, values });
        let mixed = backend.rotate_store_attend(queries, Some(new), &mut cache, &Attend { position, ..*how })?;
        found.extend(backend.download(&mixed)?);
    }
    Ok(found)
}

fn indexer<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, shape: CacheShape) -> Result<()> {
    let (heads, width) = (3, shape.key_width);
    let (numbers, queries, weights) =
        (random.values(2 + 70 * width), random.values(2 * heads * width), random.values(2 * heads));
    probe!(checker, "the indexer's scores", |backend| {
        let (queries, weights) = (backend.upload(&queries, heads * width)?, backend.upload(&weights, heads)?);
        backend.index(&queries, &weights, &filled_cache(backend, shape, 70, None, &numbers)?, 68)
    })
}

fn convolution<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, real: &Convolution) -> Result<()> {
    let (width, history) = (150, real.history);
    let bias = real.bias.as_ref().map(|_| random.vector(width)).transpose()?;
    let how = Convolution { taps: random.vector((history + 1) * width)?, bias, ..*real };
    let (start, x) = (random.values(history * width), random.values(2 * width));
    probe!(checker, "the convolution", |backend| {
        let (mut earlier, mut out) = (backend.upload(&start, width)?, Vec::new());
        for _ in 0..2 {
            out.extend(backend.download(&backend.convolve(&backend.upload(&x, width)?, &how, &mut earlier)?)?);
        }
        Ok(out)
    })
}

fn scan<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, real: &Scan) -> Result<()> {
    let (rates, biases) = (random.vector(4)?.map(|_, rate| -rate.abs()), random.vector(4)?);
    let scan = Scan { heads: 4, head_width: 5, groups: 2, rates, biases, skips: random.vector(4)?, ..*real };
    let (width, held) = (scan.input_width(), scan.state_size * scan.head_width);
    let (x, dt, start) = (random.values(3 * width), random.values(3 * 4), random.values(4 * held));
    let norm = Norm { weights: random.vector(4 * 5)?, epsilon: 0.01, bias: None };
    probe!(checker, "the selective scan", |backend| {
        let (x, dt, mut memory) = (backend.upload(&x, width)?, backend.upload(&dt, 4)?, backend.upload(&start, held)?);
        let first = backend.scan(&x, &dt, &scan, &mut memory)?;
        let second = backend.group_norm(&backend.scan(&x, &dt, &scan, &mut memory)?, &norm, 2)?;
        Ok([backend.download(&first)?, backend.download(&second)?].concat())
    })
}

fn delta_rule<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, real: &DeltaRule) -> Result<()> {
    let (rates, biases) = (random.vector(4)?.map(|_, rate| -rate.abs()), random.vector(4)?);
    let rule = DeltaRule { key_heads: 2, value_heads: 4, value_width: 5, rates, biases, ..*real };
    let (width, held) = (4 * rule.key_width + 4 * rule.value_width, rule.key_width * rule.value_width);
    let (qkv, gates, start) = (random.values(3 * width), random.values(4 * 4), random.values(4 * held));
    probe!(checker, "the delta rule", |backend| {
        let (qkv, mut memory) = (backend.upload(&qkv, width)?, backend.upload(&start, held)?);
        let (a, b) = (backend.upload(&gates[..12], 4)?, backend.upload(&gates[4..], 4)?);
        let mut read = Vec::new();
        for _ in 0..2 {
            read.extend(backend.download(&backend.delta(&qkv, [&a, &b], &rule, &mut memory)?)?);
        }
        Ok(read)
    })
}

/// Probes routing and experts on fixed weights. With a model's own, two experts might be so near a tie that rounding
/// decides.
fn experts<D: Driver>(checker: &Checker<Gpu<D>>) -> Result<()> {
    let (random, count, width) = (&mut Random(Rng::with_seed(2)), 36, 10);
    let mask = plan_group_mask(3, 2, &[1, count], GroupScore::BestTwo).ok().flatten();
    let (gate_ups, downs) = (random.linear(count * 6, width)?, random.linear(count * width, 3)?);
    let mlp = |expert: usize| {
        let half = |first: usize| gate_ups.slice(6 * expert + first..6 * expert + first + 3);
        let down = downs.slice(expert * width..(expert + 1) * width);
        Mlp { gate_up: GateUp::Separate(Box::new([half(0), half(3)])), gating: Gating::Silu, down }
    };
    // The tensors are uploaded whole, so that their slices share one buffer, as a model's experts do.
    for linear in [&gate_ups, &downs] {
        checker.backend.locate(&linear.matrix.planes()[0])?;
    }
    for (scoring, mask, tokens) in [(Scoring::Softmax, None, 2), (Scoring::Sigmoid, mask, MANY_TOKENS)] {
        let experts = Experts {
            mlps: (0..count).map(mlp).collect(),
            router: random.linear(count, width)?,
            choice_bias: mask.map(|_| random.vector(count)).transpose()?,
            output_scales: Some(random.vector(count)?),
            routing: Routing { scoring, mask, chosen: 9, normalize: true, scale: 1.5 },
        };
        let x = random.values(tokens * width);
        probe!(checker, format!("the experts of {tokens} tokens"), |backend| {
            let x = backend.upload(&x, width)?;
            backend.download(&backend.experts(&x, &x, &experts)?)
        })?;
    }
    Ok(())
}
