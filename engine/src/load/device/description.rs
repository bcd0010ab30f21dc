//! Describes the GPU that a load would use, for a bug report.

use sconce_protocol::{Device, Diagnostic, LoadOptions};
use serde::{Deserialize, Serialize};

use super::OpenGpu;
use crate::checkpoint::Findings;

#[derive(Serialize, Deserialize)]
pub struct GpuDescription {
    pub device: Device,
    /// The GPU's name, with the versions of its driver and libraries.
    pub name: String,
    /// The bytes that a model may take on it.
    pub working_set_bytes: u64,
}

/// Opens the GPU as a load with `options` would, and returns the diagnostics that such a load would give.
pub fn describe_gpu(options: &LoadOptions) -> (Option<GpuDescription>, Vec<Diagnostic>) {
    let findings = Findings::default();
    let description = OpenGpu::built_in(options, &findings).map(|gpu| {
        let name = gpu.backend.info().name.clone();
        #[cfg(all(feature = "cuda", not(target_os = "macos")))]
        let name = format!("{name}, {}", crate::backend::cuda::describe_cublas());
        GpuDescription { device: gpu.device, name, working_set_bytes: gpu.working_set }
    });
    (description, findings.into_diagnostics())
}
