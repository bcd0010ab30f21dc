//! Whole models on CUDA: on a GPU, or on the simulator. What needs all of the GPU's memory is in `tests/gpu_memory.rs`.

use sconce_protocol::{Code, Device};

use super::*;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::tests::{GRAPH_FAULT, GraphFault, LAST_WATCH, LAUNCHES, kernel_cache};

pub(super) fn open() -> Result<Box<dyn AnyGpu>> {
    Ok(Box::new(Cuda::open(Some(&kernel_cache()))?))
}

pub(super) fn open_without_slab() -> Result<Box<dyn AnyGpu>> {
    let cuda = Cuda::open(Some(&kernel_cache()))?;
    cuda.do_without("slab");
    Ok(Box::new(cuda))
}

fn load(case: &str, gpu_free: u64) -> Loaded {
    load_within(case, &options(Device::Cuda), gpu_free, &open)
}

/// A kernel may decline a tiny model's shapes, but none may fail, or be wanted without having been checked.
#[track_caller]
pub(super) fn assert_holds(case: &str, mut loaded: Loaded, expected: &[Code], bound: f64) {
    loaded.diagnostics.retain(|it| it.code != Code::KernelFallback || !it.message.contains("does not take"));
    assert_eq!(loaded.codes(), expected, "{case}: {:?}", loaded.diagnostics);
    let mut model = loaded.on(Device::Cuda);
    assert_scores_as_expected(case, &mut model, bound);
    assert_eq!(model.network().backend.new_fallbacks(), [], "{case}");
}

fn assert_cases_hold(group: &str, bound: f64) {
    cases_with_numbers(&[group]).iter().for_each(|case| assert_holds(case, load(case, u64::MAX), &[], bound));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn dense_cases_hold() {
    assert_cases_hold("dense", FLOAT_BOUND);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn moe_cases_hold() {
    assert_cases_hold("moe", FLOAT_BOUND);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn newer_cases_hold() {
    assert_cases_hold("newer", FLOAT_BOUND);
}

/// The GGUF cases cover these families' other mechanisms.
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn layouts_that_only_safetensors_have_hold() {
    for case in ["qwen3_vl_moe", "qwen3_next", "lfm2-biases"] {
        assert_holds(case, load(case, u64::MAX), &[], FLOAT_BOUND);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn adapter_cases_hold() {
    for case in assemble::adapter_cases() {
        let is_quantized = ["gguf-Q", "on-mlx-", "gpt-oss"].iter().any(|part| case.contains(part));
        assert_holds(&case, load(&case, u64::MAX), &[], if is_quantized { QUANTIZED_BOUND } else { FLOAT_BOUND });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn draft_heads_hold() {
    assert_heads_hold(&open);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn quant_cases_hold() {
    assert_cases_hold("quant", QUANTIZED_BOUND);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn grouped_int4_cases_hold() {
    assert_cases_hold("grouped-int4", QUANTIZED_BOUND);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn gguf_cases_hold() {
    assert_cases_hold("gguf", QUANTIZED_BOUND);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_model_holds_without_its_tables_and_at_its_first_and_last_split() {
    for case in ["gemma4-shared-kv", "qwen3_5_moe", "deepseek_v32"] {
        let reports = placements(case, &options(Device::Cuda), &open);
        let (whole, split) = reports.split_at(reports.partition_point(|it| division(it).on_cpu().is_none()));
        assert_holds(case, load(case, need(&whole[whole.len() - 1])), &[], FLOAT_BOUND);
        for planned in [&split[0], &split[split.len() - 1]] {
            assert_holds(case, load(case, need(planned)), &[Code::DeviceFallback], FLOAT_BOUND);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn rewinds_drafts_and_saved_caches_hold_whole_and_split() {
    for case in ["gemma3_text", "qwen3_5"] {
        let splits = splits(case, &options(Device::Cuda), &open);
        for free in [u64::MAX, need(&splits[splits.len() / 2])] {
            assert_rewinds_hold(case, &|| load(case, free).on(Device::Cuda));
        }
    }
}

/// Runs of single tokens, between which drafts are undone, states move, and the pool is used otherwise.
fn logits_of_a_rough_reply(model: &mut Sequence) -> Vec<Vec<f32>> {
    let (mut rng, mut tokens, mut rows) = (fastrand::Rng::with_seed(5), vec![7], Vec::new());
    for round in 0..6 {
        for _ in 0..7 {
            model.step(Segment::Tokens(&tokens[model.tokens().len()..]), 1, &|| false).unwrap();
            rows.push(model.logits(0..1).unwrap());
            tokens.push(rng.u32(..256));
        }
        match round % 3 {
            0 => model.mark().unwrap(),
            1 => {
                model.mark().unwrap();
                model.feed(&[1, 2, 3], &|| false).unwrap();
                model.rewind(tokens.len() - 1);
            }
            _ => {
                model.snapshot().unwrap();
                model.step(Segment::Tokens(&[4]), 0, &|| false).unwrap();
                model.feed(&[5], &|| false).unwrap();
                model.rewind(tokens.len() - 1);
            }
        }
    }
    rows
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn tokens_sent_as_graphs_give_the_same_logits_to_the_bit() {
    // The last has no fast attention, so its launches name the position and differ from token to token.
    let cases = ["gemma4-shared-kv", "qwen3_5_moe", "gpt_oss", "deepseek_v32", "llama"];
    for (case, idle) in cases.into_iter().zip([None, None, None, None, Some("attend_tiles")]) {
        let [(by_graphs, graphs), (one_by_one, none)] = [true, false].map(|uses_graphs| {
            let loaded = load_on(case, &options(Device::Cuda), Device::Cuda, &|| {
                let cuda = Cuda::open(Some(&kernel_cache()))?;
                cuda.watch().idle = idle;
                if !uses_graphs {
                    cuda.do_without("graphs");
                }
                Ok(Box::new(cuda))
            });
            let logits = logits_of_a_rough_reply(&mut loaded.on(Device::Cuda));
            (logits, LAST_WATCH.take().final_counts.graph_launches)
        });
        assert!(by_graphs == one_by_one, "{case}");
        // The check at load sends up to four graphs of its own.
        assert!(none == 0 && (graphs > 4 || idle.is_some()), "{case}: {graphs} and {none}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_token_takes_a_known_number_of_launches() {
    // Each case with its launches when it runs whole, and when the CPU runs the least part that it can.
    let expected = [
        ("llama", [15, 13]),
        ("gemma3_text", [36, 34]),
        ("gemma4-shared-kv", [65, 61]),
        ("gemma4-moe", [35, 33]),
        ("qwen3_5_moe", [53, 50]),
        ("gpt_oss", [31, 21]),
        ("deepseek_v32", [61, 58]),
    ];
    let found = expected.map(|(case, _)| {
        let divided = need(&splits(case, &options(Device::Cuda), &open_without_slab)[0]);
        let launches = [u64::MAX, divided].map(|free| {
            let mut model = load_within(case, &options(Device::Cuda), free, &open_without_slab).on(Device::Cuda);
            model.feed(&[1, 2, 3], &|| false).unwrap();
            model.logits(0..1).unwrap();
            let before = LAUNCHES.get();
            model.feed(&[4], &|| false).unwrap();
            model.logits(0..1).unwrap();
            LAUNCHES.get() - before
        });
        (case, launches)
    });
    assert_eq!(found, expected);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_damaged_weight_is_not_blamed_on_the_gpu_and_reaches_the_logits() {
    let loaded = load("tensor-nan", u64::MAX);
    assert!(loaded.diagnostics.iter().all(|it| it.message.contains("does not take")), "{:?}", loaded.diagnostics);
    let mut model = loaded.on(Device::Cuda);
    model.feed(&[1, 2], &|| false).unwrap();
    assert!(model.logits(1..2).unwrap().iter().any(|logit| logit.is_nan()));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_faulty_kernel_is_named_and_the_answers_stay() {
    for kernel in ["look_up_tokens", "fill_angles"] {
        let mut loaded = load_on("llama", &options(Device::Cuda), Device::Cuda, &|| {
            let cuda = Cuda::open(Some(&kernel_cache()))?;
            cuda.watch().idle = Some(kernel);
            Ok(Box::new(cuda))
        });
        let place = loaded.diagnostics.iter().position(|it| it.message.contains(kernel)).expect(kernel);
        let Diagnostic { code, message, hint, .. } = loaded.diagnostics.remove(place);
        assert!(code == Code::KernelFallback && hint.contains("report"), "{hint}");
        assert!(message.contains(&format!("CUDA's {kernel} failed its check")), "{message}");
        assert_holds("llama", loaded, &[], FLOAT_BOUND);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn an_integrated_gpu_holds_both_shares_in_one_memory_and_never_splits() {
    let case = "qwen3_moe";
    let reports = placements(case, &options(Device::Cuda), &open);
    let options = options(Device::Auto);
    let on_integrated = |free, findings: &Findings| {
        Some(OpenGpu { unified_memory: true, ..open_within(&options, free, &open, findings)? })
    };
    let plan = |free| plan_with(case, &options, |findings| on_integrated(free, findings)).0.unwrap().report();
    let leanest_whole = reports.iter().rfind(|it| division(it).on_cpu().is_none()).unwrap();
    let both_shares = need(leanest_whole) + division(leanest_whole).host_memory.total_bytes();
    let report = plan(both_shares);
    assert_eq!((report.device, report.division, report.memory), (Device::Cuda, None, leanest_whole.memory));
    assert_eq!(plan(both_shares - 1).device, Device::Cpu);
    assert_eq!(plan(u64::MAX / 1000).memory, reports[0].memory);
    let loaded = load_with(case, &options, Device::Cuda, |findings| on_integrated(both_shares, findings));
    assert_holds(case, loaded, &[], FLOAT_BOUND);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_check_sends_a_layer_with_experts_or_the_delta_rule_as_a_graph() {
    for case in ["gpt_oss", "qwen3_5_moe"] {
        GRAPH_FAULT.set(Some(GraphFault::Always));
        let loaded = load(case, u64::MAX);
        GRAPH_FAULT.set(None);
        let is_noticed = |it: &Diagnostic| it.message.contains("in a layer of the model");
        assert!(loaded.diagnostics.iter().any(is_noticed), "{case}: {:?}", loaded.diagnostics);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_way_of_launching_that_spoils_fast_kernels_is_named_and_stays_off() {
    let has_dependent_launch = crate::backend::cuda::tests::open().has_dependent_launch();
    let faults = [(GraphFault::Always, "graphs"), (GraphFault::WithDependentLaunch, "overlap")];
    for (fault, name) in faults.into_iter().take(1 + usize::from(has_dependent_launch)) {
        GRAPH_FAULT.set(Some(fault));
        let mut loaded = load("llama", u64::MAX);
        loaded.diagnostics.retain(|it| !it.message.contains("does not take"));
        let [Diagnostic { code, message, .. }] = &loaded.diagnostics[..] else { panic!("{:?}", loaded.diagnostics) };
        assert!(*code == Code::KernelFallback && message.contains("in a layer of the model"), "{message}");
        assert!(message.starts_with(&format!("CUDA's {name} failed its check")), "{message}");

        // A later check, as for a head or a tower, may have no layer that would show the fault.
        let mut model = loaded.on(Device::Cuda);
        assert_eq!(model.network().backend.add_weights(&Default::default()).unwrap(), []);
        let found = logits_of_a_rough_reply(&mut model);
        drop(model);
        let graphs = LAST_WATCH.take().final_counts.graph_launches;
        assert_eq!(graphs > 20, name == "overlap", "{graphs} graphs");
        GRAPH_FAULT.set(None);
        assert!(found == logits_of_a_rough_reply(&mut load("llama", u64::MAX).on(Device::Cuda)), "{fault:?}");
    }
}
