//! Draft models and draft heads beside their targets on a GPU's back end.

use super::*;
use crate::load::Started;

/// A recurrent model drafts for a dense one, so that neither could pass on the other's kernels or caches.
const TARGET: &str = "llama";
const DRAFT: &str = "qwen3_5";

fn assert_a_draft_model_holds(open: Opener) {
    let (folder, mut with_draft) = (TempDir::new().unwrap(), options(Device::Cuda));
    with_draft.draft = Some(assemble::assemble(DRAFT, folder.path()));
    let plan = |case, options: &LoadOptions, free| {
        let (plan, diagnostics) = plan_with(case, options, |findings| open_within(options, free, open, findings));
        (plan.unwrap(), diagnostics)
    };

    let (whole, mut diagnostics) = plan(TARGET, &with_draft, u64::MAX);
    let started = testing::with_job(&mut diagnostics, |job| whole.load(None, job)).unwrap();
    let Started { mut sequence, report, draft: Some(mut draft), .. } = started else { panic!("{diagnostics:?}") };
    let backend = sequence.network().backend.clone();
    assert!(backend.device == Device::Cuda && draft.sequence.network().backend.is(&backend));
    assert!(!diagnostics.iter().any(|it| it.message.contains("failed its check")), "{diagnostics:?}");
    assert_scores_as_expected(DRAFT, &mut draft.sequence, FLOAT_BOUND);
    assert_scores_as_expected(TARGET, &mut sequence, FLOAT_BOUND);
    assert_eq!(backend.new_fallbacks(), []);

    // The target's plan holds the draft model's memory too.
    let [target_alone, draft_alone] =
        [TARGET, DRAFT].map(|case| division(&plan(case, &options(Device::Cuda), u64::MAX).0.report()).gpu_memory);
    let together = division(&report).gpu_memory;
    assert_eq!(together.cache_bytes, target_alone.cache_bytes + draft_alone.cache_bytes);
    assert!(together.weights_bytes > target_alone.weights_bytes + draft_alone.weights_bytes / 2);

    // The draft model is given up before the CPU gets any of the target.
    let mut drafted = placements(TARGET, &with_draft, open);
    drafted.retain(|report| report.drafter.is_some());
    assert!(drafted.iter().all(|report| division(report).on_cpu().is_none()));
    let (tighter, diagnostics) = plan(TARGET, &with_draft, need(&drafted[drafted.len() - 1]) - 1);
    assert!(tighter.report().drafter.is_none() && diagnostics.iter().any(|it| it.code == Code::DraftUnused));
}

#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_draft_model_holds_on_shaders() {
    assert_a_draft_model_holds(&split::open);
}

#[cfg(feature = "cuda")]
mod on_cuda {
    use super::*;
    use crate::backend::cuda::tests::{GRAPH_LAUNCHES, LAUNCHES};
    use crate::backend::sampling::{SampleRequest, SamplingParams};

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn a_draft_model_holds() {
        assert_a_draft_model_holds(&cuda::open);
    }

    /// One round of speculation: the head guesses two tokens, the model checks them, and the last is rejected.
    fn speculate(model: &mut Sequence) {
        let greedy = SampleRequest {
            rules: SamplingParams::new(&Default::default()),
            exclude_top: false,
            point: 0.0,
            seen: &[],
            allowed: None,
            forced: None,
            wants_logprobs: false,
        };
        let length = model.tokens().len();
        for depth in 0..2 {
            assert!(model.draft(5, depth).unwrap());
            model.sample_draft(&greedy).unwrap();
        }
        model.mark().unwrap();
        model.feed(&[5, 6, 7], &|| false).unwrap();
        for output in 0..2 {
            model.sample(output, &greedy).unwrap();
        }
        model.rewind(length + 2);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn rounds_of_speculation_with_a_head_are_sent_as_graphs() {
        for name in ["qwen3_5", "glm4_moe", "gemma4"] {
            let case = testing::HEADS.iter().find(|case| case.name == name).unwrap();
            let (mut options, mut diagnostics) = (options(Device::Cuda), Vec::new());
            options.draft = case.draft_path();
            let open_gpu = |findings: &Findings| open_within(&options, u64::MAX, &cuda::open, findings);
            let checkpoint = Checkpoint::open(&case.model_path()).unwrap();
            let plan = Plan::with_gpu(&checkpoint, &options, open_gpu, &mut diagnostics).unwrap();
            let (mut model, _) = testing::start(plan, &mut diagnostics).unwrap();
            model.feed(&[1, 2, 3], &|| false).unwrap();
            let round = |_| {
                let before = [LAUNCHES.get(), GRAPH_LAUNCHES.get()];
                speculate(&mut model);
                [LAUNCHES.get() - before[0], GRAPH_LAUNCHES.get() - before[1]]
            };
            let rounds: Vec<_> = (0..8).map(round).collect();
            // Only the sampler's two launches for a later row are too few for a graph.
            assert!(rounds[6..].iter().all(|&[all, in_graphs]| all - in_graphs <= 2), "{name}: {rounds:?}");
        }
    }
}
