//! Routing, and the products with experts.

use super::*;

fn mixture<B: Backend>(backend: &B, x: &[f32], experts: &Experts) -> Vec<f32> {
    let x = backend.upload(x, experts.router.inputs()).unwrap();
    backend.download(&backend.experts(&x, &x, experts).unwrap()).unwrap()
}

/// Builds experts of which number `n` has `formats[n % formats.len()]`. The experts of one format lie in one tensor,
/// which `gpu` has wrapped.
fn stacked_experts(rng: &mut Rng, gpu: &Gpu<Watched>, formats: &[Format], count: usize, routing: Routing) -> Experts {
    let (width, inner) = (fitting(formats[0], 64), 64);
    let mut stacks = |rows: usize, columns: usize| -> Vec<Linear> {
        let mut stack = |&format: &Format| Linear {
            bias: Some(random_vector(rng, count * rows)),
            ..Linear::new(random_matrix(rng, format, count * rows, columns, None))
        };
        let stacks: Vec<_> = formats.iter().map(&mut stack).collect();
        gpu.wrap(&stacks.iter().collect::<Vec<_>>()).unwrap();
        (0..count).map(|n| stacks[n % formats.len()].slice(n * rows..(n + 1) * rows)).collect()
    };
    let (gate_ups, downs) = (stacks(2 * inner, width), stacks(width, inner));
    let mlp = |(both, down)| Mlp { gate_up: GateUp::Interleaved(Box::new(both)), gating: Gating::Sigmoid, down };
    Experts {
        mlps: gate_ups.into_iter().zip(downs).map(mlp).collect(),
        router: Linear::new(random_matrix(rng, F32, count, width, None)),
        choice_bias: Some(random_vector(rng, count)),
        output_scales: None,
        routing,
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn experts_of_mixed_formats_are_routed_by_groups_like_the_reference() {
    let mut rng = Rng::with_seed(3);
    let affine = Format::Affine { bits: Bits::Four, group: GroupSize::new(32).unwrap(), scales: FloatType::Bf16 };
    let trials: [(&[Format], _, _, _); 3] = [
        (&[affine], 70, Scoring::Sigmoid, GroupScore::BestTwo),
        (&[Format::BlockFp8], 14, Scoring::Softmax, GroupScore::Best),
        (&[affine, Format::Int8, Format::Mxfp4], 14, Scoring::Sigmoid, GroupScore::Best),
    ];
    for (formats, count, scoring, score) in trials {
        let mask = plan_group_mask(7, 3, &[1, count], score).unwrap();
        let routing = Routing { scoring, mask, chosen: 5, normalize: count == 14, scale: 2.5 };
        for (path, gpu) in &basic_and_fast() {
            let experts = stacked_experts(&mut rng, gpu, formats, count, routing);
            for tokens in [1, 41] {
                let x: Vec<_> = random(&mut rng, tokens * 64).into_iter().map(|it| it / 64.0).collect();
                let what = format!("{formats:?}, {tokens} tokens on {path}");
                assert_close(&mixture(gpu, &x, &experts), &mixture(&Reference, &x, &experts), 1e-4, &what);
            }
        }
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_tie_goes_to_the_earlier_expert_and_a_nan_reaches_the_output() {
    let routing = Routing { scoring: Scoring::Softmax, mask: None, chosen: 3, normalize: true, scale: 1.0 };
    for (path, gpu) in &basic_and_fast() {
        let experts =
            Experts { choice_bias: None, ..stacked_experts(&mut Rng::with_seed(4), gpu, &[F32], 40, routing) };
        let mut x = vec![0.0; 2 * 64];
        let tied = mixture(&Reference, &x[..64], &experts);
        x[70] = f32::NAN;
        let found = mixture(gpu, &x, &experts);
        assert_close(&found[..64], &tied, 1e-5, path);
        assert!(found[64..].iter().all(|value| value.is_nan()), "{path}");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn candle_takes_the_experts_that_are_stacked_in_its_formats() {
    let mut rng = Rng::with_seed(9);
    let routing = Routing { scoring: Scoring::Softmax, mask: None, chosen: 2, normalize: true, scale: 1.0 };
    for format in [Format::Blocks(BlockType::Q8_0), Format::Blocks(BlockType::Iq4Nl), Format::Float(FloatType::F16)] {
        // The gate and up projections lie in one tensor, expert by expert, so each is spaced by both.
        let mut matrix = |rows, columns| Linear::new(random_matrix(&mut rng, format, rows, columns, None));
        let (gate_ups, downs) = (matrix(5 * 128, 96), matrix(5 * 96, 64));
        let mlp = |n: usize| {
            let half = |first: usize| gate_ups.slice(128 * n + first..128 * n + first + 64);
            let down = downs.slice(96 * n..96 * (n + 1));
            Mlp { gate_up: GateUp::Separate(Box::new([half(0), half(64)])), gating: Gating::Sigmoid, down }
        };
        let router = Linear::new(random_matrix(&mut rng, F32, 5, 96, None));
        let in_order = |order: [usize; 5]| Experts {
            mlps: order.map(mlp).into(),
            router: router.clone(),
            choice_bias: None,
            output_scales: None,
            routing,
        };
        let (stacked, shuffled, watch) = (in_order([0, 1, 2, 3, 4]), in_order([1, 0, 2, 3, 4]), Watch::default());
        let mlps: Vec<_> = stacked.mlps.iter().collect();
        let linears = stacked.mlps.iter().flat_map(Mlp::linears).chain([&router]).collect();
        let gpu = prepared(&watch, &Workload { linears, mlps, experts: vec![&stacked], ..Workload::default() });
        // With many tokens, the router takes the tiles too.
        let trials = [(&stacked, 3, [3, 0]), (&stacked, 41, [0, 4]), (&shuffled, 3, [0, 0])];
        for (experts, tokens, launches) in trials {
            watch.log().launched.clear();
            let x: Vec<_> = random(&mut rng, tokens * 96).into_iter().map(|it| it / 64.0).collect();
            let what = format!("{tokens} tokens with {format}");
            assert_close(&mixture(&gpu, &x, experts), &mixture(&Reference, &x, experts), 1e-2, &what);
            assert_eq!(["kernel_mul_mv_id", "multiply_tiles"].map(|it| watch.count(it)), launches, "{what}");
        }
        assert!(gpu.new_fallbacks().is_empty(), "{format}");
    }
}
