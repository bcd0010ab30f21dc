use super::host::total;
use super::*;

fn sampling(set: impl FnOnce(&mut Sampling)) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.top_k) = (Some(1.0), Some(0));
    set(&mut sampling);
    sampling
}

fn request<'a>(sampling: &Sampling, seen: &'a [TokenCounts]) -> SampleRequest<'a> {
    let exclude_top = sampling.xtc_probability == Some(1.0);
    SampleRequest {
        rules: SamplingParams::new(sampling),
        exclude_top,
        point: 0.7,
        seen,
        allowed: None,
        forced: None,
        wants_logprobs: false,
    }
}

fn distribution(sampling: &Sampling, logits: &[f32]) -> Vec<f64> {
    let candidates = request(sampling, &[]).candidates(logits);
    let mut probabilities = vec![0.0; logits.len()];
    for candidate in &candidates {
        probabilities[candidate.id as usize] = f64::from(candidate.score) / total(&candidates);
    }
    probabilities
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?} is not {expected:?}");
}

fn normalized(weights: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let weights: Vec<_> = weights.into_iter().collect();
    weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect()
}

fn random_logits(random: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.f32() * 8.0 - 4.0).collect()
}

#[test]
fn top_k_at_or_above_the_vocabulary_is_no_top_k() {
    let logits = random_logits(&mut fastrand::Rng::with_seed(3), 64);
    let softmax = normalized(logits.iter().map(|&logit| (f64::from(logit) / 0.7).exp()));
    for xtc in [0.0, 1.0] {
        let with = |top_k| {
            let settings = sampling(|s| {
                (s.temperature, s.top_k) = (Some(0.7), Some(top_k));
                (s.xtc_probability, s.xtc_threshold) = (Some(xtc), Some(0.05));
            });
            distribution(&settings, &logits)
        };
        for top_k in [64, 65, 1_000_000, 1 << 32, u64::MAX] {
            assert_close(&with(top_k), &with(0));
        }
        assert_eq!(with(0).iter().zip(&softmax).all(|(a, b)| (a - b).abs() < 1e-6), xtc == 0.0);
    }
}

#[test]
fn each_filter_keeps_what_its_definition_says() {
    let logits = [0.05f32, 0.4, 0.1, 0.25, 0.2].map(f32::ln);
    let check = |set: fn(&mut Sampling), weights: [f64; 5]| {
        assert_close(&distribution(&sampling(set), &logits), &normalized(weights));
    };
    check(|s| s.top_k = Some(2), [0.0, 0.4, 0.0, 0.25, 0.0]);
    check(|s| s.top_p = Some(0.7), [0.0, 0.4, 0.0, 0.25, 0.2]);
    check(|s| s.top_p = Some(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
    check(|s| s.min_p = Some(0.2), [0.0, 0.4, 0.1, 0.25, 0.2]);
    check(|s| s.min_p = Some(1.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
    check(|s| s.temperature = Some(0.5), [0.0025, 0.16, 0.01, 0.0625, 0.04]);
    check(|s| s.temperature = Some(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
    check(|s| (s.top_k, s.top_p) = (Some(3), Some(0.7)), [0.0, 0.4, 0.0, 0.25, 0.0]);
    check(|s| (s.xtc_probability, s.xtc_threshold) = (Some(1.0), Some(0.15)), [0.05, 0.0, 0.1, 0.0, 0.2]);
    check(|s| (s.xtc_probability, s.xtc_threshold) = (Some(1.0), Some(0.3)), [0.05, 0.4, 0.1, 0.25, 0.2]);
}

#[test]
fn the_nucleus_equals_that_of_a_full_sort() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..100 {
        let (logits, top_p) = (random_logits(&mut random, 300), random.f32());
        let all = normalized(logits.iter().map(|&logit| f64::from(logit).exp()));
        let above = |own: f64| all.iter().filter(|&&other| other > own).sum::<f64>();
        let expected = normalized(all.iter().map(|&own| if above(own) < f64::from(top_p) { own } else { 0.0 }));
        assert_close(&distribution(&sampling(|s| s.top_p = Some(top_p)), &logits), &expected);
    }
}

#[test]
fn the_repeat_penalty_lowers_seen_tokens_whatever_their_sign() {
    let seen = TokenCounts::in_prompt([0, 1, 99]);
    let request = request(&sampling(|s| s.repeat_penalty = Some(2.0)), &seen);
    assert_eq!(request.penalized(&[3.0, -1.0, 2.0]), Some(vec![1.5, -2.0, 2.0]));
}

/// OpenAI's definition: logit - count * frequency - (count > 0) * presence, counting the reply's tokens.
#[test]
fn presence_and_frequency_count_the_reply_and_follow_the_repeat_penalty() {
    let used = |token, in_window, in_reply| TokenCounts { token, in_window, in_reply, suppressed: false };
    let seen = [used(0, 2, 0), used(1, 1, 1), used(2, 5, 3), used(3, 0, 0)];
    let settings = sampling(|s| {
        (s.repeat_penalty, s.presence_penalty, s.frequency_penalty) = (Some(2.0), Some(1.5), Some(0.25));
    });
    assert_eq!(request(&settings, &seen).penalized(&[8.0; 5]), Some(vec![4.0, 2.25, 1.75, 8.0, 8.0]));
}

#[test]
fn a_suppressed_token_is_never_a_candidate() {
    let seen = [TokenCounts { token: 1, suppressed: true, ..TokenCounts::default() }];
    for (temperature, top_k) in [(0.0, 0), (1.0, 0), (100.0, 0), (100.0, 2)] {
        let settings = sampling(|s| (s.temperature, s.top_k) = (Some(temperature), Some(top_k)));
        let candidates = request(&settings, &seen).candidates(&[0.0, 80.0, 1.0]);
        assert!(candidates.iter().all(|it| it.id != 1), "{candidates:?}");
    }
}

/// A mask that came after top-k or top-p would often leave nothing, and otherwise too little.
#[test]
fn a_mask_gives_the_distribution_of_a_vocabulary_without_the_other_tokens() {
    let random = &mut fastrand::Rng::with_seed(6);
    for _ in 0..300 {
        let (logits, share) = (random_logits(random, 200), [0.02, 0.5, 0.99][random.usize(..3)]);
        let last = random.u32(100..200);
        let kept: Vec<u32> = (0..=last).filter(|&id| id == last || random.f32() < share).collect();
        let settings = sampling(|s| {
            (s.temperature, s.top_k) = (random.choice([0.0, 0.7, 100.0]), random.choice([0, 1, 5, 50]));
            (s.top_p, s.min_p) = (random.choice([0.5, 1.0]), random.choice([0.0, 0.1]));
            (s.xtc_probability, s.xtc_threshold) = (random.choice([0.0, 1.0]), random.choice([0.0, 0.1]));
        });
        let mask: TokenMask = kept.iter().copied().collect();
        let masked = SampleRequest { allowed: Some(&mask), ..request(&settings, &[]) }.candidates(&logits);
        assert!(masked.iter().all(|candidate| kept.contains(&candidate.id)), "{settings:?}");
        let share_of = |&id: &u32| masked.iter().find(|it| it.id == id).map_or(0.0, |it| f64::from(it.score));
        let alone: Vec<f32> = kept.iter().map(|&id| logits[id as usize]).collect();
        assert_close(&normalized(kept.iter().map(share_of)), &distribution(&settings, &alone));
    }
}

#[test]
fn a_token_survives_any_mix_of_edge_values() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..5000 {
        let mut pick = |values: &[f32]| random.choice(values).copied();
        let mut settings = sampling(|s| {
            s.temperature = pick(&[0.0, 1e-45, 1e-9, 1.0, 100.0]);
            s.repeat_penalty = pick(&[0.01, 1.0, 100.0]);
            for share in [&mut s.top_p, &mut s.min_p, &mut s.xtc_probability, &mut s.xtc_threshold] {
                *share = pick(&[0.0, 1e-9, 0.5, 1.0]);
            }
        });
        let logits: Vec<_> = (0..5).filter_map(|_| pick(&[f32::MIN, -1.0, -0.0, 0.0, 80.0, f32::MAX])).collect();
        settings.top_k = Some(random.u64(0..7));
        let seen = TokenCounts::in_prompt([1, 2]);
        let request = request(&settings, &seen);
        assert!(request.sample(&logits).token < 5);
        let candidates = SampleRequest { exclude_top: true, ..request }.candidates(&logits);
        assert!(total(&candidates).is_normal(), "{settings:?} on {logits:?}");
    }
}
