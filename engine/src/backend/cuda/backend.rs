//! The decoder's operations on CUDA. Each goes to a fast kernel if one fits, and otherwise to the portable shaders.

use std::io::{Read, Write};
use std::ops::Range;

use super::operand::FusedInput;
use super::product::Destination;
use super::{Cache, Cuda, Rows, Stream};
use crate::backend::check::Workload;
use crate::backend::sampling::{SampleRequest, Sampled};
use crate::backend::shaders::Gpu;
use crate::backend::shaders::arguments::CopyArgs;
use crate::backend::{
    Attend, Backend, CacheShape, Convolution, DeltaRule, Experts, Fallback, Gating, GpuBackend, HeadRows,
    KeysAndValues, Mlp, Norm, Normed, Pairing, Pointwise, Result, Scan, Slide, embeddings, fused, rotary_angles,
};
use crate::weights::{Linear, Matrix};

impl Backend for Cuda {
    type Rows = Rows;
    type Cache = Cache;

    fn begin_step(&self, rows: usize) -> Result<()> {
        self.portable.begin_step(rows)
    }

    fn add_weights(&self, workload: &Workload) -> Result<Vec<Fallback>> {
        // The check would drop a launch that is still deferred.
        self.portable.wait()?;
        self.prepare(workload, &|| false)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows> {
        Ok(Rows { memory: self.input(values)?, tokens: values.len() / width, width })
    }

    fn download(&self, x: &Rows) -> Result<Vec<f32>> {
        self.portable.download(x)
    }

    fn tokens(&self, x: &Rows, range: Range<usize>) -> Result<Rows> {
        self.portable.tokens(x, range)
    }

    fn columns(&self, x: &Rows, heads: usize, range: Range<usize>) -> Result<Rows> {
        self.portable.columns(x, heads, range)
    }

    fn join(&self, a: &Rows, b: &Rows, heads: usize) -> Result<Rows> {
        self.portable.join(a, b, heads)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Rows> {
        match self.look_up(table, tokens, scale)? {
            Some(rows) => Ok(rows),
            None => self.upload(&embeddings(table, tokens, scale), table.columns()),
        }
    }

    fn angles(&self, frequencies: &[f32], magnitude: f32, positions: Range<usize>) -> Result<Rows> {
        match self.fill_angles(frequencies, magnitude, positions.clone())? {
            Some(rows) => Ok(rows),
            None => self.upload(&rotary_angles(frequencies, magnitude, positions), 2 * frequencies.len()),
        }
    }

    fn add(&self, x: &mut Rows, y: &Rows, scale: f32) -> Result<()> {
        self.portable.add(x, y, scale)
    }

    fn map(&self, x: &mut Rows, function: Pointwise) -> Result<()> {
        self.portable.map(x, function)
    }

    fn gate(&self, gate: Rows, up: &Rows, gating: Gating) -> Result<Rows> {
        self.portable.gate(gate, up, gating)
    }

    fn norm(&self, x: &Rows, norm: &Norm) -> Result<Rows> {
        if norm.bias.is_some() {
            return self.portable.norm(x, norm);
        }
        self.apply_norm(&FusedInput { norm: Some(self.portable.upload_norm(norm)?), ..x.into() })
    }

    fn group_norm(&self, x: &Rows, norm: &Norm, groups: usize) -> Result<Rows> {
        self.portable.group_norm(x, norm, groups)
    }

    fn project<const N: usize>(&self, x: &Rows, linears: [&Linear; N]) -> Result<[Rows; N]> {
        self.projections(x.into(), linears)
    }

    fn project_heads(&self, x: &Rows, linears: &[Linear]) -> Result<Rows> {
        self.finish(&self.dense(x.into(), self.portable.group(linears.iter())?))
    }

    fn mlp(&self, x: &Rows, mlp: &Mlp) -> Result<Rows> {
        self.finish(&self.mlp_product(&x.into(), mlp)?)
    }

    fn experts(&self, x: &Rows, routed_by: &Rows, experts: &Experts) -> Result<Rows> {
        self.finish(&self.experts_product(&x.into(), routed_by.into(), experts)?)
    }

    /// `earlier` keeps its buffer, so that the next step's launches are the same and can be sent as a graph.
    fn convolve(&self, x: &Rows, how: &Convolution, earlier: &mut Rows) -> Result<Rows> {
        let mut next = earlier.clone();
        let out = self.portable.convolve(x, how, &mut next)?;
        let count = earlier.count();
        self.portable.copy_runs(&next, earlier, CopyArgs { count, width: count, ..CopyArgs::default() })?;
        Ok(out)
    }

    fn scan(&self, xbc: &Rows, dt: &Rows, scan: &Scan, memory: &mut Rows) -> Result<Rows> {
        self.portable.scan(xbc, dt, scan, memory)
    }

    fn delta(&self, qkv: &Rows, [a, b]: [&Rows; 2], rule: &DeltaRule, memory: &mut Rows) -> Result<Rows> {
        self.apply_rule([qkv, a, b], rule, memory)
    }

    fn rotate(&self, x: &mut Rows, heads: usize, angles: &Rows, pairing: Pairing) -> Result<()> {
        self.portable.rotate(x, heads, angles, pairing)
    }

    fn attend(&self, queries: &Rows, cache: &Cache, how: &Attend) -> Result<Rows> {
        self.attend_all(queries.into(), None, cache, how)
    }

    fn index(&self, queries: &Rows, weights: &Rows, cache: &Cache, position: usize) -> Result<Vec<f32>> {
        self.portable.index(queries, weights, cache, position)
    }

    fn norm_project<const N: usize>(&self, x: &Normed<Rows>, linears: [&Linear; N]) -> Result<[Rows; N]> {
        self.projections(self.normed_input(x)?, linears)
    }

    fn project_add(&self, x: &mut Rows, y: &Rows, linear: &Linear, scale: f32) -> Result<()> {
        self.add_product(x, &self.linear_product(y.into(), linear)?, scale)
    }

    fn norm_add(&self, x: &mut Rows, y: &Rows, norm: &Norm, scale: f32) -> Result<()> {
        if norm.bias.is_none() {
            let y = FusedInput { norm: Some(self.portable.upload_norm(norm)?), ..y.into() };
            if self.fast_norm(&y, Destination { rows: x, added: Some(scale) })? {
                return Ok(());
            }
        }
        fused::norm_add(self, x, y, norm, scale)
    }

    fn norm_mlp(&self, x: &Normed<Rows>, mlp: &Mlp) -> Result<Rows> {
        self.finish(&self.mlp_product(&self.normed_input(x)?, mlp)?)
    }

    fn norm_mlp_add(&self, x: &mut Rows, norm: &Norm, mlp: &Mlp, scale: f32) -> Result<()> {
        let input = self.normed_input(&Normed::new(x, norm))?;
        self.add_product(x, &self.mlp_product(&input, mlp)?, scale)
    }

    fn norm_experts(
        &self,
        x: &Normed<Rows>,
        routed_by: &Normed<Rows>,
        experts: &Experts,
        shared: Option<Rows>,
    ) -> Result<Rows> {
        let product = self.experts_product(&self.normed_input(x)?, self.normed_input(routed_by)?, experts)?;
        let Some(sum) = shared else { return self.finish(&product) };
        self.add_product(&sum, &product, 1.0)?;
        Ok(sum)
    }

    fn norm_experts_add(&self, x: &mut Rows, norm: &Norm, experts: &Experts, scale: f32) -> Result<()> {
        let input = self.normed_input(&Normed::new(x, norm))?;
        self.add_product(x, &self.experts_product(&input, input.clone(), experts)?, scale)
    }

    fn rotate_store(&self, cache: &mut Cache, position: usize, new: KeysAndValues<Rows>) -> Result<()> {
        self.store_entries(cache, position, self.new_entries(cache, position, new)?)
    }

    fn rotate_store_attend(
        &self,
        queries: HeadRows<Rows>,
        new: Option<KeysAndValues<Rows>>,
        cache: &mut Cache,
        how: &Attend,
    ) -> Result<Rows> {
        let new = new.map(|new| self.new_entries(cache, how.position, new)).transpose()?;
        self.attend_all(self.head_input(queries)?, new, cache, how)
    }

    fn sample(&self, logits: &Rows, row: usize, request: &SampleRequest) -> Result<Option<Sampled>> {
        self.sample_on_device(logits, row, request)
    }

    fn new_fallbacks(&self) -> Vec<Fallback> {
        self.take_fallbacks()
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        Gpu::<Stream>::cache_bytes(shape, positions)
    }

    fn cache(&self, shape: CacheShape, positions: usize) -> Result<Cache> {
        self.portable.cache(shape, positions)
    }

    fn sliding_cache(&self, shape: CacheShape, positions: usize, span: usize) -> Result<Cache> {
        self.portable.sliding_cache(shape, positions, span)
    }

    fn slide(&self, cache: &mut Cache, step: &Slide) -> Result<()> {
        self.portable.slide(cache, step)
    }

    fn store(&self, cache: &mut Cache, position: usize, keys: &Rows, values: Option<&Rows>) -> Result<()> {
        // Without RoPE nothing changes the rows, so they can be shared.
        let new = KeysAndValues { keys: HeadRows::new(keys.clone()), values: values.cloned().map(HeadRows::new) };
        self.rotate_store(cache, position, new)
    }

    fn release(&self, cache: &mut Cache, positions: Range<usize>) {
        self.portable.release(cache, positions);
    }

    fn export(&self, cache: &Cache, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        self.portable.export(cache, positions, out)
    }

    fn import(&self, cache: &mut Cache, positions: Range<usize>, input: &mut dyn Read) -> Result<()> {
        self.portable.import(cache, positions, input)
    }
}
