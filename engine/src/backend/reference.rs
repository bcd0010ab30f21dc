//! The reference back end: every operation in plain candle and f32. It is slow and short, and the other back ends are
//! tested against it.

use std::io::{Read, Write};
use std::ops::Range;

use candle_core::{D, DType, Device, Tensor};

use super::{
    Attend, Backend, CacheShape, Convolution, DeltaRule, Experts, Gating, Mlp, Norm, Pairing, Pointwise, Result, Scan,
    fused,
};
use crate::weights::{Linear, Matrix, Vector};

pub struct Reference;

pub struct Cache {
    shape: CacheShape,
    /// The shape is `[positions, heads, key width + stored value width]`.
    entries: Tensor,
}

/// Weights are dequantized this many at a time, and dropped after use.
const DEQUANTIZED_AT_ONCE: usize = 1 << 22;

fn dequantize(matrix: &Matrix) -> candle_core::Result<Tensor> {
    Tensor::from_vec(matrix.to_floats(), (matrix.rows(), matrix.columns()), &Device::Cpu)
}

fn vector(vector: &Vector) -> candle_core::Result<Tensor> {
    Tensor::new(vector.values(), &Device::Cpu)
}

/// Reshapes rows to `[tokens, heads, width]`.
fn by_head(x: &Tensor, heads: usize) -> candle_core::Result<Tensor> {
    x.reshape((x.dim(0)?, heads, ()))
}

fn sigmoid(x: &Tensor) -> candle_core::Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

fn soft_cap(x: &Tensor, cap: f32) -> candle_core::Result<Tensor> {
    (x / f64::from(cap))?.tanh()? * f64::from(cap)
}

/// A clamp that keeps a NaN, which candle's `minimum` and `maximum` do not.
fn clamp(x: &Tensor, least: f32, most: f32) -> candle_core::Result<Tensor> {
    let filled = |value: f32| Tensor::full(value, x.shape(), x.device());
    x.lt(least)?.where_cond(&filled(least)?, &x.gt(most)?.where_cond(&filled(most)?, x)?)
}

fn linear(x: &Tensor, linear: &Linear) -> candle_core::Result<Tensor> {
    let (matrix, x) = (&linear.matrix, x.contiguous()?);
    let y = if linear.transposed {
        x.matmul(&dequantize(matrix)?)?
    } else {
        let step = DEQUANTIZED_AT_ONCE.div_ceil(matrix.columns());
        let part = |first: usize| x.matmul(&dequantize(&matrix.slice(first..matrix.rows().min(first + step)))?.t()?);
        Tensor::cat(&(0..matrix.rows()).step_by(step).map(part).collect::<candle_core::Result<Vec<_>>>()?, 1)?
    };
    match &linear.bias {
        Some(bias) => y.broadcast_add(&vector(bias)?),
        None => Ok(y),
    }
}

impl Backend for Reference {
    type Rows = Tensor;
    type Cache = Cache;

    fn upload(&self, values: &[f32], width: usize) -> Result<Tensor> {
        Ok(Tensor::from_slice(values, (values.len() / width, width), &Device::Cpu)?)
    }

    fn download(&self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(x.flatten_all()?.to_vec1()?)
    }

    fn tokens(&self, x: &Tensor, range: Range<usize>) -> Result<Tensor> {
        Ok(x.narrow(0, range.start, range.len())?)
    }

    fn columns(&self, x: &Tensor, heads: usize, range: Range<usize>) -> Result<Tensor> {
        Ok(by_head(x, heads)?.narrow(2, range.start, range.len())?.flatten_from(1)?)
    }

    fn join(&self, a: &Tensor, b: &Tensor, heads: usize) -> Result<Tensor> {
        Ok(Tensor::cat(&[by_head(a, heads)?, by_head(b, heads)?], 2)?.flatten_from(1)?)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Tensor> {
        let rows = tokens.iter().map(|&token| dequantize(&table.slice(token as usize..token as usize + 1)));
        Ok((Tensor::cat(&rows.collect::<candle_core::Result<Vec<_>>>()?, 0)? * f64::from(scale))?)
    }

    fn add(&self, x: &mut Tensor, y: &Tensor, scale: f32) -> Result<()> {
        *x = (&*x + (y * f64::from(scale))?)?;
        Ok(())
    }

    fn map(&self, x: &mut Tensor, function: Pointwise) -> Result<()> {
        *x = match function {
            Pointwise::Scale(scale) => (&*x * f64::from(scale))?,
            Pointwise::SoftCap(cap) => soft_cap(x, cap)?,
            Pointwise::Gelu => x.gelu()?,
            Pointwise::ExactGelu => x.gelu_erf()?,
            Pointwise::Clamp { least, most } => clamp(x, least, most)?,
        };
        Ok(())
    }

    fn gate(&self, gate: Tensor, up: &Tensor, gating: Gating) -> Result<Tensor> {
        let gate = gate.broadcast_as(up.shape())?;
        let gated = match gating {
            Gating::Silu => gate.silu()? * up,
            Gating::Gelu => gate.gelu()? * up,
            Gating::Sigmoid => sigmoid(&gate)? * up,
            Gating::Relu => clamp(&gate, 0.0, f32::INFINITY)? * up,
            Gating::Product => gate * up,
            Gating::ClippedSilu { limit } => clamp(&gate.silu()?, -limit, limit)? * up,
            Gating::Shifted { alpha, limit } => {
                let gate = clamp(&gate, f32::NEG_INFINITY, limit)?;
                sigmoid(&(&gate * f64::from(alpha))?)? * gate * (clamp(up, -limit, limit)? + 1.0)?
            }
        };
        Ok(gated?)
    }

    fn norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        let mut runs = x.reshape(((), norm.weights.values().len()))?;
        if norm.bias.is_some() {
            runs = runs.broadcast_sub(&runs.mean_keepdim(1)?)?;
        }
        let size = (runs.sqr()?.mean_keepdim(1)? + f64::from(norm.epsilon))?.sqrt()?;
        runs = runs.broadcast_div(&size)?.broadcast_mul(&vector(&norm.weights)?)?;
        if let Some(bias) = &norm.bias {
            runs = runs.broadcast_add(&vector(bias)?)?;
        }
        Ok(runs.reshape(x.shape())?)
    }

    fn group_norm(&self, x: &Tensor, norm: &Norm, groups: usize) -> Result<Tensor> {
        let unweighted = Norm { weights: Vector::ones(x.dim(1)? / groups), epsilon: norm.epsilon, bias: None };
        Ok(self.norm(x, &unweighted)?.broadcast_mul(&vector(&norm.weights)?)?)
    }

    fn project<const N: usize>(&self, x: &Tensor, linears: [&Linear; N]) -> Result<[Tensor; N]> {
        let outputs = linears.into_iter().map(|it| linear(x, it)).collect::<candle_core::Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|i| outputs[i].clone()))
    }

    fn project_heads(&self, x: &Tensor, linears: &[Linear]) -> Result<Tensor> {
        let heads = x.chunk(linears.len(), 1)?;
        Ok(Tensor::cat(
            &heads.iter().zip(linears).map(|(head, it)| linear(head, it)).collect::<candle_core::Result<Vec<_>>>()?,
            1,
        )?)
    }

    fn mlp(&self, x: &Tensor, mlp: &Mlp) -> Result<Tensor> {
        Ok(linear(&fused::gated(self, x, &mlp.gate_up, mlp.gating)?, &mlp.down)?)
    }

    fn experts(&self, x: &Tensor, routed_by: &Tensor, experts: &Experts) -> Result<Tensor> {
        let mut members = vec![(Vec::new(), Vec::new()); experts.mlps.len()];
        for (token, logits) in linear(routed_by, &experts.router)?.to_vec2()?.iter().enumerate() {
            for (expert, weight) in experts.route(logits) {
                members[expert].0.push(token as u32);
                members[expert].1.push(weight);
            }
        }
        let (x, mut sum) = (x.contiguous()?, x.zeros_like()?);
        for (mlp, (tokens, weights)) in experts.mlps.iter().zip(members).filter(|(_, it)| !it.0.is_empty()) {
            let tokens = Tensor::new(tokens, &Device::Cpu)?;
            let outputs = self.mlp(&x.index_select(&tokens, 0)?, mlp)?.broadcast_mul(&self.upload(&weights, 1)?)?;
            sum = sum.index_add(&tokens, &outputs.contiguous()?, 0)?;
        }
        Ok(sum)
    }

    fn convolve(&self, x: &Tensor, how: &Convolution, earlier: &mut Tensor) -> Result<Tensor> {
        let (all, (tokens, width)) = (Tensor::cat(&[&*earlier, x], 0)?, x.dims2()?);
        let (taps, mut sum) = (vector(&how.taps)?.reshape(((), width))?, x.zeros_like()?);
        for tap in 0..=how.history {
            sum = (sum + all.narrow(0, tap, tokens)?.broadcast_mul(&taps.get(tap)?)?)?;
        }
        if let Some(bias) = &how.bias {
            sum = sum.broadcast_add(&vector(bias)?)?;
        }
        *earlier = all.narrow(0, tokens, how.history)?;
        Ok(if how.silu { sum.silu()? } else { sum })
    }

    fn scan(&self, xbc: &Tensor, dt: &Tensor, scan: &Scan, memory: &mut Tensor) -> Result<Tensor> {
        let dt = dt.to_vec2()?;
        let (mut outputs, mut memories) = (Vec::new(), Vec::new());
        for head in 0..scan.heads {
            let [x, b, c] = scan.starts(head);
            let (mut s, mut read) = (memory.get(head)?.reshape((scan.state_size, scan.head_width))?, Vec::new());
            for (token, dt) in dt.iter().enumerate() {
                let (decay, step) = scan.decay_and_step(head, dt[head]);
                let part = |start, width| xbc.narrow(0, token, 1)?.narrow(1, start, width)?.contiguous();
                let (x, b, c) = (part(x, scan.head_width)?, part(b, scan.state_size)?, part(c, scan.state_size)?);
                s = ((s * f64::from(decay))? + b.t()?.broadcast_mul(&(&x * f64::from(step))?)?)?;
                read.push((c.matmul(&s)? + (x * f64::from(scan.skips.values()[head]))?)?);
            }
            outputs.push(Tensor::cat(&read, 0)?);
            memories.push(s.flatten_all()?);
        }
        *memory = Tensor::stack(&memories, 0)?;
        Ok(Tensor::cat(&outputs, 1)?)
    }

    fn delta(&self, qkv: &Tensor, [a, b]: [&Tensor; 2], rule: &DeltaRule, memory: &mut Tensor) -> Result<Tensor> {
        let (a, b) = (a.to_vec2()?, b.to_vec2()?);
        let unit = |x: Tensor| x.broadcast_div(&(x.sqr()?.sum_keepdim(1)? + f64::from(DeltaRule::EPSILON))?.sqrt()?);
        let (mut outputs, mut memories) = (Vec::new(), Vec::new());
        for head in 0..rule.value_heads {
            let [query, key, value] = rule.starts(head);
            let queries = (unit(qkv.narrow(1, query, rule.key_width)?)? / (rule.key_width as f64).sqrt())?;
            let (keys, values) = (unit(qkv.narrow(1, key, rule.key_width)?)?, qkv.narrow(1, value, rule.value_width)?);
            let (mut s, mut read) = (memory.get(head)?.reshape((rule.key_width, rule.value_width))?, Vec::new());
            for token in 0..qkv.dim(0)? {
                let (decay, strength) = rule.decay_and_strength(head, a[token][head], b[token][head]);
                let (q, k, v) = (queries.narrow(0, token, 1)?, keys.narrow(0, token, 1)?, values.narrow(0, token, 1)?);
                s = (s * f64::from(decay))?;
                let correction = ((v - k.matmul(&s)?)? * f64::from(strength))?;
                s = (s + k.t()?.broadcast_mul(&correction)?)?;
                read.push(q.matmul(&s)?);
            }
            outputs.push(Tensor::cat(&read, 0)?);
            memories.push(s.flatten_all()?);
        }
        *memory = Tensor::stack(&memories, 0)?;
        Ok(Tensor::cat(&outputs, 1)?)
    }

    fn rotate(&self, x: &mut Tensor, heads: usize, angles: &Tensor, pairing: Pairing) -> Result<()> {
        let (all, pairs) = (by_head(x, heads)?, angles.dim(1)? / 2);
        let (cos, sin) = (angles.narrow(1, 0, pairs)?.unsqueeze(1)?, angles.narrow(1, pairs, pairs)?.unsqueeze(1)?);
        let (tokens, _, width) = all.dims3()?;
        let (axis, shape) = match pairing {
            Pairing::Halves => (2, (tokens, heads, 2, pairs)),
            Pairing::Adjacent => (3, (tokens, heads, pairs, 2)),
        };
        let paired = all.narrow(2, 0, 2 * pairs)?.reshape(shape)?;
        let (a, b) = (paired.get_on_dim(axis, 0)?, paired.get_on_dim(axis, 1)?);
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
        let rotated = Tensor::stack(&[first, second], axis)?.flatten_from(2)?;
        *x = Tensor::cat(&[rotated, all.narrow(2, 2 * pairs, width - 2 * pairs)?], 2)?.flatten_from(1)?;
        Ok(())
    }

    fn attend(&self, queries: &Tensor, cache: &Cache, how: &Attend) -> Result<Tensor> {
        let (shape, tokens) = (cache.shape, queries.dim(0)?);
        let (heads, seen) = (queries.dim(1)? / shape.key_width, how.position + tokens);
        let hidden = |i: usize| u8::from(how.visible(i / seen, i % seen / 64) >> (i % seen % 64) & 1 == 0);
        let hidden = Tensor::from_iter((0..tokens * seen).map(hidden), &Device::Cpu)?.reshape((tokens, seen))?;
        let nothing = Tensor::full(f32::NEG_INFINITY, (tokens, seen), &Device::Cpu)?;
        let values_start = if shape.stored_value_width() > 0 { shape.key_width } else { 0 };

        let attend_head = |(head, queries): (usize, &Tensor)| {
            let entries = cache.entries.narrow(0, 0, seen)?.get_on_dim(1, head / (heads / shape.heads))?;
            let keys = entries.narrow(1, 0, shape.key_width)?.contiguous()?;
            let values = entries.narrow(1, values_start, shape.value_width())?.contiguous()?;
            let mut scores = (queries.contiguous()?.matmul(&keys.t()?)? * f64::from(how.scale))?;
            if let Some(cap) = how.soft_cap {
                scores = soft_cap(&scores, cap)?;
            }
            let sink = how.sinks.map_or(f32::NEG_INFINITY, |sinks| sinks.values()[head]);
            let sink = Tensor::full(sink, (tokens, 1), &Device::Cpu)?;
            let logits = Tensor::cat(&[hidden.where_cond(&nothing, &scores)?, sink], 1)?;
            let powers = logits.broadcast_sub(&logits.max_keepdim(1)?)?.exp()?;
            powers.broadcast_div(&powers.sum_keepdim(1)?)?.narrow(1, 0, seen)?.contiguous()?.matmul(&values)
        };
        Ok(Tensor::cat(
            &queries.chunk(heads, 1)?.iter().enumerate().map(attend_head).collect::<candle_core::Result<Vec<_>>>()?,
            1,
        )?)
    }

    fn index(&self, queries: &Tensor, weights: &Tensor, cache: &Cache, position: usize) -> Result<Vec<f32>> {
        let (tokens, heads) = weights.dims2()?;
        let keys = cache.entries.narrow(0, 0, position + tokens)?.squeeze(1)?;
        let scores = by_head(queries, heads)?.contiguous()?.broadcast_matmul(&keys.t()?)?.relu()?;
        self.download(&scores.broadcast_mul(&weights.unsqueeze(D::Minus1)?)?.sum(1)?)
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        (positions as u64).saturating_mul(4 * (shape.heads * (shape.key_width + shape.stored_value_width())) as u64)
    }

    fn cache(&self, shape: CacheShape, _positions: usize) -> Result<Cache> {
        let width = shape.key_width + shape.stored_value_width();
        Ok(Cache { shape, entries: Tensor::zeros((0, shape.heads, width), DType::F32, &Device::Cpu)? })
    }

    fn store(&self, cache: &mut Cache, position: usize, keys: &Tensor, values: Option<&Tensor>) -> Result<()> {
        let heads = cache.shape.heads;
        let new = values.map_or(Ok(keys.clone()), |values| self.join(keys, values, heads))?;
        cache.entries = Tensor::cat(&[cache.entries.narrow(0, 0, position)?, by_head(&new, heads)?], 0)?;
        Ok(())
    }

    fn release(&self, _cache: &mut Cache, _positions: Range<usize>) {}

    fn export(&self, cache: &Cache, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        let entries = self.download(&cache.entries.narrow(0, positions.start, positions.len())?)?;
        Ok(out.write_all(bytemuck::cast_slice(&entries))?)
    }

    fn import(&self, cache: &mut Cache, positions: Range<usize>, input: &mut dyn Read) -> Result<()> {
        let (_, heads, width) = cache.entries.dims3()?;
        let mut values = cache.entries.flatten_all()?.to_vec1::<f32>()?;
        values.resize(positions.end * heads * width, 0.0);
        input.read_exact(bytemuck::cast_slice_mut(&mut values[positions.start * heads * width..]))?;
        cache.entries = Tensor::from_vec(values, (positions.end, heads, width), &Device::Cpu)?;
        Ok(())
    }
}
