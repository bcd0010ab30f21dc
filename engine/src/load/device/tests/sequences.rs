//! Shared back ends, networks, sequences and segments, on every back end and with every kind of layer.

use std::ops::Range;
use std::sync::Arc;

use sconce_protocol::{Kernels, Usage};

use super::*;
use crate::generate::prefill::prefill;
use crate::model::{Contents, Embeddings, Grid, Network};
use crate::testing::with_job;

/// Dense; sliding with a shared KV cache and per-layer embeddings; experts; latent and sparse; recurrent.
const CASES: [&str; 5] = ["llama", "gemma4-shared-kv", "gpt_oss", "deepseek_v32", "qwen3_5"];
const PLACEHOLDER: u32 = 9;

/// Loads a case on one of the back ends.
type Load<'a> = &'a dyn Fn(&str) -> Sequence;

fn cpu_options(kernels: Kernels) -> LoadOptions {
    let mut options = options(Device::Cpu);
    (options.kernels, options.threads) = (kernels, Some(2));
    options
}

fn on_cpu(case: &str, kernels: Kernels) -> Sequence {
    load_on(case, &cpu_options(kernels), Device::Cuda, &|| unreachable!()).on(Device::Cpu)
}

/// Loads a case so that the GPU runs a part of it and the CPU the rest.
fn split_between(case: &str, open: Opener) -> Sequence {
    let options = options(Device::Cuda);
    let splits = splits(case, &options, open);
    load_within(case, &options, need(&splits[splits.len() / 2]), open).on(Device::Cuda)
}

fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..256)).collect()
}

fn step(sequence: &mut Sequence, segment: Segment<'_>, outputs: usize) {
    sequence.step(segment, outputs, &|| false).unwrap();
}

fn sibling(network: &Arc<Network>) -> Sequence {
    Sequence::new(network.clone()).unwrap()
}

fn largest_gap(a: &[f32], b: &[f32]) -> f32 {
    assert!(!a.is_empty() && a.len() == b.len() && a.iter().chain(b).all(|it| it.is_finite()));
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

/// A conversation in turns. Each turn ends with a step that has one output.
const TURNS: usize = 9;

fn take_turn(sequence: &mut Sequence, seed: u64, turn: usize) {
    let mut count = 1;
    match turn {
        0 => {
            step(sequence, Segment::Tokens(&tokens(seed, 12)), 0);
            count = 5;
        }
        1 => sequence.snapshot().unwrap(),
        // A draft that is rejected.
        5 => {
            let length = sequence.tokens().len();
            sequence.mark().unwrap();
            sequence.feed(&[1, 2, 3], &|| false).unwrap();
            sequence.rewind(length);
        }
        // Back to the snapshot.
        7 => sequence.rewind(17),
        _ => {}
    }
    step(sequence, Segment::Tokens(&tokens(100 * seed + turn as u64, count)), 1);
}

fn run_alone(mut sequence: Sequence, seed: u64) -> Vec<Vec<f32>> {
    let turn = |turn| {
        take_turn(&mut sequence, seed, turn);
        sequence.logits(0..1).unwrap()
    };
    (0..TURNS).map(turn).collect()
}

/// Both sequences step before either gives its logits, so that each one's output has to outlast the other's step.
fn run_interleaved(mut sequences: [Sequence; 2]) -> [Vec<Vec<f32>>; 2] {
    let mut logits = [Vec::new(), Vec::new()];
    for turn in 0..TURNS {
        for (seed, sequence) in (1..).zip(&mut sequences) {
            take_turn(sequence, seed, turn);
        }
        for (rows, sequence) in logits.iter_mut().zip(&sequences) {
            rows.push(sequence.logits(0..1).unwrap());
        }
    }
    logits
}

fn interleaved_sequences_equal_separate_runs(load: Load) {
    for case in CASES {
        let first = load(case);
        let network = first.network().clone();
        let separate = [run_alone(first, 1), run_alone(sibling(&network), 2)];
        assert!(separate[0] != separate[1], "{case}");
        assert!(run_interleaved([sibling(&network), sibling(&network)]) == separate, "{case}");
        assert_scores_as_expected(case, &mut sibling(&network), FLOAT_BOUND);
    }
}

fn load_beside(case: &str, other: &Network) -> Arc<Network> {
    let (plan, mut diagnostics) = plan_with(case, &cpu_options(Kernels::Fast), |_| None);
    let network = with_job(&mut diagnostics, |job| plan.unwrap().load_on(&other.backend, None, job)).unwrap();
    assert!(!diagnostics.iter().any(|it| it.message.contains("failed its check")), "{case}: {diagnostics:?}");
    network
}

fn networks_share_a_backend(load: Load) {
    for (case, other_case) in [("llama", "qwen3_5"), ("gpt_oss", "gemma4-shared-kv"), ("qwen3_5", "deepseek_v32")] {
        let mut first = load(case);
        let network = first.network().clone();
        let before = run_alone(sibling(&network), 1);
        // The second network arrives while the first has a step whose logits are still to be read.
        take_turn(&mut first, 1, 0);
        let other = load_beside(other_case, &network);
        assert!(other.backend.is(&network.backend));
        assert!(first.logits(0..1).unwrap() == before[0], "{case}");

        let separate = [before, run_alone(sibling(&other), 2)];
        assert!(run_interleaved([sibling(&network), sibling(&other)]) == separate, "{case} and {other_case}");
        assert_scores_as_expected(other_case, &mut sibling(&other), FLOAT_BOUND);
    }
}

/// The rows that the model itself would look up for `tokens`, at consecutive positions.
fn embeddings_of(network: &Network, tokens: &[u32], source: u8) -> Embeddings {
    let row = |&token: &u32| network.weights.embedding.slice(token as usize..token as usize + 1).to_floats();
    Embeddings {
        rows: tokens.iter().flat_map(row).map(|value| value * network.spec.embedding_scale).collect(),
        tokens: tokens.to_vec(),
        deepstack: Vec::new(),
        grid: None,
        source: [source; 32],
    }
}

/// Rows with the same placeholders whatever the `seed`, as pictures have.
fn picture(network: &Network, seed: u8) -> Embeddings {
    let rows = embeddings_of(network, &tokens(seed.into(), 6), seed);
    Embeddings { tokens: vec![PLACEHOLDER; 6], ..rows }
}

fn logits_of_each_row(network: &Arc<Network>, prompt: &[Segment<'_>]) -> Vec<f32> {
    let mut sequence = sibling(network);
    let mut logits = Vec::new();
    for &segment in prompt {
        step(&mut sequence, segment, segment.tokens().len());
        logits.extend(sequence.logits(0..segment.tokens().len()).unwrap());
    }
    logits
}

/// Returns how many slots were reused, and the logits after the prompt.
fn read(sequence: &mut Sequence, prompt: &[Segment<'_>]) -> (usize, Vec<f32>) {
    let mut usage = Usage::default();
    with_job(&mut Vec::new(), |job| prefill(sequence, prompt, false, Default::default(), &mut usage, job)).unwrap();
    (usage.cached_tokens, sequence.logits(0..1).unwrap())
}

fn embeddings_equal_their_tokens(network: &Arc<Network>, case: &str) {
    if network.spec.has_two_way_pictures() || network.weights.per_layer_embedding.is_some() {
        return;
    }
    let text = tokens(3, 15);
    let part = |range: Range<usize>| Segment::Tokens(&text[range]);
    let [first, many, one] = [0..4, 7..13, 13..14].map(|range| embeddings_of(network, &text[range], 0));
    let expected = logits_of_each_row(network, &[part(0..4), part(4..7), part(7..13), part(13..14), part(14..15)]);
    let [first, many, one] = [&first, &many, &one].map(Segment::Embeddings);
    assert!(logits_of_each_row(network, &[first, part(4..7), many, one, part(14..15)]) == expected, "{case}");
}

fn other_rows_never_reuse_a_cache(network: &Arc<Network>, case: &str) {
    let (cat, dog, text) = (picture(network, 1), picture(network, 2), tokens(4, 14));
    let around = |middle| [Segment::Tokens(&text[..4]), middle, Segment::Tokens(&text[4..])];
    let mut sequence = sibling(network);
    let (_, of_cat) = read(&mut sequence, &around(Segment::Embeddings(&cat)));
    let mut saved = Vec::new();
    sequence.export_cache(&mut saved).unwrap();
    let header = serde_json::to_string(sequence.contents()).unwrap();

    for other in [Segment::Embeddings(&dog), Segment::Tokens(&cat.tokens)] {
        sequence.import_cache(serde_json::from_str(&header).unwrap(), &mut &saved[..]).unwrap();
        let (reused, found) = read(&mut sequence, &around(other));
        let (_, cold) = read(&mut sibling(network), &around(other));
        assert!(reused <= 4 && found == cold && found != of_cat, "{case} reused {reused}");
    }

    sequence.import_cache(serde_json::from_str(&header).unwrap(), &mut &saved[..]).unwrap();
    let (reused, again) = read(&mut sequence, &around(Segment::Embeddings(&cat)));
    assert!(reused >= 10 && largest_gap(&again, &of_cat) < 0.03, "{case} reused {reused}");
    sequence.rewind(9);
    assert!(sequence.tokens().len() <= 4, "{case} was rewound into a segment of embeddings");
}

fn segments_hold(load: Load) {
    for case in CASES {
        let network = load(case).network().clone();
        embeddings_equal_their_tokens(&network, case);
        other_rows_never_reuse_a_cache(&network, case);
    }
}

/// Puts the hidden states through the output matrix here, and holds the result to transformers' log-probabilities.
/// Granite divides its logits, which must not show in its hidden states.
fn hidden_states_lead_to_the_expected_logprobs(load: Load) {
    for case in CASES.into_iter().chain(["granite"]) {
        let mut sequence = load(case);
        let expected = assemble::expected(case);
        let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].clone()).unwrap();
        let wanted: Vec<f64> = serde_json::from_value(expected["logprobs"].clone()).unwrap();
        sequence.feed(&tokens[..wanted.len()], &|| false).unwrap();

        let Network { spec, weights, .. } = &**sequence.network();
        let head = weights.head.matrix.to_floats();
        let hidden = sequence.hidden_states(0..wanted.len()).unwrap();
        let mut error = 0.0;
        for ((state, &next), wanted) in hidden.chunks(spec.hidden).zip(&tokens[1..]).zip(&wanted) {
            let logit = |row: &[f32]| {
                let logit = row.iter().zip(state).map(|(a, b)| a * b).sum::<f32>() / spec.logit_divisor;
                f64::from(spec.logit_cap.map_or(logit, |cap| cap * (logit / cap).tanh()))
            };
            let logits: Vec<f64> = head.chunks(spec.hidden).map(logit).collect();
            error += (logits[next as usize] - logits.iter().map(|it| it.exp()).sum::<f64>().ln() - wanted).abs();
        }
        assert_eq!(hidden.len(), wanted.len() * spec.hidden);
        assert!(error / wanted.len() as f64 <= FLOAT_BOUND, "{case} has a total error of {error}");
    }
}

/// The decoder's side of a picture: positions on three axes with deepstack rows, and attention in both directions.
fn pictures_match_the_reference(load: Load) {
    for case in ["qwen3_vl", "gemma4-two-way"].map(assemble::vision_case) {
        let [found, expected] = [load(&case), on_cpu(&case, Kernels::Reference)].map(|sequence| {
            let network = sequence.network();
            let [mut rows, more] = [1, 2].map(|seed| embeddings_of(network, &tokens(seed, 12), 0));
            if !network.spec.has_two_way_pictures() {
                (rows.grid, rows.deepstack) = (Some(Grid { rows: 3, columns: 4 }), vec![more.rows]);
            }
            let prompt = [Segment::Tokens(&[1, 2, 3]), Segment::Embeddings(&rows), Segment::Tokens(&[4])];
            logits_of_each_row(network, &prompt)
        });
        let mean = found.iter().zip(&expected).map(|(a, b)| f64::from(a - b).abs()).sum::<f64>() / found.len() as f64;
        assert!(mean <= FLOAT_BOUND, "{case} has a mean error of {mean}");
    }
}

fn scans_and_short_convolutions_rewind(load: Load) {
    for case in ["nemotron_h", "lfm2"] {
        let network = load(case).network().clone();
        assert_rewinds_hold(case, &|| sibling(&network));
    }
}

/// Declares each test for one back end. `$is_present` says whether this machine has it.
macro_rules! on_backend {
    ($(#[$attribute:meta])* $name:ident, $load:expr) => {
        mod $name {
            use super::*;

            on_backend!(@one $(#[$attribute])* interleaved_sequences_equal_separate_runs, $load);
            on_backend!(@one $(#[$attribute])* networks_share_a_backend, $load);
            on_backend!(@one $(#[$attribute])* segments_hold, $load);
            on_backend!(@one $(#[$attribute])* pictures_match_the_reference, $load);
            on_backend!(@one $(#[$attribute])* scans_and_short_convolutions_rewind, $load);
            on_backend!(@one $(#[$attribute])* hidden_states_lead_to_the_expected_logprobs, $load);
        }
    };
    (@one $(#[$attribute:meta])* $test:ident, $load:expr) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            super::$test(&$load);
        }
    };
}

on_backend!(reference, |case| on_cpu(case, Kernels::Reference));
on_backend!(cpu, |case| on_cpu(case, Kernels::Fast));

#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod shaders {
    use super::*;
    use crate::load::device::tests::split::open;

    on_backend!(
        #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
        whole,
        |case| load_on(case, &options(Device::Metal), Device::Metal, &open).on(Device::Metal)
    );
    on_backend!(
        #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
        divided,
        |case| split_between(case, &open)
    );
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::*;
    use crate::load::device::tests::cuda::open;

    on_backend!(
        #[ignore = "needs an NVIDIA GPU or the simulator"]
        whole,
        |case| load_on(case, &options(Device::Cuda), Device::Cuda, &open).on(Device::Cuda)
    );
    on_backend!(
        #[ignore = "needs an NVIDIA GPU or the simulator"]
        divided,
        |case| split_between(case, &open)
    );
}

/// The pool has room for one job and panics at a second, so this also shows that the steps take turns.
#[test]
fn two_networks_on_two_threads_share_one_thread_pool() {
    let first = on_cpu("llama", Kernels::Fast).network().clone();
    let networks = [load_beside("qwen3_5", &first), first];
    let expected = networks.each_ref().map(|network| run_alone(sibling(network), 1));
    std::thread::scope(|scope| {
        for (network, expected) in networks.iter().zip(&expected) {
            scope.spawn(move || (0..20).for_each(|_| assert!(run_alone(sibling(network), 1) == *expected)));
        }
    });
}

#[test]
fn text_before_other_rows_is_reused_and_a_prompt_may_end_in_rows() {
    let mut sequence = on_cpu("llama", Kernels::Fast);
    let [cat, dog] = [1, 2].map(|seed| picture(sequence.network(), seed));
    let [cat, dog] = [&cat, &dog].map(Segment::Embeddings);
    let text = Segment::Tokens(&[1, 2, 3, 4]);
    let prompts = [[text, cat, cat], [text, cat, dog], [text, cat, dog], [text, dog, dog], [cat, dog, text]];
    assert_eq!(prompts.map(|prompt| read(&mut sequence, &prompt).0), [0, 10, 10, 4, 0]);
}

#[test]
fn a_picture_gives_the_same_logits_in_chunks_of_any_size() {
    let logits = |chunk: usize| {
        let network = on_cpu("qwen3_5", Kernels::Fast).network().clone();
        let mut network = Arc::into_inner(network).unwrap();
        network.chunk = chunk;
        let [rows, more] = [1, 2].map(|seed| picture(&network, seed));
        let rows = Embeddings { grid: Some(Grid { rows: 2, columns: 3 }), deepstack: vec![more.rows], ..rows };
        let mut sequence = Sequence::new(Arc::new(network)).unwrap();
        let (_, logits) = read(&mut sequence, &[Segment::Tokens(&[1, 2]), Segment::Embeddings(&rows)]);
        assert_eq!(sequence.contents().next_position(), 5);
        logits
    };
    assert!([1, 2, 4].into_iter().all(|chunk| logits(chunk) == logits(512)));
}

#[test]
fn malformed_embeddings_are_refused() {
    let mut sequence = on_cpu("llama", Kernels::Fast);
    let good = picture(sequence.network(), 1);
    let short = Embeddings { rows: good.rows[1..].to_vec(), ..good.clone() };
    let on_grid = |rows| Embeddings { grid: Some(Grid { rows, columns: 3 }), ..good.clone() };
    let too_deep = Embeddings { deepstack: vec![good.rows.clone(); 99], ..good.clone() };
    for bad in [short, on_grid(1), on_grid(2), too_deep] {
        let refusal = sequence.step(Segment::Embeddings(&bad), 1, &|| false).unwrap_err();
        assert!(matches!(refusal, Abort::Failed(errors) if errors[0].code == Code::InputInvalid));
    }

    let mut saved = Vec::new();
    step(&mut sequence, Segment::Embeddings(&good), 0);
    sequence.export_cache(&mut saved).unwrap();
    let mut header = serde_json::to_value(sequence.contents()).unwrap();
    header["embeddings"][0]["slots"]["end"] = 7.into();
    let contents: Contents = serde_json::from_value(header).unwrap();
    assert!(sequence.import_cache(contents, &mut &saved[..]).is_err() && sequence.tokens().is_empty());
}
