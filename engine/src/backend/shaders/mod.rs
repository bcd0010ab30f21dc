//! The portable GPU back end: the shaders in `kernels/`, and the launches that run each operation with them.
//!
//! [`Gpu`] works over any [`Driver`]. Metal runs the shaders as they are, CUDA compiles them with NVRTC, and tests run
//! them on an emulator. Operations only queue launches; a download waits for them.
//!
//! `metal` and `cuda` use only what this file exports.

pub mod abi;
pub mod arguments;
mod attention;
mod backend;
mod batches;
mod cache;
mod check;
mod dequantizers;
mod driver;
mod experts;
mod gated;
mod heads;
mod launch;
mod library;
mod library_attention;
mod library_products;
mod memory;
mod probes;
mod product;
mod product_probes;
mod recurrent;
mod ring;
mod rows;
mod runs;
mod slab;
mod source;
#[cfg(all(test, any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64"))))]
pub mod tests;
mod weights;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use abi::Field;
use arguments::WIDE;
use batches::Batch;
pub use cache::Cache;
use check::FastKernel;
pub use dequantizers::Dequantizer;
pub use driver::Driver;
pub use experts::routes;
pub use launch::{Binding, Kernel, Launch};
pub use library::{AttentionCall, LEAST_VIEW, LibraryKernel, NoLibrary, ProductCall, QUERY_BLOCK};
use memory::Pooled;
pub use memory::{Memory, Rows};
pub use probes::filled_cache;
pub use product::Slots;
pub use product_probes::{Kind, describe, kind};
use rows::Deferred;
pub use rows::DeviceNorm;
pub use runs::{RUN_ALIGNMENT, runs};
use sconce_protocol::HintPhrase;
use slab::Slab;
pub use slab::slab_bytes;
pub use source::{COMMON, Shader, WEIGHTS, first_error};
use weights::Resident;
pub use weights::{Group, Stack};

use super::check::VerifiedKernels;
use super::{Error, GpuBackend, Result};

pub struct Gpu<D: Driver> {
    resident: RefCell<Resident<D>>,
    slab: RefCell<Slab<D>>,
    /// The caches that [`GpuBackend::reserve`] made, until a sequence asks for them.
    reserved: RefCell<Vec<Cache<D>>>,
    pool: RefCell<Vec<Pooled<D>>>,
    /// A small buffer that is bound to the arguments that a launch does not use.
    placeholder: Memory<D>,
    verified: RefCell<VerifiedKernels<FastKernel<D::Library>>>,
    deferred: RefCell<Option<Deferred<D>>>,
    batch: Cell<Batch>,
    /// Set during prefill, when the host stays close behind the GPU so that a step can still be cancelled between
    /// layers.
    in_prefill: Cell<bool>,
    /// Whether anything was launched since the last wait.
    busy: Cell<bool>,
    /// The first failure on the device. The cache cannot be trusted after it, so every later launch fails too.
    broken: RefCell<Option<Error>>,
    /// The driver is dropped last, since it holds the mapped files that buffers point into.
    driver: D,
}

impl<D: Driver> Gpu<D> {
    pub fn new(driver: D) -> Result<Self> {
        Ok(Self {
            placeholder: Memory { buffer: Arc::new(driver.allocate(256)?), bytes: 0 },
            driver,
            resident: RefCell::default(),
            slab: RefCell::default(),
            reserved: RefCell::default(),
            pool: RefCell::default(),
            verified: RefCell::default(),
            deferred: RefCell::default(),
            batch: Cell::default(),
            in_prefill: Cell::new(false),
            busy: Cell::new(false),
            broken: RefCell::default(),
        })
    }

    pub fn driver(&self) -> &D {
        &self.driver
    }

    fn may_run(&self, kernel: FastKernel<D::Library>) -> bool {
        let is_supported = D::HAS_FAST_SHADERS || matches!(kernel, FastKernel::Library(_));
        is_supported && self.verified.borrow_mut().may_run(&kernel)
    }

    fn require_unbroken(&self) -> Result<()> {
        match &*self.broken.borrow() {
            Some(error) => Err(error
                .clone()
                .map_message(|it| format!("{it}. Load the model again, or use {}.", HintPhrase::CpuDevice))),
            None => Ok(()),
        }
    }

    fn launch(&self, launch: Launch<D::Buffer, D::Library>) -> Result<()> {
        if launch.groups.contains(&0) {
            return Ok(());
        }
        self.before_launch(launch.work)?;
        self.driver.launch(&launch)
    }

    /// Must precede each launch: sends any deferred operation, and commits the batch if it is full.
    pub fn before_launch(&self, work: usize) -> Result<()> {
        self.require_unbroken()?;
        self.launch_deferred()?;
        self.busy.set(true);
        self.add_to_batch(work);
        Ok(())
    }

    fn run(&self, shader: Shader, groups: [usize; 3], bindings: Vec<Binding<D::Buffer>>) -> Result<()> {
        self.run_heavy(shader, None, groups, 0, bindings)
    }

    /// Launches a shader with one thread for each of `count` items.
    fn run_items(&self, shader: Shader, count: usize, bindings: Vec<Binding<D::Buffer>>) -> Result<()> {
        self.run(shader, [count.div_ceil(WIDE), 1, 1], bindings)
    }

    fn run_heavy(
        &self,
        shader: Shader,
        dequantizer: Option<Dequantizer>,
        groups: [usize; 3],
        work: usize,
        bindings: Vec<Binding<D::Buffer>>,
    ) -> Result<()> {
        let (kernel, threads) = (Kernel::Shader(shader, dequantizer), [shader.threads(), 1, 1]);
        self.launch(Launch { kernel, bindings, groups, threads, shared_bytes: 0, work })
    }

    pub fn wait(&self) -> Result<()> {
        self.launch_deferred()?;
        if self.busy.take() {
            self.batch.take();
            *self.broken.borrow_mut() = self.driver.wait().err();
            // Idle buffers in shared memory are better given back to the system.
            if self.info().unified_memory && !D::NEEDS_STABLE_ADDRESSES {
                self.trim_pool();
            }
        }
        self.require_unbroken()
    }
}

fn by_value<'a, B>(arguments: impl Field) -> Result<Binding<'a, B>> {
    Ok(Binding::Words(arguments.words()?))
}
