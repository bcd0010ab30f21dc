//! The slab in the plan of a split model, and in its steps. Metal's back end, or its emulator, plays the GPU.

use sconce_protocol::format_bytes;

use super::split::open;
use super::*;
use crate::backend::shaders::Gpu;
use crate::backend::shaders::tests::Watch;

fn load(case: &str, planned: &LoadReport, watch: &Watch) -> Loaded {
    load_within(case, &options(Device::Cuda), need(planned), &|| Ok(Box::new(Gpu::new(watch.driver())?)))
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn the_slab_is_counted_and_taken_at_load_or_its_absence_is_told() {
    let (watch, planned) = (Watch::default(), most_streamed("llama", &open));
    let slab = division(&planned).slab_bytes;
    let loaded = load("llama", &planned, &watch);
    let message = &loaded.diagnostics[0].message;
    assert!(message.contains(&format!("streamed through a slab of {}", format_bytes(slab))), "{message}");
    assert!(watch.log().allocated.contains(&(slab as usize)));

    let least = splits("llama", &options(Device::Cuda), &open).pop().unwrap();
    assert_eq!((division(&least).slab_bytes, division(&least).cpu_layers), (0, division(&planned).cpu_layers));
    assert_eq!(need(&planned) - need(&least), slab);
    let message = &load("llama", &least, &watch).diagnostics[0].message;
    assert!(message.contains("CPU's speed") && message.contains("no room for a slab"), "{message}");

    watch.log().refused = Some(slab as usize);
    assert_eq!(load("llama", &planned, &watch).codes(), [Code::DeviceFallback, Code::MemoryShort]);
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
fn a_step_that_is_cancelled_between_streamed_layers_leaves_nothing_stale() {
    let case = "qwen3_5_moe";
    let mut model = load(case, &most_streamed(case, &open), &Watch::default()).on(Device::Cuda);
    let (tokens, layers) = (Vec::from_iter(0..40), std::cell::Cell::new(0));
    let in_the_third_layer = || layers.replace(layers.get() + 1) >= 2;
    assert!(model.feed(&tokens, &in_the_third_layer).is_err());
    model.rewind(0);
    assert_scores_as_expected(case, &mut model, FLOAT_BOUND);
}
