//! One view's pass through a tower, in the operations of a [`Backend`].

use std::cell::RefCell;

use super::order::{self, Chunk, Place};
use super::positions;
use super::weights::{Attention, FeedForward, Mlp, Projection, Reach, Step, TowerWeights};
use crate::backend::{Attend, Backend, Error, Gating, HeadRows, KeysAndValues, Norm, Pairing, Part, Pointwise, Result};
use crate::family::vision::{RopeAxes, VisionSpec};
use crate::weights::Vector;

/// A view whose size the tower takes, and the tower.
pub struct Work<'a> {
    pub spec: &'a VisionSpec,
    pub weights: &'a TowerWeights,
    pub pixels: &'a [f32],
    pub width: usize,
    pub height: usize,
    /// The most patches in a chunk.
    pub chunk: usize,
    pub cancelled: &'a dyn Fn() -> bool,
    /// If this is given, the pass starts where it says, and brings it up to date after each block.
    pub reached: Option<&'a RefCell<Reached>>,
}

/// How far a view has come, so that a cancelled pass can go on later.
#[derive(Clone, Default)]
pub struct Reached {
    blocks: usize,
    /// Each chunk's residual after those blocks, with its number of rows.
    residuals: Vec<(Vec<f32>, usize)>,
    /// The deepstack rows that they gave.
    outputs: Vec<Vec<f32>>,
}

/// Returns the deepstack rows, and last the rows for the decoder's input. `progress` is told how many blocks are done.
pub fn run<B: Backend>(backend: &B, work: &Work, progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<f32>>> {
    let Work { spec, weights, .. } = work;
    let (pass, cells) = (Pass { backend, work }, spec.grid(work.width, work.height));
    let chunks = order::chunks(spec, cells, work.chunk);
    // A split back end has the first layer on its GPU, and a tower runs on one only if it is all there.
    backend.enter(Part::Layer(0));
    backend.begin_step(chunks[0].patches.len())?;
    let mut states = chunks.iter().map(|chunk| pass.embed(chunk)).collect::<Result<Vec<_>>>()?;

    let Reached { blocks: first, residuals, mut outputs } =
        work.reached.map(|it| it.borrow().clone()).unwrap_or_default();
    for (state, (values, count)) in states.iter_mut().zip(residuals) {
        state.x = pass.upload(&values, count)?;
    }

    let project = |states: &[State<B>], steps: &[Step]| -> Result<Vec<f32>> {
        let mut rows = Vec::new();
        for State { x, chunk, .. } in states {
            pass.unless_cancelled()?;
            rows.extend(backend.download(&pass.steps(pass.copy(x)?, steps, chunk)?.rows)?);
        }
        Ok(order::in_reading_order(spec, &chunks, cells.1, &rows))
    };
    if !weights.blocks.is_empty() {
        let mut cache = backend.cache(spec.cache_shape(), chunks.iter().map(|chunk| chunk.patches.len()).sum())?;
        for (done, block) in weights.blocks.iter().enumerate().skip(first) {
            progress(done);
            pass.attention(&mut states, &block.attention, &mut cache)?;
            for state in &mut states {
                pass.feed_forward(state, &block.feed_forward)?;
            }
            if let Some(steps) = &block.deepstack {
                outputs.push(project(&states, steps)?);
            }
            if let Some(reached) = work.reached {
                let residuals = states.iter().map(|State { x, .. }| Ok((backend.download(&x.rows)?, x.count)));
                let residuals = residuals.collect::<Result<_>>()?;
                reached.replace(Reached { blocks: done + 1, residuals, outputs: outputs.clone() });
            }
        }
    }
    outputs.push(project(&states, &weights.projector)?);
    Ok(outputs)
}

/// Rows on a back end, which does not tell how many they are.
struct Counted<B: Backend> {
    rows: B::Rows,
    count: usize,
}

/// One chunk on its way through the blocks.
struct State<'a, B: Backend> {
    chunk: &'a Chunk,
    /// The residual.
    x: Counted<B>,
    /// The tables of [`positions::angles`]. There are none without RoPE.
    angles: Vec<B::Rows>,
}

struct Pass<'a, B> {
    backend: &'a B,
    work: &'a Work<'a>,
}

impl<B: Backend> Pass<'_, B> {
    fn unless_cancelled(&self) -> Result<()> {
        if (self.work.cancelled)() { Err(Error::Cancelled) } else { Ok(()) }
    }

    fn upload(&self, values: &[f32], count: usize) -> Result<Counted<B>> {
        Ok(Counted { rows: self.backend.upload(values, values.len() / count)?, count })
    }

    fn copy(&self, x: &Counted<B>) -> Result<Counted<B>> {
        Ok(Counted { rows: self.backend.tokens(&x.rows, 0..x.count)?, count: x.count })
    }

    fn embed<'c>(&self, chunk: &'c Chunk) -> Result<State<'c, B>> {
        self.unless_cancelled()?;
        let (Work { spec, weights, pixels, width, .. }, count) = (self.work, chunk.patches.len());
        let pixels = self.upload(&chunk.pixels(pixels, *width, spec.patch, weights.pixels), count)?;
        let tables = spec.blocks.rope.map(|rope| positions::angles(rope, spec.blocks.head_width, &chunk.patches));
        let angles = tables.iter().flatten().map(|table| Ok(self.upload(table, count)?.rows)).collect::<Result<_>>()?;
        Ok(State { chunk, x: self.steps(pixels, &weights.stem, chunk)?, angles })
    }

    /// The steps that change the number of rows run on the host. A view takes only a few of them.
    fn steps(&self, mut x: Counted<B>, steps: &[Step], chunk: &Chunk) -> Result<Counted<B>> {
        let (backend, Work { spec, width, height, .. }) = (self.backend, self.work);
        for step in steps {
            match step {
                Step::Norm(norm) => x.rows = backend.norm(&x.rows, norm)?,
                Step::Project(projection) => [x.rows] = self.project(&x, [projection])?,
                Step::Map(function) => backend.map(&mut x.rows, *function)?,
                Step::AddPositions(table) => {
                    let grid: Place = (height / spec.patch, width / spec.patch);
                    let embeddings =
                        table.embeddings(spec.table.expect("the table is the spec's"), grid, &chunk.patches);
                    backend.add(&mut x.rows, &self.upload(&embeddings, x.count)?.rows, 1.0)?;
                }
                Step::Join(run) => x = self.upload(&backend.download(&x.rows)?, x.count / run)?,
                Step::Mean(run) => x = self.mean(&x, *run)?,
                Step::Standardize { shift, scale } => {
                    let mut values = backend.download(&x.rows)?;
                    let operands = shift.values().iter().zip(scale.values()).cycle();
                    values.iter_mut().zip(operands).for_each(|(it, (shift, scale))| *it = (*it - shift) * scale);
                    x = self.upload(&values, x.count)?;
                }
            }
        }
        Ok(x)
    }

    fn mean(&self, x: &Counted<B>, run: usize) -> Result<Counted<B>> {
        let values = self.backend.download(&x.rows)?;
        let (width, mut means) = (values.len() / x.count, vec![0.0; values.len() / run]);
        for (index, row) in values.chunks(width).enumerate() {
            means[index / run * width..].iter_mut().zip(row).for_each(|(mean, value)| *mean += value / run as f32);
        }
        self.upload(&means, x.count / run)
    }

    fn project<const N: usize>(&self, x: &Counted<B>, projections: [&Projection; N]) -> Result<[B::Rows; N]> {
        if projections.iter().all(|it| it.clamps.is_none()) {
            return self.backend.project_rounded(&x.rows, projections.map(|it| &it.linear));
        }
        let outputs = projections.iter().map(|it| self.project_clamped(self.copy(x)?.rows, it));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?.into_iter();
        Ok(std::array::from_fn(|_| outputs.next().expect("there is one for each projection")))
    }

    fn project_clamped(&self, mut x: B::Rows, Projection { linear, clamps }: &Projection) -> Result<B::Rows> {
        let clamp = |x: &mut B::Rows, side: usize| {
            let Some(bounds) = clamps else { return Ok(()) };
            let [least, most] = bounds[side].each_ref().map(|bound: &Vector| bound.values()[0]);
            self.backend.map(x, Pointwise::Clamp { least, most })
        };
        clamp(&mut x, 0)?;
        let [mut y] = self.backend.project_rounded(&x, [linear])?;
        clamp(&mut y, 1)?;
        Ok(y)
    }

    /// `x += norm(projection(y))`, which ends each of a block's two branches.
    fn add_branch(&self, x: &mut B::Rows, y: B::Rows, projection: &Projection, norm: Option<&Norm>) -> Result<()> {
        let branch = self.project_clamped(y, projection)?;
        match norm {
            Some(norm) => self.backend.norm_add(x, &branch, norm, 1.0),
            None => self.backend.add(x, &branch, 1.0),
        }
    }

    fn normed(&self, x: &Counted<B>, norm: &Norm) -> Result<Counted<B>> {
        Ok(Counted { rows: self.backend.norm(&x.rows, norm)?, count: x.count })
    }

    fn attention(&self, states: &mut [State<B>], attention: &Attention, cache: &mut B::Cache) -> Result<()> {
        let how = |position, block, window| Attend {
            position,
            block,
            two_way_end: 0,
            scale: self.work.spec.blocks.scale,
            soft_cap: None,
            window,
            sinks: None,
            selection: None,
        };
        let finish = |state: &mut State<B>, queries: B::Rows, cache: &B::Cache, how: Attend| {
            self.unless_cancelled()?;
            let mixed = self.backend.attend(&queries, cache, &how)?;
            self.add_branch(&mut state.x.rows, mixed, &attention.output, attention.post_norm.as_ref())
        };
        let (mut stored, mut waiting) = (0, Vec::new());
        for state in states.iter_mut() {
            let queries = self.store(state, attention, cache, stored)?;
            let run = match attention.reach {
                Reach::Window => state.chunk.window,
                Reach::Run(run) => run,
                Reach::View => {
                    stored += state.x.count;
                    waiting.push(queries);
                    continue;
                }
            };
            finish(state, queries, cache, how(0, run, Some(run)))?;
        }
        // Every query sees the same positions, so each chunk can stand at the end of the one block that they make.
        for (state, queries) in states.iter_mut().zip(waiting) {
            let how = how(stored - state.x.count, stored, None);
            finish(state, queries, cache, how)?;
        }
        Ok(())
    }

    /// Stores a chunk's keys and values from `position` on, and returns its queries.
    fn store(&self, state: &State<B>, attention: &Attention, cache: &mut B::Cache, position: usize) -> Result<B::Rows> {
        self.unless_cancelled()?;
        let blocks = &self.work.spec.blocks;
        let mut inputs = self.project(&self.normed(&state.x, &attention.norm)?, attention.inputs.each_ref())?;
        for (rows, norm) in inputs.iter_mut().zip(attention.head_norms.iter().flatten()) {
            *rows = self.backend.norm(rows, norm)?;
        }
        let [queries, keys, values] = inputs;
        let keys = HeadRows::new(self.rotate(keys, blocks.key_heads, &state.angles)?);
        self.backend.rotate_store(cache, position, KeysAndValues { keys, values: Some(HeadRows::new(values)) })?;
        self.rotate(queries, blocks.heads, &state.angles)
    }

    fn rotate(&self, mut x: B::Rows, heads: usize, angles: &[B::Rows]) -> Result<B::Rows> {
        let (backend, blocks) = (self.backend, &self.work.spec.blocks);
        match blocks.rope.map(|rope| rope.axes) {
            None => {}
            Some(RopeAxes::RowThenColumn) => backend.rotate(&mut x, heads, &angles[0], Pairing::Halves)?,
            Some(RopeAxes::Alternating) => backend.rotate(&mut x, heads, &angles[0], Pairing::Adjacent)?,
            Some(RopeAxes::HalfEach) => {
                let half = |side: usize| -> Result<B::Rows> {
                    let width = blocks.head_width / 2;
                    let mut half = backend.columns(&x, heads, side * width..(side + 1) * width)?;
                    backend.rotate(&mut half, heads, &angles[side], Pairing::Halves)?;
                    Ok(half)
                };
                return backend.join(&half(0)?, &half(1)?, heads);
            }
        }
        Ok(x)
    }

    fn feed_forward(&self, State { x, chunk, .. }: &mut State<B>, feed_forward: &FeedForward) -> Result<()> {
        self.unless_cancelled()?;
        match feed_forward {
            FeedForward::Mlp(mlp) => {
                let hidden = self.activated(&self.normed(x, &mlp.norm)?, mlp)?;
                self.add_branch(&mut x.rows, hidden, &mlp.down, mlp.post_norm.as_ref())
            }
            FeedForward::Merge { count, steps } => {
                let mean = self.mean(x, *count)?;
                let merged = self.steps(std::mem::replace(x, mean), steps, chunk)?;
                self.backend.add(&mut x.rows, &merged.rows, 1.0)
            }
        }
    }

    /// The input of an MLP's last projection.
    fn activated(&self, x: &Counted<B>, mlp: &Mlp) -> Result<B::Rows> {
        let activation = self.work.spec.blocks.activation;
        let Some(gate) = &mlp.gate else {
            let [mut up] = self.project(x, [&mlp.up])?;
            self.backend.map(&mut up, activation)?;
            return Ok(up);
        };
        let [mut gate, up] = self.project(x, [gate, &mlp.up])?;
        self.backend.map(&mut gate, activation)?;
        self.backend.gate(gate, &up, Gating::Product)
    }
}
