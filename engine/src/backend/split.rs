//! The back end for a model that is too large for its GPU. Each operation runs on the device that has its weights or
//! its cache, and activations are copied between the GPU and the CPU on demand.

use std::cell::{Cell, OnceCell};
use std::io::{Read, Write};
use std::ops::Range;

use super::sampling::{SampleRequest, Sampled};
use super::{
    Attend, Backend, CacheShape, Convolution, Cpu, DeltaRule, Experts, Gating, HeadRows, KeysAndValues, Mlp, Norm,
    Normed, Pairing, Part, Pointwise, Result, Rope, Scan, Slide, fused,
};
use crate::weights::{Linear, Matrix};

/// The part of a model that the GPU runs. The CPU runs the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Boundary {
    /// The number of leading layers, with their caches, on the GPU. It is never zero.
    pub layers: usize,
    /// The number of leading layers whose routed experts are on the GPU too.
    pub expert_layers: usize,
    /// Whether the output matrix is on the GPU, which needs every layer to be there.
    pub output: bool,
}

#[derive(Clone, Copy)]
enum Side {
    Gpu,
    Cpu,
}

pub struct Split<G> {
    gpu: G,
    cpu: Cpu,
    boundary: Boundary,
    part: Cell<Part>,
}

/// Activations on the GPU, on the CPU or on both. If both have them, the copies are equal.
pub struct Rows<G: Backend> {
    on_gpu: OnceCell<G::Rows>,
    on_cpu: OnceCell<<Cpu as Backend>::Rows>,
    tokens: usize,
}

pub enum Cache<G: Backend> {
    Gpu(G::Cache),
    Cpu(<Cpu as Backend>::Cache),
}

/// One side's back end, with access to that side's copy of any activations.
struct Half<'a, G: Backend, B: Backend> {
    split: &'a Split<G>,
    backend: &'a B,
    copy: fn(&Rows<G>) -> &OnceCell<B::Rows>,
    copy_mut: fn(&mut Rows<G>) -> &mut OnceCell<B::Rows>,
}

impl<G: Backend, B: Backend> Half<'_, G, B> {
    fn read<'x>(&self, x: &'x Rows<G>) -> Result<&'x B::Rows> {
        if let Some(here) = (self.copy)(x).get() {
            return Ok(here);
        }
        let values = self.split.download(x)?;
        let here = self.backend.upload(&values, (values.len() / x.tokens.max(1)).max(1))?;
        Ok((self.copy)(x).get_or_init(|| here))
    }

    /// Brings `x` to this side to be changed, and drops the other side's copy.
    fn write<'x>(&self, x: &'x mut Rows<G>) -> Result<&'x mut B::Rows> {
        *x = self.rows(self.take(x)?, x.tokens);
        Ok((self.copy_mut)(x).get_mut().expect("they were just put here"))
    }

    fn take(&self, x: &mut Rows<G>) -> Result<B::Rows> {
        self.read(x)?;
        Ok((self.copy_mut)(x).take().expect("reading brought them here"))
    }

    fn normed<'x>(&self, x: &Normed<'x, Rows<G>>) -> Result<Normed<'x, B::Rows>> {
        Ok(Normed::new(self.read(x.rows)?, x.norm))
    }

    fn head_rows<'x>(&self, mut x: HeadRows<'x, Rows<G>>) -> Result<HeadRows<'x, B::Rows>> {
        let rope = match x.rope {
            Some(Rope { heads, angles, pairing }) => Some(Rope { heads, angles: self.read(angles)?, pairing }),
            None => None,
        };
        Ok(HeadRows { rows: self.take(&mut x.rows)?, norm: x.norm, rope })
    }

    fn keys_and_values<'x>(&self, new: KeysAndValues<'x, Rows<G>>) -> Result<KeysAndValues<'x, B::Rows>> {
        let keys = self.head_rows(new.keys)?;
        Ok(KeysAndValues { keys, values: new.values.map(|values| self.head_rows(values)).transpose()? })
    }

    fn rows(&self, here: B::Rows, tokens: usize) -> Rows<G> {
        let mut rows = Rows { on_gpu: OnceCell::new(), on_cpu: OnceCell::new(), tokens };
        *(self.copy_mut)(&mut rows) = here.into();
        rows
    }
}

impl<G: Backend> Split<G> {
    pub fn new(gpu: G, cpu: Cpu, boundary: Boundary) -> Self {
        Self { gpu, cpu, boundary, part: Cell::new(Part::Layer(0)) }
    }

    fn gpu_half(&self) -> Half<'_, G, G> {
        Half { split: self, backend: &self.gpu, copy: |x| &x.on_gpu, copy_mut: |x| &mut x.on_gpu }
    }

    fn if_gpu(&self, side: Side) -> Option<Half<'_, G, G>> {
        matches!(side, Side::Gpu).then(|| self.gpu_half())
    }

    fn cpu_half(&self) -> Half<'_, G, Cpu> {
        Half { split: self, backend: &self.cpu, copy: |x| &x.on_cpu, copy_mut: |x| &mut x.on_cpu }
    }

    /// The side that has the weights of the current part of the model.
    fn side(&self) -> Side {
        match self.part.get() {
            Part::Layer(index) if index < self.boundary.layers => Side::Gpu,
            Part::Experts(index) if index < self.boundary.expert_layers => Side::Gpu,
            Part::Output if self.boundary.output => Side::Gpu,
            _ => Side::Cpu,
        }
    }

    fn side_of_experts(&self) -> Side {
        match self.part.get() {
            Part::Layer(index) if index < self.boundary.expert_layers => Side::Gpu,
            _ => Side::Cpu,
        }
    }

    /// The side on which a slice can be taken from `x` without copying all of it across.
    fn side_that_has(&self, x: &Rows<G>) -> Side {
        match (x.on_gpu.get(), x.on_cpu.get()) {
            (None, _) => Side::Cpu,
            (_, None) => Side::Gpu,
            _ => self.side(),
        }
    }
}

/// Evaluates `$body` with `$half` as the half on one side, or as the half that has a cache.
macro_rules! run {
    ($split:ident, $side:expr, |$half:ident| $body:expr) => {
        run!(@either $split, $side, Side::Gpu, Side::Cpu, $half, $body)
    };
    ($split:ident, $cache:expr, |$half:ident, $own:ident| $body:expr) => {
        run!(@either $split, $cache, Cache::Gpu($own), Cache::Cpu($own), $half, $body)
    };
    (@either $split:ident, $place:expr, $on_gpu:pat, $on_cpu:pat, $half:ident, $body:expr) => {
        match $place {
            $on_gpu => {
                let $half = $split.gpu_half();
                $body
            }
            $on_cpu => {
                let $half = $split.cpu_half();
                $body
            }
        }
    };
}

impl<G: Backend> Backend for Split<G> {
    type Rows = Rows<G>;
    type Cache = Cache<G>;

    fn enter(&self, part: Part) {
        self.part.set(part);
    }

    fn begin_step(&self, rows: usize) -> Result<()> {
        self.gpu.begin_step(rows)
    }

    fn add_weights(&self, workload: &super::check::Workload) -> Result<Vec<super::Fallback>> {
        self.gpu.add_weights(workload)
    }

    /// Uploaded rows stay on the host until the GPU needs them, which it never does for the state of the CPU's layers.
    fn upload(&self, values: &[f32], width: usize) -> Result<Rows<G>> {
        Ok(self.cpu_half().rows(self.cpu.upload(values, width)?, values.len() / width))
    }

    fn download(&self, x: &Rows<G>) -> Result<Vec<f32>> {
        match x.on_cpu.get() {
            Some(x) => self.cpu.download(x),
            None => self.gpu.download(x.on_gpu.get().expect("one side has them")),
        }
    }

    fn tokens(&self, x: &Rows<G>, range: Range<usize>) -> Result<Rows<G>> {
        let count = range.len();
        run!(self, self.side_that_has(x), |half| Ok(half.rows(half.backend.tokens(half.read(x)?, range)?, count)))
    }

    fn columns(&self, x: &Rows<G>, heads: usize, range: Range<usize>) -> Result<Rows<G>> {
        run!(self, self.side_that_has(x), |half| {
            Ok(half.rows(half.backend.columns(half.read(x)?, heads, range)?, x.tokens))
        })
    }

    fn join(&self, a: &Rows<G>, b: &Rows<G>, heads: usize) -> Result<Rows<G>> {
        run!(self, self.side(), |half| Ok(half.rows(half.backend.join(half.read(a)?, half.read(b)?, heads)?, a.tokens)))
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Rows<G>> {
        run!(self, self.side(), |half| Ok(half.rows(half.backend.embed(table, tokens, scale)?, tokens.len())))
    }

    fn angles(&self, frequencies: &[f32], magnitude: f32, positions: Range<usize>) -> Result<Rows<G>> {
        let tokens = positions.len();
        run!(self, self.side(), |half| Ok(half.rows(half.backend.angles(frequencies, magnitude, positions)?, tokens)))
    }

    fn add(&self, x: &mut Rows<G>, y: &Rows<G>, scale: f32) -> Result<()> {
        run!(self, self.side(), |half| half.backend.add(half.write(x)?, half.read(y)?, scale))
    }

    fn map(&self, x: &mut Rows<G>, function: Pointwise) -> Result<()> {
        run!(self, self.side(), |half| half.backend.map(half.write(x)?, function))
    }

    fn gate(&self, mut gate: Rows<G>, up: &Rows<G>, gating: Gating) -> Result<Rows<G>> {
        run!(self, self.side(), |half| {
            Ok(half.rows(half.backend.gate(half.take(&mut gate)?, half.read(up)?, gating)?, up.tokens))
        })
    }

    fn norm(&self, x: &Rows<G>, norm: &Norm) -> Result<Rows<G>> {
        run!(self, self.side(), |half| Ok(half.rows(half.backend.norm(half.read(x)?, norm)?, x.tokens)))
    }

    fn group_norm(&self, x: &Rows<G>, norm: &Norm, groups: usize) -> Result<Rows<G>> {
        run!(self, self.side(), |half| Ok(half.rows(half.backend.group_norm(half.read(x)?, norm, groups)?, x.tokens)))
    }

    fn project<const N: usize>(&self, x: &Rows<G>, linears: [&Linear; N]) -> Result<[Rows<G>; N]> {
        run!(self, self.side(), |half| {
            Ok(half.backend.project(half.read(x)?, linears)?.map(|out| half.rows(out, x.tokens)))
        })
    }

    fn project_heads(&self, x: &Rows<G>, linears: &[Linear]) -> Result<Rows<G>> {
        run!(self, self.side(), |half| Ok(half.rows(half.backend.project_heads(half.read(x)?, linears)?, x.tokens)))
    }

    fn mlp(&self, x: &Rows<G>, mlp: &Mlp) -> Result<Rows<G>> {
        run!(self, self.side(), |half| Ok(half.rows(half.backend.mlp(half.read(x)?, mlp)?, x.tokens)))
    }

    fn experts(&self, x: &Rows<G>, routed_by: &Rows<G>, experts: &Experts) -> Result<Rows<G>> {
        run!(self, self.side_of_experts(), |half| {
            Ok(half.rows(half.backend.experts(half.read(x)?, half.read(routed_by)?, experts)?, x.tokens))
        })
    }

    fn convolve(&self, x: &Rows<G>, how: &Convolution, earlier: &mut Rows<G>) -> Result<Rows<G>> {
        run!(self, self.side(), |half| {
            Ok(half.rows(half.backend.convolve(half.read(x)?, how, half.write(earlier)?)?, x.tokens))
        })
    }

    fn scan(&self, xbc: &Rows<G>, dt: &Rows<G>, scan: &Scan, memory: &mut Rows<G>) -> Result<Rows<G>> {
        run!(self, self.side(), |half| {
            Ok(half.rows(half.backend.scan(half.read(xbc)?, half.read(dt)?, scan, half.write(memory)?)?, xbc.tokens))
        })
    }

    fn delta(&self, qkv: &Rows<G>, [a, b]: [&Rows<G>; 2], rule: &DeltaRule, memory: &mut Rows<G>) -> Result<Rows<G>> {
        run!(self, self.side(), |half| {
            let a_and_b = [half.read(a)?, half.read(b)?];
            Ok(half.rows(half.backend.delta(half.read(qkv)?, a_and_b, rule, half.write(memory)?)?, qkv.tokens))
        })
    }

    fn rotate(&self, x: &mut Rows<G>, heads: usize, angles: &Rows<G>, pairing: Pairing) -> Result<()> {
        run!(self, self.side(), |half| half.backend.rotate(half.write(x)?, heads, half.read(angles)?, pairing))
    }

    fn attend(&self, queries: &Rows<G>, cache: &Cache<G>, how: &Attend) -> Result<Rows<G>> {
        run!(self, cache, |half, cache| {
            Ok(half.rows(half.backend.attend(half.read(queries)?, cache, how)?, queries.tokens))
        })
    }

    fn index(&self, queries: &Rows<G>, weights: &Rows<G>, cache: &Cache<G>, position: usize) -> Result<Vec<f32>> {
        run!(self, cache, |half, cache| half.backend.index(half.read(queries)?, half.read(weights)?, cache, position))
    }

    // A fused operation goes to the GPU whole if all of it runs there. Otherwise each of its steps finds its own side.

    fn norm_project<const N: usize>(&self, x: &Normed<Rows<G>>, linears: [&Linear; N]) -> Result<[Rows<G>; N]> {
        let Some(gpu) = self.if_gpu(self.side()) else { return fused::norm_project(self, x, linears) };
        Ok(self.gpu.norm_project(&gpu.normed(x)?, linears)?.map(|out| gpu.rows(out, x.rows.tokens)))
    }

    fn project_add(&self, x: &mut Rows<G>, y: &Rows<G>, linear: &Linear, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side()) else { return fused::project_add(self, x, y, linear, scale) };
        self.gpu.project_add(gpu.write(x)?, gpu.read(y)?, linear, scale)
    }

    fn norm_add(&self, x: &mut Rows<G>, y: &Rows<G>, norm: &Norm, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side()) else { return fused::norm_add(self, x, y, norm, scale) };
        self.gpu.norm_add(gpu.write(x)?, gpu.read(y)?, norm, scale)
    }

    fn norm_mlp(&self, x: &Normed<Rows<G>>, mlp: &Mlp) -> Result<Rows<G>> {
        let Some(gpu) = self.if_gpu(self.side()) else { return fused::norm_mlp(self, x, mlp) };
        Ok(gpu.rows(self.gpu.norm_mlp(&gpu.normed(x)?, mlp)?, x.rows.tokens))
    }

    fn norm_mlp_add(&self, x: &mut Rows<G>, norm: &Norm, mlp: &Mlp, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side()) else { return fused::norm_mlp_add(self, x, norm, mlp, scale) };
        self.gpu.norm_mlp_add(gpu.write(x)?, norm, mlp, scale)
    }

    fn norm_experts(
        &self,
        x: &Normed<Rows<G>>,
        routed_by: &Normed<Rows<G>>,
        experts: &Experts,
        shared: Option<Rows<G>>,
    ) -> Result<Rows<G>> {
        let Some(gpu) = self.if_gpu(self.side_of_experts()) else {
            return fused::norm_experts(self, x, routed_by, experts, shared);
        };
        let shared = shared.map(|mut shared| gpu.take(&mut shared)).transpose()?;
        let out = self.gpu.norm_experts(&gpu.normed(x)?, &gpu.normed(routed_by)?, experts, shared)?;
        Ok(gpu.rows(out, x.rows.tokens))
    }

    fn norm_experts_add(&self, x: &mut Rows<G>, norm: &Norm, experts: &Experts, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side_of_experts()) else {
            return fused::norm_experts_add(self, x, norm, experts, scale);
        };
        self.gpu.norm_experts_add(gpu.write(x)?, norm, experts, scale)
    }

    fn rotate_store(&self, cache: &mut Cache<G>, position: usize, new: KeysAndValues<Rows<G>>) -> Result<()> {
        let (Some(gpu), Cache::Gpu(on_gpu)) = (self.if_gpu(self.side()), &mut *cache) else {
            return fused::rotate_store(self, cache, position, new);
        };
        self.gpu.rotate_store(on_gpu, position, gpu.keys_and_values(new)?)
    }

    fn rotate_store_attend(
        &self,
        queries: HeadRows<Rows<G>>,
        new: Option<KeysAndValues<Rows<G>>>,
        cache: &mut Cache<G>,
        how: &Attend,
    ) -> Result<Rows<G>> {
        let (Some(gpu), Cache::Gpu(on_gpu)) = (self.if_gpu(self.side()), &mut *cache) else {
            return fused::rotate_store_attend(self, queries, new, cache, how);
        };
        let tokens = queries.rows.tokens;
        let new = new.map(|new| gpu.keys_and_values(new)).transpose()?;
        Ok(gpu.rows(self.gpu.rotate_store_attend(gpu.head_rows(queries)?, new, on_gpu, how)?, tokens))
    }

    fn sample(&self, logits: &Rows<G>, row: usize, request: &SampleRequest) -> Result<Option<Sampled>> {
        run!(self, self.side_that_has(logits), |half| half.backend.sample(half.read(logits)?, row, request))
    }

    fn new_fallbacks(&self) -> Vec<super::Fallback> {
        self.gpu.new_fallbacks()
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        G::cache_bytes(shape, positions).max(Cpu::cache_bytes(shape, positions))
    }

    fn cache(&self, shape: CacheShape, positions: usize) -> Result<Cache<G>> {
        match self.side() {
            Side::Gpu => self.gpu.cache(shape, positions).map(Cache::Gpu),
            Side::Cpu => self.cpu.cache(shape, positions).map(Cache::Cpu),
        }
    }

    fn sliding_cache(&self, shape: CacheShape, positions: usize, span: usize) -> Result<Cache<G>> {
        match self.side() {
            Side::Gpu => self.gpu.sliding_cache(shape, positions, span).map(Cache::Gpu),
            Side::Cpu => self.cpu.sliding_cache(shape, positions, span).map(Cache::Cpu),
        }
    }

    fn slide(&self, cache: &mut Cache<G>, step: &Slide) -> Result<()> {
        run!(self, cache, |half, cache| half.backend.slide(cache, step))
    }

    fn store(&self, cache: &mut Cache<G>, position: usize, keys: &Rows<G>, values: Option<&Rows<G>>) -> Result<()> {
        run!(self, cache, |half, cache| {
            half.backend.store(cache, position, half.read(keys)?, values.map(|it| half.read(it)).transpose()?)
        })
    }

    fn release(&self, cache: &mut Cache<G>, positions: Range<usize>) {
        run!(self, cache, |half, cache| half.backend.release(cache, positions));
    }

    fn export(&self, cache: &Cache<G>, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        run!(self, cache, |half, cache| half.backend.export(cache, positions, out))
    }

    fn import(&self, cache: &mut Cache<G>, positions: Range<usize>, input: &mut dyn Read) -> Result<()> {
        run!(self, cache, |half, cache| half.backend.import(cache, positions, input))
    }
}
