//! The probes that the fast kernels are checked on. Products use the model's own matrices at their full size, since a
//! race may only show on a fully occupied GPU.

use fastrand::Rng;

use super::check::Checker;
use super::operand::FusedInput;
use super::{Cuda, Rows, Stream, matvec, tiles};
use crate::backend::check::samples::{is_informative, one_of_each};
use crate::backend::check::{ROUNDED_TOLERANCE, Random, TOLERANCE, Workload};
use crate::backend::shaders::{Gpu, Kind, describe, kind};
use crate::backend::{Backend, Experts, Mlp, Norm, Normed, Result};
use crate::weights::{Linear, Matrix};

/// A probe's tokens repeat after this many, so that the portable path need compute no more. The number divides no
/// tile's size.
const DISTINCT_TOKENS: usize = 7;
/// A larger matrix is cut to this many rows, to save memory.
const MAX_ROWS: usize = 16384;
/// The number of activations that share a scale when they are quantized to bytes.
const ROUNDED_TOGETHER: usize = 32;

/// Runs `$body` with `$backend` as the portable path and then as the whole back end, and compares the results.
macro_rules! probe {
    ($checker:expr, $what:expr, $tolerance:expr, |$backend:ident| $body:expr) => {{
        let expected =
            |$backend: &$crate::backend::shaders::Gpu<$crate::backend::cuda::Stream>| -> Result<Vec<f32>> { $body };
        let $backend = $checker.backend;
        $checker.check_together(&$what, $tolerance, &expected(&$backend.portable)?, &|| $body)
    }};
}
pub(super) use probe;

/// One of each kind of product in a model.
pub struct Samples<'a> {
    pub projections: Vec<Vec<Linear>>,
    heads: Vec<&'a [Linear]>,
    pub dense: Vec<&'a Mlp>,
    pub experts: Vec<&'a Experts>,
}

impl<'a> Samples<'a> {
    pub fn of(workload: &Workload<'a>) -> Self {
        let sets: Vec<_> = workload.projections.iter().collect();
        let sets = one_of_each(&sets, |set| kinds(set.iter().copied()), |set| set.iter().all(|it| is_informative(it)));
        let cut = |it: &&Linear| if it.transposed { (*it).clone() } else { it.slice(0..it.outputs().min(MAX_ROWS)) };
        let heads: Vec<_> = workload.heads.iter().collect();
        let heads = one_of_each(&heads, |heads| kinds(heads.iter()), |heads| is_informative(&heads[0]));
        let informative = |mlp: &Mlp| mlp.linears().all(is_informative);
        let all_kinds = |it: &Experts| kinds(it.mlps.iter().flat_map(Mlp::linears).chain([&it.router]));
        Self {
            projections: sets.into_iter().map(|set| set.iter().map(cut).collect()).collect(),
            heads: heads.into_iter().copied().collect(),
            dense: one_of_each(&workload.dense, |mlp| kinds(mlp.linears()), informative),
            experts: one_of_each(&workload.experts, all_kinds, |it| informative(&it.mlps[0])),
        }
    }
}

pub fn run(checker: &Checker, workload: &Workload, samples: &Samples) -> Result<()> {
    let random = &mut Random(Rng::with_seed(3));
    workload.tables.iter().try_for_each(|table| embeddings(checker, table))?;
    probe!(checker, "rotary angles", TOLERANCE, |backend| {
        backend.download(&backend.angles(&[1.0, 0.31, 1e-4], 1.2, 200_000..200_050)?)
    })?;
    super::sample::probe::run(checker)?;
    super::norm::probe(checker, random)?;
    super::delta::probe(checker, random, workload)?;
    super::attention::probes::run(checker, random, workload)?;

    let sets = samples.projections.iter().map(|set| Work::Projections(set));
    let heads = samples.heads.iter().map(|heads| Work::Heads(heads));
    let mlps = samples.dense.iter().map(|mlp| Work::Mlp(mlp));
    let experts = samples.experts.iter().map(|experts| Work::Experts(experts));
    sets.chain(heads).chain(mlps).chain(experts).try_for_each(|work| products(checker, random, work))
}

fn kinds<'a>(linears: impl Iterator<Item = &'a Linear>) -> Vec<Kind> {
    linears.map(kind).collect()
}

fn embeddings(checker: &Checker, table: &Matrix) -> Result<()> {
    let tokens: Vec<_> = (0..9).map(|ninth| ((table.rows() - 1) * ninth / 8) as u32).collect();
    probe!(checker, format!("the embeddings in {}", table.format()), TOLERANCE, |backend| {
        backend.download(&backend.embed(table, &tokens, 1.5)?)
    })
}

#[derive(Clone, Copy)]
enum Work<'a> {
    Projections(&'a [Linear]),
    Heads(&'a [Linear]),
    Mlp(&'a Mlp),
    Experts(&'a Experts),
}

impl<'a> Work<'a> {
    fn first(self) -> &'a Linear {
        match self {
            Self::Projections(linears) | Self::Heads(linears) => &linears[0],
            Self::Mlp(mlp) => &mlp.gate_up.linears()[0],
            Self::Experts(experts) => &experts.mlps[0].gate_up.linears()[0],
        }
    }

    fn width(self) -> usize {
        self.first().inputs() * if let Self::Heads(linears) = self { linears.len() } else { 1 }
    }

    /// The expected outputs, by the small operations of the portable shaders.
    fn run_unfused(self, backend: &Gpu<Stream>, x: &[f32], norm: Option<&Norm>) -> Result<Vec<Rows>> {
        let mut x = backend.upload(x, self.width())?;
        if let Some(norm) = norm {
            x = backend.norm(&x, norm)?;
        }
        Ok(match self {
            Self::Projections(linears) => {
                let project = |linear| backend.project(&x, [linear]).map(|[out]| out);
                linears.iter().map(project).collect::<Result<_>>()?
            }
            Self::Heads(linears) => vec![backend.project_heads(&x, linears)?],
            Self::Mlp(mlp) => vec![backend.mlp(&x, mlp)?],
            Self::Experts(experts) => {
                let routed_by = router_input(backend, experts, x.tokens)?;
                vec![backend.experts(&x, routed_by.as_ref().unwrap_or(&x), experts)?]
            }
        })
    }

    /// The outputs of the fast kernels. If `residuals` are given, each output is added to its own, at its own scale.
    fn run_fused(self, cuda: &Cuda, x: FusedInput, residuals: Option<Vec<(Rows, f32)>>) -> Result<Vec<Rows>> {
        let product = match self {
            Self::Projections([linear]) => cuda.linear_product(x, linear)?,
            Self::Heads(linears) => cuda.dense(cuda.apply_norm(&x)?.into(), cuda.portable.group(linears.iter())?),
            Self::Mlp(mlp) => cuda.mlp_product(&x, mlp)?,
            Self::Experts(experts) => {
                let routed_by = router_input(&cuda.portable, experts, x.rows.tokens)?;
                cuda.experts_product(&x, routed_by.map_or_else(|| x.clone(), FusedInput::from), experts)?
            }
            Self::Projections(linears) => {
                let outputs = cuda.project_all(&x, &linears.iter().collect::<Vec<_>>())?;
                let Some(residuals) = residuals else { return Ok(outputs) };
                let add = |((sum, scale), output)| cuda.portable.add_scaled(&sum, &output, scale).map(|()| sum);
                return residuals.into_iter().zip(outputs).map(add).collect();
            }
        };
        match residuals.and_then(|mut residuals| residuals.pop()) {
            Some((sum, scale)) => cuda.add_product(&sum, &product, scale).map(|()| vec![sum]),
            None => Ok(vec![cuda.finish(&product)?]),
        }
    }
}

/// Rows for a router that cannot read the experts' own input, because they work in a narrower latent space.
fn router_input(backend: &Gpu<Stream>, experts: &Experts, tokens: usize) -> Result<Option<Rows>> {
    let width = experts.router.inputs();
    if width == Work::Experts(experts).width() {
        return Ok(None);
    }
    let distinct = Random(fastrand::Rng::with_seed(3)).values(DISTINCT_TOKENS * width);
    backend.upload(&repeated(&distinct, tokens), width).map(Some)
}

/// Repeats the rows of `distinct` until there are `tokens` of them.
fn repeated(distinct: &[f32], tokens: usize) -> Vec<f32> {
    let mut rows = distinct.repeat(tokens.div_ceil(DISTINCT_TOKENS));
    rows.truncate(distinct.len() / DISTINCT_TOKENS * tokens);
    rows
}

/// The reciprocal of the largest value. Each output is scaled by it, so that a small output is held to the same
/// tolerance.
fn to_unit(values: &[f32]) -> f32 {
    let peak = values.iter().filter(|it| it.is_finite()).fold(0.0, |peak, it| it.abs().max(peak));
    if peak > 1e-20 { peak.recip() } else { 1.0 }
}

/// Random rows that quantize to bytes without loss. A trained MLP can have a neuron that magnifies the rounding far
/// past the tolerance, and a sound kernel would be blamed. The scales differ, so that using the wrong one shows.
fn whole_bytes(random: &mut Random, width: usize) -> Vec<f32> {
    let mut x = random.values(DISTINCT_TOKENS * width);
    for run in x.chunks_mut(width).flat_map(|row| row.chunks_mut(ROUNDED_TOGETHER)) {
        let (to_byte, step) = (127.0 * to_unit(run), (0.5 + random.0.f32()) / 127.0);
        run.iter_mut().for_each(|it| *it = (*it * to_byte).round() * step);
    }
    x
}

/// Probes a product twice at each step size: after a norm, and added to a residual.
fn products(checker: &Checker, random: &mut Random, work: Work) -> Result<()> {
    let (cuda, width) = (checker.backend, work.width());
    let x = whole_bytes(random, width);
    let norm = Norm { weights: random.vector(width)?.map(|_, it| (it + it.signum()) / 2.0), epsilon: 0.01, bias: None };
    // These inputs quantize without loss once the norm has weighted them.
    let unweighted = x.iter().zip(norm.weights.values().iter().cycle()).map(|(it, weight)| it / weight).collect();
    for (x, norm, adds) in [(unweighted, Some(&norm), false), (x, None, true)] {
        let outputs = work.run_unfused(&cuda.portable, &x, norm)?;
        let outputs = outputs.iter().map(|rows| cuda.portable.download(rows)).collect::<Result<Vec<_>>>()?;
        let residuals: Vec<_> = outputs.iter().map(|it| random.values(it.len())).collect();
        for &tokens in matvec::PROBED_TOKENS.iter().chain(tiles::PROBED_TOKENS) {
            let mut expected = Vec::new();
            for (output, residual) in outputs.iter().zip(&residuals) {
                let scale = to_unit(output);
                let sums =
                    output.iter().zip(residual).map(|(it, residual)| scale * it + if adds { *residual } else { 0.0 });
                expected.extend(repeated(&sums.collect::<Vec<_>>(), tokens));
            }
            let what = format!("{tokens} tokens through {}", describe(work.first()));
            checker.check_together(&what, ROUNDED_TOLERANCE, &expected, &|| {
                let rows = cuda.upload(&repeated(&x, tokens), width)?;
                let input = match norm {
                    Some(norm) => cuda.normed_input(&Normed::new(&rows, norm))?,
                    None => rows.into(),
                };
                let upload = |(residual, output): (&Vec<f32>, &Vec<f32>)| {
                    Ok((cuda.upload(&repeated(residual, tokens), output.len() / DISTINCT_TOKENS)?, to_unit(output)))
                };
                let sums =
                    adds.then(|| residuals.iter().zip(&outputs).map(upload).collect::<Result<_>>()).transpose()?;
                let mut found = Vec::new();
                for (rows, output) in work.run_fused(cuda, input, sums)?.iter().zip(&outputs) {
                    let scale = if adds { 1.0 } else { to_unit(output) };
                    found.extend(cuda.download(rows)?.into_iter().map(|it| scale * it));
                }
                Ok(found)
            })?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probes_inputs_are_not_changed_by_rounding_to_bytes() {
        let x = whole_bytes(&mut Random(Rng::with_seed(1)), 80);
        for run in x.chunks(80).flat_map(|row| row.chunks(32)) {
            let step = run.iter().fold(0.0, |peak, it| it.abs().max(peak)) / 127.0;
            assert!(run.iter().all(|it| (it / step - (it / step).round()).abs() < 1e-4), "{run:?}");
        }
    }
}
