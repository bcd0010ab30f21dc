//! CUDA's part of the check at load. The portable shaders are held to the reference back end, and then each fast
//! kernel is held to the portable shaders.

use std::borrow::Cow;
use std::cell::RefCell;

use super::program::{Kernel, Program};
use super::{Cuda, probes};
use crate::backend::check::{
    self, Checked, Fallback, OptionalKernel, ROUNDED_TOLERANCE, VerifiedKernels, Workload, require_close,
};
use crate::backend::shaders::Driver;
use crate::backend::{CacheShape, DeviceInfo, Error, GpuBackend, Result};

/// The name of CUDA graphs, in diagnostics and in `SCONCE_CUDA_WITHOUT`.
const GRAPHS: &str = "graphs";
/// The name of programmatic dependent launch, in diagnostics and in `SCONCE_CUDA_WITHOUT`.
const DEPENDENT_LAUNCH: &str = "overlap";
/// The name of the slab for streamed weights, in `SCONCE_CUDA_WITHOUT`.
const SLAB: &str = "slab";

pub type Checker<'a> = check::Checker<'a, Cuda>;

impl OptionalKernel for Program {
    fn name(&self) -> Cow<'static, str> {
        self.kernel.name.into()
    }
}

impl Checked for Cuda {
    type Kernel = Program;

    fn verified(&self) -> &RefCell<VerifiedKernels<Program>> {
        &self.verified
    }

    fn reset(&self) {
        self.portable.reset();
    }

    fn is_dry_run(&self) -> bool {
        self.stream().dry_run.borrow().is_some()
    }

    /// After a kernel crashes, the driver refuses every later call of this process.
    fn is_usable(&self) -> bool {
        self.stream().wait().is_ok()
    }
}

impl GpuBackend for Cuda {
    fn info(&self) -> &DeviceInfo {
        self.portable.info()
    }

    fn may_stream(&self) -> bool {
        !self.verified.borrow().is_disabled(SLAB)
    }

    fn prepare(&self, workload: &Workload, cancelled: &dyn Fn() -> bool) -> Result<Vec<Fallback>> {
        self.upload_weights(workload, cancelled)?;
        let checker = Checker { backend: self, cancelled };
        let stream = self.stream();

        // A dry run lists the programs that the probes need, so that all cores can compile them at once. Any error
        // comes again in the real run.
        stream.dry_run.replace(Some(Vec::new()));
        let _ = probes::run(&checker, workload);
        self.reset();
        stream.compiler.load_all(stream.dry_run.take().unwrap_or_default(), cancelled);

        stream.fills_with_nan.set(true);
        let checks = || {
            self.portable.check(workload, cancelled)?;
            check_launch_modes(&checker)?;
            probes::run(&checker, workload)
        };
        let checked = checks();
        // The back end outlives the failed check of a head or a draft model.
        stream.fills_with_nan.set(false);
        checked?;
        // The probes' input buffers are freed.
        stream.inputs.take();
        stream.wait()?;
        Ok(self.take_fallbacks())
    }

    fn reserve(&self, caches: &[(CacheShape, usize)]) -> Result<()> {
        self.portable.reserve(caches)
    }
}

/// Turns on graphs and programmatic dependent launch, each unless a chain of dependent launches then goes wrong.
fn check_launch_modes(checker: &Checker) -> Result<()> {
    let cuda = checker.backend;
    let stream = cuda.stream();
    let expected = probes::chain(cuda)?;
    let modes = [
        (GRAPHS, &stream.uses_graphs, true),
        (DEPENDENT_LAUNCH, &stream.dependent_launch, stream.device.has_dependent_launch()),
    ];
    for (name, switch, is_supported) in modes {
        if !is_supported || cuda.verified.borrow().is_disabled(name) {
            continue;
        }
        switch.set(true);
        let verdict = checker.run(&|| probes::chain(cuda)).and_then(|found| {
            require_close(&found, &expected, ROUNDED_TOLERANCE)?;
            stream.capture_failure().map_or(Ok(()), |error| Err(Error::Failed(error)))
        });
        if let Err(error) = verdict {
            switch.set(false);
            cuda.verified.borrow_mut().report(name, || format!("in a chain of launches, {error}"), false);
        }
    }
    Ok(())
}

impl Cuda {
    /// The fallbacks that were recorded since the last call.
    pub(super) fn take_fallbacks(&self) -> Vec<Fallback> {
        let mut verified = self.verified.borrow_mut();
        if let Some(error) = self.stream().capture_failure() {
            verified.report(GRAPHS, || error, true);
        }
        verified.new_fallbacks()
    }

    /// Ask for every program of a path before launching the first. The choice of a program may depend on formats,
    /// widths and the step's size, as long as some probe makes the same choice.
    pub(super) fn may_run(&self, program: &Program) -> bool {
        self.verified.borrow_mut().may_run(program)
    }

    pub(super) fn is_checking(&self) -> bool {
        self.verified.borrow().is_in_trial()
    }

    /// Records, for the user, why a kernel leaves some work to a slower one.
    pub(super) fn decline(&self, kernel: &Kernel, reason: impl FnOnce() -> String) {
        self.verified.borrow_mut().report(kernel.name, reason, true);
    }
}
