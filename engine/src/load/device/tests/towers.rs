//! Vision towers on a GPU's back end, against the reference kernels.

use sconce_protocol::Kernels;

use super::*;
use crate::load::TowerPlan;
use crate::model::vision::Tower;
use crate::testing::{TOWERS, tower_rows};
use crate::weights::formats::tests::assert_close;

/// Loads the tower of a case beside its model, which a GPU with `gpu_free` bytes runs unless the kernels are the reference.
/// `change` is made to the model's report first. Kernels may decline a tiny tower's shapes, so those warnings are dropped.
fn load(case: &str, kernels: Kernels, gpu_free: u64, open: Opener, change: fn(&mut LoadReport)) -> (Tower, Vec<Code>) {
    let (name, mut options) = (assemble::vision_case(case), options(Device::Cuda));
    options.kernels = kernels;
    let (sequence, mut report) = load_within(&name, &options, gpu_free, open).model.unwrap();
    change(&mut report);
    let (folder, network, mut warnings) = (TempDir::new().unwrap(), sequence.network(), Vec::new());
    let checkpoint = Checkpoint::open(&assemble::assemble(&name, folder.path())).unwrap();
    let plan = TowerPlan::find(&checkpoint, &network.spec, &options).unwrap().unwrap();
    let tower = testing::with_job(&mut warnings, |job| plan.load(&network.backend, &report, job)).unwrap();
    warnings.retain(|it| !it.message.contains("does not take some"));
    (tower, warnings.iter().map(|it| it.code).collect())
}

fn assert_matches(case: &str, tower: &Tower, open: Opener) {
    let (reference, _) = load(case, Kernels::Reference, 0, open, |_| {});
    assert_close(&tower_rows(tower), &tower_rows(&reference), 2e-2, case);
}

fn assert_towers_hold(open: Opener) {
    for case in TOWERS {
        let (tower, warnings) = load(case, Kernels::Fast, u64::MAX, open, |_| {});
        assert_eq!((tower.backend.device, warnings), (Device::Cuda, vec![]), "{case}");
        assert_matches(case, &Tower { chunk: 100, ..tower }, open);
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn towers_hold_on_cuda() {
    assert_towers_hold(&cuda::open);
}

#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod on_shaders {
    use super::*;
    use crate::backend::shaders::Gpu;
    use crate::backend::shaders::tests::Watch;
    use crate::load::device::tests::split::open;

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn towers_hold() {
        assert_towers_hold(&open);
    }

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn a_tower_runs_beside_a_split_model() {
        let case = "gemma4-causal";
        let planned = splits(&assemble::vision_case(case), &options(Device::Cuda), &open).pop().unwrap();
        let (tower, warnings) = load(case, Kernels::Fast, need(&planned), &open, |_| {});
        assert!(tower.backend.split.is_some() && warnings.is_empty());
        assert_matches(case, &tower, &open);
    }

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn the_cpu_takes_a_tower_that_the_gpu_has_no_room_for() {
        let fill = |report: &mut LoadReport| report.division.as_mut().unwrap().gpu_memory.cache_bytes = u64::MAX;
        let (tower, warnings) = load("qwen3_5", Kernels::Fast, u64::MAX, &open, fill);
        assert_eq!((tower.backend.device, warnings), (Device::Cpu, vec![Code::DeviceFallback]));
        assert_matches("qwen3_5", &tower, &open);
    }

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn the_cpu_takes_a_view_that_the_gpu_has_no_room_for() {
        let watch = Watch::default();
        let (tower, _) = load("qwen3_5", Kernels::Fast, u64::MAX, &|| Ok(Box::new(Gpu::new(watch.driver())?)), |_| {});
        let pixels: Vec<f32> = (0..3 * 24 * 40).map(|index| (index as f32).sin()).collect();
        let encode = || tower.encode(&pixels, (24, 40), &Default::default(), &mut |_, _| {}, &|| false).unwrap();
        watch.log().refused = Some(size_of_val(&pixels[..]));
        let on_cpu = encode();
        watch.log().refused = None;
        let on_gpu = encode();
        assert!(on_cpu.warnings[0].code == Code::DeviceFallback && on_gpu.warnings.is_empty());
        assert_close(&on_cpu.rows, &on_gpu.rows, 2e-2, "the rows");
    }
}
