//! Matrix products in every format.

use super::*;

on_each_target!(
    every_format_multiplies_like_the_reference,
    a_product_of_several_panels_multiplies_like_the_reference,
    extreme_codes_and_activations_do_not_saturate,
    a_transposed_matrix_multiplies_like_the_reference,
    reordered_columns_multiply_like_the_reference,
);

pub(super) fn project<B: Backend>(backend: &B, x: &[f32], linear: &Linear) -> Vec<f32> {
    let [y] = backend.project(&backend.upload(x, linear.inputs()).unwrap(), [linear]).unwrap();
    backend.download(&y).unwrap()
}

fn every_format_multiplies_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(1);
    for format in all_formats() {
        for (tokens, outputs, inputs) in [(1, 131, 1301), (3, 7, 31), (5, 37, 1301), (17, 19, 1301), (101, 19, 290)] {
            let matrix = random_matrix(&mut rng, format, outputs, fitting(format, inputs), None);
            let linear = Linear { bias: Some(random_vector(&mut rng, outputs)), ..Linear::new(matrix) };
            let x = exact_in_bytes(&mut rng, tokens, linear.inputs());
            compare!(target, 1e-4, format!("{format}, {tokens} tokens"), |backend| project(backend, &x, &linear));
        }
    }
}

fn reordered_columns_multiply_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(13);
    for (bits, tokens) in [(Bits::Four, 1), (Bits::Four, 35), (Bits::Eight, 3), (Bits::Eight, 17)] {
        let format = Format::Affine { bits, group: GroupSize::new(64).unwrap(), scales: FloatType::F32 };
        let mut reordered = || {
            let mut positions: Vec<u32> = (0..352).collect();
            rng.shuffle(&mut positions);
            let stored = random_matrix(&mut rng, format, 37, 352, None);
            Linear::new(stored.reordered(Bytes::copy_of(bytemuck::cast_slice(&positions))).unwrap())
        };
        let heads = [reordered(), reordered()];
        let transposed = Linear { transposed: true, ..heads[0].slice(3..35) };
        // These stay exact in bytes however they are grouped.
        let x: Vec<f32> = (0..tokens * 2 * 352).map(|_| if rng.bool() { 0.5 } else { -0.5 }).collect();
        let what = format!("{format}, {tokens} tokens");
        compare!(target, 1e-4, what, |backend| project(backend, &x, &heads[0]));
        compare!(target, 1e-4, what, |backend| project(backend, &x[..tokens * 32], &transposed));
        compare!(target, 1e-4, what, |backend| {
            backend.download(&backend.project_heads(&backend.upload(&x, 2 * 352).unwrap(), &heads).unwrap()).unwrap()
        });
    }
}

fn a_product_of_several_panels_multiplies_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(12);
    for format in [Format::Int8, Format::Blocks(BlockType::Q6K), F32] {
        for (tokens, outputs, inputs) in [(1, 33, 8400), (5, 33, 8400), (17, 33, 8400), (35, 850, 1100)] {
            let linear = Linear::new(random_matrix(&mut rng, format, outputs, fitting(format, inputs), None));
            let x = exact_in_bytes(&mut rng, tokens, linear.inputs());
            compare!(target, 1e-4, format!("{format}, {tokens} tokens"), |backend| project(backend, &x, &linear));
        }
    }
}

fn extreme_codes_and_activations_do_not_saturate(target: Target) {
    let mut rng = Rng::with_seed(2);
    for format in all_formats() {
        for (fill, tokens, value) in [
            (0xFF, 1, 1.0),
            (0xFF, 4, -1.0),
            (0xFF, 17, -1.0),
            (0x77, 4, 1.0),
            (0x77, 17, 1.0),
            (0x80, 1, -1.0),
            (0x80, 4, -1.0),
            (0x80, 17, -1.0),
        ] {
            // In e2m1, 0x80 is two zeros, which would leave nothing to compare with.
            let e2m1 = format.to_string().to_lowercase().ends_with("fp4");
            let fill = if e2m1 && fill == 0x80 { 0x87 } else { fill };
            let linear = Linear::new(random_matrix(&mut rng, format, 9, 256, Some(fill)));
            let x = vec![value; tokens * 256];
            compare!(target, 1e-4, format!("{format} of {fill:x}"), |backend| project(backend, &x, &linear));
        }
    }
}

fn a_transposed_matrix_multiplies_like_the_reference(target: Target) {
    let mut rng = Rng::with_seed(3);
    for format in all_formats() {
        let matrix = random_matrix(&mut rng, format, 261, fitting(format, 300), None);
        let linear = Linear { transposed: true, ..Linear::new(matrix) };
        for tokens in [1, 7] {
            let x = random(&mut rng, tokens * 261);
            compare!(target, 1e-5, format, |backend| project(backend, &x, &linear));
        }
    }
}

#[test]
fn rounding_to_bytes_passes_on_what_is_not_finite() {
    let mut rng = Rng::with_seed(4);
    for (format, set) in all_formats().into_iter().flat_map(|it| tested_sets().into_iter().map(move |set| (it, set))) {
        let linear = Linear::new(random_matrix(&mut rng, format, 3, fitting(format, 288), None));
        for (tokens, bad) in [(1, f32::NAN), (1, f32::INFINITY), (4, f32::NAN), (17, f32::NAN), (17, f32::NEG_INFINITY)]
        {
            let mut x = random(&mut rng, tokens * linear.inputs());
            x[270] = bad;
            let y = project(&Cpu::new(set, 1).unwrap(), &x, &linear);
            assert!(y.iter().enumerate().all(|(i, value)| value.is_finite() == (i >= 3)), "{format}: {y:?}");
        }
    }
}

fn project_rounded(set: InstructionSet, x: &[f32], linear: &Linear) -> Vec<f32> {
    let cpu = Cpu::new(set, 3).unwrap();
    let [y] = cpu.project_rounded(&cpu.upload(x, linear.inputs()).unwrap(), [linear]).unwrap();
    cpu.download(&y).unwrap()
}

#[test]
fn rounded_products_are_close_to_the_reference() {
    let mut rng = Rng::with_seed(15);
    for format in all_formats() {
        for (tokens, outputs, inputs) in [(1, 7, 31), (13, 70, 4304), (26, 131, 588)] {
            let matrix = random_matrix(&mut rng, format, outputs, fitting(format, inputs), None);
            let linear = Linear { bias: Some(random_vector(&mut rng, outputs)), ..Linear::new(matrix) };
            let x = exact_in_bytes(&mut rng, tokens, linear.inputs());
            for set in tested_sets() {
                let what = format!("{format}, {tokens} tokens on {}", set.name());
                assert_close(&project_rounded(set, &x, &linear), &project(&Reference, &x, &linear), 5e-4, &what);
            }
        }
    }
}

/// A row's product with itself is the largest sum that words can have.
#[test]
fn rounded_products_neither_overflow_nor_hide_what_is_not_finite() {
    let mut rng = Rng::with_seed(16);
    let mut rows: Vec<Vec<f32>> = (0..40).map(|_| random(&mut rng, 256)).collect();
    rows.extend((1..=256).map(|filled| (0..256).map(|index| if index < filled { -1.0 } else { 0.0 }).collect()));
    for (row, set) in rows.iter().flat_map(|row| tested_sets().into_iter().map(move |set| (row, set))) {
        let planes = [Bytes::copy_of(bytemuck::cast_slice(row)), Bytes::default(), Bytes::default()];
        let linear = Linear::new(Matrix::new(F32, 1, 256, planes).unwrap());
        let x: Vec<f32> =
            [1.0, -1.0, 0.0, f32::NAN, f32::INFINITY].iter().flat_map(|it| row.iter().map(move |x| it * x)).collect();
        let (y, square) = (project_rounded(set, &x, &linear), row.iter().map(|x| x * x).sum::<f32>());
        assert_close(&y[..3], &[square, -square, 0.0], 5e-4, set.name());
        assert!(!y[3].is_finite() && !y[4].is_finite());
    }
}
