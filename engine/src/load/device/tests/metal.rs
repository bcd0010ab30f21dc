//! Whole models on the GPU's back end: on Metal on a Mac, and elsewhere on the emulator.

use sconce_protocol::{Code, Device, Kernels, LoadOptions};

use super::{Loaded, Opener, assert_scores_as_expected, cases_with_numbers, load_on, options};
use crate::backend::shaders::Gpu;
use crate::backend::shaders::tests::{Fault, Watch};
use crate::backend::{DeviceInfo, Error};
use crate::job::Abort;

/// The bound on the mean error of a log-probability. candle's kernels round more than ours, and run only on a Mac.
const BOUND: f64 = if cfg!(target_os = "macos") { 0.03 } else { 0.005 };

fn load_with(case: &str, options: &LoadOptions, metal: Opener) -> Loaded {
    load_on(case, options, Device::Metal, metal)
}

fn load_limited(case: &str, options: &LoadOptions, watch: &Watch, limit: impl Fn(&mut DeviceInfo)) -> Loaded {
    load_with(case, options, &|| {
        let mut driver = watch.driver();
        limit(&mut driver.info);
        Ok(Box::new(Gpu::new(driver)?))
    })
}

fn load(case: &str, device: Device, watch: &Watch) -> Loaded {
    load_limited(case, &options(device), watch, |_| {})
}

fn assert_cases_hold(groups: &[&str]) {
    for case in cases_with_numbers(groups) {
        let loaded = load(&case, Device::Metal, &Watch::default());
        assert_eq!(loaded.diagnostics, [], "{case}");
        let mut model = loaded.on(Device::Metal);
        assert_scores_as_expected(&case, &mut model, BOUND);
        assert_eq!(model.network().backend.new_fallbacks(), [], "{case}");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn float_cases_hold() {
    assert_cases_hold(&["dense", "moe", "newer"]);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn siblings_and_hybrids_hold() {
    assert_cases_hold(&["siblings", "hybrids"]);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn quantized_cases_hold() {
    assert_cases_hold(&["quant", "grouped-int4"]);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn adapter_cases_hold() {
    // Between them these take every path of `Adapted`.
    let cases = ["peft-tied-on-llama-tied", "peft-on-deepseek_v3", "peft-on-gpt_oss", "mlx-on-mlx-affine-4bit-g64"];
    for case in cases.map(sconce_assemble::adapter_case) {
        let loaded = load(&case, Device::Metal, &Watch::default());
        assert_eq!(loaded.diagnostics, [], "{case}");
        let mut model = loaded.on(Device::Metal);
        assert_scores_as_expected(&case, &mut model, BOUND);
        assert_eq!(model.network().backend.new_fallbacks(), [], "{case}");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn draft_heads_hold() {
    super::assert_heads_hold(&|| Ok(Box::new(Gpu::new(Watch::default().driver())?)));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn gguf_cases_hold() {
    assert_cases_hold(&["gguf"]);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_damaged_weight_is_not_blamed_on_the_gpu_and_reaches_the_logits() {
    let loaded = load("tensor-nan", Device::Auto, &Watch::default());
    assert_eq!(loaded.diagnostics, []);
    let mut model = loaded.on(Device::Metal);
    model.feed(&[1, 2], &|| false).unwrap();
    assert!(model.logits(1..2).unwrap().iter().any(|logit| logit.is_nan()));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_token_takes_one_wait_and_no_copy_of_weights() {
    for case in ["llama", "mlx-gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4-shared-kv", "gguf-mixed-experts"] {
        let watch = Watch::default();
        let mut model = load(case, Device::Auto, &watch).on(Device::Metal);
        let mapped: usize = watch.log().wrapped.iter().sum();
        let mut step = || {
            *watch.log() = Default::default();
            model.feed(&[3], &|| false).unwrap();
            model.logits(0..1).unwrap();
            let log = watch.log();
            (log.waits, log.written_bytes)
        };
        // The first step sends norms, biases and tables. Later steps send an embedding and angles.
        let (first, second) = (step(), step());
        assert_eq!((first.0, second.0), (1, 1), "{case}");
        assert!(first.1 < mapped / 4 && second.1 < 2048, "{case}: {first:?} {second:?} of {mapped}");
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn decode_is_fused() {
    // Qwen3 has a norm for its queries and one for its keys. Every branch is added by the norm after it.
    let watch = Watch::default();
    let (mut model, report) = load("mlx-affine-4bit-g64", Device::Metal, &watch).model.unwrap();
    watch.log().launched.clear();
    model.feed(&[3], &|| false).unwrap();
    let layer = [
        "normalize_runs",
        "multiply_several by words",
        "prepare_heads",
        "attend_tiles_128",
        "merge_parts",
        "multiply_vector by words",
        "normalize_runs",
        "multiply_gated by words",
        "multiply_vector by words",
    ];
    assert_eq!(watch.log().launched[..layer.len() * report.layers], layer.repeat(report.layers));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_file_larger_than_the_largest_buffer_runs() {
    for case in ["qwen3_moe", "llama-sharded"] {
        let watch = Watch::default();
        let loaded = load_limited(case, &options(Device::Metal), &watch, |info| info.largest_buffer = 96 << 10);
        assert_scores_as_expected(case, &mut loaded.on(Device::Metal), BOUND);
        assert!(watch.log().wrapped.len() > 1);
    }
    let loaded = load_limited("llama", &options(Device::Auto), &Watch::default(), |info| info.largest_buffer = 4096);
    assert!(loaded.diagnostics[0].message.contains("the GPU's largest buffer 4096"), "{:?}", loaded.diagnostics);
    loaded.on(Device::Cpu);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_saved_cache_restores_the_same_logits() {
    for case in ["gemma3_text", "deepseek_v32", "qwen3_5"] {
        let [mut first, mut second] = [(); 2].map(|()| load(case, Device::Metal, &Watch::default()).on(Device::Metal));
        let (tokens, mut saved) = ((0..20).collect::<Vec<u32>>(), Vec::new());
        first.feed(&tokens, &|| false).unwrap();
        first.export_cache(&mut saved).unwrap();
        second.import_cache(first.contents().clone(), &mut &saved[..]).unwrap();
        let [kept, restored] = [first, second].map(|mut model| {
            model.feed(&[7], &|| false).unwrap();
            model.logits(0..1).unwrap()
        });
        assert_eq!(kept, restored, "{case}");
    }
}

const FAULTS: [Fault; 4] =
    [Fault::DoesNotCompile, Fault::WritesNothing, Fault::WritesOneWrongValue, Fault::FailsOnTheDevice];

fn faulty(kernel: &'static str, fault: Fault) -> Watch {
    let watch = Watch::default();
    watch.log().fault = Some((kernel, fault));
    watch
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_faulty_shortcut_is_named_and_never_taken() {
    let shortcuts = [
        ("llama", "multiply_tiles"),
        ("llama", "multiply_gated"),
        ("llama", "prepare_heads"),
        ("llama", "attend_tiles"),
        ("mlx-affine-4bit-g64", "multiply_vector by words"),
        ("mlx-affine-4bit-g64", "multiply_several"),
        ("gguf-Q4_K", "kernel_mul_mv_q4_K"),
        ("gguf-Q8_0", "kernel_mul_mm_q8_0"),
    ];
    for ((case, kernel), fault) in shortcuts.into_iter().flat_map(|it| FAULTS.map(|fault| (it, fault))) {
        let watch = faulty(kernel, fault);
        let loaded = load(case, Device::Metal, &watch);
        assert_eq!(loaded.codes(), [Code::KernelFallback], "{kernel} {fault:?}");
        let message = &loaded.diagnostics[0].message;
        assert!(message.contains(kernel) && message.contains(&watch.driver().info.name), "{message}");
        watch.log().launched.clear();
        assert_scores_as_expected(case, &mut loaded.on(Device::Metal), BOUND);
        assert_eq!(watch.count(kernel), 0);
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn no_kernel_runs_that_the_check_has_not_run() {
    for case in ["gpt_oss", "deepseek_v32", "qwen3_5_moe", "gemma4-moe", "gguf-mixed-latent"] {
        let watch = Watch::default();
        let mut model = load(case, Device::Metal, &watch).on(Device::Metal);
        let checked = std::mem::take(&mut watch.log().launched);
        assert_scores_as_expected(case, &mut model, BOUND);
        watch.log().launched.iter().for_each(|kernel| assert!(checked.contains(kernel), "{case}: {kernel}"));
    }
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn any_other_faulty_shader_sends_the_model_to_the_cpu() {
    let plain = ["copy_runs", "add_scaled", "map_values", "gated_activation", "rope_heads", "normalize_runs"];
    let sparse = ["multiply_vector", "multiply_transposed", "store_entries", "attend_part", "merge_parts"];
    let routed = ["score_positions", "route_token", "sum_experts"];
    let kernels = plain.into_iter().chain(sparse).chain(routed).map(|kernel| ("deepseek_v32", kernel));
    let kernels = kernels.chain([
        ("qwen3_5", "convolve_columns"),
        ("qwen3_5", "apply_delta_rule"),
        ("nemotron_h", "selective_scan"),
    ]);
    for ((case, kernel), fault) in kernels.flat_map(|it| FAULTS.map(|fault| (it, fault))) {
        let loaded = load(case, Device::Auto, &faulty(kernel, fault));
        assert_eq!(loaded.codes(), [Code::DeviceFallback], "{kernel} {fault:?}");
        assert_scores_as_expected(case, &mut loaded.on(Device::Cpu), 0.15);
    }
    let refused = load("llama", Device::Metal, &faulty("multiply_vector", Fault::DoesNotCompile));
    assert!(refused.model.is_none());
    assert_eq!(refused.codes(), [Code::DeviceUnavailable]);
    assert!(
        refused.diagnostics[0].message.contains("weights, error: no matching function"),
        "{:?}",
        refused.diagnostics
    );
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn after_a_failure_on_the_device_nothing_more_is_computed() {
    let watch = Watch::default();
    let mut model = load("llama", Device::Metal, &watch).on(Device::Metal);
    watch.log().fault = Some(("prepare_heads", Fault::FailsOnTheDevice));
    model.feed(&[3], &|| false).unwrap();
    watch.log().fault = None;
    let Err(Abort::Failed(failures)) = model.logits(0..1) else { panic!("it went unnoticed") };
    let failure = &failures[0];
    assert!(failure.code == Code::DeviceFailed && failure.message.contains("page fault"), "{failure}");
    assert!(format!("{:?}", model.feed(&[4], &|| false)).contains("Load the model again"));
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn the_memory_verdict_is_against_the_working_set() {
    let watch = Watch::default();
    let needed = load("mistral", Device::Auto, &watch).model.unwrap().1.memory.total_bytes();
    let within = |device, bytes| load_limited("mistral", &options(device), &watch, |info| info.working_set = bytes);
    within(Device::Auto, needed).on(Device::Metal);

    let (fallen, refused) = (within(Device::Auto, needed - 1), within(Device::Metal, needed - 1));
    assert_eq!((fallen.codes(), refused.codes()), (vec![Code::DeviceFallback], vec![Code::MemoryShort]));
    assert!(refused.model.is_none() && fallen.diagnostics[0].message.contains("recommended working set"));
    fallen.on(Device::Cpu);

    let mut short = options(Device::Auto);
    short.memory_free = Some(needed - 1);
    load_limited("mistral", &short, &watch, |_| {}).on(Device::Cpu);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn all_memory_is_taken_while_the_cpu_can_still_stand_in() {
    // No other buffer has the size of a cache's plane for this many tokens.
    let load = |device, watch: &Watch| {
        let mut options = options(device);
        options.context = Some(127);
        load_limited("llama-sharded", &options, watch, |info| info.largest_buffer = 96 << 10)
    };
    let watch = Watch::default();
    let (_, report) = load(Device::Auto, &watch).model.unwrap();
    let (plane, log) = (report.memory.cache_bytes as usize / (2 * report.layers), std::mem::take(&mut *watch.log()));
    assert_eq!((report.device, report.instruction_set), (Device::Metal, watch.driver().info.name));
    assert_eq!(log.bound.len(), log.wrapped.len());
    assert_eq!(log.kept_resident.iter().filter(|&&bytes| bytes == plane).count(), 2 * report.layers);
    assert!(log.wrapped.iter().all(|bytes| log.kept_resident.contains(bytes)));
    assert_eq!(log.allocated.iter().filter(|&&bytes| bytes == plane).count(), 2 * report.layers);

    watch.log().refused = Some(plane);
    let (fallen, refused) = (load(Device::Auto, &watch), load(Device::Metal, &watch));
    assert_eq!((fallen.codes(), refused.codes()), (vec![Code::DeviceFallback], vec![Code::MemoryShort]));
    assert!(
        refused.model.is_none()
            && fallen.diagnostics[0].message.contains("a cache of 127 tokens: the buffer was refused")
    );
    assert_scores_as_expected("llama-sharded", &mut fallen.on(Device::Cpu), 0.15);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn the_host_keeps_pace_in_a_prompt_and_runs_ahead_for_a_token() {
    let watch = Watch::default();
    let loaded = load_limited("llama", &options(Device::Metal), &watch, |info| info.batch_work = 3000);
    let mut model = loaded.on(Device::Metal);
    *watch.log() = Default::default();
    model.feed(&[3; 40], &|| false).unwrap();
    assert!(watch.log().batches.len() > 10);
    assert_eq!(watch.log().unfinished, 2);
    model.logits(0..1).unwrap();
    model.feed(&[3], &|| false).unwrap();
    assert!(watch.log().unfinished > 2);
}

#[test]
fn without_a_gpu_auto_falls_back_and_metal_is_refused() {
    let load = |options: &LoadOptions| load_with("llama", options, &|| Err(Error::failed("there is no GPU")));
    let [auto, named, cpu] = [Device::Auto, Device::Metal, Device::Cpu].map(|device| load(&options(device)));
    assert_eq!(auto.diagnostics[0].message, "Metal cannot be used: there is no GPU. The model runs on the CPU.");
    assert_eq!((named.codes(), named.model.is_none(), cpu.codes()), (vec![Code::DeviceUnavailable], true, vec![]));
    auto.on(Device::Cpu);

    let mut reference = options(Device::Metal);
    reference.kernels = Kernels::Reference;
    assert_eq!(load(&reference).codes(), [Code::DeviceFallback]);
}
