//! CUDA's part of the check at load. The portable shaders are held to the reference back end, and then each fast
//! kernel is held to the portable shaders.

use std::borrow::Cow;
use std::cell::RefCell;

use super::launch_modes::{self, GRAPHS};
use super::probes::Samples;
use super::program::{Kernel, Program};
use super::{Cuda, probes};
use crate::backend::check::{self, Checked, Fallback, OptionalKernel, VerifiedKernels, Workload};
use crate::backend::shaders::Driver;
use crate::backend::{CacheShape, DeviceInfo, GpuBackend, Result};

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
        let samples = Samples::of(workload);

        // A dry run lists the programs that the probes need, so that all cores can compile them at once. Any error
        // comes again in the real run.
        if !stream.plans_only() {
            stream.dry_run.replace(Some(Vec::new()));
            let _ = probes::run(&checker, workload, &samples);
            self.reset();
            stream.compiler.load_all(stream.dry_run.take().unwrap_or_default(), cancelled);
        }

        stream.fills_with_nan.set(true);
        let checks = || {
            self.portable.check(workload, cancelled)?;
            launch_modes::check_with_shaders(&checker)?;
            probes::run(&checker, workload, &samples)?;
            launch_modes::check_with_layer(&checker, workload, &samples)
        };
        let checked = launch_modes::restoring_modes(self, checks);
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

impl Cuda {
    /// The fallbacks that were recorded since the last call.
    pub(super) fn take_fallbacks(&self) -> Vec<Fallback> {
        self.report_capture_failure();
        self.verified.borrow_mut().new_fallbacks()
    }

    pub(super) fn report_capture_failure(&self) {
        if let Some(error) = self.stream().capture_failure() {
            self.verified.borrow_mut().report(GRAPHS, || error, true);
        }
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
