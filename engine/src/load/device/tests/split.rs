//! Models that are too large for a GPU with memory of its own. Metal's back end, or its emulator, plays that GPU.

use sconce_protocol::{Code, Device, LoadOptions};

use super::*;
use crate::backend::Error;
use crate::backend::shaders::Gpu;
use crate::backend::shaders::tests::{Fault, Watch};
use crate::load::device::messages::not_built_in;

pub(super) fn open() -> Result<Box<dyn AnyGpu>> {
    Ok(Box::new(Gpu::new(Watch::default().driver())?))
}

fn load_watched(case: &str, options: &LoadOptions, gpu_free: u64, watch: &Watch) -> Loaded {
    load_within(case, options, gpu_free, &|| Ok(Box::new(Gpu::new(watch.driver())?)))
}

fn load(case: &str, options: &LoadOptions, gpu_free: u64) -> Loaded {
    load_within(case, options, gpu_free, &open)
}

fn assert_every_split_holds(cases: &[&str], bound: f64) {
    let options = options(Device::Cuda);
    for (case, planned) in
        cases.iter().flat_map(|case| splits(case, &options, &open).into_iter().map(move |it| (case, it)))
    {
        let (watch, on_cpu) = (Watch::default(), division(&planned).on_cpu().unwrap());
        let loaded = load_watched(case, &options, need(&planned), &watch);
        assert_eq!(loaded.codes(), [Code::DeviceFallback], "{case}: {:?}", loaded.diagnostics);
        assert!(loaded.diagnostics[0].message.contains(&on_cpu), "{case}: {:?}", loaded.diagnostics);
        let (mut model, checked) = (loaded.on(Device::Cuda), std::mem::take(&mut watch.log().launched));
        assert_scores_as_expected(case, &mut model, bound);
        let launched = std::mem::take(&mut watch.log().launched);
        assert!(!launched.is_empty() && launched.iter().all(|it| checked.contains(it)), "{case} with {on_cpu}");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn dense_families_hold_at_every_split() {
    assert_every_split_holds(&["llama", "gemma3_text", "gemma4-shared-kv", "qwen3_5", "lfm2"], FLOAT_BOUND);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn families_with_experts_hold_at_every_split() {
    let cases =
        ["gpt_oss", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "gemma4-moe", "qwen3_5_moe", "nemotron_h-latent"];
    assert_every_split_holds(&cases, FLOAT_BOUND);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn adapters_hold_at_every_split() {
    assert_every_split_holds(&[&assemble::adapter_case("peft-on-deepseek_v3")], FLOAT_BOUND);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn adapted_experts_that_are_left_to_the_cpu_stay_there() {
    let (case, options) = (assemble::adapter_case("peft-on-gpt_oss"), options(Device::Cuda));
    let launches = |planned: &LoadReport| {
        let watch = Watch::default();
        let mut model = load_watched(&case, &options, need(planned), &watch).on(Device::Cuda);
        watch.log().launched.clear();
        model.feed(&[3], &|| false).unwrap();
        model.logits(0..1).unwrap();
        watch.log().launched.len()
    };
    let splits = splits(&case, &options, &open);
    assert_eq!([0, 1].map(|index| division(&splits[index]).cpu_layers), [0, 0]);
    assert!(launches(&splits[1]) < launches(&splits[0]));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn quantized_cases_hold_at_every_split() {
    assert_every_split_holds(&["gguf-mixed-experts", "mlx-gpt_oss", "colibri-g64"], QUANTIZED_BOUND);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn the_chunk_goes_first_then_the_table_then_experts_then_layers_then_the_slab() {
    let mut options = options(Device::Cuda);
    options.context = Some(8192);
    let reports = placements("qwen3_moe", &options, &open);
    let on_cpu: Vec<_> = reports.iter().filter_map(|report| division(report).on_cpu()).collect();
    // The slab is as large as one layer's experts, so at least two layers give theirs up. The last has no slab.
    let expected = [
        "the experts of 2 layers",
        "the experts of 3 layers",
        "the experts of 3 layers and the output matrix",
        "the experts of 2 layers, the last layer and the output matrix",
        "the experts of 1 layer, the last 2 layers and the output matrix",
        "the experts of 1 layer, the last 2 layers and the output matrix",
    ];
    assert_eq!(on_cpu, expected);
    let whole = reports[..reports.len() - expected.len()].iter().map(|report| {
        let loaded = load("qwen3_moe", &options, need(report));
        assert_eq!(loaded.diagnostics, []);
        let has_table = division(report).gpu_memory.weights_bytes == division(&reports[0]).gpu_memory.weights_bytes;
        (loaded.on(Device::Cuda).network().chunk, has_table)
    });
    assert_eq!(whole.collect::<Vec<_>>(), [(4096, true), (2048, true), (1024, true), (512, true), (512, false)]);
    let hint = &load("qwen3_moe", &options, need(&reports[5])).diagnostics[0].hint;
    assert!(hint.contains("would fit with a context limit of 4096"), "{hint}");
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn the_gpu_gets_no_weights_of_the_cpus_in_decode() {
    let options = options(Device::Cuda);
    let splits = splits("qwen3_moe", &options, &open);
    let first = division(&splits[0]);
    let one_layers_experts = first.host_memory.weights_bytes / first.cpu_expert_layers as u64;
    for planned in splits {
        let watch = Watch::default();
        let mut model = load_watched("qwen3_moe", &options, need(&planned), &watch).on(Device::Cuda);
        *watch.log() = Default::default();
        model.feed(&[3], &|| false).unwrap();
        model.logits(0..1).unwrap();
        // Norms, tables and activations are sent. A layer's experts, or the output matrix, would be far more.
        let (written, division) = (watch.log().written_bytes as u64, division(&planned));
        assert!(written < one_layers_experts / 2, "{written} with {division:?}");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn without_room_for_one_layer_auto_falls_back_and_cuda_is_refused() {
    let least = need(placements("llama", &options(Device::Cuda), &open).last().unwrap());
    let [fallen, refused] = [Device::Auto, Device::Cuda].map(|device| load("llama", &options(device), least - 1));
    assert_eq!((fallen.codes(), refused.codes()), (vec![Code::DeviceFallback], vec![Code::MemoryShort]));
    assert!(refused.model.is_none() && refused.diagnostics[0].hint.contains("nvidia-smi"));
    fallen.on(Device::Cpu);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn the_host_needs_memory_only_for_its_own_part() {
    let mut options = options(Device::Cuda);
    let on_cpu = load("llama", &super::options(Device::Cpu), 0).model.unwrap().1.memory.total_bytes();
    for planned in placements("llama", &super::options(Device::Cuda), &open) {
        let on_host = division(&planned).host_memory.total_bytes();
        assert!(on_host < on_cpu);
        options.memory_free = Some(on_host);
        load("llama", &options, need(&planned)).on(Device::Cuda);
        options.memory_free = Some(on_host - 1);
        let refused = load("llama", &options, need(&planned));
        assert!(refused.model.is_none() && refused.codes().contains(&Code::MemoryShort));
    }

    // The CPU cannot stand in for a GPU that fails its check.
    let watch = Watch::default();
    watch.log().fault = Some(("multiply_vector", Fault::WritesNothing));
    (options.device, options.memory_free) = (Device::Auto, Some(on_cpu - 1));
    let refused = load_watched("llama", &options, u64::MAX, &watch);
    assert_eq!((refused.codes(), refused.model.is_none()), (vec![Code::DeviceFallback, Code::MemoryShort], true));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn experts_that_fit_neither_stay_on_disk() {
    for case in ["qwen3_moe", "gemma4-moe"] {
        let mut options = options(Device::Cuda);
        let mut splits = splits(case, &options, &open);
        splits.retain(|report| division(report).host_memory.streamable_bytes > 0);
        assert!(splits.len() > 1);
        for planned in splits {
            options.memory_free = Some(division(&planned).host_memory.least_bytes());
            let loaded = load(case, &options, need(&planned));
            assert_eq!(loaded.codes(), [Code::DeviceFallback, Code::ExpertsOnDisk]);
            assert!(loaded.model.as_ref().unwrap().1.experts_on_disk);
            assert_scores_as_expected(case, &mut loaded.on(Device::Cuda), FLOAT_BOUND);
        }
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn any_series_of_rewinds_drafts_and_restores_equals_the_cpus_cold_run() {
    let options = options(Device::Cuda);
    for case in ["gemma3_text", "gemma4-shared-kv", "qwen3_5"] {
        let splits = splits(case, &options, &open);
        assert_rewinds_hold(case, &|| load(case, &options, need(&splits[splits.len() / 2])).on(Device::Cuda));
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_draft_is_cheap_only_if_the_gpu_has_the_whole_model() {
    let options = options(Device::Cuda);
    let costs = |free| load("llama", &options, free).on(Device::Cuda).network().step_costs;
    let (whole, split) = (costs(u64::MAX), costs(need(&splits("llama", &options, &open)[0])));
    assert!(whole.step(4) < 1.25 && whole.step(5) > 1.5);
    assert_eq!(split.step(4), crate::testing::with_long_context("llama")().network().step_costs.step(4));
}

#[test]
fn without_a_gpu_auto_falls_back_and_cuda_is_refused() {
    let load = |device| load_on("llama", &options(device), Device::Cuda, &|| Err(Error::failed("there is no driver")));
    let [auto, named, other, cpu] = [Device::Auto, Device::Cuda, Device::Metal, Device::Cpu].map(load);
    assert_eq!(auto.diagnostics[0].message, "CUDA cannot be used: there is no driver. The model runs on the CPU.");
    assert!(auto.diagnostics[0].hint.contains("a driver") && named.model.is_none() && other.model.is_none());
    assert_eq!((named.codes(), cpu.codes()), (vec![Code::DeviceUnavailable], vec![]));
    auto.on(Device::Cpu);
}

#[test]
fn a_build_without_cuda_points_to_the_other() {
    let note = not_built_in(Device::Auto, true).unwrap();
    assert!(note.code == Code::GpuUnused && note.hint.contains("--features cuda"));
    assert_eq!([not_built_in(Device::Auto, false), not_built_in(Device::Cpu, true)], [None, None]);
    let refusal = not_built_in(Device::Cuda, false).unwrap();
    assert!(refusal.is_error() && refusal.hint.contains("--features cuda") != cfg!(target_os = "macos"));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_default_context_takes_no_weights_off_the_gpu() {
    let folder = TempDir::new().unwrap();
    let path = assemble::assemble("qwen3_moe", folder.path());
    let mut config: Value = serde_json::from_slice(&fs::read(path.join("config.json")).unwrap()).unwrap();
    config["max_position_embeddings"] = (1 << 20).into();
    fs::write(path.join("config.json"), config.to_string()).unwrap();
    let checkpoint = Checkpoint::open(&path).unwrap();
    let report = |context, free| {
        let mut options = options(Device::Cuda);
        options.context = context;
        let open_gpu = |findings: &Findings| open_within(&options, free, &open, findings);
        Plan::with_gpu(&checkpoint, &options, open_gpu, &mut Vec::new()).map(|plan| plan.report())
    };
    let is_whole = |report: &LoadReport| division(report).on_cpu().is_none();
    let most = need(&report(Some(65_536), u64::MAX).unwrap());
    let mut contexts = Vec::new();
    for free in (300_000_000..2 * most).step_by(200_000) {
        if report(Some(2048), free).is_some_and(|shortest| is_whole(&shortest)) {
            let chosen = report(None, free).unwrap();
            assert!(is_whole(&chosen) && (chosen.context <= 8192 || need(&chosen) <= free / 5 * 4), "{chosen:?}");
            contexts.push(chosen.context);
        }
    }
    contexts.dedup();
    assert_eq!(contexts, [2048, 4096, 8192, 16_384, 32_768, 65_536]);

    // A model that is divided at any length is divided no further.
    let on_cpu = |context, free| report(context, free).map(|report| division(&report).on_cpu());
    let (whole, mut costly) = (need(&report(Some(2048), u64::MAX).unwrap()), 0);
    for free in (300_000_000..whole).step_by(20_000) {
        if let Some(Some(least)) = on_cpu(Some(2048), free) {
            assert_eq!(on_cpu(None, free), Some(Some(least.clone())), "{free} bytes");
            costly += usize::from(on_cpu(Some(4096), free).is_some_and(|longer| longer != Some(least)));
        }
    }
    assert!(costly > 0);
}
