//! The probes of matrix products, which use a few rows of the model's own weights.

use super::Gpu;
use super::check::FastKernel;
use super::dequantizers::Dequantizer;
use super::driver::Driver;
use super::probes::MANY_TOKENS;
use super::product::Slots;
use crate::backend::check::samples::{is_informative, one_of_each, probe_rows};
use crate::backend::check::{Checker, Random, Workload};
use crate::backend::{Backend, Mlp, Reference, Result, fused};
use crate::weights::Linear;

/// What decides a linear's path through the kernels. One probe covers all the linears of a kind.
pub type Kind = (Dequantizer, [usize; 3], [usize; 2], [bool; 2]);

pub fn kind(linear: &Linear) -> Kind {
    let Linear { matrix, transposed, bias } = linear;
    let (format, columns) = (matrix.format(), matrix.columns());
    (
        Dequantizer::for_matrix(matrix),
        format.row_bytes(columns),
        [matrix.rows(), columns],
        [*transposed, bias.is_some()],
    )
}

pub fn describe(Linear { matrix, .. }: &Linear) -> String {
    format!("{} rows of {} {} weights", matrix.rows(), matrix.columns(), matrix.format())
}

pub fn run<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, workload: &Workload) -> Result<()> {
    // A library's kernel reads only aligned weights, and each file of a checkpoint has its own alignment.
    let is_aligned = |linear: &Linear| linear.matrix.planes()[0].as_ptr().addr().is_multiple_of(8);
    let placed = |linear: &Linear| (kind(linear), D::HAS_FAST_SHADERS && is_aligned(linear));
    for linear in one_of_each(&workload.linears, placed, is_informative) {
        product(checker, random, &probe_rows(linear))?;
    }
    let kinds = |mlp: &Mlp| mlp.gate_up.linears().iter().map(kind).collect::<Vec<_>>();
    for mlp in one_of_each(&workload.mlps, kinds, |mlp| mlp.gate_up.linears().iter().all(is_informative)) {
        gate_and_up(checker, random, mlp)?;
    }
    if D::HAS_FAST_SHADERS {
        let routed: Vec<_> = workload.experts.iter().flat_map(|it| it.mlps.iter().flat_map(Mlp::linears)).collect();
        for linear in one_of_each(&routed, placed, is_informative).into_iter().filter(|it| !it.transposed) {
            routed_product(checker, random, &probe_rows(linear))?;
        }
    }
    Ok(())
}

fn product<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, linear: &Linear) -> Result<()> {
    fn project<B: Backend, const N: usize>(backend: &B, x: &[f32], linears: [&Linear; N]) -> Result<Vec<f32>> {
        let outputs = backend.project(&backend.upload(x, linears[0].inputs())?, linears)?;
        Ok(outputs.iter().map(|rows| backend.download(rows)).collect::<Result<Vec<_>>>()?.concat())
    }
    let (gpu, weights) = (checker.backend, describe(linear));
    for tokens in [2, MANY_TOKENS] {
        let x = random.values(tokens * linear.inputs());
        let (what, expected) =
            (format!("the product of {tokens} tokens with {weights}"), project(&Reference, &x, [linear])?);
        checker.check_each(&what, FastKernel::tolerance, &expected, &|| project(gpu, &x, [linear]))?;
    }
    if D::HAS_FAST_SHADERS && !linear.transposed && Dequantizer::for_matrix(&linear.matrix).by_words().is_some() {
        // The parts are of odd sizes, which no library's kernel takes.
        let rows = linear.outputs();
        let parts = [0..rows.min(5), rows - 1..rows, rows.saturating_sub(3)..rows].map(|rows| linear.slice(rows));
        let x = random.values(2 * linear.inputs());
        let (what, expected) = (format!("three products with {weights}"), project(&Reference, &x, parts.each_ref())?);
        checker.check_each(&what, FastKernel::tolerance, &expected, &|| project(gpu, &x, parts.each_ref()))?;
    }
    Ok(())
}

/// Probes only an MLP's gate and up projections, since a few of their rows would not fit its down projection.
fn gate_and_up<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, mlp: &Mlp) -> Result<()> {
    let part = [Mlp { gate_up: mlp.gate_up.map(probe_rows), gating: mlp.gating, down: mlp.down.clone() }];
    let linears = part[0].gate_up.linears();
    let inputs = linears[0].inputs();
    let x = random.values(2 * inputs);
    let expected = fused::gated(&Reference, &Reference.upload(&x, inputs)?, &part[0].gate_up, mlp.gating)?;
    let expected = Reference.download(&expected)?;
    let (gpu, what) = (checker.backend, format!("the gated product with {}", describe(&linears[0])));
    checker.check_each(&what, FastKernel::tolerance, &expected, &|| {
        gpu.download(&gpu.gated(&gpu.upload(&x, inputs)?, &part, &Slots::round_robin(2, 1))?)
    })
}

/// Probes a product with experts, which are three evenly spaced runs of the rows. Each token takes two of them.
fn routed_product<D: Driver>(checker: &Checker<Gpu<D>>, random: &mut Random, linear: &Linear) -> Result<()> {
    let (gpu, inputs, step) = (checker.backend, linear.inputs(), linear.outputs() / 24 * 8);
    let experts = [0, 1, 2].map(|index| linear.slice(index * step..linear.outputs() - (2 - index) * step));
    // A token's slots share their inputs in the gate and up projections, and have their own in the down projection.
    for (tokens, inputs_per_token) in [(2, 1), (2, 2), (MANY_TOKENS, 2)] {
        let x = random.values(tokens * inputs_per_token * inputs);
        let chosen: Vec<u32> = (0..tokens as u32).flat_map(|token| [(token + 2) % 3, token % 3]).collect();
        let rows = Reference.upload(&x, inputs)?;
        let all = Reference.project(&rows, experts.each_ref())?.map(|outputs| Reference.download(&outputs));
        let (all, width) = (all.into_iter().collect::<Result<Vec<_>>>()?, experts[0].outputs());
        let of_slot =
            |(slot, &expert): (usize, &u32)| &all[expert as usize][slot * inputs_per_token / 2 * width..][..width];
        let expected: Vec<_> = chosen.iter().enumerate().flat_map(of_slot).copied().collect();

        let what = format!("the experts' product of {tokens} tokens with {}", describe(linear));
        checker.check_each(&what, FastKernel::tolerance, &expected, &|| {
            let slots = gpu.routed_slots(tokens, 2, experts.len(), gpu.filled(&chosen)?)?;
            let (x, group) = (gpu.upload(&x, inputs_per_token * inputs)?, gpu.group(experts.iter())?);
            gpu.download(&gpu.product(&x, &group, &slots)?)
        })?;
    }
    Ok(())
}
