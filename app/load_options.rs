//! Turns settings into the engine's options for a load on this machine.

use sconce_protocol::{Device, Kernels, LoadOptions};
use sconce_session::Settings;
use sconce_session::settings::NO_DRAFT;

use crate::{memory, paths};

pub fn load_options(settings: &Settings, kernels: Kernels) -> LoadOptions {
    let mut options = LoadOptions::default();
    options.device = settings.device.unwrap_or_default();
    if options.device == Device::Auto && std::env::var_os("SCONCE_NO_GPU").is_some_and(|value| !value.is_empty()) {
        options.device = Device::Cpu;
    }
    options.kernels = kernels;
    options.threads = settings.threads;
    options.context = settings.context;
    options.skip_own_head = settings.speculate == Some(false) || settings.draft.as_deref() == Some(NO_DRAFT);
    options.memory_free = memory::free();
    options.kernel_cache = Some(paths::kernels_dir());
    options.nvrtc_downloads = Some(paths::nvrtc_dir());
    options
}
