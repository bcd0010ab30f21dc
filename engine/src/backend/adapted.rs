//! Applies a LoRA adapter on any back end. Back ends multiply by the stored weights alone, and this wrapper, through which
//! every decoder runs, adds each matrix's low-rank update with their small operations.
//!
//! An operation whose weights have no update goes to the back end as it is, with its fused kernels.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{Read, Write};
use std::ops::Range;

use super::check::Workload;
use super::sampling::{SampleRequest, Sampled};
use super::{
    Attend, Backend, CacheShape, Convolution, DeltaRule, Experts, Fallback, Gating, HeadRows, KeysAndValues, Mlp, Norm,
    Normed, Pairing, Part, Pointwise, Result, Scan, Slide, fused,
};
use crate::weights::{Linear, Matrix};

pub struct Adapted<B> {
    inner: B,
    part: Cell<Part>,
    /// Whether any network on this back end has an adapter. Without one, no step looks through the experts for updates.
    pub has_adapter: bool,
}

impl<B: Backend> Adapted<B> {
    pub fn new(inner: B) -> Self {
        Self { inner, part: Cell::new(Part::Layer(0)), has_adapter: false }
    }

    fn adapts(&self, experts: &Experts) -> bool {
        self.has_adapter && experts.is_adapted()
    }

    /// Runs each expert on the rows that chose it, and returns the weighted sums. The experts take their turns in the
    /// order of their numbers, so a token's sum does not depend on the other tokens.
    fn mix(&self, x: &[f32], routes: &[Vec<(usize, f32)>], experts: &Experts) -> Result<Vec<f32>> {
        let mut members = vec![Vec::new(); experts.mlps.len()];
        for (token, route) in routes.iter().enumerate() {
            route.iter().for_each(|&(expert, weight)| members[expert].push((token, weight)));
        }
        // All experts are started before any result is fetched, so that a GPU is waited for once.
        let (width, mut outputs) = (x.len() / routes.len(), Vec::new());
        for (mlp, members) in experts.mlps.iter().zip(&members).filter(|(_, members)| !members.is_empty()) {
            let rows: Vec<f32> = members.iter().flat_map(|(token, _)| &x[token * width..][..width]).copied().collect();
            outputs.push((members, self.mlp(&self.upload(&rows, width)?, mlp)?));
        }
        let mut sums = vec![0.0; x.len()];
        for (members, rows) in outputs {
            for (&(token, weight), row) in members.iter().zip(self.download(&rows)?.chunks(width)) {
                sums[token * width..].iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        Ok(sums)
    }
}

/// Passes operations that read no matrix on to the back end.
macro_rules! pass_on {
    ($(fn $name:ident(&self $(, $argument:ident: $kind:ty)* $(,)?) $(-> $result:ty)?;)*) => {
        $(fn $name(&self $(, $argument: $kind)*) $(-> $result)? { self.inner.$name($($argument),*) })*
    };
}

impl<B: Backend> Backend for Adapted<B> {
    type Rows = B::Rows;
    type Cache = B::Cache;

    fn enter(&self, part: Part) {
        self.part.set(part);
        self.inner.enter(part);
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<B::Rows> {
        let mut rows = self.inner.embed(table, tokens, scale)?;
        if let Some(update) = &table.low_rank {
            let (low, [_, up]) = (self.upload(&update.look_up(tokens), update.rank())?, update.linears(true));
            self.inner.project_add(&mut rows, &low, &up, scale)?;
        }
        Ok(rows)
    }

    fn project<const N: usize>(&self, x: &B::Rows, linears: [&Linear; N]) -> Result<[B::Rows; N]> {
        let mut outputs = self.inner.project(x, linears)?;
        for (output, linear) in outputs.iter_mut().zip(linears) {
            if let Some([down, up]) = linear.low_rank() {
                let [low] = self.inner.project(x, [&down])?;
                self.inner.project_add(output, &low, &up, 1.0)?;
            }
        }
        Ok(outputs)
    }

    fn project_rounded<const N: usize>(&self, x: &B::Rows, linears: [&Linear; N]) -> Result<[B::Rows; N]> {
        if linears.into_iter().any(Linear::is_adapted) {
            return self.project(x, linears);
        }
        self.inner.project_rounded(x, linears)
    }

    fn project_heads(&self, x: &B::Rows, linears: &[Linear]) -> Result<B::Rows> {
        let mut output = self.inner.project_heads(x, linears)?;
        if let Some([down, up]) = Linear::low_rank_of_heads(linears) {
            let update = self.inner.project_heads(&self.inner.project_heads(x, &down)?, &up)?;
            self.add(&mut output, &update, 1.0)?;
        }
        Ok(output)
    }

    fn mlp(&self, x: &B::Rows, mlp: &Mlp) -> Result<B::Rows> {
        if !mlp.is_adapted() {
            return self.inner.mlp(x, mlp);
        }
        let hidden = fused::gated(self, x, &mlp.gate_up, mlp.gating)?;
        self.project(&hidden, [&mlp.down]).map(|[output]| output)
    }

    /// A back end has no operation that gathers rows, so the host deals them out to the experts.
    fn experts(&self, x: &B::Rows, routed_by: &B::Rows, experts: &Experts) -> Result<B::Rows> {
        if !self.adapts(experts) {
            return self.inner.experts(x, routed_by, experts);
        }
        let [logits] = self.project(routed_by, [&experts.router])?;
        let routes: Vec<_> = self.download(&logits)?.chunks(experts.mlps.len()).map(|it| experts.route(it)).collect();
        let x = self.download(x)?;
        if let Part::Layer(index) = self.part.get() {
            self.inner.enter(Part::Experts(index));
        }
        let sums = self.mix(&x, &routes, experts);
        self.inner.enter(self.part.get());
        self.upload(&sums?, x.len() / routes.len())
    }

    fn norm_project<const N: usize>(&self, x: &Normed<B::Rows>, linears: [&Linear; N]) -> Result<[B::Rows; N]> {
        if linears.into_iter().any(Linear::is_adapted) {
            return fused::norm_project(self, x, linears);
        }
        self.inner.norm_project(x, linears)
    }

    fn project_add(&self, x: &mut B::Rows, y: &B::Rows, linear: &Linear, scale: f32) -> Result<()> {
        if linear.is_adapted() {
            return fused::project_add(self, x, y, linear, scale);
        }
        self.inner.project_add(x, y, linear, scale)
    }

    fn norm_mlp(&self, x: &Normed<B::Rows>, mlp: &Mlp) -> Result<B::Rows> {
        if mlp.is_adapted() { fused::norm_mlp(self, x, mlp) } else { self.inner.norm_mlp(x, mlp) }
    }

    fn norm_mlp_add(&self, x: &mut B::Rows, norm: &Norm, mlp: &Mlp, scale: f32) -> Result<()> {
        if mlp.is_adapted() {
            return fused::norm_mlp_add(self, x, norm, mlp, scale);
        }
        self.inner.norm_mlp_add(x, norm, mlp, scale)
    }

    fn norm_experts(
        &self,
        x: &Normed<B::Rows>,
        routed_by: &Normed<B::Rows>,
        experts: &Experts,
        shared: Option<B::Rows>,
    ) -> Result<B::Rows> {
        if self.adapts(experts) {
            return fused::norm_experts(self, x, routed_by, experts, shared);
        }
        self.inner.norm_experts(x, routed_by, experts, shared)
    }

    fn norm_experts_add(&self, x: &mut B::Rows, norm: &Norm, experts: &Experts, scale: f32) -> Result<()> {
        if self.adapts(experts) {
            return fused::norm_experts_add(self, x, norm, experts, scale);
        }
        self.inner.norm_experts_add(x, norm, experts, scale)
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        B::cache_bytes(shape, positions)
    }

    pass_on! {
        fn begin_step(&self, rows: usize) -> Result<()>;
        fn add_weights(&self, workload: &Workload) -> Result<Vec<Fallback>>;
        fn upload(&self, values: &[f32], width: usize) -> Result<B::Rows>;
        fn download(&self, x: &B::Rows) -> Result<Vec<f32>>;
        fn tokens(&self, x: &B::Rows, range: Range<usize>) -> Result<B::Rows>;
        fn columns(&self, x: &B::Rows, heads: usize, range: Range<usize>) -> Result<B::Rows>;
        fn join(&self, a: &B::Rows, b: &B::Rows, heads: usize) -> Result<B::Rows>;
        fn angles(&self, frequencies: &[f32], magnitude: f32, positions: Range<usize>) -> Result<B::Rows>;
        fn add(&self, x: &mut B::Rows, y: &B::Rows, scale: f32) -> Result<()>;
        fn map(&self, x: &mut B::Rows, function: Pointwise) -> Result<()>;
        fn gate(&self, gate: B::Rows, up: &B::Rows, gating: Gating) -> Result<B::Rows>;
        fn norm(&self, x: &B::Rows, norm: &Norm) -> Result<B::Rows>;
        fn group_norm(&self, x: &B::Rows, norm: &Norm, groups: usize) -> Result<B::Rows>;
        fn convolve(&self, x: &B::Rows, how: &Convolution, earlier: &mut B::Rows) -> Result<B::Rows>;
        fn scan(&self, xbc: &B::Rows, dt: &B::Rows, scan: &Scan, memory: &mut B::Rows) -> Result<B::Rows>;
        fn delta(&self, qkv: &B::Rows, a_and_b: [&B::Rows; 2], rule: &DeltaRule, memory: &mut B::Rows)
            -> Result<B::Rows>;
        fn rotate(&self, x: &mut B::Rows, heads: usize, angles: &B::Rows, pairing: Pairing) -> Result<()>;
        fn attend(&self, queries: &B::Rows, cache: &B::Cache, how: &Attend) -> Result<B::Rows>;
        fn index(&self, queries: &B::Rows, weights: &B::Rows, cache: &B::Cache, position: usize) -> Result<Vec<f32>>;
        fn norm_add(&self, x: &mut B::Rows, y: &B::Rows, norm: &Norm, scale: f32) -> Result<()>;
        fn rotate_store(&self, cache: &mut B::Cache, position: usize, new: KeysAndValues<B::Rows>) -> Result<()>;
        fn rotate_store_attend(
            &self,
            queries: HeadRows<B::Rows>,
            new: Option<KeysAndValues<B::Rows>>,
            cache: &mut B::Cache,
            how: &Attend,
        ) -> Result<B::Rows>;
        fn sample(&self, logits: &B::Rows, row: usize, request: &SampleRequest) -> Result<Option<Sampled>>;
        fn new_fallbacks(&self) -> Vec<Fallback>;
        fn cache(&self, shape: CacheShape, positions: usize) -> Result<B::Cache>;
        fn sliding_cache(&self, shape: CacheShape, positions: usize, span: usize) -> Result<B::Cache>;
        fn slide(&self, cache: &mut B::Cache, step: &Slide) -> Result<()>;
        fn store(&self, cache: &mut B::Cache, position: usize, keys: &B::Rows, values: Option<&B::Rows>) -> Result<()>;
        fn release(&self, cache: &mut B::Cache, positions: Range<usize>);
        fn export(&self, cache: &B::Cache, positions: Range<usize>, out: &mut dyn Write) -> Result<()>;
        fn import(&self, cache: &mut B::Cache, positions: Range<usize>, input: &mut dyn Read) -> Result<()>;
    }
}

impl Mlp {
    fn is_adapted(&self) -> bool {
        self.linears().any(Linear::is_adapted)
    }
}

impl Experts {
    fn is_adapted(&self) -> bool {
        self.router.is_adapted() || self.mlps.iter().any(Mlp::is_adapted)
    }
}

impl Workload<'_> {
    /// Calls `prepare` with this workload and the products that [`Adapted`] adds to it, so that a GPU holds the updates
    /// and has checked the kernels that they take. The updates must have been read.
    pub fn with_updates<T>(self, embedding: &Matrix, prepare: impl FnOnce(&Workload) -> T) -> T {
        let of_embedding = embedding.low_rank.iter().map(|update| update.linears(true)).map(|[_, up]| up);
        // A head's projection is listed twice, and runs only together with the other heads.
        let by_head: HashSet<_> = self.heads.iter().copied().flatten().map(std::ptr::from_ref).collect();
        let alone = self.linears.iter().filter(|&&linear| !by_head.contains(&std::ptr::from_ref(linear)));
        let alone: Vec<Linear> = alone.filter_map(|linear| linear.low_rank()).flatten().chain(of_embedding).collect();
        let heads: Vec<Vec<Linear>> =
            self.heads.iter().filter_map(|it| Linear::low_rank_of_heads(it)).flatten().collect();

        let mut workload: Workload = self;
        workload.linears.extend(alone.iter().chain(heads.iter().flatten()));
        workload.projections.extend(alone.iter().map(|linear| vec![linear]));
        workload.heads.extend(heads.iter().map(Vec::as_slice));
        let mut mlps: Vec<&Mlp> = workload.dense.iter().copied().filter(|mlp| mlp.is_adapted()).collect();
        for experts in workload.experts.iter().filter(|experts| experts.is_adapted()) {
            workload.projections.push(vec![&experts.router]);
            workload.dense.extend(experts.mlps.iter().filter(|mlp| !mlp.is_adapted()));
            mlps.extend(experts.mlps.iter().filter(|mlp| mlp.is_adapted()));
        }
        for mlp in mlps {
            workload.projections.extend([mlp.gate_up.linears().iter().collect(), vec![&mlp.down]]);
        }
        prepare(&workload)
    }
}
