//! The check at load: before a model runs on a GPU, every kernel that it will use is compiled and run on a probe.
//!
//! A probe is a small piece of work whose right result is known. If a required kernel fails one, the GPU is not used.
//! If an optional kernel fails one, a slower kernel does its work, and the user is told.

mod random;
pub mod samples;
mod verified;
mod workload;

use std::cell::RefCell;

pub use random::Random;
pub use verified::{Allowed, Fallback, OptionalKernel, VerifiedKernels};
pub use workload::{Heads, StreamedLayer, Workload};

use super::{Error, Result};

/// The allowed error, as a share of the largest expected value. It is not tighter because the KV cache is f16.
pub const TOLERANCE: f32 = 5e-3;
/// The allowed error for kernels that also round weights, scales or activations.
pub const ROUNDED_TOLERANCE: f32 = 3e-2;
/// An error this small always passes, because a GPU may flush subnormal numbers to zero.
const NEGLIGIBLE: f32 = 1e-30;

#[cfg(test)]
thread_local! {
    /// Set by tests that plan a full-size model's launches and run none. Every probe then passes.
    pub static PLANS_ONLY: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs a piece of work on the back end, and downloads its result.
pub type Probe<'a> = &'a dyn Fn() -> Result<Vec<f32>>;

/// What the checker needs of a back end.
pub trait Checked {
    type Kernel: OptionalKernel;

    fn verified(&self) -> &RefCell<VerifiedKernels<Self::Kernel>>;
    /// Forgets the last probe's failure and its buffers. A kernel that wrote nothing could otherwise pass on the
    /// results that an earlier kernel left in a reused buffer.
    fn reset(&self);
    /// True while launches are only listed for compilation, so that a probe's result means nothing.
    fn is_dry_run(&self) -> bool {
        false
    }
    /// False after a failure that leaves the device unable to run anything more.
    fn is_usable(&self) -> bool {
        true
    }
}

pub struct Checker<'a, B> {
    pub backend: &'a B,
    pub cancelled: &'a dyn Fn() -> bool,
}

impl<B: Checked> Checker<'_, B> {
    /// For optional kernels that are alternatives to each other. The probe runs with none of them, which must pass,
    /// and then once with each kernel that it asked for.
    pub fn check_each(
        &self,
        what: &str,
        tolerance: impl Fn(&B::Kernel) -> f32,
        expected: &[f32],
        probe: Probe,
    ) -> Result<()> {
        self.stop_if_cancelled()?;
        let (requested, verdict) = self.attempt(Allowed::None, TOLERANCE, expected, probe);
        verdict.map_err(|error| error.map_message(|cause| format!("in {what}, {cause}")))?;
        for kernel in requested {
            let (_, verdict) = self.attempt(Allowed::Only(kernel.clone()), tolerance(&kernel), expected, probe);
            let mut verified = self.backend.verified().borrow_mut();
            match verdict {
                Ok(()) => verified.pass(kernel),
                Err(error) => verified.fail(kernel, format!("in {what}, {error}")),
            }
        }
        Ok(())
    }

    /// For optional kernels that work as a pipeline. The probe runs with all of them. If it fails, they are left out
    /// one at a time to find the one at fault, and the probe runs again without that one.
    pub fn check_together(&self, what: &str, tolerance: f32, expected: &[f32], probe: Probe) -> Result<()> {
        let verified = self.backend.verified();
        loop {
            self.stop_if_cancelled()?;
            let (used, verdict) = self.attempt(Allowed::All, tolerance, expected, probe);
            if self.backend.is_dry_run() {
                return Ok(());
            }
            let Err(error) = verdict else {
                for kernel in used {
                    verified.borrow_mut().pass(kernel);
                }
                return Ok(());
            };
            if used.is_empty() || error.is_out_of_memory() || error.lacks_compiler() || !self.backend.is_usable() {
                return Err(error.map_message(|cause| format!("in {what} with {used:?}, {cause}")));
            }
            let passes_without = |kernel: &&B::Kernel| {
                self.attempt(Allowed::AllBut((*kernel).clone()), tolerance, expected, probe).1.is_ok()
            };
            let culprit = used.iter().rev().find(passes_without).cloned();
            // If no single kernel explains the failure, none of them is trusted.
            for kernel in culprit.map_or(used, |culprit| vec![culprit]) {
                let reason = format!("in {what} with {kernel:?}, {error}");
                verified.borrow_mut().fail(kernel, reason);
            }
        }
    }

    /// Runs a probe on fresh buffers.
    pub fn run(&self, probe: Probe) -> Result<Vec<f32>> {
        self.backend.reset();
        let found = probe();
        self.backend.reset();
        found
    }

    /// Returns the kernels that the probe asked for, and whether its result was right.
    fn attempt(
        &self,
        allowed: Allowed<B::Kernel>,
        tolerance: f32,
        expected: &[f32],
        probe: Probe,
    ) -> (Vec<B::Kernel>, Result<()>) {
        self.backend.verified().borrow_mut().begin_trial(allowed);
        let found = self.run(probe);
        let requested = self.backend.verified().borrow_mut().end_trial();
        #[cfg(test)]
        if PLANS_ONLY.get() {
            return (requested, found.map(drop));
        }
        (requested, found.and_then(|found| require_close(&found, expected, tolerance)))
    }

    fn stop_if_cancelled(&self) -> Result<()> {
        if (self.cancelled)() { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// Each value must be within `tolerance` times the largest expected value. Where the expected value is not finite, as
/// with a damaged weight, the found one must not be finite either.
pub fn require_close(found: &[f32], expected: &[f32], tolerance: f32) -> Result<()> {
    let bound = tolerance * expected.iter().filter(|it| it.is_finite()).fold(0.0, |peak, it| it.abs().max(peak));
    let agree = |a: f32, b: f32| (a - b).abs() <= bound.max(NEGLIGIBLE) || !(a.is_finite() || b.is_finite());
    assert_eq!(found.len(), expected.len(), "a probe has one size on every back end");
    match found.iter().zip(expected).position(|(&found, &expected)| !agree(found, expected)) {
        Some(place) => Err(Error::failed(format!(
            "value {place} of {} is {}, and the reference has {}",
            found.len(),
            found[place],
            expected[place]
        ))),
        None => Ok(()),
    }
}
