//! Sliding-window models on a GPU, in conversations that are longer than their rings.

use std::sync::Arc;

use super::*;

const LONG_CONTEXT: usize = 1024;
/// With steps of this length, the rings of the cases have 320 slots.
const CHUNK: usize = 48;

fn long_options(device: Device, context: usize) -> LoadOptions {
    let mut options = options(device);
    options.context = Some(context);
    options
}

fn in_short_steps(sequence: Sequence) -> Sequence {
    let network = sequence.network().clone();
    drop(sequence);
    let mut network = Arc::into_inner(network).unwrap();
    network.chunk = CHUNK;
    Sequence::new(Arc::new(network)).unwrap()
}

/// Returns the length and the logits after each read, and the logits of the draft head's guesses.
fn converse(mut sequence: Sequence) -> Vec<(usize, Vec<f32>)> {
    let (mut rng, mut results) = (fastrand::Rng::with_seed(7), Vec::new());
    let mut read = |sequence: &mut Sequence, count: usize, chunk: usize| {
        // An assistant reads the model's caches, so this is the first use of them after a rewind.
        if sequence.draft(5, 0).unwrap() {
            results.push((sequence.tokens().len(), sequence.draft_logits()));
        }
        for step in (0..count).map(|_| rng.u32(..256)).collect::<Vec<_>>().chunks(chunk) {
            sequence.step(Segment::Tokens(step), 1, &|| false).unwrap();
        }
        results.push((sequence.tokens().len(), sequence.logits(0..1).unwrap()));
    };
    read(&mut sequence, 30, CHUNK);
    sequence.snapshot().unwrap();
    read(&mut sequence, 30, CHUNK);
    sequence.snapshot().unwrap();
    read(&mut sequence, 257, CHUNK);
    read(&mut sequence, 6, 1);
    read(&mut sequence, 77, CHUNK);
    // The ring still has this far back, though it has overwritten both snapshots' windows.
    sequence.rewind(310);
    assert_eq!(sequence.tokens().len(), 310);
    read(&mut sequence, 13, CHUNK);

    let (contents, mut saved) = (sequence.contents().clone(), Vec::new());
    sequence.export_cache(&mut saved).unwrap();
    let mut restored = Sequence::new(sequence.network().clone()).unwrap();
    restored.import_cache(contents, &mut &saved[..]).unwrap();
    read(&mut restored, 2, 1);
    for sequence in [&mut sequence, &mut restored] {
        for (wanted, kept) in [(100, 60), (40, 30), (20, 0)] {
            sequence.rewind(wanted);
            assert_eq!(sequence.tokens().len(), kept);
            read(sequence, 2, CHUNK);
        }
    }
    results
}

fn assert_equals_the_cpu(what: &str, on_gpu: Sequence, on_cpu: Sequence) {
    let network = on_gpu.network().clone();
    let [found, expected] = [on_gpu, on_cpu].map(converse);
    assert_eq!(found.len(), expected.len(), "{what}");
    for ((length, found), (_, expected)) in found.iter().zip(&expected) {
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.1), "{what} after {length} tokens");
    }
    assert_eq!(network.backend.new_fallbacks(), [], "{what}");
}

/// One model has sinks and is split. The other shares its caches among its layers and with its assistant.
fn rings_hold(open: Opener) {
    let on_cpu = long_options(Device::Cpu, LONG_CONTEXT);
    let options = long_options(Device::Cuda, LONG_CONTEXT);
    let free = need(splits("gpt_oss", &options, open).last().unwrap());
    let split = in_short_steps(load_within("gpt_oss", &options, free, open).on(Device::Cuda));
    assert_equals_the_cpu("gpt_oss", split, load_with("gpt_oss", &on_cpu, Device::Cuda, |_| None).on(Device::Cpu));

    let case = testing::HEADS.iter().find(|it| it.name == "gemma4-shared-kv").unwrap();
    let [whole, on_cpu] = [options, on_cpu].map(|mut options| {
        options.draft = case.draft_path();
        let (checkpoint, mut diagnostics) = (Checkpoint::open(&case.model_path()).unwrap(), Vec::new());
        let open_gpu = |findings: &Findings| open_within(&options, u64::MAX, open, findings);
        let plan = Plan::with_gpu(&checkpoint, &options, open_gpu, &mut diagnostics).unwrap();
        let (sequence, report) = testing::start(plan, &mut diagnostics).unwrap();
        assert!(report.device == options.device && report.drafter.is_some(), "{diagnostics:?}");
        sequence
    });
    assert_equals_the_cpu(case.name, in_short_steps(whole), on_cpu);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn rings_hold_on_cuda() {
    rings_hold(&cuda::open);
}

#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod on_shaders {
    use super::*;

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn rings_hold() {
        super::rings_hold(&split::open);
    }

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn the_estimate_counts_the_ring_and_the_snapshots_windows() {
        // Both layers slide, with a window of 8. A slot has a key and a value of 16 halves for each of two heads.
        let bytes = |slots: u64| 2 * slots * (2 * 2 * 16 * 2);
        let reports = placements("mistral", &long_options(Device::Cuda, 65_536), &split::open);
        let caches =
            [&reports[0], &reports[3]].map(division).map(|it| (it.gpu_memory.cache_bytes, it.host_memory.cache_bytes));
        // The steps take 4,096 and 512 tokens. The host's share is rounded up to a tile.
        assert_eq!(caches, [(bytes(4416), bytes(64)), (bytes(832), bytes(64))]);
    }
}
