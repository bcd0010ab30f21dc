//! Tests of the CUDA back end's kernels. They need NVIDIA's driver or the simulator, so they run only with
//! `--include-ignored`.

mod attention;
mod delta;
#[cfg(target_os = "linux")]
mod device;
mod launches;
#[cfg(target_os = "linux")]
mod libraries;
mod matvec;
mod norm;
mod operations;
mod routing;
mod sample;
mod tiles;

use std::path::PathBuf;

use super::Cuda;
use super::program::Program;
use super::queue::Command;
use super::stream::{Counts, Stream};
use crate::backend::check::Allowed;

/// The record of a back end's launches, and the fault that a test injects.
#[derive(Default)]
pub struct Watch {
    /// The name of each fast kernel that was launched.
    pub launched: Vec<&'static str>,
    /// A kernel whose launches do nothing.
    pub idle: Option<&'static str>,
    /// The stream's counts when the back end was dropped.
    pub final_counts: Counts,
}

impl Cuda {
    /// Records a launch, and returns whether it should run.
    pub(super) fn note_launch(&self, program: &Program) -> bool {
        let mut watch = self.watch();
        watch.launched.push(program.kernel.name);
        FAST_LAUNCHES.with_borrow_mut(|names| names.push(program.kernel.name));
        watch.idle.or(IDLE.get()) != Some(program.kernel.name)
    }

    pub fn watch(&self) -> std::cell::RefMut<'_, Watch> {
        self.watch.borrow_mut()
    }

    /// Turns a kernel off, as `SCONCE_CUDA_WITHOUT` does.
    pub fn do_without(&self, name: &str) {
        self.verified.borrow_mut().disable(name);
    }

    pub fn has_dependent_launch(&self) -> bool {
        self.stream().device.has_dependent_launch()
    }

    pub fn counts(&self) -> Counts {
        self.stream().counts.get()
    }
}

thread_local! {
    /// The watch of the last back end that this thread dropped, for tests in which a model owns the back end.
    pub static LAST_WATCH: std::cell::RefCell<Watch> = Default::default();
    /// The launches that this thread has queued, on any back end.
    pub static LAUNCHES: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
    /// [`Watch::launched`] for a back end that a model owns.
    pub static FAST_LAUNCHES: std::cell::RefCell<Vec<&'static str>> = Default::default();
    /// How many of them were sent as parts of a graph.
    pub static GRAPH_LAUNCHES: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
    /// [`Watch::idle`] for a back end that the test does not open itself.
    pub static IDLE: std::cell::Cell<Option<&'static str>> = const { std::cell::Cell::new(None) };
    pub static GRAPH_FAULT: std::cell::Cell<Option<GraphFault>> = const { std::cell::Cell::new(None) };
}

/// When a graph loses the launches that take dynamic shared memory, as only fast kernels do.
#[derive(Clone, Copy, Debug)]
pub enum GraphFault {
    Always,
    WithDependentLaunch,
}

pub(super) fn is_lost_in_a_graph(command: &Command) -> bool {
    match GRAPH_FAULT.get() {
        None => false,
        Some(GraphFault::Always) => command.shared_bytes > 0,
        Some(GraphFault::WithDependentLaunch) => command.shared_bytes > 0 && command.dependent_launch,
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.watch().final_counts = self.counts();
        LAST_WATCH.set(std::mem::take(&mut self.watch()));
    }
}

pub fn kernel_cache() -> PathBuf {
    let beside_the_tests = || std::env::current_exe().unwrap().with_file_name("kernels");
    std::env::var_os("SCONCE_KERNEL_CACHE").map_or_else(beside_the_tests, PathBuf::from)
}

/// Opens a back end that has not been through the check, and so takes only the portable path.
pub fn open() -> Cuda {
    Cuda::open(Some(&kernel_cache())).expect("this test needs an NVIDIA GPU or the simulator")
}

/// Opens a back end that plans as a GPU with these limits would. Nothing may run on it.
pub fn open_like(capability: usize, multiprocessors: usize, shared_bytes: usize) -> crate::backend::Result<Cuda> {
    let mut stream = Stream::open(Some(&kernel_cache()), None)?;
    stream.device = stream.device.like(capability, multiprocessors, shared_bytes);
    Cuda::on(stream)
}

/// Opens a back end on which every fast kernel may run unchecked, and every new buffer starts as NaN.
pub fn unchecked() -> Cuda {
    let cuda = open();
    cuda.verified.borrow_mut().begin_trial(Allowed::All);
    cuda.stream().dependent_launch.set(cuda.stream().device.has_dependent_launch());
    cuda.stream().uses_graphs.set(true);
    cuda.stream().fills_with_nan.set(true);
    cuda
}
