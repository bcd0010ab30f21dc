//! What the shader path needs of a GPU's API.

use super::launch::Launch;
use super::library::LibraryKernel;
use crate::backend::{DeviceInfo, Result};
use crate::weights::Bytes;

/// A GPU's API. Launches take effect in order, and a buffer may be dropped while launches still use it.
pub trait Driver: Send + 'static {
    type Buffer: Send + Sync;
    /// The tuned kernels that come with this API, or [`NoLibrary`](super::NoLibrary).
    type Library: LibraryKernel;

    /// Whether the driver runs the optional shaders, some of which need SIMD-group matrices.
    const HAS_FAST_SHADERS: bool;
    /// Whether the driver replays a step that has the addresses of an earlier one, so that idle buffers must be kept.
    const NEEDS_STABLE_ADDRESSES: bool = false;

    fn info(&self) -> &DeviceInfo;
    /// `bytes` is not zero. A refusal is [`Error::OutOfMemory`](crate::backend::Error::OutOfMemory).
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;
    /// Lets kernels read part of a mapped file.
    fn wrap(&self, pages: &Bytes) -> Result<Self::Buffer>;
    /// Asks the system to keep the buffer in memory between requests, until it is dropped.
    fn keep_resident(&self, _buffer: &Self::Buffer) {}
    /// Tells the driver that nothing will read the buffer's present contents.
    fn discard(&self, _buffer: &Self::Buffer) {}

    /// The buffer must come from `allocate`, and no unfinished launch may use it.
    fn write(&self, buffer: &Self::Buffer, offset: usize, bytes: &[u8]) -> Result<()>;
    /// The buffer must come from `allocate`, and no unfinished launch may use it.
    fn read(&self, buffer: &Self::Buffer, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Compiles the kernel if it is new, and queues it.
    fn launch(&self, launch: &Launch<Self::Buffer, Self::Library>) -> Result<()>;
    /// Starts the launches that are queued, as one batch.
    fn commit(&self);
    /// Blocks until at most `batches` batches are unfinished. A failure is left for `wait` to report.
    fn catch_up(&self, batches: usize);
    /// Blocks until every launch has finished, even if one has failed.
    fn wait(&self) -> Result<()>;
}
