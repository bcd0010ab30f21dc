//! What loading needs of a GPU's back end, beyond the decoder's operations.

use super::check::{Fallback, Workload};
use super::{CacheShape, Result};

/// The size and the capabilities of a GPU.
pub struct DeviceInfo {
    /// The names of the GPU and the system, for a bug report.
    pub name: String,
    /// The bytes that the GPU can use without harm to the rest of the system.
    pub working_set: u64,
    /// Whether the GPU uses the host's memory, rather than memory of its own.
    pub unified_memory: bool,
    pub largest_buffer: usize,
    /// The alignment, in its file, that a mapped range needs before the GPU can read it.
    pub page: usize,
    /// The most work in one batch of launches, in multiply-adds of a basic shader.
    pub batch_work: usize,
}

/// The part of a GPU's back end that does not depend on its types of rows and caches.
pub trait GpuBackend {
    fn info(&self) -> &DeviceInfo;
    /// Whether a split model may stream the host's weights through a slab on this GPU.
    fn may_stream(&self) -> bool {
        true
    }
    /// Makes the weights readable on the device and runs the check at load. Until then, no optional kernel runs.
    /// Returns the kernels that will not be used. After an error, use another device.
    fn prepare(&self, workload: &Workload, cancelled: &dyn Fn() -> bool) -> Result<Vec<Fallback>>;
    /// Allocates the caches that the first sequence will ask for, and makes them and the weights resident. A lack of
    /// memory then shows while the model can still go to the CPU, and not at the first token. Each cache is given by
    /// its shape and its number of slots.
    fn reserve(&self, caches: &[(CacheShape, usize)]) -> Result<()>;
}
