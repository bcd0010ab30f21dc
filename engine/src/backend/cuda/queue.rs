//! Launches wait on the host until their results are needed. A queue that repeats an earlier one is captured as a CUDA
//! graph, and sent as that from then on. The queues must be equal in every address and argument, so a graph cannot go
//! stale.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::result::{graph, stream};
use cudarc::driver::sys;

use super::compiler::Function;
use super::device::{ErrorContext, Handle};
use crate::backend::Result;

/// The number of queues that are remembered. With experts on the CPU, each layer is a queue of its own.
const REMEMBERED: usize = 256;
const MIN_GRAPH_LAUNCHES: usize = 3;

/// A call that synchronizes the whole GPU spoils any thread's graph capture, whatever its mode. So such calls and
/// captures both hold this lock.
pub static CAPTURE: Mutex<()> = Mutex::new(());

#[derive(Clone, PartialEq)]
pub struct Command {
    pub function: Function,
    pub blocks: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether the kernel may start before the previous one has ended (programmatic dependent launch).
    pub dependent_launch: bool,
    /// The kernel's one argument, a struct.
    pub words: Vec<u32>,
}

impl Command {
    fn send(&self, stream: sys::CUstream) -> Result<()> {
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut attribute = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let config = sys::CUlaunchConfig {
            gridDimX: self.blocks[0],
            gridDimY: self.blocks[1],
            gridDimZ: self.blocks[2],
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: &mut attribute,
            numAttrs: self.dependent_launch.into(),
        };
        let mut arguments = [self.words.as_ptr().cast_mut().cast()];
        // SAFETY: the words are the struct that the kernel declares, and the driver copies them. The buffers that they
        // name are not freed before the stream is idle.
        unsafe { sys::cuLaunchKernelEx(&config, self.function.0, arguments.as_mut_ptr(), null_mut()) }
            .result()
            .context("launching a kernel")
    }
}

pub fn send_each(commands: &[Command], stream: sys::CUstream) -> Result<()> {
    commands.iter().try_for_each(|command| command.send(stream))
}

struct Graph(Handle<sys::CUgraphExec>);

impl Graph {
    fn capture(commands: &[Command], stream: sys::CUstream) -> Result<Self> {
        #[cfg(test)]
        let commands: &Vec<_> = &commands.iter().filter(|it| !super::tests::is_lost_in_a_graph(it)).cloned().collect();
        let _alone = CAPTURE.lock();
        // SAFETY: the stream is alive. The capture is ended whatever happens in it, and its graph is destroyed once.
        unsafe {
            stream::begin_capture(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                .context("starting a graph")?;
            let sent = send_each(commands, stream);
            let captured = stream::end_capture(stream).context("capturing a graph")?;
            let made = sent.and_then(|()| {
                graph::instantiate(captured, sys::CUgraphInstantiate_flags_enum(0)).context("building a graph")
            });
            let _ = graph::destroy(captured);
            made.map(|graph| Self(Handle(graph)))
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is destroyed only here, and the driver lets a running launch of it finish.
        let _ = unsafe { graph::exec_destroy(self.0.0) };
    }
}

#[derive(Default)]
pub struct Graphs {
    /// The recent queues, latest first, each with its graph once it has repeated.
    known: VecDeque<(Vec<Command>, Option<Graph>)>,
    /// Why the last capture failed. Its launches were sent one by one instead.
    pub failure: Option<String>,
}

impl Graphs {
    /// Sends the commands, and returns true if they went as a graph.
    pub fn send(&mut self, commands: Vec<Command>, stream: sys::CUstream) -> Result<bool> {
        if commands.len() < MIN_GRAPH_LAUNCHES {
            return send_each(&commands, stream).map(|()| false);
        }
        let known =
            self.known.iter().position(|(known, _)| *known == commands).and_then(|place| self.known.remove(place));
        let graph = match known {
            Some((_, None)) => Graph::capture(&commands, stream).map_err(|it| self.failure = Some(it.to_string())).ok(),
            Some((_, graph)) => graph,
            None => None,
        };
        let sent = match &graph {
            // SAFETY: the graph holds these very commands, whose buffers are alive.
            Some(graph) => unsafe { graph::launch(graph.0.0, stream) }.context("launching a graph").map(|()| true),
            None => send_each(&commands, stream).map(|()| false),
        };
        #[cfg(test)]
        super::tests::GRAPH_LAUNCHES
            .set(super::tests::GRAPH_LAUNCHES.get() + graph.as_ref().map_or(0, |_| commands.len()));
        self.known.push_front((commands, graph));
        self.known.truncate(REMEMBERED);
        sent
    }
}
