//! The [`Driver`] for CUDA: one stream, and the host's queue of launches in front of it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::compiler::Compiler;
use super::device::{Buffer, CudaDevice, ErrorContext, Handle, Heap, version_name};
use super::inputs::Inputs;
use super::nvrtc::Nvrtc;
use super::program::{Entry, PORTABLE_WORDS};
use super::queue::{Command, Graphs, send_each};
use crate::backend::shaders::abi::{align, push_u64};
use crate::backend::shaders::arguments::WIDE;
use crate::backend::shaders::{Binding, Driver, Kernel, Launch, NoLibrary};
use crate::backend::{DeviceInfo, Error, Result};
use crate::weights::Bytes;

/// The most work in a batch, meant to take a small GPU a tenth of a second. A desktop's driver kills a launch that
/// takes some seconds.
const BATCH_WORK: usize = 8_000_000_000;

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    /// The bytes of dynamic shared memory for each block.
    pub shared_bytes: usize,
}

impl Grid {
    pub fn wide(blocks: [usize; 3]) -> Self {
        Self { blocks, threads: WIDE, shared_bytes: 0 }
    }

    /// A grid with one thread for each of `count` items.
    pub fn items(count: usize) -> Self {
        Self::wide([count.div_ceil(WIDE), 1, 1])
    }
}

/// Counts of what the stream has done, for tests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub launches: usize,
    pub graph_launches: usize,
    pub allocations: usize,
    pub waits: usize,
    pub read_bytes: usize,
}

pub struct Stream {
    pub device: &'static CudaDevice,
    pub compiler: Compiler,
    /// During a dry run, nothing is launched, and this lists the kernels that would have been.
    pub dry_run: RefCell<Option<Vec<Entry>>>,
    /// Whether new buffers are filled with NaN. The check sets it, since they may hold the results of a kernel that has
    /// already passed.
    pub fills_with_nan: Cell<bool>,
    pub dependent_launch: Cell<bool>,
    pub uses_graphs: Cell<bool>,
    pub counts: Cell<Counts>,
    pub inputs: RefCell<Inputs>,
    info: DeviceInfo,
    handle: Handle<sys::CUstream>,
    queue: RefCell<Vec<Command>>,
    graphs: RefCell<Graphs>,
    /// Events at the ends of the batches that the host has not waited for.
    batch_ends: RefCell<VecDeque<Handle<sys::CUevent>>>,
    /// An error from sending launches early, which the next `wait` reports.
    failure: RefCell<Option<Error>>,
    heap: Arc<Heap>,
}

impl Stream {
    pub fn open(kernel_cache: Option<&Path>, nvrtc_downloads: Option<&Path>) -> Result<Self> {
        let device = CudaDevice::first()?;
        let compiler = Compiler::new(device, kernel_cache, Nvrtc::find(device, nvrtc_downloads))?;
        let info = DeviceInfo {
            name: format!("{}, CUDA {}, {}", device.name, version_name(device.driver), compiler.name()),
            working_set: device.usable_bytes()?,
            unified_memory: device.is_integrated,
            largest_buffer: usize::MAX / 2,
            page: 1,
            batch_work: BATCH_WORK,
        };
        Ok(Self {
            handle: Handle(result::stream::create(result::stream::StreamKind::NonBlocking).context("making a stream")?),
            heap: Heap::new(device),
            device,
            compiler,
            info,
            dry_run: RefCell::default(),
            fills_with_nan: Cell::default(),
            dependent_launch: Cell::default(),
            uses_graphs: Cell::default(),
            counts: Cell::default(),
            inputs: RefCell::default(),
            queue: RefCell::default(),
            graphs: RefCell::default(),
            batch_ends: RefCell::default(),
            failure: RefCell::default(),
        })
    }

    /// Whether a test only plans, so that the stream takes no memory, and copies and launches nothing.
    pub fn plans_only(&self) -> bool {
        #[cfg(test)]
        return crate::backend::check::PLANS_ONLY.get();
        #[cfg(not(test))]
        false
    }

    fn count(&self, change: impl FnOnce(&mut Counts)) {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
    }

    pub fn enqueue(&self, entry: Entry, grid: Grid, words: Vec<u32>) -> Result<()> {
        if let Some(entries) = &mut *self.dry_run.borrow_mut() {
            entries.push(entry);
            return Ok(());
        }
        let Grid { blocks: [across, down, deep], threads, shared_bytes } = grid;
        if across > i32::MAX as usize || down.max(deep) > u16::MAX.into() {
            return Err(Error::failed(format!(
                "{} would need {:?} blocks; use a smaller chunk",
                entry.name(),
                grid.blocks
            )));
        }
        #[cfg(test)]
        if self.plans_only() {
            assert!(shared_bytes <= self.device.shared_bytes && threads <= 1024, "{}", entry.name());
            return Ok(());
        }
        self.queue.borrow_mut().push(Command {
            function: self.compiler.function(&entry, shared_bytes)?,
            blocks: grid.blocks.map(|count| count as u32),
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            dependent_launch: self.dependent_launch.get(),
            words,
        });
        self.count(|counts| counts.launches += 1);
        #[cfg(test)]
        super::tests::LAUNCHES.set(super::tests::LAUNCHES.get() + 1);
        Ok(())
    }

    /// Sends what is queued, so that a library can add its own work to the stream.
    pub fn flushed(&self) -> Result<sys::CUstream> {
        self.device.bind()?;
        // The failure is remembered, because the lost launches may belong to earlier steps that count as done.
        send_each(&self.queue.take(), self.handle.0).inspect_err(|error| self.note_failure(error))?;
        Ok(self.handle.0)
    }

    fn note_failure(&self, error: &Error) {
        self.failure.borrow_mut().get_or_insert_with(|| error.clone());
    }

    /// Takes the reason why a graph could not be captured, so that it is reported once.
    pub fn capture_failure(&self) -> Option<String> {
        self.graphs.borrow_mut().failure.take()
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { result::stream::synchronize(self.handle.0) }.context("the GPU's work")
    }

    fn end_batch(&self, unfinished: usize) -> Result<()> {
        let (stream, mut ends) = (self.flushed()?, self.batch_ends.borrow_mut());
        let end = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).context("making an event")?;
        ends.push_back(Handle(end));
        // SAFETY: the stream and the event are alive.
        unsafe { result::event::record(end, stream) }.context("recording an event")?;
        let finished = ends.len().saturating_sub(unfinished);
        ends.drain(..finished).map(await_event).fold(Ok(()), Result::and)
    }
}

fn await_event(event: Handle<sys::CUevent>) -> Result<()> {
    // SAFETY: the event is alive, and the caller has given up the only handle.
    unsafe { result::event::synchronize(event.0).and(result::event::destroy(event.0)) }.context("the GPU's work")
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.queue.take();
        let _ = self.wait();
        // SAFETY: the stream is idle, and is destroyed only here.
        let _ = unsafe { result::stream::destroy(self.handle.0) };
    }
}

impl Driver for Stream {
    type Buffer = Buffer;
    type Library = NoLibrary;

    const HAS_FAST_SHADERS: bool = false;
    const NEEDS_STABLE_ADDRESSES: bool = true;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        #[cfg(test)]
        if self.plans_only() {
            return Ok(self.heap.pretend(bytes));
        }
        self.count(|counts| counts.allocations += 1);
        let buffer = self.heap.allocate(bytes).or_else(|error| {
            if !error.is_out_of_memory() {
                return Err(error);
            }
            self.flushed().and_then(|_| self.synchronize())?;
            self.inputs.borrow_mut().give_back();
            self.heap.collect();
            self.heap.allocate(bytes)
        })?;
        if self.fills_with_nan.get() {
            // SAFETY: the range is the new buffer.
            unsafe { result::memset_d8_async(buffer.address, 0xFF, buffer.bytes, self.handle.0) }
                .context("filling a buffer")?;
        }
        Ok(buffer)
    }

    fn wrap(&self, pages: &Bytes) -> Result<Buffer> {
        let buffer = self.allocate(pages.len())?;
        self.write(&buffer, 0, pages).map(|()| buffer)
    }

    /// A write does not wait for the queue, which is why no queued launch may use the buffer.
    fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= buffer.bytes, "the bytes are inside the buffer");
        if bytes.is_empty() || self.plans_only() {
            return Ok(());
        }
        self.device.bind()?;
        // SAFETY: the range is inside the buffer. The driver has read pageable memory by the time that it returns.
        unsafe { result::memcpy_htod_async(buffer.address + offset as u64, bytes, self.handle.0) }
            .context("copying to the GPU")
    }

    fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(offset + bytes.len() <= buffer.bytes, "the bytes are inside the buffer");
        if bytes.is_empty() || self.plans_only() || self.dry_run.borrow().is_some() {
            return Ok(());
        }
        self.device.bind()?;
        self.count(|counts| counts.read_bytes += bytes.len());
        // SAFETY: the range is inside the buffer, and the copy has ended when this returns.
        unsafe { result::memcpy_dtoh_async(bytes, buffer.address + offset as u64, self.handle.0) }
            .context("copying from the GPU")?;
        self.synchronize()
    }

    /// The arguments are laid out as `portable.cuh` expects. The grid is flattened to one axis, since CUDA's other two
    /// are short.
    fn launch(&self, launch: &Launch<Buffer, NoLibrary>) -> Result<()> {
        let (shader, dequantizer) = match launch.kernel {
            Kernel::Shader(shader, dequantizer) => (shader, dequantizer),
            Kernel::Library(none) => match none {},
        };
        let [across, down, deep] = launch.groups;
        let mut words = Vec::with_capacity(PORTABLE_WORDS);
        words.extend([across as u32, down as u32]);
        for binding in &launch.bindings {
            align(&mut words, 2);
            match binding {
                Binding::Words(own) => words.extend(own),
                Binding::Buffer(buffer, range) => push_u64(&mut words, buffer.address + range.start as u64),
            }
        }
        assert!(words.len() <= PORTABLE_WORDS, "a portable shader's arguments fit");
        words.resize(PORTABLE_WORDS, 0);
        let grid = Grid { blocks: [across * down * deep, 1, 1], threads: shader.threads(), shared_bytes: 0 };
        self.enqueue(Entry::Portable(shader, dequantizer), grid, words)
    }

    /// Does nothing: outside prefill the queue is kept whole, so that it can be sent as one graph.
    fn commit(&self) {}

    fn catch_up(&self, batches: usize) {
        if let Err(error) = self.end_batch(batches) {
            self.note_failure(&error);
        }
    }

    fn wait(&self) -> Result<()> {
        self.device.bind()?;
        let commands = self.queue.take();
        let sent = match self.uses_graphs.get() {
            true => self.graphs.borrow_mut().send(commands, self.handle.0),
            false => send_each(&commands, self.handle.0).map(|()| false),
        };
        let finished = self.batch_ends.take().into_iter().map(await_event).fold(self.synchronize(), Result::and);
        self.count(|counts| {
            counts.waits += 1;
            counts.graph_launches += usize::from(matches!(sent, Ok(true)));
        });
        self.inputs.borrow_mut().recycle();
        self.heap.collect();
        self.failure.take().map_or(sent.and(finished), Err)
    }
}
