//! Metal's [`Driver`]. Its buffers are in memory that the host shares.
//!
//! An encoder runs its dispatches one after another, and Metal tracks the hazards between command buffers, so no
//! barriers or fences are needed.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::OnceLock;

use candle_metal_kernels::metal::{self, Device};
use objc2::rc::autoreleasepool;
use objc2_foundation::{NSPageSize, NSProcessInfo};
use objc2_metal::{MTLDevice, MTLGPUFamily, MTLResourceOptions};

use super::candle::CandleKernel;
use super::pipelines::Pipelines;
use super::queue::Queue;
use super::residency::{Membership, Residency};
use crate::backend::shaders::{Driver, Launch};
use crate::backend::{DeviceInfo, Error, Result};
use crate::weights::Bytes;

/// The most work in a batch. Apple documents no limit; this is meant to take a base M1 about a tenth of a second.
const BATCH_WORK: usize = 2_000_000_000;

pub struct Buffer {
    pub(super) raw: metal::Buffer,
    resident: OnceLock<Membership>,
}

impl From<metal::Buffer> for Buffer {
    fn from(raw: metal::Buffer) -> Self {
        Self { raw, resident: OnceLock::new() }
    }
}

pub struct Metal {
    /// The queue is dropped first, so that it has finished with the mappings before they go.
    queue: RefCell<Queue>,
    pipelines: RefCell<Pipelines>,
    residency: Option<Residency>,
    device: Device,
    info: DeviceInfo,
    /// The mapped files that the buffers from `wrap` point into.
    mappings: RefCell<Vec<Bytes>>,
}

impl Metal {
    /// Opens the first suitable GPU. This is quick, since nothing is compiled yet.
    pub fn open() -> Result<Self> {
        autoreleasepool(|_| {
            // Unlike the system's default device, the list of all needs no link to Core Graphics.
            let (fit, unfit): (Vec<_>, Vec<_>) = Device::all().into_iter().partition(|device| {
                device.as_ref().hasUnifiedMemory() && device.as_ref().supportsFamily(MTLGPUFamily::Apple7)
            });
            let device = fit.into_iter().next().ok_or_else(|| match unfit.first() {
                Some(device) => Error::failed(format!(
                    "the GPU is \"{}\", and the shaders need the SIMD-group operations of an M1 or later",
                    device.as_ref().name()
                )),
                None => Error::failed("Metal shows no GPU"),
            })?;
            let system = NSProcessInfo::processInfo().operatingSystemVersionString();
            let info = DeviceInfo {
                name: format!("{}, macOS {system}", device.as_ref().name()),
                working_set: device.as_ref().recommendedMaxWorkingSetSize(),
                unified_memory: true,
                largest_buffer: device.as_ref().maxBufferLength(),
                page: NSPageSize(),
                batch_work: BATCH_WORK,
            };
            let queue = Queue::new(device.new_command_queue().map_err(|error| Error::failed(error.to_string()))?);
            Ok(Self {
                queue: queue.into(),
                pipelines: RefCell::default(),
                residency: Residency::start(&device)?,
                device,
                info,
                mappings: RefCell::default(),
            })
        })
    }
}

/// The host's address of the `length` bytes at `offset` in a buffer.
fn place(buffer: &Buffer, offset: usize, length: usize) -> *mut u8 {
    assert!(offset + length <= buffer.raw.length(), "the bytes are inside the buffer");
    autoreleasepool(|_| buffer.raw.contents()).wrapping_add(offset)
}

impl Driver for Metal {
    type Buffer = Buffer;
    type Library = CandleKernel;

    const HAS_FAST_SHADERS: bool = true;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        autoreleasepool(|_| self.device.new_buffer(bytes, MTLResourceOptions::StorageModeShared))
            .map(Buffer::from)
            .map_err(|_| Error::OutOfMemory(format!("Metal refused a buffer of {bytes} bytes")))
    }

    fn wrap(&self, pages: &Bytes) -> Result<Buffer> {
        let (start, length) = (NonNull::from(&**pages).cast(), pages.len().next_multiple_of(self.info.page));
        if !start.addr().get().is_multiple_of(self.info.page) {
            return Err(Error::failed("the weights are not mapped at the start of a page"));
        }
        self.mappings.borrow_mut().push(pages.clone());
        // SAFETY: these are whole pages of one mapping, since a mapping takes all of its last page. `mappings` keeps it
        // until the last launch has finished, kernels only read it, and with no deallocator Metal never frees it.
        let buffer = autoreleasepool(|_| unsafe {
            let options = MTLResourceOptions::StorageModeShared;
            self.device.as_ref().newBufferWithBytesNoCopy_length_options_deallocator(start, length, options, None)
        });
        buffer
            .map(|raw| metal::Buffer::new(raw).into())
            .ok_or_else(|| Error::failed(format!("Metal refused to share {length} bytes of a mapped file")))
    }

    fn keep_resident(&self, buffer: &Buffer) {
        if let Some(residency) = &self.residency {
            buffer.resident.get_or_init(|| residency.add(&buffer.raw));
        }
    }

    fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: `place` has checked the bounds, and the trait's callers see to it that no launch uses the buffer.
        unsafe { place(buffer, offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`. Metal clears a new buffer, so every byte has a value.
        unsafe { place(buffer, offset, bytes.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn launch(&self, launch: &Launch<Buffer, CandleKernel>) -> Result<()> {
        autoreleasepool(|_| {
            let mut pipelines = self.pipelines.borrow_mut();
            self.queue.borrow_mut().encode(pipelines.for_launch(&self.device, launch)?, launch)
        })
    }

    fn commit(&self) {
        autoreleasepool(|_| self.queue.borrow_mut().commit());
    }

    fn catch_up(&self, batches: usize) {
        autoreleasepool(|_| self.queue.borrow().catch_up(batches));
    }

    fn wait(&self) -> Result<()> {
        if let Some(residency) = &self.residency {
            residency.renew();
        }
        autoreleasepool(|_| self.queue.borrow_mut().wait())
    }
}
