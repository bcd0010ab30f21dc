//! The logits of draft heads, against other implementations and through all that can happen to a sequence.

use std::cell::Cell;

use fastrand::Rng;
use sconce_protocol::{Device, Kernels, LoadOptions};

use super::{Segment, Sequence, WIDEST_DRAFT_STEP};
use crate::testing::{HEADS, HeadCase, load_with_options};

fn load(case: &HeadCase, kernels: Kernels) -> Sequence {
    let mut options = LoadOptions::default();
    (options.device, options.kernels, options.threads) = (Device::Cpu, kernels, Some(1));
    options.draft = case.draft_path();
    let (sequence, diagnostics) = load_with_options(&case.model_path(), &options);
    assert!(
        diagnostics.iter().all(|it| ["vision-ignored", "kernel-fallback"].contains(&&*it.code.to_string())),
        "{case:?}: {diagnostics:?}"
    );
    sequence.unwrap()
}

#[test]
fn a_heads_logits_are_those_of_its_reference() {
    for case in &HEADS {
        for (kernels, chunk) in [(Kernels::Reference, 64), (Kernels::Reference, 1), (Kernels::Fast, 7)] {
            let (largest, mean) = case.errors(&mut load(case, kernels), chunk);
            let holds = if kernels == Kernels::Reference { largest <= 0.002 } else { mean <= 0.03 };
            assert!(holds, "{case:?} with {kernels:?} kernels by {chunk}: at most {largest}, and {mean} on average");
        }
    }
}

/// Brings `sequence` to hold `tokens`, with a rewind to the prefix that it shares with them.
fn hold(sequence: &mut Sequence, tokens: &[u32], chunk: usize) {
    sequence.rewind(sequence.tokens().iter().zip(&tokens[..tokens.len() - 1]).take_while(|(a, b)| a == b).count());
    for step in tokens[sequence.tokens().len()..].chunks(chunk) {
        sequence.step(Segment::Tokens(step), 1, &|| false).unwrap();
    }
}

fn two_guesses(sequence: &mut Sequence) -> Vec<f32> {
    let guess = |(depth, token)| {
        assert!(sequence.draft(token, depth).unwrap());
        sequence.draft_logits()
    };
    [11, 12].into_iter().enumerate().flat_map(guess).collect()
}

#[test]
fn a_head_guesses_as_after_a_cold_run_whatever_its_sequence_has_been_through() {
    let mut rng = Rng::with_seed(5);
    let cases = ["qwen3_5", "glm_moe_dsa", "gemma4"].map(|name| HEADS.iter().find(|it| it.name == name).unwrap());
    for case in cases {
        // The reference kernels work in f32, so one stale slot among many shows.
        let fresh = || load(case, Kernels::Reference);
        let (mut sequence, mut cold, mut tokens, mut snapshot) = (fresh(), fresh(), vec![3], 1);
        for round in 0..42 {
            let more = match round % 7 {
                0 => {
                    hold(&mut sequence, &tokens, 64);
                    sequence.snapshot().unwrap();
                    snapshot = tokens.len();
                    2 * WIDEST_DRAFT_STEP
                }
                1 => {
                    tokens.truncate(snapshot);
                    2 * WIDEST_DRAFT_STEP
                }
                2 => {
                    tokens.truncate(rng.usize(1..WIDEST_DRAFT_STEP / 2));
                    3
                }
                3 => {
                    let layers_run = Cell::new(0);
                    assert!(sequence.feed(&[1, 2, 3], &|| layers_run.replace(layers_run.get() + 1) == 1).is_err());
                    2
                }
                4 => {
                    let draft: Vec<u32> = (0..WIDEST_DRAFT_STEP).map(|_| rng.u32(..256)).collect();
                    sequence.mark().unwrap();
                    sequence.feed(&draft, &|| false).unwrap();
                    tokens.extend(&draft[..rng.usize(..=draft.len())]);
                    sequence.rewind(tokens.len());
                    assert_eq!(sequence.tokens(), tokens);
                    0
                }
                5 => {
                    let (held, mut saved) = (sequence.contents().clone(), Vec::new());
                    sequence.export_cache(&mut saved).unwrap();
                    sequence = fresh();
                    sequence.import_cache(held, &mut &saved[..]).unwrap();
                    1
                }
                _ => {
                    sequence.use_head(false);
                    tokens.extend([8, 9]);
                    sequence.feed(&[8, 9], &|| false).unwrap();
                    sequence.use_head(true);
                    1
                }
            };
            if more > 0 {
                tokens.extend((0..more).map(|_| rng.u32(..256)));
                hold(&mut sequence, &tokens, [5, 64][rng.usize(..2)]);
            }
            cold.rewind(0);
            hold(&mut cold, &tokens, 512);
            let (found, expected) = (two_guesses(&mut sequence), two_guesses(&mut cold));
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{case:?} in round {round}");
        }
    }
}

#[test]
fn a_head_leaves_the_models_logits_as_they_are() {
    let tokens: Vec<u32> = (0..40).map(|it| it * 37 % 251).collect();
    for case in &HEADS {
        let mut sequence = load(case, Kernels::Reference);
        let [with, without] = [true, false].map(|with_head| {
            sequence.rewind(0);
            sequence.use_head(with_head);
            let mut logits = Vec::new();
            for (step, outputs) in tokens.chunks(10).zip([0, 1, 3, 10]) {
                sequence.step(Segment::Tokens(step), outputs, &|| false).unwrap();
                assert!(outputs == 0 || sequence.draft(5, 0).unwrap() == with_head);
                logits.extend(sequence.logits(0..outputs).unwrap_or_default());
            }
            logits
        });
        assert_eq!(with.len(), without.len());
        assert!(with.iter().zip(without).all(|(a, b)| (a - b).abs() < 1e-3), "{case:?}");
    }
}
