use fastrand::Rng;
use sconce_protocol::Sampling;

use super::{open, unchecked};
use crate::backend::check::Workload;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::sample::probe::require_as_on_the_host;
use crate::backend::cuda::sample::{FEW, GROUP, SLICE, THREADS};
use crate::backend::sampling::{SampleRequest, Sampled, SamplingParams, TokenCounts, TokenMask};
use crate::backend::{Backend, GpuBackend};

fn rules(top_k: u64, top_p: f32) -> SamplingParams {
    SamplingParams { temperature: 1.0, top_k, top_p, ..SamplingParams::new(&Sampling::default()) }
}

/// Settings that reach each of the sampler's paths.
fn paths() -> [SamplingParams; 3] {
    [rules(40, 0.9), rules(0, 0.9), SamplingParams { xtc_probability: 1.0, ..rules(0, 1.0) }]
}

fn request(rules: SamplingParams, point: f64, seen: &[TokenCounts]) -> SampleRequest<'_> {
    SampleRequest {
        rules,
        exclude_top: rules.xtc_probability == 1.0,
        point,
        seen,
        allowed: None,
        forced: None,
        wants_logprobs: false,
    }
}

fn pick<T: Copy>(random: &mut Rng, values: &[T]) -> T {
    values[random.usize(..values.len())]
}

/// Random logits with a bell-shaped distribution, as a model's have.
fn logits(random: &mut Rng, count: usize, spread: f32) -> Vec<f32> {
    (0..count).map(|_| spread * ((0..4).map(|_| random.f32()).sum::<f32>() - 2.0)).collect()
}

#[track_caller]
fn sample(cuda: &Cuda, logits: &[f32], request: &SampleRequest) -> Sampled {
    let sampled = cuda.sample(&cuda.upload(logits, logits.len()).unwrap(), 0, request).unwrap().unwrap();
    if let Err(error) = require_as_on_the_host(&sampled, request, logits) {
        let (shown, seen) = (&logits[..logits.len().min(8)], &request.seen[..request.seen.len().min(8)]);
        panic!("{error}, by {:?} from {} logits {shown:?}", SampleRequest { seen, ..*request }, logits.len());
    }
    sampled
}

#[track_caller]
fn token(cuda: &Cuda, logits: &[f32], request: &SampleRequest) -> u32 {
    match sample(cuda, logits, request) {
        Sampled::Token(choice) => choice.token,
        sampled => panic!("{sampled:?}"),
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn random_rules_give_the_hosts_token() {
    let cuda = unchecked();
    let (random, mut exact) = (&mut Rng::with_seed(1), 0);
    const CASES: usize = 120;
    for _ in 0..CASES {
        let (count, spread) = (pick(random, &[33, 300, 1500, SLICE, SLICE + 1, 9001]), pick(random, &[0.5, 4.0, 40.0]));
        let mut logits = logits(random, count, spread);
        match random.u8(..4) {
            // These logits have ties at every cut.
            0 => logits.iter_mut().for_each(|logit| *logit = (*logit * 2.0).round() + 0.25),
            // These logits have all the best tokens in a few groups.
            1 => logits.sort_by(|a, b| b.total_cmp(a)),
            _ => {}
        }
        let top_k = [0, 0, 0, 1, 2, 50, FEW, FEW + 1, 5000, count - 1, count, usize::MAX].map(|top_k| top_k as u64);
        let rules = SamplingParams {
            temperature: pick(random, &[0.0, 0.05, 0.7, 0.7, 1.0, 1.0, 3.0, 3.0]),
            min_p: pick(random, &[0.0, 0.0, 1e-4, 0.05, 0.5]),
            repeat_penalty: pick(random, &[1.0, 0.8, 1.3]),
            presence_penalty: pick(random, &[0.0, 1.5, -0.7]),
            frequency_penalty: pick(random, &[0.0, 0.3, -0.1]),
            xtc_probability: pick(random, &[0.0, 0.5, 1.0, 1.0]),
            xtc_threshold: pick(random, &[0.0, 1e-20, 1e-9, 1e-3, 0.02, 0.1]),
            ..rules(pick(random, &top_k), pick(random, &[1.0, 1.0, 1.0, 0.3, 0.9, 0.99]))
        };
        let mut seen = TokenCounts::in_prompt((0..count as u32).filter(|_| random.u8(..4) == 0));
        for used in &mut seen {
            used.in_window = random.u32(..5);
            used.in_reply = random.u32(..=used.in_window);
            used.suppressed = random.u8(..8) == 0;
        }
        let request = SampleRequest { wants_logprobs: random.u8(..3) == 0, ..request(rules, random.f64(), &seen) };
        exact += usize::from(token(&cuda, &logits, &request) == request.sample(&logits).token);
    }
    assert!(exact + 2 >= CASES, "only {exact} needed no allowance for rounding");
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_mask_comes_before_every_other_stage_and_lasts_for_one_token() {
    let cuda = unchecked();
    let (random, count) = (&mut Rng::with_seed(7), SLICE + 77);
    let logits = logits(random, count, 4.0);
    let others = [rules(1, 1.0), rules(FEW as u64 + 1, 1.0), rules(0, 1.0)];
    for rules in paths().into_iter().chain(others) {
        let (rules, mut seen) = (SamplingParams { repeat_penalty: 1.5, ..rules }, Vec::new());
        // The masks allow one token, a few, half and nearly all, and may end before the vocabulary does.
        for share in [0.0, 0.001, 0.5, 0.99] {
            let last = pick(random, &[count as u32 - 1, 1000]);
            let mask: TokenMask = (0..=last).filter(|&id| id == last || random.f32() < share).collect();
            let unmasked = SampleRequest { wants_logprobs: random.bool(), ..request(rules, random.f64(), &seen) };
            let chosen = token(&cuda, &logits, &SampleRequest { allowed: Some(&mask), ..unmasked });
            assert!(mask.allows(chosen), "{chosen} by {rules:?}");
            // The next mask may forbid this token in the step that enters its mark.
            let chosen = token(&cuda, &logits, &unmasked);
            if seen.iter().all(|used: &TokenCounts| used.token != chosen) {
                seen.extend(TokenCounts::in_prompt([chosen]));
            }
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn masked_draws_share_one_graph_and_send_back_no_logits() {
    let cuda = unchecked();
    let rows = cuda.upload(&logits(&mut Rng::with_seed(8), 300, 4.0), 300).unwrap();
    let before = cuda.counts();
    for only in [3, 31, 32, 150, 298, 299] {
        let mask = TokenMask::from_iter([only]);
        let request = SampleRequest { allowed: Some(&mask), ..request(rules(0, 0.9), 0.5, &[]) };
        let sampled = cuda.sample(&rows, 0, &request).unwrap().unwrap();
        assert!(matches!(&sampled, Sampled::Token(choice) if choice.token == only), "{sampled:?}");
    }
    assert!(cuda.counts().graph_launches - before.graph_launches >= 4);
    assert!(cuda.counts().read_bytes - before.read_bytes < 4 * 300);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_token_survives_any_mix_of_edge_values() {
    let cuda = unchecked();
    let random = &mut Rng::with_seed(2);
    for _ in 0..150 {
        let [top_p, min_p, xtc_threshold] = [(); 3].map(|()| pick(random, &[0.0, 1e-9, 0.5, 1.0]));
        let rules = SamplingParams {
            temperature: pick(random, &[0.0, 1e-45, 1e-9, 1.0, 100.0]),
            repeat_penalty: pick(random, &[0.01, 1.0, 100.0]),
            xtc_probability: pick(random, &[0.0, 1.0]),
            min_p,
            xtc_threshold,
            ..rules(random.u64(0..7), top_p)
        };
        let values = [f32::MIN, -1.0, 0.0, 80.0, f32::MAX];
        let logits: Vec<_> = (0..random.usize(1..=6)).map(|_| pick(random, &values)).collect();
        // The device weighs no candidate below 2⁻⁴³ of the best, so a point closer to the end may find a lighter one.
        let point = pick(random, &[0.0, 0.4, 1.0 - 1e-11]);
        token(
            &cuda,
            &logits,
            &SampleRequest {
                wants_logprobs: random.bool(),
                ..request(rules, point, &TokenCounts::in_prompt([1, 2, 99]))
            },
        );
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn among_equal_logits_the_lowest_ids_are_kept() {
    let cuda = unchecked();
    let logits = vec![-2.5; 2 * SLICE];
    let last_kept = |rules| token(&cuda, &logits, &request(rules, 1f64.next_down(), &[]));
    assert_eq!(last_kept(SamplingParams { temperature: 0.0, ..rules(0, 1.0) }), 0);
    assert_eq!([1, 7, 256, 257, 5000].map(|top_k| last_kept(rules(top_k, 1.0))), [0, 6, 255, 256, 4999]);
    assert_eq!([0, 200, 5000].map(|top_k| last_kept(rules(top_k, 0.5))), [4095, 99, 2499]);
    assert_eq!(last_kept(rules(0, 1.0)), 8191);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_largest_vocabularies_are_read_to_their_end() {
    let cuda = unchecked();
    let mut logits = logits(&mut Rng::with_seed(3), 262_208 + 5, 5.0);
    let last = logits.len() - 1;
    logits[last] = 13.0;
    assert_eq!(token(&cuda, &logits, &request(rules(1, 1.0), 0.5, &[])), last as u32);
    for rules in paths() {
        token(
            &cuda,
            &logits,
            &SampleRequest {
                wants_logprobs: true,
                ..request(SamplingParams { xtc_threshold: 1e-3, ..rules }, 0.6, &[])
            },
        );
    }
    let too_wide = cuda.upload(&vec![0.0; (1 << 20) + 1], (1 << 20) + 1).unwrap();
    assert!(cuda.sample(&too_wide, 0, &request(rules(1, 1.0), 0.5, &[])).unwrap().is_none());
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_best_tokens_may_all_fall_to_a_few_threads() {
    let cuda = unchecked();
    let mut logits = logits(&mut Rng::with_seed(6), 4 * THREADS * GROUP, 1.0);
    for (_, group) in logits.chunks_mut(GROUP).enumerate().filter(|(place, _)| place % THREADS < FEW - 50) {
        group.iter_mut().for_each(|logit| *logit += 10.0);
    }
    for point in [0.3, 0.9999] {
        token(&cuda, &logits, &request(rules(FEW as u64, 1.0), point, &[]));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn logits_that_are_not_finite_are_counted_and_only_in_their_own_row() {
    let cuda = unchecked();
    let width = SLICE + 3;
    let mut logits = logits(&mut Rng::with_seed(4), 3 * width, 4.0);
    (logits[width], logits[width + 77], logits[2 * width - 1]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    let rows = cuda.upload(&logits, width).unwrap();
    for (rules, forced) in paths().into_iter().zip([None, Some(9), None]) {
        let request = SampleRequest { wants_logprobs: true, forced, ..request(rules, 0.3, &[]) };
        for (row, logits) in logits.chunks(width).enumerate() {
            let sampled = cuda.sample(&rows, row, &request).unwrap().unwrap();
            assert_eq!(matches!(sampled, Sampled::NotFinite(3)), row == 1);
            require_as_on_the_host(&sampled, &request, logits).unwrap();
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_penalty_follows_a_reply_and_forgets_it_for_the_next() {
    let cuda = unchecked();
    let logits: Vec<_> = (0..100).map(|id| 200.0 - id as f32).collect();
    let rules = SamplingParams { temperature: 0.0, repeat_penalty: 10.0, ..rules(0, 1.0) };
    let first: Vec<_> = (0..40).collect();
    let one_reply = [0, 1, 2, 2, 3, 31, 32, 33, 34].map(|count| &first[..count]);
    let others: [&[u32]; 4] = [&[0, 2], &[0, 2, 1], &[1, 2, 5, 6], &[]];
    let tokens = one_reply
        .iter()
        .chain(&others)
        .map(|seen| token(&cuda, &logits, &request(rules, 0.5, &TokenCounts::in_prompt(seen.to_vec()))));
    assert_eq!(tokens.collect::<Vec<_>>(), [0, 1, 2, 2, 3, 31, 32, 33, 34, 1, 3, 0, 0]);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn counts_rise_and_fall_as_the_penalty_window_moves() {
    let cuda = unchecked();
    let rules = SamplingParams { temperature: 0.0, frequency_penalty: 2.0, ..rules(0, 1.0) };
    let used = |(token, count)| TokenCounts { token, in_window: count, in_reply: count, suppressed: false };
    // The last step but one has three changes, so the table is uploaded whole.
    let steps: [&[u32]; 8] = [&[], &[1], &[1, 1], &[2, 1], &[1, 2], &[1, 2, 1], &[0, 1, 0], &[3, 0, 0]];
    let tokens = steps.map(|counts| {
        let seen: Vec<_> = (0..).zip(counts.iter().copied()).map(used).collect();
        token(&cuda, &[9.0, 8.5, 6.75, 1.0], &request(rules, 0.5, &seen))
    });
    assert_eq!(tokens, [0, 1, 0, 2, 0, 0, 0, 1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_check_leaves_the_path_of_a_faulty_kernel_to_the_host() {
    for (kernel, runs) in [
        ("none", [true; 3]),
        ("sample_survey", [false; 3]),
        ("sample_among_few", [false, true, true]),
        ("sample_bin", [true, false, true]),
        ("sample_among_bins", [true, false, true]),
        ("sample_weigh", [true, true, false]),
        ("sample_weigh_rest", [true, true, false]),
        ("sample_by_id", [true, true, false]),
    ] {
        let cuda = open();
        cuda.watch().idle = Some(kernel);
        let failures = cuda.prepare(&Workload::default(), &|| false).unwrap();
        assert_eq!(failures.is_empty(), kernel == "none", "{kernel}: {failures:?}");
        let logits = cuda.upload(&[0.5; 300], 300).unwrap();
        let found = paths().map(|rules| cuda.sample(&logits, 0, &request(rules, 0.5, &[])).unwrap().is_some());
        assert_eq!(found, runs, "{kernel}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_draws_of_a_reply_share_one_graph() {
    let cuda = unchecked();
    let (random, mut seen) = (&mut Rng::with_seed(5), Vec::new());
    let logits = logits(random, 2 * 300, 4.0);
    let rows = cuda.upload(&logits, 300).unwrap();
    for rules in &paths()[1..] {
        let rules = SamplingParams { repeat_penalty: 1.5, xtc_probability: 0.5, xtc_threshold: 0.02, ..*rules };
        let before = cuda.counts().graph_launches;
        for round in 0..6 {
            seen.extend(TokenCounts::in_prompt([seen.len() as u32]));
            let request = SampleRequest { exclude_top: round % 3 == 0, ..request(rules, random.f64(), &seen) };
            let sampled = cuda.sample(&rows, round % 2, &request).unwrap().unwrap();
            require_as_on_the_host(&sampled, &request, &logits[round % 2 * 300..][..300]).unwrap();
        }
        assert_eq!(cuda.counts().graph_launches - before, 5);
    }
}
