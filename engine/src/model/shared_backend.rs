//! One back end for any number of networks and sequences, whichever type it has.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sconce_protocol::{Device, Diagnostic};

use super::decoder::{AnyDecoder, Decoder};
use super::vision::pass::{self, Work};
use super::{Network, device_errors};
use crate::backend::check::Workload;
use crate::backend::{Adapted, Backend, Boundary, Cpu, Fallback, Result};

/// A device and its one thread pool. Clones share both, and their steps take turns.
#[derive(Clone)]
pub struct SharedBackend {
    backend: Arc<dyn AnyBackend>,
    pub device: Device,
    /// The name of the GPU, or of the CPU's instruction set.
    pub hardware: String,
    /// Set if the back end splits a network between a GPU and the CPU.
    pub split: Option<Boundary>,
    /// The bytes that were free for models on the GPU when it was opened. It is zero for the CPU.
    pub gpu_bytes: u64,
    batch_invariant: bool,
}

impl SharedBackend {
    pub fn new(backend: impl Backend, device: Device, hardware: String, split: Option<Boundary>) -> Self {
        let batch_invariant = (&backend as &dyn Any).is::<Cpu>();
        let backend = Arc::new(Mutex::new(Adapted::new(backend)));
        Self { backend, device, hardware, split, gpu_bytes: 0, batch_invariant }
    }

    /// Whether a token's logits have the same bits in a step of any width. Only the CPU's fast kernels promise that.
    pub fn is_batch_invariant(&self) -> bool {
        self.batch_invariant
    }

    /// Prepares the back end for the weights of another network, and warns of the kernels that cannot serve it.
    pub fn add_weights(&self, workload: &Workload) -> Result<Vec<Diagnostic>> {
        Ok(self.describe(self.backend.add_weights(workload)?))
    }

    /// Warns of the kernels that have begun to leave work to slower ones since the load or the last call.
    pub fn new_fallbacks(&self) -> Vec<Diagnostic> {
        self.describe(self.backend.new_fallbacks())
    }

    fn describe(&self, fallbacks: Vec<Fallback>) -> Vec<Diagnostic> {
        fallbacks.into_iter().map(|it| device_errors::kernel_fallback(self.device, it, &self.hardware)).collect()
    }

    pub(super) fn new_decoder(&self, network: &Network) -> Result<Box<dyn AnyDecoder>> {
        self.backend.clone().new_decoder(network)
    }

    pub(super) fn run_tower(&self, work: &Work, progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<f32>>> {
        self.backend.run_tower(work, progress)
    }

    #[cfg(test)]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.backend, &other.backend)
    }
}

/// Hides the type of a back end, so that only the decoder and the vision tower are generic.
trait AnyBackend: Send + Sync {
    fn add_weights(&self, workload: &Workload) -> Result<Vec<Fallback>>;
    fn new_fallbacks(&self) -> Vec<Fallback>;
    fn new_decoder(self: Arc<Self>, network: &Network) -> Result<Box<dyn AnyDecoder>>;
    fn run_tower(&self, work: &Work, progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<f32>>>;
}

impl<B: Backend> AnyBackend for Mutex<Adapted<B>> {
    fn add_weights(&self, workload: &Workload) -> Result<Vec<Fallback>> {
        lock(self).add_weights(workload)
    }

    fn new_fallbacks(&self) -> Vec<Fallback> {
        lock(self).new_fallbacks()
    }

    fn new_decoder(self: Arc<Self>, network: &Network) -> Result<Box<dyn AnyDecoder>> {
        lock(&self).has_adapter |= network.has_adapter;
        Ok(Box::new(Decoder::new(self, network)?))
    }

    fn run_tower(&self, work: &Work, progress: &mut dyn FnMut(usize)) -> Result<Vec<Vec<f32>>> {
        pass::run(&*lock(self), work, progress)
    }
}

/// Ignores poisoning: a panic in a step spoils only its sequence, which the engine then empties.
pub(super) fn lock<B>(backend: &Mutex<B>) -> MutexGuard<'_, B> {
    backend.lock().unwrap_or_else(PoisonError::into_inner)
}
