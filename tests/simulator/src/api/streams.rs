//! Streams, copies, events and graphs. Work runs at once, on the thread that submits it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, ThreadId};

use super::blas::Product;
use super::{Code, Handle, Handles, Out, Outcome, Status, complain, in_context, require};
use crate::machine::{Launch, global};
use crate::settings::SETTINGS;

#[derive(Clone)]
pub enum Work {
    Kernel(Launch),
    Product(Product),
    Copy { device: u64, host: usize, size: usize, to_device: bool },
    Fill { device: u64, byte: u8, size: usize },
}

#[derive(Default)]
struct Stream {
    /// The first fault, after which nothing runs.
    fault: Option<Status>,
    /// The windows of memory that kernels have written since the last synchronization.
    unsettled: BTreeSet<u64>,
    launches: u64,
    capture: Option<(Arc<Capture>, Vec<Work>)>,
}

struct Capture {
    thread: ThreadId,
    mode: u32,
    invalidated: AtomicBool,
}

const GLOBAL_MODE: u32 = 0;
const RELAXED_MODE: u32 = 2;

#[derive(Default)]
struct Event {
    captured: bool,
    fault: Option<Status>,
}

struct Graph(Vec<Work>);

struct Executable {
    work: Vec<Work>,
    launches: AtomicUsize,
}

static STREAMS: Handles<Mutex<Stream>> = Handles::new();
static DEFAULT_STREAM: LazyLock<Handle> = LazyLock::new(|| STREAMS.add(Mutex::default()));
static EVENTS: Handles<Mutex<Event>> = Handles::new();
static GRAPHS: Handles<Graph> = Handles::new();
static EXECUTABLES: Handles<Executable> = Handles::new();
static CAPTURES: Mutex<Vec<Arc<Capture>>> = Mutex::new(Vec::new());

fn on_stream<T>(stream: Handle, call: impl FnOnce(&mut Stream) -> Outcome<T>) -> Outcome<T> {
    call(&mut STREAMS.get(if stream == 0 { *DEFAULT_STREAM } else { stream })?.lock().unwrap())
}

impl Capture {
    fn refuse(&self, call: &str) -> Outcome {
        self.invalidated.store(true, Relaxed);
        Err(complain(Status::CaptureUnsupported, format_args!("{call} is not allowed during a capture")))
    }
}

/// For calls that may wait for the device: a capture forbids them to its thread, or in the global mode to all.
pub fn forbid_in_capture(call: &str) -> Outcome {
    let forbids = |capture: &&Arc<Capture>| {
        capture.mode == GLOBAL_MODE || capture.mode != RELAXED_MODE && capture.thread == thread::current().id()
    };
    CAPTURES.lock().unwrap().iter().find(forbids).map_or(Ok(()), |capture| capture.refuse(call))
}

pub fn submit(stream: Handle, work: Work) -> Outcome {
    on_stream(stream, |stream| match &mut stream.capture {
        Some((capture, _)) if capture.invalidated.load(Relaxed) => Err(Status::CaptureInvalidated),
        Some((_, graph)) => {
            graph.push(work);
            Ok(())
        }
        None => stream.run(&work),
    })
}

impl Stream {
    fn run(&mut self, work: &Work) -> Outcome {
        let range = |device, size| {
            global::range(device, size as u64)
                .map_err(|cause| complain(Status::InvalidValue, format_args!("a copy or fill: {cause}")))
        };
        let ran = match *work {
            _ if self.fault.is_some() => Ok(()),
            Work::Kernel(ref launch) if SETTINGS.idle_kernel.as_ref() == Some(&launch.kernel.name) => Ok(()),
            Work::Kernel(ref launch) if SETTINGS.crashing_kernel.as_ref() == Some(&launch.kernel.name) => {
                eprintln!("simulator: a crash was asked for in {}", launch.kernel.name);
                std::process::abort()
            }
            Work::Kernel(ref launch) => {
                // This sequence has no period, so a kernel in a repeated series of launches runs both ways.
                self.launches += 1;
                launch.run((self.launches - 1).count_ones() % 2 == 1, &mut self.unsettled)
            }
            Work::Product(ref product) => product.run(&mut self.unsettled),
            Work::Copy { size: 0, .. } | Work::Fill { size: 0, .. } => Ok(()),
            Work::Copy { device, host, size, to_device } => {
                let ((_held, device), host) = (range(device, size)?, host as *mut u8);
                let (from, to) = if to_device { (host, device) } else { (device, host) };
                // SAFETY: the device's range was checked, and the caller vouches for the host's.
                unsafe { from.copy_to_nonoverlapping(to, size) };
                Ok(())
            }
            Work::Fill { device, byte, size } => {
                let (_held, device) = range(device, size)?;
                // SAFETY: the range was checked.
                unsafe { device.write_bytes(byte, size) };
                Ok(())
            }
        };
        if let Err((status, cause)) = ran {
            self.fault = Some(complain(status, format_args!("fault in {cause}")));
        }
        Ok(())
    }

    fn not_capturing(&self, call: &str) -> Outcome {
        self.capture.as_ref().map_or(Ok(()), |(capture, _)| capture.refuse(call))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, _flags: u32) -> Code {
    in_context(|| stream.give(STREAMS.add(Mutex::default())))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Code {
    in_context(|| STREAMS.remove(stream).map(|stream| _ = end_capture(&mut stream.lock().unwrap())))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Code {
    in_context(|| {
        on_stream(stream, |stream| {
            stream.not_capturing("cuStreamSynchronize")?;
            forbid_in_capture("cuStreamSynchronize")?;
            stream.unsettled.clear();
            stream.fault.map_or(Ok(()), Err)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(device: u64, host: usize, size: usize, stream: Handle) -> Code {
    in_context(|| submit(stream, Work::Copy { device, host, size, to_device: true }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(host: usize, device: u64, size: usize, stream: Handle) -> Code {
    in_context(|| submit(stream, Work::Copy { device, host, size, to_device: false }))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(device: u64, byte: u8, size: usize, stream: Handle) -> Code {
    in_context(|| submit(stream, Work::Fill { device, byte, size }))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, _flags: u32) -> Code {
    in_context(|| event.give(EVENTS.add(Mutex::default())))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    in_context(|| {
        let recorded =
            on_stream(stream, |stream| Ok(Event { captured: stream.capture.is_some(), fault: stream.fault }))?;
        EVENTS.get(event).map(|event| *event.lock().unwrap() = recorded)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    in_context(|| {
        let Event { captured, fault } = *EVENTS.get(event)?.lock().unwrap();
        if captured {
            return Err(complain(Status::CapturedEvent, "the event was last recorded in a capture"));
        }
        forbid_in_capture("cuEventSynchronize")?;
        fault.map_or(Ok(()), Err)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    in_context(|| EVENTS.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Code {
    in_context(|| {
        require(mode <= RELAXED_MODE, "unknown capture mode")?;
        if stream == 0 {
            return Err(complain(Status::CaptureUnsupported, "the default stream cannot be captured"));
        }
        on_stream(stream, |stream| {
            if stream.capture.is_some() {
                return Err(complain(Status::IllegalState, "the stream is already capturing"));
            }
            let capture = Arc::new(Capture { thread: thread::current().id(), mode, invalidated: false.into() });
            CAPTURES.lock().unwrap().push(capture.clone());
            stream.capture = Some((capture, Vec::new()));
            Ok(())
        })
    })
}

fn end_capture(stream: &mut Stream) -> Outcome<Graph> {
    let (capture, work) = stream.capture.take().ok_or(Status::IllegalState)?;
    CAPTURES.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &capture));
    if capture.mode != RELAXED_MODE && capture.thread != thread::current().id() {
        return Err(Status::CaptureWrongThread);
    }
    if capture.invalidated.load(Relaxed) { Err(Status::CaptureInvalidated) } else { Ok(Graph(work)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Code {
    in_context(|| {
        let ended = on_stream(stream, end_capture).map(|graph| GRAPHS.add(graph));
        graph.give(ended.unwrap_or(0)).and(ended.map(drop))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) -> Code {
    in_context(|| {
        executable.give(EXECUTABLES.add(Executable { work: GRAPHS.get(graph)?.0.clone(), launches: 0.into() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Code {
    in_context(|| {
        on_stream(stream, |stream| {
            stream.not_capturing("cuGraphLaunch")?;
            let Executable { work, launches } = &*EXECUTABLES.get(executable)?;
            let skipped = launches.fetch_add(1, Relaxed) >= 2 && SETTINGS.skip_replays;
            if skipped { Ok(()) } else { work.iter().try_for_each(|work| stream.run(work)) }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    in_context(|| GRAPHS.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Code {
    in_context(|| EXECUTABLES.remove(executable).map(drop))
}
