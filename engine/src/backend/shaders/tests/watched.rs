//! A driver that wraps Metal or the emulator. It keeps a log, holds its callers to the trait's rules, and can inject
//! faults.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

#[cfg(not(target_os = "macos"))]
use super::emulator::Emulator as Inner;
#[cfg(target_os = "macos")]
use crate::backend::Metal as Inner;
use crate::backend::metal::CandleKernel;
use crate::backend::shaders::{Binding, Driver, Kernel, Launch, LibraryKernel, Shader};
use crate::backend::{DeviceInfo, Error, Result};
use crate::weights::Bytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    DoesNotCompile,
    WritesNothing,
    /// What writing nothing looks like on Metal, which clears new buffers.
    WritesZeros,
    /// The wrong value is at the start of the kernel's output.
    WritesOneWrongValue,
    /// The next wait reports the failure.
    FailsOnTheDevice,
}

#[derive(Default)]
pub struct Log {
    /// The fault to inject, into the kernels whose names start with this text.
    pub fault: Option<(&'static str, Fault)>,
    pub launched: Vec<String>,
    pub waits: usize,
    pub written_bytes: usize,
    pub wrapped: Vec<usize>,
    /// The indices in `wrapped` of the regions that a launch has bound.
    pub bound: HashSet<usize>,
    /// The size of each buffer that was to be kept resident.
    pub kept_resident: Vec<usize>,
    pub allocated: Vec<usize>,
    /// A size of buffer for which there is no memory.
    pub refused: Option<usize>,
    /// The work of each launch of each committed batch.
    pub batches: Vec<Vec<usize>>,
    /// The number of batches that the host has not waited for.
    pub unfinished: usize,
    open_batch: Vec<usize>,
    failed: bool,
}

#[derive(Clone, Default)]
pub struct Watch(Arc<Mutex<Log>>);

impl Watch {
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.lock().unwrap()
    }

    /// The launches so far of the kernels whose names start with `name`.
    pub fn count(&self, name: &str) -> usize {
        self.log().launched.iter().filter(|it| it.starts_with(name)).count()
    }

    pub fn driver(&self) -> Watched {
        let inner = Inner::open().unwrap();
        let info = DeviceInfo { name: inner.info().name.clone(), ..*inner.info() };
        Watched { inner, info, watch: self.clone(), in_flight: Mutex::default() }
    }
}

pub struct Buffer {
    inner: <Inner as Driver>::Buffer,
    bytes: usize,
    in_flight: Arc<AtomicBool>,
    /// The buffer's index in [`Log::wrapped`].
    region: Option<usize>,
}

impl Buffer {
    fn idle(&self) -> &<Inner as Driver>::Buffer {
        assert!(!self.in_flight.load(Ordering::Relaxed), "the host touches a buffer that a launch may be using");
        &self.inner
    }
}

pub struct Watched {
    inner: Inner,
    pub info: DeviceInfo,
    watch: Watch,
    in_flight: Mutex<Vec<Arc<AtomicBool>>>,
}

impl Driver for Watched {
    type Buffer = Buffer;
    type Library = CandleKernel;

    const HAS_FAST_SHADERS: bool = true;

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        assert!((1..=self.info.largest_buffer).contains(&bytes));
        let mut log = self.watch.log();
        if log.refused == Some(bytes) {
            return Err(Error::OutOfMemory("the buffer was refused".into()));
        }
        log.allocated.push(bytes);
        Ok(Buffer { inner: self.inner.allocate(bytes)?, bytes, in_flight: Arc::default(), region: None })
    }

    fn wrap(&self, pages: &Bytes) -> Result<Buffer> {
        assert!(pages.in_file().1.start.is_multiple_of(self.info.page));
        assert!(pages.len().next_multiple_of(self.info.page) <= self.info.largest_buffer);
        let wrapped = &mut self.watch.log().wrapped;
        wrapped.push(pages.len());
        Ok(Buffer {
            inner: self.inner.wrap(pages)?,
            bytes: pages.len(),
            in_flight: Arc::default(),
            region: Some(wrapped.len() - 1),
        })
    }

    fn keep_resident(&self, buffer: &Buffer) {
        self.watch.log().kept_resident.push(buffer.bytes);
        self.inner.keep_resident(&buffer.inner);
    }

    fn discard(&self, buffer: &Buffer) {
        self.inner.discard(&buffer.inner);
    }

    fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.watch.log().written_bytes += bytes.len();
        self.inner.write(buffer.idle(), offset, bytes)
    }

    fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.inner.read(buffer.idle(), offset, bytes)
    }

    fn launch(&self, launch: &Launch<Buffer, CandleKernel>) -> Result<()> {
        let Launch { kernel, groups, threads, shared_bytes, work, .. } = *launch;
        // These are Metal's limits on a launch.
        assert!(launch.bindings.len() <= 31 && !groups.contains(&0) && threads.iter().product::<usize>() <= 1024);
        let (mut bindings, mut buffers) = (Vec::new(), Vec::new());
        for binding in &launch.bindings {
            bindings.push(match binding {
                Binding::Words(words) => Binding::Words(words.clone()),
                Binding::Buffer(buffer, range) => {
                    assert!(range.start.is_multiple_of(4));
                    buffer.in_flight.store(true, Ordering::Relaxed);
                    self.in_flight.lock().unwrap().push(buffer.in_flight.clone());
                    self.watch.log().bound.extend(buffer.region);
                    buffers.push((&buffer.inner, range.clone()));
                    Binding::Buffer(&buffer.inner, range.clone())
                }
            });
        }
        let run = || self.inner.launch(&Launch { kernel, bindings, groups, threads, shared_bytes, work });

        let name = match kernel {
            Kernel::Shader(shader, Some(it)) if it.word_dot().is_some() => format!("{} by words", shader.name()),
            Kernel::Shader(shader, _) => shader.name().into(),
            Kernel::Library(kernel) => kernel.name(),
        };
        let mut log = self.watch.log();
        let found = log.fault.filter(|(faulty, _)| name.starts_with(faulty)).map(|(_, fault)| fault);
        log.failed |= found == Some(Fault::FailsOnTheDevice);
        log.launched.push(name);
        log.open_batch.push(work);
        match found {
            None | Some(Fault::FailsOnTheDevice) => run(),
            Some(Fault::DoesNotCompile) => Err(Error::failed("error: no matching function")),
            Some(Fault::WritesNothing) => Ok(()),
            Some(Fault::WritesZeros) => {
                let (output, range) = &buffers[buffers.len() - 1];
                self.inner.wait().and_then(|()| self.inner.write(output, range.start, &vec![0; range.len()]))
            }
            Some(Fault::WritesOneWrongValue) => {
                let in_place = matches!(kernel, Kernel::Shader(Shader::Add | Shader::Rotate, _));
                let output = buffers[if in_place { 0 } else { buffers.len() - 1 }].0;
                // These bytes are a large number as an f32, and also as two f16.
                run().and_then(|()| self.inner.wait()).and_then(|()| self.inner.write(output, 0, &[0x70; 4]))
            }
        }
    }

    fn commit(&self) {
        self.inner.commit();
        let log = &mut *self.watch.log();
        log.batches.push(std::mem::take(&mut log.open_batch));
        log.unfinished += 1;
    }

    fn catch_up(&self, batches: usize) {
        self.inner.catch_up(batches);
        let mut log = self.watch.log();
        log.unfinished = log.unfinished.min(batches);
    }

    fn wait(&self) -> Result<()> {
        self.commit();
        self.inner.wait()?;
        self.in_flight.lock().unwrap().drain(..).for_each(|flag| flag.store(false, Ordering::Relaxed));
        let mut log = self.watch.log();
        (log.waits, log.unfinished) = (log.waits + 1, 0);
        if std::mem::take(&mut log.failed) { Err(Error::failed("the GPU failed: page fault")) } else { Ok(()) }
    }
}
