//! Attention is checked at the model's own head widths, on which its programs depend, but with few heads.

use std::ops::Range;

use crate::backend::check::{Heads, Random, TOLERANCE, Workload};
use crate::backend::cuda::check::Checker;
use crate::backend::cuda::probes::probe;
use crate::backend::shaders::filled_cache;
use crate::backend::{Attend, Backend, CacheShape, HeadRows, KeysAndValues, Norm, Pairing, Result, Rope, Selection};
use crate::weights::Vector;

/// A probe's depth, which is more than the longest ring of tiles holds.
const DEPTH: usize = 396;

/// One step of a layer: it writes its keys and values, and attends.
#[derive(Clone, Debug)]
pub struct Step {
    pub positions: Range<usize>,
    pub block: usize,
    /// Whether each query sees the whole step.
    pub two_way: bool,
    pub window: Option<usize>,
    /// How many positions each query picks.
    pub picks: Option<usize>,
    /// False for a step that only reads the cache, as a layer does that shares an earlier layer's.
    pub stores: bool,
    pub normed: bool,
    /// RoPE's pairing, and its number of pairs.
    pub rope: Option<(Pairing, usize)>,
    /// The number of parts to split the positions into. With `None`, the back end decides.
    pub parts: Option<usize>,
}

impl Step {
    pub fn at(positions: Range<usize>) -> Self {
        Self {
            positions,
            block: 1,
            two_way: false,
            window: None,
            picks: None,
            stores: true,
            normed: false,
            rope: None,
            parts: None,
        }
    }
}

/// A layer whose inputs are cut from one run of random numbers.
pub struct Layer {
    pub shape: CacheShape,
    pub heads: usize,
    pub scale: f32,
    soft_cap: Option<f32>,
    numbers: Vec<f32>,
    sinks: Option<Vector>,
    /// The norms of the queries, the keys and the values.
    norms: [Norm; 3],
}

impl Layer {
    pub fn new(random: &mut Random, Heads { queries: heads, cache: shape, sinks, soft_cap }: Heads) -> Result<Self> {
        let mut norm = |width| random.vector(width).map(|weights| Norm { weights, epsilon: 0.01, bias: None });
        let norms = [norm(shape.key_width)?, norm(shape.key_width)?, norm(shape.value_width())?];
        let sinks = sinks.then(|| random.vector(heads)).transpose()?.map(|it| it.map(|_, sink| 4.0 + 3.0 * sink));
        // The count is a prime, so that no two heads get the same numbers.
        let numbers = random.values(10_007);
        Ok(Self {
            shape,
            heads,
            scale: 6.0 / (shape.key_width as f32).sqrt(),
            soft_cap: soft_cap.then_some(2.0),
            numbers,
            sinks,
            norms,
        })
    }

    fn numbers(&self, skipped: usize, count: usize) -> Vec<f32> {
        self.numbers.iter().copied().cycle().skip(skipped % self.numbers.len()).take(count).collect()
    }

    /// Uploads `width` values for each of the step's positions.
    fn rows<B: Backend>(&self, backend: &B, step: &Step, skip: usize, width: usize) -> Result<B::Rows> {
        backend.upload(&self.numbers(skip + step.positions.start * width, step.positions.len() * width), width)
    }

    /// The step's RoPE angles, if it has any.
    fn angles<B: Backend>(&self, backend: &B, step: &Step) -> Result<Option<B::Rows>> {
        let pairs = step.rope.map_or(0, |(_, pairs)| pairs);
        (pairs > 0).then(|| self.rows(backend, step, 77, 2 * pairs)).transpose()
    }

    /// The queries, the keys or the values, for a `which` of 0, 1 or 2.
    fn input<'a, B: Backend>(
        &'a self,
        backend: &B,
        step: &Step,
        which: usize,
        angles: Option<&'a B::Rows>,
    ) -> Result<HeadRows<'a, B::Rows>> {
        let heads = if which == 0 { self.heads } else { self.shape.heads };
        let norm = &self.norms[which];
        Ok(HeadRows {
            rows: self.rows(backend, step, 3001 * which, heads * norm.weights.values().len())?,
            norm: step.normed.then_some(norm),
            rope: angles.zip(step.rope).map(|(angles, (pairing, _))| Rope { heads, angles, pairing }),
        })
    }

    fn entries<'a, B: Backend>(
        &'a self,
        backend: &B,
        step: &Step,
        angles: Option<&'a B::Rows>,
    ) -> Result<KeysAndValues<'a, B::Rows>> {
        let values = (self.shape.stored_value_width() > 0).then(|| self.input(backend, step, 2, None)).transpose()?;
        Ok(KeysAndValues { keys: self.input(backend, step, 1, angles)?, values })
    }

    pub fn store<B: Backend>(&self, backend: &B, cache: &mut B::Cache, step: &Step) -> Result<()> {
        let angles = self.angles(backend, step)?;
        backend.rotate_store(cache, step.positions.start, self.entries(backend, step, angles.as_ref())?)
    }

    pub fn attend<B: Backend>(&self, backend: &B, cache: &mut B::Cache, step: &Step) -> Result<B::Rows> {
        let Step { ref positions, block, window, picks, .. } = *step;
        let scores = self.numbers(0, 2 * positions.end);
        let selection = picks.map(|picks| Selection::best(positions.clone().map(|it| &scores[it..=2 * it]), picks));
        let (position, sinks, selection) = (positions.start, self.sinks.as_ref(), selection.as_ref());
        let two_way_end = if step.two_way { positions.end } else { 0 };
        let how = Attend {
            position,
            block,
            two_way_end,
            scale: self.scale,
            soft_cap: self.soft_cap,
            window,
            sinks,
            selection,
        };
        let angles = self.angles(backend, step)?;
        let new = step.stores.then(|| self.entries(backend, step, angles.as_ref())).transpose()?;
        backend.rotate_store_attend(self.input(backend, step, 0, angles.as_ref())?, new, cache, &how)
    }

    /// Runs the steps, of which the first only fills the cache. If all of them have a window, the cache is the smallest
    /// ring that holds each. `split` is told each later step's number of parts.
    pub fn run<B: Backend>(&self, backend: &B, steps: &[Step], split: impl Fn(Option<usize>)) -> Result<Vec<f32>> {
        let length = steps.iter().map(|step| step.positions.end).max().unwrap_or(0);
        let span = |step: &Step| step.window.map_or(length + 3, |window| window.saturating_add(step.positions.len()));
        let span = steps.iter().map(span).max().unwrap_or(0);
        let (mut cache, mut outputs) = (backend.sliding_cache(self.shape, length + 3, span)?, Vec::new());
        self.store(backend, &mut cache, &steps[0])?;
        for step in &steps[1..] {
            split(step.parts);
            let output = self.attend(backend, &mut cache, step);
            split(None);
            outputs.extend(backend.download(&output?)?);
        }
        Ok(outputs)
    }
}

pub fn run(checker: &Checker, random: &mut Random, workload: &Workload) -> Result<()> {
    for (place, heads) in workload.attention.iter().enumerate() {
        if !workload.attention[..place].contains(heads) {
            attention(checker, random, *heads)?;
        }
    }
    workload.indexers.first().map_or(Ok(()), |&shape| indexer(checker, random, shape))
}

fn attention(checker: &Checker, random: &mut Random, real: Heads) -> Result<()> {
    let (shape, group) =
        (CacheShape { heads: real.cache.heads.min(2), ..real.cache }, (real.queries / real.cache.heads).min(8));
    let layer = Layer::new(random, Heads { queries: shape.heads * group, cache: shape, ..real })?;
    let halves = Step { normed: true, rope: Some((Pairing::Halves, shape.key_width / 8 * 4)), ..Step::at(0..DEPTH) };
    let adjacent = Step { rope: Some((Pairing::Adjacent, shape.key_width / 16 * 4)), ..Step::at(0..0) };
    // The positions of a step with at least `rows` query rows.
    let after = |start: usize, rows: usize| start..start + rows.div_ceil(group).next_multiple_of(2);
    let steps = [
        halves.clone(),
        Step { positions: DEPTH..DEPTH + 1, parts: Some(1), ..halves.clone() },
        Step { positions: DEPTH + 1..DEPTH + 2, parts: Some(3), ..adjacent.clone() },
        Step { positions: DEPTH + 2..DEPTH + 4, window: Some(90), picks: Some(200), parts: Some(2), ..halves.clone() },
        Step { positions: after(DEPTH + 4, 34), window: Some(150), block: 2, parts: Some(1), ..adjacent },
        Step { positions: after(DEPTH + 4, 40), window: Some(9), two_way: true, ..halves.clone() },
        Step { positions: after(2, 130), window: Some(40), parts: Some(2), ..halves.clone() },
    ];
    // A ring of 64 slots. A long step and then a short one write across its end, and a token reads across it.
    let sliding = |positions| Step { positions, window: Some(6), parts: Some(1), ..halves.clone() };
    let in_a_ring = [0..58, 58..62, after(62, 34), 63..65, 65..66].map(sliding);
    let parts = &checker.backend.attention.forced_parts;
    probe!(checker, format!("attention with {shape:?}"), TOLERANCE, |backend| {
        let run = |steps| layer.run(backend, steps, |it| parts.set(it));
        Ok([run(&steps)?, run(&in_a_ring)?].concat())
    })
}

/// Probes the store of an indexer's keys, which uses the same kernel as any other store.
fn indexer(checker: &Checker, random: &mut Random, shape: CacheShape) -> Result<()> {
    let (length, width) = (9, shape.key_width);
    let (numbers, query) = (random.values(2 + length * width), random.values(width));
    probe!(checker, "the indexer's keys", TOLERANCE, |backend| {
        let (query, weight) = (backend.upload(&query, width)?, backend.upload(&[1.0], 1)?);
        backend.index(&query, &weight, &filled_cache(backend, shape, length, None, &numbers)?, length - 1)
    })
}
