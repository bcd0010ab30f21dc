//! Turns a checkpoint into a [`Network`](crate::model::Network).
//!
//! [`Plan::new`] refuses all that headers and config can show to be wrong, and takes no memory, so the old model can
//! stay loaded meanwhile. [`Plan::load`] then reads the weights, checks the GPU's kernels and starts the back end.

mod adapter;
mod context;
mod cpu;
mod device;
mod draft;
mod fold;
mod head;
mod memory;
pub mod names;
mod page_in;
mod plan;
mod sight;
mod start;
pub mod tensors;
#[cfg(test)]
mod tests;
mod vision;

pub use context::{USUAL_CONTEXT, with_room_to_spare};
pub use cpu::threads;
pub use device::{CudaMemory, CudaSetup, GpuDescription, cuda_memory, cuda_setup, describe_gpu, gpu_memory_free};
pub use draft::LoadedDraft;
pub use head::own as own_head;
pub use plan::Plan;
pub use sight::{Blind, Sight};
pub use start::Started;
pub use vision::TowerPlan;
