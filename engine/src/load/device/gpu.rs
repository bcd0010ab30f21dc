//! Opens the one GPU that this build can use.

use sconce_protocol::{Code, Device, Diagnostic, HintPhrase, Kernels, LoadOptions};

use super::messages;
use crate::backend::{Backend, Boundary, Cpu, GpuBackend, Result, Split};
use crate::checkpoint::Findings;
use crate::model::device_errors::name;
use crate::model::weights::Layer;
use crate::model::{SharedBackend, state};

/// A GPU's back end with its type hidden, so that a plan need not be generic.
pub trait AnyGpu: GpuBackend {
    /// The bytes that the caches and recurrent states of these layers take on this GPU, with steps of `chunk` tokens.
    fn state_bytes(&self, layers: &[Layer], context: usize, chunk: usize) -> u64;
    /// Makes the back end ready to be shared. `rest` is given if the CPU runs a part of the model.
    fn into_shared(self: Box<Self>, device: Device, rest: Option<(Cpu, Boundary)>) -> SharedBackend;
}

impl<G: Backend + GpuBackend> AnyGpu for G {
    fn state_bytes(&self, layers: &[Layer], context: usize, chunk: usize) -> u64 {
        state::gpu_bytes::<Self>(layers, context, chunk)
    }

    fn into_shared(self: Box<Self>, device: Device, rest: Option<(Cpu, Boundary)>) -> SharedBackend {
        let (hardware, gpu_bytes) = (self.info().name.clone(), self.info().working_set);
        let mut shared = match rest {
            Some((cpu, boundary)) => {
                SharedBackend::new(Split::new(*self, cpu, boundary), device, hardware, Some(boundary))
            }
            None => SharedBackend::new(*self, device, hardware, None),
        };
        shared.gpu_bytes = gpu_bytes;
        shared
    }
}

/// A GPU that is open, and has taken no model yet.
pub struct OpenGpu {
    pub backend: Box<dyn AnyGpu>,
    pub device: Device,
    /// The bytes that a model may take on it.
    pub working_set: u64,
    /// Whether those bytes come out of the host's memory.
    pub unified_memory: bool,
    /// Whether the user named this device, so that the CPU may not stand in.
    pub named: bool,
}

impl OpenGpu {
    /// Opens this build's GPU. `None` means that the CPU runs the model, or that an error was added to `findings`.
    pub fn built_in(options: &LoadOptions, findings: &Findings) -> Option<Self> {
        #[cfg(target_os = "macos")]
        {
            use crate::backend::Metal;
            use crate::backend::shaders::Gpu;
            Self::open(Device::Metal, &|| Ok(Box::new(Gpu::new(Metal::open()?)?)), options, findings)
        }
        #[cfg(all(feature = "cuda", not(target_os = "macos")))]
        {
            use crate::backend::cuda::Cuda;
            let (cache, downloads) = (options.kernel_cache.as_deref(), options.nvrtc_downloads.as_deref());
            Self::open(Device::Cuda, &|| Ok(Box::new(Cuda::open_with(cache, downloads)?)), options, findings)
        }
        #[cfg(not(any(feature = "cuda", target_os = "macos")))]
        {
            report_not_built_in(options, findings);
            None
        }
    }

    /// Opens the GPU of a build whose back end is for `device`, if the options allow it.
    #[cfg_attr(not(any(feature = "cuda", target_os = "macos")), allow(dead_code))]
    pub fn open(
        device: Device,
        open: &dyn Fn() -> Result<Box<dyn AnyGpu>>,
        options: &LoadOptions,
        findings: &Findings,
    ) -> Option<Self> {
        let named = options.device != Device::Auto;
        if named && options.device != device {
            report_not_built_in(options, findings);
            return None;
        }
        if options.kernels == Kernels::Reference {
            if named {
                let message = "The reference kernels exist only for the CPU, so the model runs there.";
                let hint = format!("For {}, use {}.", name(device), HintPhrase::FastKernels);
                findings.add(Diagnostic::new(Code::DeviceFallback, device.to_string(), message, hint));
            }
            return None;
        }
        match open() {
            Ok(backend) => {
                let info = backend.info();
                Some(Self {
                    working_set: info.working_set,
                    unified_memory: info.unified_memory,
                    backend,
                    device,
                    named,
                })
            }
            Err(error) => {
                let (refusal, reason, hint) = messages::cannot_open(device, &error);
                findings.add(messages::give_up(device, named, refusal, reason, &hint));
                None
            }
        }
    }
}

fn report_not_built_in(options: &LoadOptions, findings: &Findings) {
    let would_use_a_gpu = options.device == Device::Auto && options.kernels != Kernels::Reference;
    if let Some(absence) = messages::not_built_in(options.device, would_use_a_gpu && messages::has_nvidia_driver()) {
        findings.add(absence);
    }
}
