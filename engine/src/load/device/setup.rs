//! What a program must know in order to get NVRTC for its user.
#![cfg_attr(not(all(feature = "cuda", not(target_os = "macos"))), allow(unused_variables))]

use sconce_protocol::{Device, Diagnostic, LoadOptions};

use super::messages;

/// An NVIDIA GPU and a driver that sconce can use.
pub struct CudaSetup {
    pub gpu: String,
    /// The major version of the latest CUDA that the driver runs.
    pub driver_major: usize,
    /// The version of the NVRTC that a load would use, such as `13.0`, or the reason why there is none.
    pub nvrtc: Result<String, String>,
}

/// Looks for the GPU and for NVRTC as a load with `options` would. An error is something that no NVRTC would mend.
pub fn cuda_setup(options: &LoadOptions) -> Result<CudaSetup, Diagnostic> {
    #[cfg(all(feature = "cuda", not(target_os = "macos")))]
    {
        use crate::backend::cuda::{CudaDevice, Nvrtc, version_name};
        let device = CudaDevice::first().map_err(|error| {
            let (code, reason, hint) = messages::cannot_open(Device::Cuda, &error);
            Diagnostic::new(code, "cuda", reason, hint)
        })?;
        let nvrtc = Nvrtc::find(device, options.nvrtc_downloads.as_deref());
        Ok(CudaSetup {
            gpu: device.name.clone(),
            driver_major: device.driver / 1000,
            nvrtc: nvrtc.map(|it| version_name(it.version)).map_err(|error| error.to_string()),
        })
    }
    #[cfg(not(all(feature = "cuda", not(target_os = "macos"))))]
    Err(messages::not_built_in(Device::Cuda, false).expect("a named GPU is refused"))
}
