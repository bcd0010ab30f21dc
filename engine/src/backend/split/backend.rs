//! The decoder's operations on a split back end. Each goes to one side, which fetches the activations that it lacks.

use std::io::{Read, Write};
use std::ops::Range;

use super::{Rows, Side, Split};
use crate::backend::check::Workload;
use crate::backend::sampling::{SampleRequest, Sampled};
use crate::backend::{
    Attend, Backend, CacheShape, Convolution, Cpu, DeltaRule, Experts, Fallback, Gating, HeadRows, KeysAndValues, Mlp,
    Norm, Normed, Pairing, Part, Pointwise, Result, Scan, Slide, fused,
};
use crate::weights::{Linear, Matrix};

pub enum Cache<G: Backend> {
    Gpu(G::Cache),
    Cpu(<Cpu as Backend>::Cache),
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

    fn add_weights(&self, workload: &Workload) -> Result<Vec<Fallback>> {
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
        run!(
            self,
            self.side(a),
            |half| Ok(half.rows(half.backend.join(half.read(a)?, half.read(b)?, heads)?, a.tokens))
        )
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Rows<G>> {
        run!(self, self.home(), |half| Ok(half.rows(half.backend.embed(table, tokens, scale)?, tokens.len())))
    }

    fn angles(&self, frequencies: &[f32], magnitude: f32, positions: Range<usize>) -> Result<Rows<G>> {
        let tokens = positions.len();
        run!(self, self.home(), |half| Ok(half.rows(half.backend.angles(frequencies, magnitude, positions)?, tokens)))
    }

    fn add(&self, x: &mut Rows<G>, y: &Rows<G>, scale: f32) -> Result<()> {
        run!(self, self.side(x), |half| half.backend.add(half.write(x)?, half.read(y)?, scale))
    }

    fn map(&self, x: &mut Rows<G>, function: Pointwise) -> Result<()> {
        run!(self, self.side(x), |half| half.backend.map(half.write(x)?, function))
    }

    fn gate(&self, mut gate: Rows<G>, up: &Rows<G>, gating: Gating) -> Result<Rows<G>> {
        run!(self, self.side(up), |half| {
            Ok(half.rows(half.backend.gate(half.take(&mut gate)?, half.read(up)?, gating)?, up.tokens))
        })
    }

    fn norm(&self, x: &Rows<G>, norm: &Norm) -> Result<Rows<G>> {
        run!(self, self.side(x), |half| Ok(half.rows(half.backend.norm(half.read(x)?, norm)?, x.tokens)))
    }

    fn group_norm(&self, x: &Rows<G>, norm: &Norm, groups: usize) -> Result<Rows<G>> {
        run!(self, self.side(x), |half| Ok(half.rows(half.backend.group_norm(half.read(x)?, norm, groups)?, x.tokens)))
    }

    fn project<const N: usize>(&self, x: &Rows<G>, linears: [&Linear; N]) -> Result<[Rows<G>; N]> {
        run!(self, self.side(x), |half| {
            Ok(half.backend.project(half.read(x)?, linears)?.map(|out| half.rows(out, x.tokens)))
        })
    }

    fn project_heads(&self, x: &Rows<G>, linears: &[Linear]) -> Result<Rows<G>> {
        run!(self, self.side(x), |half| Ok(half.rows(half.backend.project_heads(half.read(x)?, linears)?, x.tokens)))
    }

    fn mlp(&self, x: &Rows<G>, mlp: &Mlp) -> Result<Rows<G>> {
        run!(self, self.side(x), |half| Ok(half.rows(half.backend.mlp(half.read(x)?, mlp)?, x.tokens)))
    }

    fn experts(&self, x: &Rows<G>, routed_by: &Rows<G>, experts: &Experts) -> Result<Rows<G>> {
        run!(self, self.side_of_experts(x), |half| {
            Ok(half.rows(half.backend.experts(half.read(x)?, half.read(routed_by)?, experts)?, x.tokens))
        })
    }

    fn convolve(&self, x: &Rows<G>, how: &Convolution, earlier: &mut Rows<G>) -> Result<Rows<G>> {
        run!(self, self.home(), |half| {
            Ok(half.rows(half.backend.convolve(half.read(x)?, how, half.write(earlier)?)?, x.tokens))
        })
    }

    fn scan(&self, xbc: &Rows<G>, dt: &Rows<G>, scan: &Scan, memory: &mut Rows<G>) -> Result<Rows<G>> {
        run!(self, self.home(), |half| {
            Ok(half.rows(half.backend.scan(half.read(xbc)?, half.read(dt)?, scan, half.write(memory)?)?, xbc.tokens))
        })
    }

    fn delta(&self, qkv: &Rows<G>, [a, b]: [&Rows<G>; 2], rule: &DeltaRule, memory: &mut Rows<G>) -> Result<Rows<G>> {
        run!(self, self.home(), |half| {
            let a_and_b = [half.read(a)?, half.read(b)?];
            Ok(half.rows(half.backend.delta(half.read(qkv)?, a_and_b, rule, half.write(memory)?)?, qkv.tokens))
        })
    }

    fn rotate(&self, x: &mut Rows<G>, heads: usize, angles: &Rows<G>, pairing: Pairing) -> Result<()> {
        run!(self, self.side(x), |half| half.backend.rotate(half.write(x)?, heads, half.read(angles)?, pairing))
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
        let Some(gpu) = self.if_gpu(self.side(x.rows)) else { return fused::norm_project(self, x, linears) };
        Ok(self.gpu.norm_project(&gpu.normed(x)?, linears)?.map(|out| gpu.rows(out, x.rows.tokens)))
    }

    fn project_add(&self, x: &mut Rows<G>, y: &Rows<G>, linear: &Linear, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side(x)) else { return fused::project_add(self, x, y, linear, scale) };
        self.gpu.project_add(gpu.write(x)?, gpu.read(y)?, linear, scale)
    }

    fn norm_add(&self, x: &mut Rows<G>, y: &Rows<G>, norm: &Norm, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side(x)) else { return fused::norm_add(self, x, y, norm, scale) };
        self.gpu.norm_add(gpu.write(x)?, gpu.read(y)?, norm, scale)
    }

    fn norm_mlp(&self, x: &Normed<Rows<G>>, mlp: &Mlp) -> Result<Rows<G>> {
        let Some(gpu) = self.if_gpu(self.side(x.rows)) else { return fused::norm_mlp(self, x, mlp) };
        Ok(gpu.rows(self.gpu.norm_mlp(&gpu.normed(x)?, mlp)?, x.rows.tokens))
    }

    fn norm_mlp_add(&self, x: &mut Rows<G>, norm: &Norm, mlp: &Mlp, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side(x)) else { return fused::norm_mlp_add(self, x, norm, mlp, scale) };
        self.gpu.norm_mlp_add(gpu.write(x)?, norm, mlp, scale)
    }

    fn norm_experts(
        &self,
        x: &Normed<Rows<G>>,
        routed_by: &Normed<Rows<G>>,
        experts: &Experts,
        shared: Option<Rows<G>>,
    ) -> Result<Rows<G>> {
        let Some(gpu) = self.if_gpu(self.side_of_experts(x.rows)) else {
            return fused::norm_experts(self, x, routed_by, experts, shared);
        };
        let shared = shared.map(|mut shared| gpu.take(&mut shared)).transpose()?;
        let out = self.gpu.norm_experts(&gpu.normed(x)?, &gpu.normed(routed_by)?, experts, shared)?;
        Ok(gpu.rows(out, x.rows.tokens))
    }

    fn norm_experts_add(&self, x: &mut Rows<G>, norm: &Norm, experts: &Experts, scale: f32) -> Result<()> {
        let Some(gpu) = self.if_gpu(self.side_of_experts(x)) else {
            return fused::norm_experts_add(self, x, norm, experts, scale);
        };
        self.gpu.norm_experts_add(gpu.write(x)?, norm, experts, scale)
    }

    fn rotate_store(&self, cache: &mut Cache<G>, position: usize, new: KeysAndValues<Rows<G>>) -> Result<()> {
        let (Some(gpu), Cache::Gpu(on_gpu)) = (self.if_gpu(self.side(&new.keys.rows)), &mut *cache) else {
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
        let (Some(gpu), Cache::Gpu(on_gpu)) = (self.if_gpu(self.side(&queries.rows)), &mut *cache) else {
            return fused::rotate_store_attend(self, queries, new, cache, how);
        };
        let tokens = queries.rows.tokens;
        let new = new.map(|new| gpu.keys_and_values(new)).transpose()?;
        Ok(gpu.rows(self.gpu.rotate_store_attend(gpu.head_rows(queries)?, new, on_gpu, how)?, tokens))
    }

    fn sample(&self, logits: &Rows<G>, row: usize, request: &SampleRequest) -> Result<Option<Sampled>> {
        run!(self, self.side_that_has(logits), |half| half.backend.sample(half.read(logits)?, row, request))
    }

    fn new_fallbacks(&self) -> Vec<Fallback> {
        self.gpu.new_fallbacks()
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        G::cache_bytes(shape, positions).max(Cpu::cache_bytes(shape, positions))
    }

    fn cache(&self, shape: CacheShape, positions: usize) -> Result<Cache<G>> {
        match self.home() {
            Side::Gpu => self.gpu.cache(shape, positions).map(Cache::Gpu),
            Side::Cpu => self.cpu.cache(shape, positions).map(Cache::Cpu),
        }
    }

    fn sliding_cache(&self, shape: CacheShape, positions: usize, span: usize) -> Result<Cache<G>> {
        match self.home() {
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
