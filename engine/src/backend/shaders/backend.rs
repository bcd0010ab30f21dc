//! The decoder's operations, as launches of the shaders.

use std::io::{Read, Write};
use std::ops::Range;

use super::arguments::{CopyArgs, Gate, RopeLayout};
use super::cache::Cache;
use super::check::FastKernel;
use super::driver::Driver;
use super::heads::Queries;
use super::memory::Rows;
use super::product::Slots;
use super::rows::DeviceNorm;
use super::source::Shader;
use super::{Gpu, by_value};
use crate::backend::check::{Fallback, Workload};
use crate::backend::{
    Attend, Backend, CacheShape, Convolution, DeltaRule, DeviceInfo, Experts, Gating, GpuBackend, HeadRows,
    KeysAndValues, Mlp, Norm, Pairing, Pointwise, Result, Scan, Slide, embeddings, fused,
};
use crate::weights::{Linear, Matrix};

impl<D: Driver> GpuBackend for Gpu<D> {
    fn info(&self) -> &DeviceInfo {
        self.driver.info()
    }

    fn prepare(&self, workload: &Workload, cancelled: &dyn Fn() -> bool) -> Result<Vec<Fallback>> {
        self.reserve_slab(workload)?;
        self.wrap(&workload.linears)?;
        let fallbacks = self.check(workload, cancelled)?;
        // This follows the check, because macOS may never release a residency set of a process that launched nothing.
        for memory in self.weight_buffers() {
            self.driver.keep_resident(&memory.buffer);
        }
        Ok(fallbacks)
    }

    fn reserve(&self, caches: &[(CacheShape, usize)]) -> Result<()> {
        let caches = caches.iter().map(|&(shape, slots)| self.new_cache(shape, slots)).collect::<Result<Vec<_>>>()?;
        let planes = caches.iter().flat_map(|cache| [cache.keys.clone(), cache.values.clone()]);
        for memory in self.weight_buffers().into_iter().chain(planes) {
            // This launch copies nothing. Binding a buffer is enough to make it resident.
            self.run(
                Shader::Copy,
                [1; 3],
                vec![by_value(CopyArgs::default())?, memory.bind(), self.placeholder.bind()],
            )?;
        }
        // The error is returned without the advice that `wait` adds, which is for a model that has started.
        self.wait().map_err(|error| self.broken.take().unwrap_or(error))?;
        self.reserved.replace(caches);
        Ok(())
    }
}

impl<D: Driver> Backend for Gpu<D> {
    type Rows = Rows<D>;
    type Cache = Cache<D>;

    fn begin_step(&self, rows: usize) -> Result<()> {
        self.set_pace(rows)
    }

    fn add_weights(&self, workload: &Workload) -> Result<Vec<Fallback>> {
        // The check would drop a launch that is still deferred.
        self.wait()?;
        self.prepare(workload, &|| false)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows<D>> {
        Ok(Rows { memory: self.filled(values)?, tokens: values.len() / width, width })
    }

    fn download(&self, x: &Rows<D>) -> Result<Vec<f32>> {
        self.wait()?;
        let mut values = vec![0.0; x.count()];
        self.driver.read(&x.memory.buffer, 0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn tokens(&self, x: &Rows<D>, range: Range<usize>) -> Result<Rows<D>> {
        let out = self.rows(range.len(), x.width)?;
        let runs = CopyArgs {
            count: out.count(),
            width: out.count(),
            from_start: range.start * x.width,
            ..CopyArgs::default()
        };
        self.copy_runs(x, &out, runs)?;
        Ok(out)
    }

    fn columns(&self, x: &Rows<D>, heads: usize, range: Range<usize>) -> Result<Rows<D>> {
        let (out, width) = (self.rows(x.tokens, heads * range.len())?, range.len());
        let (count, from_start, from_stride) = (out.count(), range.start, x.width / heads);
        self.copy_runs(x, &out, CopyArgs { count, width, from_start, from_stride, to_start: 0, to_stride: width })?;
        Ok(out)
    }

    fn join(&self, a: &Rows<D>, b: &Rows<D>, heads: usize) -> Result<Rows<D>> {
        let out = self.rows(a.tokens, a.width + b.width)?;
        for (part, to_start) in [(a, 0), (b, a.width / heads)] {
            let (count, width, to_stride) = (part.count(), part.width / heads, out.width / heads);
            self.copy_runs(
                part,
                &out,
                CopyArgs { count, width, from_start: 0, from_stride: width, to_start, to_stride },
            )?;
        }
        Ok(out)
    }

    /// Tokens are looked up on the host, so that only the table's rows in use are ever read from disk.
    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Rows<D>> {
        self.upload(&embeddings(table, tokens, scale), table.columns())
    }

    fn add(&self, x: &mut Rows<D>, y: &Rows<D>, scale: f32) -> Result<()> {
        self.add_scaled(x, y, scale)
    }

    fn map(&self, x: &mut Rows<D>, function: Pointwise) -> Result<()> {
        self.map_values(x, function)
    }

    fn gate(&self, gate: Rows<D>, up: &Rows<D>, gating: Gating) -> Result<Rows<D>> {
        self.gated_activation(&gate, up, Gate::new(gating, 1))
    }

    fn norm(&self, x: &Rows<D>, norm: &Norm) -> Result<Rows<D>> {
        self.normalize(x, &self.upload_norm(norm)?)
    }

    fn group_norm(&self, x: &Rows<D>, norm: &Norm, groups: usize) -> Result<Rows<D>> {
        self.normalize(x, &DeviceNorm { width: x.width / groups, ..self.upload_norm(norm)? })
    }

    fn project<const N: usize>(&self, x: &Rows<D>, linears: [&Linear; N]) -> Result<[Rows<D>; N]> {
        let mut outputs = self.linears(x, &linears)?.into_iter();
        Ok(std::array::from_fn(|_| outputs.next().expect("there is one for each linear")))
    }

    fn project_heads(&self, x: &Rows<D>, linears: &[Linear]) -> Result<Rows<D>> {
        self.multiply(x, &*self.group(linears.iter())?, &Slots::round_robin(x.tokens, linears.len()))
    }

    fn mlp(&self, x: &Rows<D>, mlp: &Mlp) -> Result<Rows<D>> {
        let slots = Slots::round_robin(x.tokens, 1);
        let gated = self.gated(x, std::slice::from_ref(mlp), &slots)?;
        self.product(&gated, &*self.group([&mlp.down].into_iter())?, &slots)
    }

    fn experts(&self, x: &Rows<D>, routed_by: &Rows<D>, experts: &Experts) -> Result<Rows<D>> {
        self.mix_experts(x, routed_by, experts)
    }

    fn convolve(&self, x: &Rows<D>, how: &Convolution, earlier: &mut Rows<D>) -> Result<Rows<D>> {
        self.convolve_columns(x, how, earlier)
    }

    fn scan(&self, xbc: &Rows<D>, dt: &Rows<D>, scan: &Scan, memory: &mut Rows<D>) -> Result<Rows<D>> {
        self.selective_scan(xbc, dt, scan, memory)
    }

    fn delta(&self, qkv: &Rows<D>, [a, b]: [&Rows<D>; 2], rule: &DeltaRule, memory: &mut Rows<D>) -> Result<Rows<D>> {
        self.apply_rule([qkv, a, b], rule, memory)
    }

    fn rotate(&self, x: &mut Rows<D>, heads: usize, angles: &Rows<D>, pairing: Pairing) -> Result<()> {
        self.rotate_heads(x, angles, RopeLayout::new(heads, x.width, angles.width, pairing))
    }

    fn attend(&self, queries: &Rows<D>, cache: &Cache<D>, how: &Attend) -> Result<Rows<D>> {
        self.attend_all(&Queries { rows: queries.clone(), halves: None }, cache, how)
    }

    fn rotate_store_attend(
        &self,
        queries: HeadRows<Rows<D>>,
        new: Option<KeysAndValues<Rows<D>>>,
        cache: &mut Cache<D>,
        how: &Attend,
    ) -> Result<Rows<D>> {
        if !self.may_run(FastKernel::Shader(Shader::Heads)) {
            return fused::rotate_store_attend(self, queries, new, cache, how);
        }
        self.attend_all(&self.prepare_heads(queries, new, cache, how.position)?, cache, how)
    }

    fn index(&self, queries: &Rows<D>, weights: &Rows<D>, cache: &Cache<D>, position: usize) -> Result<Vec<f32>> {
        self.download(&self.score_positions(queries, weights, cache, position)?)
    }

    fn new_fallbacks(&self) -> Vec<Fallback> {
        self.verified.borrow_mut().new_fallbacks()
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        (positions as u64).saturating_mul(2 * (shape.heads * (shape.key_width + shape.stored_value_width())) as u64)
    }

    fn cache(&self, shape: CacheShape, positions: usize) -> Result<Cache<D>> {
        self.new_cache(shape, positions)
    }

    fn sliding_cache(&self, shape: CacheShape, positions: usize, span: usize) -> Result<Cache<D>> {
        self.new_ring(shape, positions, span)
    }

    fn slide(&self, cache: &mut Cache<D>, step: &Slide) -> Result<()> {
        self.slide_ring(cache, step)
    }

    fn store(&self, cache: &mut Cache<D>, position: usize, keys: &Rows<D>, values: Option<&Rows<D>>) -> Result<()> {
        self.store_entries(cache, position, keys, values)
    }

    /// A buffer is resident as a whole, so there is nothing to give back.
    fn release(&self, _cache: &mut Cache<D>, _positions: Range<usize>) {}

    fn export(&self, cache: &Cache<D>, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        self.export_entries(cache, positions, out)
    }

    fn import(&self, cache: &mut Cache<D>, positions: Range<usize>, input: &mut dyn Read) -> Result<()> {
        self.import_entries(cache, positions, input)
    }
}
