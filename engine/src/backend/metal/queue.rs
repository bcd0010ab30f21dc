//! Each batch of launches is one command buffer.

use std::ptr::NonNull;

use candle_metal_kernels::metal::{CommandQueue, ComputePipeline};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_metal::{
    MTLCommandBuffer, MTLCommandBufferError, MTLCommandBufferStatus, MTLCommandEncoder, MTLCommandQueue,
    MTLComputeCommandEncoder, MTLSize,
};

use super::candle::CandleKernel;
use super::driver::Buffer;
use crate::backend::shaders::{Binding, Launch};
use crate::backend::{Error, Result};

type CommandBuffer = Retained<ProtocolObject<dyn MTLCommandBuffer>>;

struct Open {
    commands: CommandBuffer,
    encoder: Retained<ProtocolObject<dyn MTLComputeCommandEncoder>>,
}

pub struct Queue {
    queue: CommandQueue,
    open: Option<Open>,
    /// The command buffers that are committed and not yet known to have succeeded.
    committed: Vec<CommandBuffer>,
}

// SAFETY: Metal lets any thread use a command buffer and its encoder, one thread at a time, which `&mut self` ensures.
unsafe impl Send for Queue {}

impl Queue {
    pub fn new(queue: CommandQueue) -> Self {
        Self { queue, open: None, committed: Vec::new() }
    }

    pub fn encode(&mut self, pipeline: &ComputePipeline, launch: &Launch<Buffer, CandleKernel>) -> Result<()> {
        let open = match &mut self.open {
            Some(open) => open,
            none => {
                // This kind of command buffer retains the buffers that are bound in it, and this encoder is serial.
                let commands =
                    self.queue.commandBuffer().ok_or_else(|| Error::failed("Metal gave no command buffer"))?;
                let encoder = commands.computeCommandEncoder().ok_or_else(|| Error::failed("Metal gave no encoder"))?;
                none.insert(Open { commands, encoder })
            }
        };
        let encoder = &open.encoder;
        encoder.setComputePipelineState(pipeline.as_ref());
        for (index, binding) in launch.bindings.iter().enumerate() {
            match binding {
                // SAFETY: Metal copies the words before it returns. They are far fewer than its limit of 4 KiB.
                Binding::Words(words) => unsafe {
                    encoder.setBytes_length_atIndex(NonNull::from(&words[..]).cast(), 4 * words.len(), index);
                },
                // SAFETY: the offset is inside the buffer, and the launch is laid out for this kernel's arguments.
                Binding::Buffer(buffer, range) => unsafe {
                    encoder.setBuffer_offset_atIndex(Some(buffer.raw.as_ref()), range.start, index);
                },
            }
        }
        if launch.shared_bytes > 0 {
            // SAFETY: the pipeline was found to have room for it, and it is a multiple of 16.
            unsafe { encoder.setThreadgroupMemoryLength_atIndex(launch.shared_bytes, 0) };
        }
        let size = |[width, height, depth]: [usize; 3]| MTLSize { width, height, depth };
        encoder.dispatchThreadgroups_threadsPerThreadgroup(size(launch.groups), size(launch.threads));
        Ok(())
    }

    pub fn commit(&mut self) {
        let Some(Open { commands, encoder }) = self.open.take() else { return };
        encoder.endEncoding();
        commands.commit();
        self.committed.retain(|earlier| earlier.status() != MTLCommandBufferStatus::Completed);
        self.committed.push(commands);
    }

    pub fn catch_up(&self, batches: usize) {
        self.committed.iter().rev().skip(batches).for_each(|commands| commands.waitUntilCompleted());
    }

    pub fn wait(&mut self) -> Result<()> {
        self.commit();
        let committed = std::mem::take(&mut self.committed);
        committed.iter().rev().for_each(|commands| commands.waitUntilCompleted());
        match committed.iter().find(|commands| commands.status() != MTLCommandBufferStatus::Completed) {
            Some(failed) => Err(failure(failed)),
            None => Ok(()),
        }
    }
}

fn failure(commands: &CommandBuffer) -> Error {
    let Some(error) = commands.error() else { return Error::failed("the GPU failed: no cause given") };
    let message = format!("the GPU failed: {}", error.localizedDescription());
    if usize::try_from(error.code()) == Ok(MTLCommandBufferError::OutOfMemory.0) {
        Error::OutOfMemory(message)
    } else {
        Error::Failed(message)
    }
}

impl Drop for Queue {
    /// Metal aborts if an encoder is released unended. Nobody is left to read the results, or to hear of a failure.
    fn drop(&mut self) {
        let _ = autoreleasepool(|_| self.wait());
    }
}
