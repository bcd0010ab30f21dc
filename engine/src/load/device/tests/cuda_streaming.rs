//! Split models on CUDA, whose long steps stream the host's weights through the slab.

use super::cuda::{assert_holds, open, open_without_slab};
use super::*;
use crate::backend::cuda::tests::FAST_LAUNCHES;

/// The products that the GPU runs in a first step of so many `tokens`.
fn products(model: &mut Sequence, tokens: u32) -> usize {
    model.rewind(0);
    FAST_LAUNCHES.take();
    model.feed(&Vec::from_iter(0..tokens), &|| false).unwrap();
    FAST_LAUNCHES.take().into_iter().filter(|&name| name == "multiply_on_tensor_cores").count()
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_gpu_runs_the_hosts_products_from_32_tokens_on() {
    for case in ["gemma3_text", "qwen3_moe", "nemotron_h-latent"] {
        let load = |free| load_within(case, &options(Device::Cuda), free, &open).on(Device::Cuda);
        let (planned, all) = (most_streamed(case, &open), products(&mut load(u64::MAX), 31));
        assert!(division(&planned).cpu_layers >= 2, "{case}: the layers must take turns in the slab");
        let mut model = load(need(&planned));
        assert_scores_as_expected(case, &mut model, FLOAT_BOUND);
        assert_eq!(products(&mut model, 32), all, "{case}");
        assert!((1..all / 2).contains(&products(&mut model, 31)), "{case}");
        assert_eq!(model.network().backend.new_fallbacks(), [], "{case}");
    }
}

/// By the third step, the repeated launches are sent as graphs, whose addresses must still name the right weights.
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_streamed_step_gives_the_same_bits_each_time() {
    let free = need(&most_streamed("qwen3_moe", &open));
    let mut model = load_within("qwen3_moe", &options(Device::Cuda), free, &open).on(Device::Cuda);
    let logits = [0, 100, 0, 0].map(|first| {
        model.rewind(0);
        model.feed(&Vec::from_iter(first..first + 32), &|| false).unwrap();
        model.logits(0..32).unwrap()
    });
    assert!(logits[1] != logits[0] && logits[2] == logits[0] && logits[3] == logits[0]);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_check_reaches_the_kernels_of_streamed_formats_and_adapters() {
    let adapted = assemble::adapter_case("peft-on-deepseek_v3");
    for (case, bound) in [("gguf-mixed-experts", QUANTIZED_BOUND), (&adapted, FLOAT_BOUND)] {
        let loaded = load_within(case, &options(Device::Cuda), need(&most_streamed(case, &open)), &open);
        assert_holds(case, loaded, &[Code::DeviceFallback], bound);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_slab_can_be_turned_off() {
    let (options, free) = (options(Device::Cuda), need(&most_streamed("llama", &open)));
    let (plan, diagnostics) = plan_with("llama", &options, |it| open_within(&options, free, &open_without_slab, it));
    assert_eq!(division(&plan.unwrap().report()).slab_bytes, 0);
    assert!(diagnostics.iter().any(|it| it.message.contains("is turned off")), "{diagnostics:?}");
}
