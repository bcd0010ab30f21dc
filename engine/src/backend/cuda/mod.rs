//! The back end for NVIDIA's GPUs. Each operation runs on a fast kernel if one fits. Otherwise it takes the portable
//! path, which is a [`Gpu`] that runs the same shaders as Metal. docs/internals/cuda.md has the design.

mod attention;
mod backend;
mod check;
mod compiler;
mod delta;
mod device;
mod inputs;
mod kernel_cache;
mod launch_modes;
mod libraries;
mod matvec;
mod norm;
mod nvrtc;
mod operand;
mod packed;
mod pointer;
mod probes;
mod product;
mod program;
mod queue;
mod routing;
mod sample;
mod stream;
#[cfg(test)]
pub mod tests;
mod tiles;
mod tokens;
mod weights;

use std::cell::RefCell;
use std::path::Path;

use program::{Entry, Program};
use stream::{Grid, Stream};
#[cfg(not(target_os = "macos"))]
pub use {
    device::{CudaDevice, version_name},
    nvrtc::Nvrtc,
    tiles::describe_cublas,
};

use super::Result;
use super::check::VerifiedKernels;
use super::shaders::abi::Field;
use super::shaders::{self, Gpu};

type Cache = shaders::Cache<Stream>;
type Group = shaders::Group<Stream>;
type Memory = shaders::Memory<Stream>;
type Rows = shaders::Rows<Stream>;
type Slots = shaders::Slots<Stream>;

pub struct Cuda {
    verified: RefCell<VerifiedKernels<Program>>,
    #[cfg(test)]
    watch: RefCell<tests::Watch>,
    /// The host addresses of the embedding tables that the device holds.
    tables: RefCell<Vec<usize>>,
    /// Each set of RoPE frequencies, with its copy on the device.
    ropes: RefCell<Vec<(Vec<f32>, Memory)>>,
    seen: RefCell<Option<sample::PenaltyTable>>,
    attention: attention::Attention,
    tiles: tiles::Tiles,
    portable: Gpu<Stream>,
}

impl Cuda {
    /// Opens the first GPU. Compiled kernels are kept in the folder `kernel_cache`, and NVRTC is also looked for under
    /// `nvrtc_downloads`.
    pub fn open_with(kernel_cache: Option<&Path>, nvrtc_downloads: Option<&Path>) -> Result<Self> {
        Self::on(Stream::open(kernel_cache, nvrtc_downloads)?)
    }

    fn on(stream: Stream) -> Result<Self> {
        let portable = Gpu::new(stream)?;
        let mut verified = VerifiedKernels::default();
        for name in std::env::var("SCONCE_CUDA_WITHOUT").unwrap_or_default().split(',') {
            verified.disable(name.trim());
        }
        Ok(Self {
            verified: verified.into(),
            #[cfg(test)]
            watch: RefCell::default(),
            tables: RefCell::default(),
            ropes: RefCell::default(),
            seen: RefCell::default(),
            attention: Default::default(),
            tiles: tiles::Tiles::default(),
            portable,
        })
    }

    #[cfg(test)]
    pub fn open(kernel_cache: Option<&Path>) -> Result<Self> {
        Self::open_with(kernel_cache, None)
    }

    fn stream(&self) -> &Stream {
        self.portable.driver()
    }

    /// Queues a fast kernel. [`Self::may_run`] must have allowed its program.
    fn launch<T: Field>(&self, program: Program, grid: Grid, arguments: &T) -> Result<()> {
        let words = arguments.words()?;
        #[cfg(test)]
        if !self.note_launch(&program) {
            return Ok(());
        }
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        self.portable.before_launch(0)?;
        self.stream().enqueue(Entry::Fast(program), grid, words)
    }
}
