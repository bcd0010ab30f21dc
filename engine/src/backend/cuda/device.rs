//! The first NVIDIA GPU, and memory on it. Its context lives as long as the process, since making one is slow.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::queue::CAPTURE;
use crate::backend::{Error, Result};

const OLDEST_CAPABILITY: usize = 75;
pub const OLDEST_DRIVER: usize = 12_000;
/// The first driver that can capture programmatic dependent launches in a graph.
const DEPENDENT_LAUNCH_DRIVER: usize = 12_030;
/// The driver of this GPU, the GB10, is slow to wake a waiting thread unless the thread spins. ggml has the same rule.
const SPINNING_CAPABILITY: usize = 121;

/// The device memory that all the buffers of this process hold.
static HELD_BYTES: AtomicU64 = AtomicU64::new(0);

/// One of the driver's opaque pointers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle<T>(pub T);

// SAFETY: the driver's functions may be called from any thread, and nothing else looks behind a handle.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

pub struct CudaDevice {
    context: Handle<sys::CUcontext>,
    pub name: String,
    /// The compute capability, as in `sm_90`.
    pub capability: usize,
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// The latest CUDA that the driver runs: 12030 is 12.3.
    pub driver: usize,
    /// Whether the GPU's memory is the host's, as in a Jetson or a DGX Spark.
    pub is_integrated: bool,
}

/// Converts a driver's error into ours, with what was being done when it happened.
pub trait ErrorContext<T> {
    fn context(self, what: &str) -> Result<T>;
}

impl<T> ErrorContext<T> for std::result::Result<T, DriverError> {
    fn context(self, what: &str) -> Result<T> {
        self.map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(format!("{what} ran out of memory")),
            sys::CUresult::CUDA_ERROR_STUB_LIBRARY => stub("libcuda"),
            _ => {
                let cause = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
                let code = error.0 as u32;
                // These codes are a kernel's faults and its timeout, after which the driver refuses every call of the
                // process.
                let lasts = matches!(code, 700 | 702 | 710 | 714..=719);
                let more = if lasts { ", which lasts until sconce is started again" } else { "" };
                Error::failed(format!("{what} failed: {cause} (CUDA error {code}{more})"))
            }
        })
    }
}

/// The error for a stub library. The toolkit has a stub of each library, which is only for linking.
pub fn stub(library: &str) -> Error {
    Error::failed(format!(
        "the {library} that was found is only a stub: take the toolkit's stubs folder off the library path"
    ))
}

pub fn version_name(version: usize) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The bytes that Linux could give to a program without swapping.
fn available_on_host() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB"))?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

impl CudaDevice {
    pub fn first() -> Result<&'static Self> {
        static DEVICE: OnceLock<CudaDevice> = OnceLock::new();
        // A failure is not kept: a GPU that was full may have room later.
        if let Some(device) = DEVICE.get() {
            return Ok(device);
        }
        let device = Self::open()?;
        Ok(DEVICE.get_or_init(|| device))
    }

    fn open() -> Result<Self> {
        // SAFETY: this loads NVIDIA's library, whose initializers ask nothing of the caller.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::failed("NVIDIA's driver is not installed"));
        }
        let mut driver = 0;
        // SAFETY: the call writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result().context("asking the driver's version")?;
        let driver = driver as usize;
        result::init().context("starting NVIDIA's driver")?;
        if driver < OLDEST_DRIVER {
            let (found, needed) = (version_name(driver), version_name(OLDEST_DRIVER));
            return Err(Error::failed(format!(
                "NVIDIA's driver is for CUDA {found}, and sconce needs {needed} or later"
            )));
        }

        let device = result::device::get(0).context("finding a GPU")?;
        let name = result::device::get_name(device).context("asking the GPU's name")?;
        let attribute = |which| {
            // SAFETY: the driver gave this device.
            unsafe { result::device::get_attribute(device, which) }
                .map(|it| it as usize)
                .context("asking about the GPU")
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = 10 * major + minor;
        if capability < OLDEST_CAPABILITY {
            return Err(Error::failed(format!(
                "the {name} has compute capability {major}.{minor}, and sconce needs 7.5"
            )));
        }
        if capability == SPINNING_CAPABILITY {
            // SAFETY: the driver gave this device.
            unsafe { sys::cuDevicePrimaryCtxSetFlags_v2(device, sys::CUctx_flags::CU_CTX_SCHED_SPIN as u32) }
                .result()
                .context("choosing how to wait for the GPU")?;
        }
        Ok(Self {
            is_integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            // SAFETY: the driver gave this device.
            context: Handle(unsafe { result::primary_ctx::retain(device) }.context("opening the GPU")?),
            name,
            capability,
            driver,
        })
    }

    /// Makes the context current. Call it before other calls to the driver, because an engine may move between threads.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { result::ctx::set_current(self.context.0) }.context("choosing the GPU")
    }

    /// The free device memory, plus what this process's models would give back.
    pub fn usable_bytes(&self) -> Result<u64> {
        self.bind()?;
        let (free, _) = result::mem_get_info().context("asking for the GPU's free memory")?;
        // The driver of an integrated GPU counts the page cache as used, although the system gives that up on demand.
        let available = self.is_integrated.then(available_on_host).flatten();
        Ok(available.unwrap_or(free as u64) + HELD_BYTES.load(Ordering::Relaxed))
    }

    /// Whether the device has programmatic dependent launch, by which a kernel starts before the previous one has
    /// ended.
    pub fn has_dependent_launch(&self) -> bool {
        self.capability >= 90 && self.driver >= DEPENDENT_LAUNCH_DRIVER
    }
}

/// One stream's memory. Queued launches may still name a dropped buffer, so it is only freed by [`Self::collect`].
pub struct Heap {
    device: &'static CudaDevice,
    dropped: Mutex<Vec<(u64, usize)>>,
}

pub struct Buffer {
    pub address: u64,
    pub bytes: usize,
    heap: Arc<Heap>,
}

impl Heap {
    pub fn new(device: &'static CudaDevice) -> Arc<Self> {
        Arc::new(Self { device, dropped: Mutex::default() })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        self.device.bind()?;
        // Kernels load up to 16 bytes at once, so the size is rounded up.
        let bytes = bytes.next_multiple_of(16);
        // SAFETY: the memory is only ever read as plain numbers.
        let address = unsafe { result::malloc_sync(bytes) }.context(&format!("taking {bytes} bytes on the GPU"))?;
        HELD_BYTES.fetch_add(bytes as u64, Ordering::Relaxed);
        Ok(Buffer { address, bytes, heap: self.clone() })
    }

    /// Frees the dropped buffers. The stream must have nothing queued or running.
    pub fn collect(&self) {
        for (address, bytes) in self.dropped.lock().unwrap().drain(..) {
            HELD_BYTES.fetch_sub(bytes as u64, Ordering::Relaxed);
            let _alone = CAPTURE.lock();
            // Freeing fails only on a GPU that has failed, which every other call reports.
            // SAFETY: each buffer is listed once, and no launch uses it any more.
            let _ = self.device.bind().map(|()| unsafe { result::free_sync(address) });
        }
    }
}

#[cfg(test)]
impl CudaDevice {
    /// This device with another's limits, for a test that only plans.
    pub fn like(&self, capability: usize, multiprocessors: usize, shared_bytes: usize) -> &'static Self {
        Box::leak(Box::new(Self { name: self.name.clone(), capability, multiprocessors, shared_bytes, ..*self }))
    }
}

#[cfg(test)]
impl Heap {
    /// A buffer without memory, for a test that only plans.
    pub fn pretend(self: &Arc<Self>, bytes: usize) -> Buffer {
        Buffer { address: 0, bytes: bytes.next_multiple_of(16), heap: self.clone() }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.collect();
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        #[cfg(test)]
        if self.address == 0 {
            return;
        }
        self.heap.dropped.lock().unwrap().push((self.address, self.bytes));
    }
}
