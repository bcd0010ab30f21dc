//! Checks CUDA graphs and programmatic dependent launch, which must change no result.

use std::cell::Cell;

use fastrand::Rng;

use super::check::Checker;
use super::probes::Samples;
use super::{Cache, Cuda, Rows, Stream};
use crate::backend::check::{Checked, Heads, Probe, ROUNDED_TOLERANCE, Random, Workload, require_close};
use crate::backend::shaders::filled_cache;
use crate::backend::{
    Attend, Backend, DeltaRule, Error, HeadRows, KeysAndValues, Norm, Normed, Pairing, Pointwise, Result, Rope,
};
use crate::weights::{Linear, Vector};

/// The name of CUDA graphs, in diagnostics and in `SCONCE_CUDA_WITHOUT`.
pub const GRAPHS: &str = "graphs";
/// The name of programmatic dependent launch, in diagnostics and in `SCONCE_CUDA_WITHOUT`.
const DEPENDENT_LAUNCH: &str = "overlap";
/// A queue is captured as a graph when it first repeats, so the third token replays one.
const TOKENS: usize = 3;
/// The positions that the layer's cache holds at first. They are enough for attention to be split in two.
const DEPTH: usize = 70;

/// A way of launching that can be turned off.
#[derive(Clone, Copy)]
struct Mode<'a> {
    name: &'static str,
    switch: &'a Cell<bool>,
}

/// The modes that the device has, and that neither the user nor an earlier check has turned off.
fn modes(cuda: &Cuda) -> Vec<Mode<'_>> {
    let Stream { uses_graphs, dependent_launch, device, .. } = cuda.stream();
    let mut modes = vec![Mode { name: GRAPHS, switch: uses_graphs }];
    modes.extend(device.has_dependent_launch().then_some(Mode { name: DEPENDENT_LAUNCH, switch: dependent_launch }));
    modes.retain(|mode| !cuda.verified.borrow().is_disabled(mode.name));
    modes
}

/// Turns on the `chosen` modes, and the others off.
fn use_only(cuda: &Cuda, chosen: &[Mode]) {
    cuda.stream().uses_graphs.set(false);
    cuda.stream().dependent_launch.set(false);
    chosen.iter().for_each(|mode| mode.switch.set(true));
}

/// Turns a mode off for good, so that the check of a later head or tower does not bring it back.
fn give_up(cuda: &Cuda, mode: Mode, reason: String) {
    mode.switch.set(false);
    let mut verified = cuda.verified.borrow_mut();
    verified.disable(mode.name);
    verified.report(mode.name, || reason, false);
}

/// Runs the `checks`. If they fail, the modes are as they were before, since the back end outlives the failed check of
/// a head or a tower.
pub fn restoring_modes(cuda: &Cuda, checks: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut in_use = modes(cuda);
    in_use.retain(|mode| mode.switch.get());
    checks().inspect_err(|_| {
        in_use.retain(|mode| !cuda.verified.borrow().is_disabled(mode.name));
        use_only(cuda, &in_use);
    })
}

/// Runs a probe with the modes that are on, and judges its result. The outer error ends the check, and the inner one
/// is the modes' fault.
fn verdict(checker: &Checker, probe: Probe, judge: impl Fn(&[f32]) -> Result<()>) -> Result<Result<()>> {
    let cuda = checker.backend;
    // A capture that failed earlier says nothing about these modes.
    cuda.report_capture_failure();
    let found = checker.run(probe);
    let captured = cuda.stream().capture_failure().map_or(Ok(()), |error| Err(Error::Failed(error)));
    match found {
        Err(error) if error.is_out_of_memory() || !cuda.is_usable() => Err(error),
        found => Ok(found.and_then(|found| judge(&found)).and(captured)),
    }
}

/// Turns on each mode, unless a chain of portable shaders then goes wrong. This comes before the fast kernels' probes,
/// which would otherwise take the blame.
pub fn check_with_shaders(checker: &Checker) -> Result<()> {
    let cuda = checker.backend;
    use_only(cuda, &[]);
    let expected = chain(cuda)?;
    for mode in modes(cuda) {
        mode.switch.set(true);
        let judge = |found: &[f32]| require_close(found, &expected, ROUNDED_TOLERANCE);
        if let Err(error) = verdict(checker, &|| chain(cuda), judge)? {
            give_up(cuda, mode, format!("in a chain of launches, {error}"));
        }
    }
    Ok(())
}

/// A chain in which each launch needs the last one's results. It runs twice, so that the queue becomes a graph.
fn chain(cuda: &Cuda) -> Result<Vec<f32>> {
    let (portable, random) = (&cuda.portable, &mut Random(Rng::with_seed(4)));
    let (mut x, mut found) = (portable.upload(&random.values(64 * 300), 300)?, Vec::new());
    let norm = Norm { weights: random.vector(300)?.map(|_, it| 1.0 + it / 4.0), epsilon: 0.01, bias: None };
    for _ in 0..2 {
        for _ in 0..4 {
            let normed = portable.norm(&x, &norm)?;
            portable.add(&mut x, &normed, 0.5)?;
            portable.map(&mut x, Pointwise::Scale(-0.8))?;
        }
        found.extend(portable.download(&x)?);
    }
    Ok(found)
}

/// Decodes a few tokens through a layer of the model's own fast kernels, with the modes off and then on. Any bit that
/// differs shows a race or a lost launch, and the mode that causes it is turned off.
pub fn check_with_layer(checker: &Checker, workload: &Workload, samples: &Samples) -> Result<()> {
    let (cuda, mut modes) = (checker.backend, modes(checker.backend));
    if modes.is_empty() {
        return Ok(());
    }
    let layer = Layer::new(workload, samples);
    use_only(cuda, &[]);
    let expected = checker.run(&|| layer.decode(cuda))?;
    let verdict = |chosen: &[Mode]| {
        use_only(cuda, chosen);
        verdict(checker, &|| layer.decode(cuda), |found| require_same_bits(found, &expected))
    };
    while let Some(last) = modes.len().checked_sub(1) {
        let Err(error) = verdict(&modes)? else { break };
        // Graphs are at fault if they fail alone. Otherwise they stay, and programmatic dependent launch goes.
        let culprit = if last > 0 && verdict(&modes[..1])?.is_err() { 0 } else { last };
        give_up(cuda, modes.remove(culprit), format!("in a layer of the model, {error}"));
    }
    use_only(cuda, &modes);
    Ok(())
}

fn require_same_bits(found: &[f32], expected: &[f32]) -> Result<()> {
    let differ = |(a, b): (&f32, &f32)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
    let Some(place) = found.iter().zip(expected).position(differ) else { return Ok(()) };
    let (count, found, expected) = (found.len(), found[place], expected[place]);
    Err(Error::failed(format!("value {place} of {count} is {found}, and plain launches give {expected}")))
}

/// One piece of work of each kind that the model has, in the order of a layer.
struct Layer<'a> {
    samples: &'a Samples<'a>,
    attention: Option<Heads>,
    rule: Option<&'a DeltaRule>,
}

/// The rows of one token. Each operation reads the latest rows of its width, as it would in the real layer.
struct Activations<'a> {
    cuda: &'a Cuda,
    random: Random,
    rows: Vec<Rows>,
    /// A norm for each width. They outlast the token, because a graph repeats only with the same buffers.
    norms: &'a mut Vec<Norm>,
}

impl Activations<'_> {
    fn latest(&mut self, width: usize) -> Result<Rows> {
        if let Some(rows) = self.rows.iter().rfind(|rows| rows.width == width) {
            return Ok(rows.clone());
        }
        // The copy lets the input buffer be reused by the next token.
        let rows = self.cuda.tokens(&self.cuda.upload(&self.random.values(width), width)?, 0..1)?;
        self.rows.push(rows.clone());
        Ok(rows)
    }

    fn norm(&mut self, width: usize) -> Norm {
        if let Some(norm) = self.norms.iter().find(|norm| norm.weights.values().len() == width) {
            return norm.clone();
        }
        self.norms.push(Norm { weights: Vector::ones(width), epsilon: 0.01, bias: None });
        self.norms[self.norms.len() - 1].clone()
    }

    fn project(&mut self, linears: &[Linear]) -> Result<()> {
        let (x, norm) = (self.latest(linears[0].inputs())?, self.norm(linears[0].inputs()));
        let input = self.cuda.normed_input(&Normed::new(&x, &norm))?;
        self.rows.extend(self.cuda.project_all(&input, &linears.iter().collect::<Vec<_>>())?);
        Ok(())
    }

    fn attend(&mut self, heads: Heads, cache: &mut Cache, position: usize) -> Result<()> {
        let (cuda, shape) = (self.cuda, heads.cache);
        let angles = cuda.angles(&[1.0, 0.3, 0.1, 0.03][..4.min(shape.key_width / 2)], 1.0, position..position + 1)?;
        let mut rotated = |heads: usize| -> Result<_> {
            let rope = Some(Rope { heads, angles: &angles, pairing: Pairing::Halves });
            Ok(HeadRows { rows: self.latest(heads * shape.key_width)?, norm: None, rope })
        };
        let (queries, keys) = (rotated(heads.queries)?, rotated(shape.heads)?);
        let width = shape.heads * shape.stored_value_width();
        let values = (width > 0).then(|| self.latest(width)).transpose()?.map(HeadRows::new);
        let how = Attend {
            position,
            block: 1,
            two_way_end: 0,
            scale: 1.0 / shape.key_width as f32,
            soft_cap: heads.soft_cap.then_some(2.0),
            window: None,
            sinks: None,
            selection: None,
        };
        cuda.attention.forced_parts.set(Some(2));
        let mixed = cuda.rotate_store_attend(queries, Some(KeysAndValues { keys, values }), cache, &how);
        cuda.attention.forced_parts.set(None);
        self.rows.push(mixed?);
        Ok(())
    }

    fn apply_rule(&mut self, rule: &DeltaRule, memory: &mut Rows) -> Result<()> {
        let qkv = self.latest(2 * rule.key_heads * rule.key_width + rule.value_heads * rule.value_width)?;
        let steps = self.latest(rule.value_heads)?;
        self.rows.push(self.cuda.delta(&qkv, [&steps, &steps], rule, memory)?);
        Ok(())
    }
}

impl<'a> Layer<'a> {
    fn new(workload: &Workload<'a>, samples: &'a Samples<'a>) -> Self {
        Self { samples, attention: workload.attention.first().copied(), rule: workload.rules.first().copied() }
    }

    /// Returns all the activations of each token. The tokens differ, so a lost launch leaves the last one's values.
    fn decode(&self, cuda: &Cuda) -> Result<Vec<f32>> {
        let random = &mut Random(Rng::with_seed(6));
        let new_cache = |Heads { cache: shape, .. }| {
            let numbers = random.values(2 + DEPTH * shape.heads * shape.key_width.max(shape.value_width()));
            filled_cache(cuda, shape, DEPTH, None, &numbers)
        };
        let mut cache = self.attention.map(new_cache).transpose()?;
        let new_memory = |rule: &DeltaRule| {
            let width = rule.key_width * rule.value_width;
            cuda.portable.upload(&random.values(rule.value_heads * width), width)
        };
        let mut memory = self.rule.map(new_memory).transpose()?;
        cuda.portable.wait()?;
        cuda.begin_step(1)?;

        let (mut norms, mut found) = (Vec::new(), Vec::new());
        for position in DEPTH..DEPTH + TOKENS {
            let mut token = Activations { cuda, random: Random(random.0.fork()), rows: Vec::new(), norms: &mut norms };
            self.step(&mut token, position, cache.as_mut(), memory.as_mut())?;
            for rows in &token.rows {
                found.extend(cuda.download(rows)?);
            }
        }
        Ok(found)
    }

    fn step(
        &self,
        token: &mut Activations,
        position: usize,
        cache: Option<&mut Cache>,
        memory: Option<&mut Rows>,
    ) -> Result<()> {
        let (cuda, Samples { projections, dense, experts, .. }) = (token.cuda, self.samples);
        // Decoding uses no streamed weights, and their copies would cut the queue into pieces.
        let is_resident = |linear: &Linear| !cuda.portable.is_streamed(&linear.matrix.planes()[0]);
        let projections = projections.iter().filter(|set| is_resident(&set[0]));
        for set in projections.clone().filter(|set| set.len() > 1) {
            token.project(set)?;
        }
        if let Some((heads, cache)) = self.attention.zip(cache) {
            token.attend(heads, cache, position)?;
        }
        if let Some((rule, memory)) = self.rule.zip(memory) {
            token.apply_rule(rule, memory)?;
        }
        for set in projections.filter(|set| set.len() == 1) {
            token.project(set)?;
        }
        if let Some(mlp) = dense.iter().find(|mlp| is_resident(&mlp.down)) {
            let width = mlp.down.outputs();
            cuda.norm_mlp_add(&mut token.latest(width)?, &token.norm(width), mlp, 1.0)?;
        }
        if let Some(experts) = experts.iter().find(|it| is_resident(&it.mlps[0].down)) {
            let (width, routed_by) = (experts.mlps[0].down.outputs(), token.latest(experts.router.inputs())?);
            let (x, norm) = (token.latest(width)?, token.norm(width));
            let product =
                cuda.experts_product(&cuda.normed_input(&Normed::new(&x, &norm))?, routed_by.into(), experts)?;
            cuda.add_product(&x, &product, 1.0)?;
        }
        Ok(())
    }
}
