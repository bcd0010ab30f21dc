//! The shader path's part of the check at load. Its probes are held to the reference back end.

use std::borrow::Cow;
use std::cell::RefCell;

use super::dequantizers::Dequantizer;
use super::driver::Driver;
use super::experts::require_routable;
use super::library::LibraryKernel;
use super::source::Shader;
use super::{Gpu, probes};
use crate::backend::Result;
use crate::backend::check::{
    Checked, Checker, Fallback, OptionalKernel, ROUNDED_TOLERANCE, TOLERANCE, VerifiedKernels, Workload,
};

/// An optional kernel, whose work the basic shaders can also do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FastKernel<L> {
    Shader(Shader),
    /// A product's shader, compiled to read one format by whole words.
    Words(Shader, Dequantizer),
    Library(L),
}

impl<L> FastKernel<L> {
    /// Our shaders compute in f32, but a library's kernels round to f16.
    pub fn tolerance(&self) -> f32 {
        if matches!(self, Self::Library(_)) { ROUNDED_TOLERANCE } else { TOLERANCE }
    }
}

impl<L: LibraryKernel> OptionalKernel for FastKernel<L> {
    fn name(&self) -> Cow<'static, str> {
        match self {
            Self::Shader(shader) => shader.name().into(),
            Self::Words(shader, _) => format!("{} by words", shader.name()).into(),
            Self::Library(kernel) => kernel.name().into(),
        }
    }
}

impl<D: Driver> Checked for Gpu<D> {
    type Kernel = FastKernel<D::Library>;

    fn verified(&self) -> &RefCell<VerifiedKernels<Self::Kernel>> {
        &self.verified
    }

    fn reset(&self) {
        self.deferred.take();
        // Only a probe that has already failed leaves launches behind.
        let _ = self.wait();
        self.broken.take();
        self.pool.take();
    }
}

impl<D: Driver> Gpu<D> {
    /// Checks every shader that the workload needs. The weights must already be readable on the device.
    pub fn check(&self, workload: &Workload, cancelled: &dyn Fn() -> bool) -> Result<Vec<Fallback>> {
        workload.experts.iter().copied().try_for_each(require_routable)?;
        probes::run(&Checker { backend: self, cancelled }, workload)?;
        Ok(self.verified.borrow_mut().new_fallbacks())
    }
}
