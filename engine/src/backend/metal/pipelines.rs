//! Compiles each kernel when it is first launched, which is during the check at load.

use std::collections::HashMap;

use candle_metal_kernels::metal::{ComputePipeline, ConstantValues, Device, Library, Value};
use candle_metal_kernels::source::{QUANTIZED, SDPA};
use objc2::available;
use objc2::rc::Retained;
use objc2_metal::{
    MTLCompileOptions, MTLComputePipelineState, MTLDevice, MTLLanguageVersion, MTLMathFloatingPointFunctions,
    MTLMathMode,
};

use super::candle::CandleKernel;
use super::driver::Buffer;
use crate::backend::shaders::arguments::LANES;
use crate::backend::shaders::{Dequantizer, Kernel, Launch, LibraryKernel, first_error};
use crate::backend::{Error, Result};

/// A text that is compiled as one library.
#[derive(PartialEq, Eq, Hash)]
enum Source {
    /// The name of one of our files, and its dequantizer.
    Ours(&'static str, Option<Dequantizer>),
    CandleProducts,
    CandleAttention,
}

#[derive(Default)]
pub struct Pipelines {
    /// Each library, or the compiler's report on it. A source that failed is not compiled again for its other kernels.
    libraries: HashMap<Source, Result<Library, String>>,
    ready: HashMap<Kernel<CandleKernel>, ComputePipeline>,
}

impl Pipelines {
    /// The pipeline for a launch. Every launch of a kernel has the same threads and threadgroup memory, so only the
    /// first is checked against the GPU's limits.
    pub fn for_launch(&mut self, device: &Device, launch: &Launch<Buffer, CandleKernel>) -> Result<&ComputePipeline> {
        if !self.ready.contains_key(&launch.kernel) {
            let pipeline = self.compile(device, launch.kernel).map_err(|report| {
                Error::failed(format!("{:?} did not compile: {}", launch.kernel, first_error(&report)))
            })?;
            require_fit(device, &pipeline, launch)?;
            self.ready.insert(launch.kernel, pipeline);
        }
        Ok(&self.ready[&launch.kernel])
    }

    fn compile(&mut self, device: &Device, kernel: Kernel<CandleKernel>) -> Result<ComputePipeline, String> {
        let (source, name, switches) = match kernel {
            Kernel::Shader(shader, dequantizer) => {
                (Source::Ours(shader.file().0, dequantizer), shader.name().to_owned(), Vec::new())
            }
            Kernel::Library(kernel @ CandleKernel::Product(_)) => (Source::CandleProducts, kernel.name(), Vec::new()),
            Kernel::Library(CandleKernel::Attention(it)) => (Source::CandleAttention, it.name(), it.switches()),
        };
        let library = self.libraries.entry(source).or_insert_with(|| {
            let (text, options) = match kernel {
                Kernel::Shader(shader, dequantizer) => (shader.source(dequantizer), our_options()),
                Kernel::Library(CandleKernel::Product(_)) => (QUANTIZED.into(), candle_options()),
                Kernel::Library(CandleKernel::Attention(_)) => (SDPA.into(), candle_options()),
            };
            device.new_library_with_source(&text, Some(&options)).map_err(|error| error.to_string())
        });
        let switches: Vec<_> = switches.into_iter().map(|(at, on)| (at, Value::Bool(on))).collect();
        let constants = (!switches.is_empty()).then(|| ConstantValues::new(switches));
        let function = library.clone()?.get_function(&name, constants.as_ref());
        function.and_then(|it| device.new_compute_pipeline_state_with_function(&it)).map_err(|error| error.to_string())
    }
}

/// candle's attention compiles only as Metal 3.1 to 4.0, and the default version depends on the system and on the SDK
/// that sconce was linked with. Fast math is the default, and is what candle runs these kernels with.
fn candle_options() -> Retained<MTLCompileOptions> {
    let options = MTLCompileOptions::new();
    if available!(macos = 14.0) {
        options.setLanguageVersion(MTLLanguageVersion::Version3_1);
    }
    options
}

fn our_options() -> Retained<MTLCompileOptions> {
    let options = MTLCompileOptions::new();
    // The default is the system's newest version, which may take one of our names for itself.
    if available!(macos = 12.0) {
        options.setLanguageVersion(MTLLanguageVersion::Version2_4);
    }
    // By default the compiler assumes that there is no NaN, and a broken model would then give wrong text and no error.
    if available!(macos = 15.0) {
        options.setMathMode(MTLMathMode::Safe);
        options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
    } else {
        #[expect(deprecated, reason = "older systems have only this")]
        options.setFastMathEnabled(false);
    }
    options
}

/// Checks a launch against the GPU's limits. Metal would not report a breach: it would skip the dispatch or compute
/// nonsense.
fn require_fit(device: &Device, pipeline: &ComputePipeline, launch: &Launch<Buffer, CandleKernel>) -> Result<()> {
    let (state, threads) = (pipeline.as_ref(), launch.threads.iter().product::<usize>());
    let (lanes, most_threads) = (state.threadExecutionWidth(), state.maxTotalThreadsPerThreadgroup());
    let (shared, most_shared) =
        (state.staticThreadgroupMemoryLength() + launch.shared_bytes, device.as_ref().maxThreadgroupMemoryLength());
    if lanes == LANES && threads <= most_threads && shared <= most_shared {
        return Ok(());
    }
    Err(Error::failed(format!(
        "{:?} needs SIMD-groups of {LANES}, {threads} threads and {shared} bytes of threadgroup memory, \
         and the GPU gives it {lanes}, {most_threads} and {most_shared}",
        launch.kernel
    )))
}
