//! The vision tower, which turns a view of a picture into rows of the decoder's input.
//!
//! There is one tower for all families and all back ends. A [`VisionSpec`] and a list of [steps](weights::Step) steer it.

pub mod order;
pub(super) mod pass;
mod positions;
pub mod weights;

use std::cell::RefCell;

pub use pass::Reached;
use pass::Work;
use sconce_protocol::{Code, Device, Diagnostic, HintPhrase};
use weights::TowerWeights;

use super::{SharedBackend, device_errors};
use crate::backend::{Cpu, Error};
use crate::checkpoint::MappedFiles;
use crate::family::vision::{TableSpec, VisionSpec};
use crate::job::{Abort, invalid};
use crate::simd::InstructionSet;

/// A tower's spec and weights, on a back end that is ready to run them.
pub struct Tower {
    pub spec: VisionSpec,
    pub weights: TowerWeights,
    /// The files that the weights are mapped from.
    pub files: MappedFiles,
    pub backend: SharedBackend,
    pub spare_cpu: SpareCpu,
    /// The most patches that pass through an operation together.
    pub chunk: usize,
}

/// The CPU's back end as it would be started, for work that a GPU has no room for.
#[derive(Clone, Copy)]
pub struct SpareCpu {
    pub instruction_set: InstructionSet,
    pub threads: usize,
}

impl SpareCpu {
    pub fn start(self) -> Result<SharedBackend, Diagnostic> {
        let cpu = Cpu::new(self.instruction_set, self.threads).map_err(|error| {
            let message = format!("The system refused {} threads for the vision tower: {error}.", self.threads);
            Diagnostic::new(Code::MemoryShort, "memory", message, format!("Use fewer {}.", HintPhrase::Threads))
        })?;
        Ok(SharedBackend::new(cpu, Device::Cpu, self.instruction_set.name().into(), None))
    }
}

/// What a tower makes of one view.
pub struct Encoded {
    /// A row of the decoder's width for each cell, in the order of reading.
    pub rows: Vec<f32>,
    /// Further rows of the same shape, to be added after each of the decoder's first layers.
    pub deepstack: Vec<Vec<f32>>,
    pub warnings: Vec<Diagnostic>,
}

impl Tower {
    /// Encodes a view, whose normalized `pixels` are three planes of colour. `progress` is told how many blocks are done,
    /// and of how many. `cancelled` is asked several times in each block. After a cancellation, a call with the same view
    /// and the same `reached` goes on from the last whole block.
    pub fn encode(
        &self,
        pixels: &[f32],
        (width, height): (usize, usize),
        reached: &RefCell<Reached>,
        progress: &mut dyn FnMut(usize, usize),
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Encoded, Abort> {
        self.check_size(pixels.len(), width, height)?;
        self.files.check()?;
        // A GPU is soon done with a view, and would have to wait for the copy after each block.
        let reached = Some(reached).filter(|_| self.backend.device == Device::Cpu);
        let Self { spec, weights, chunk, .. } = self;
        let work = Work { spec, weights, pixels, width, height, chunk: *chunk, cancelled, reached };
        // The projector counts as one more block.
        let total = self.weights.blocks.len() + 1;
        let mut run = |backend: &SharedBackend| backend.run_tower(&work, &mut |done| progress(done, total));

        let (mut device, mut outputs) = (self.backend.device, run(&self.backend));
        let mut warnings = self.backend.new_fallbacks();
        if device != Device::Cpu && outputs.as_ref().is_err_and(Error::is_out_of_memory) {
            let message = format!("The GPU has no room to read {width}×{height} pixels, so the CPU reads them.");
            let hint = "The answers are the same, but slower. Less detail in pictures takes less memory.";
            warnings.push(Diagnostic::new(Code::DeviceFallback, device.to_string(), message, hint));
            (device, outputs) = (Device::Cpu, run(&self.spare_cpu.start()?));
        }
        let mut deepstack = match outputs {
            Ok(outputs) => outputs,
            Err(Error::Cancelled) => return Err(Abort::Cancelled),
            Err(error) => return Err(device_errors::failure(device, &error).into()),
        };
        self.files.check()?;
        if !deepstack.iter().flatten().all(|value| value.is_finite()) {
            let message = "The vision tower gave numbers that are NaN or infinite, so the picture was not read.";
            let hint = format!(
                "Its weights may be damaged or badly converted: download them again. If {} works, please report it as a \
                 bug.",
                HintPhrase::ReferenceKernels
            );
            return Err(Diagnostic::new(Code::NonFiniteLogits, "vision tower", message, hint).into());
        }
        progress(total, total);
        let rows = deepstack.pop().expect("the projector's rows come last");
        Ok(Encoded { rows, deepstack, warnings })
    }

    fn check_size(&self, values: usize, width: usize, height: usize) -> Result<(), Abort> {
        let (spec, cell) = (&self.spec, self.spec.cell());
        let longest = if let Some(TableSpec::Axes { length }) = spec.table { length * spec.patch } else { usize::MAX };
        let rule = match spec.side {
            _ if values != 3 * width * height => "three values for each pixel".to_owned(),
            Some(side) if (width, height) == (side, side) => return Ok(()),
            Some(side) => format!("only {side}×{side}"),
            None if width.max(height) > longest => format!("sides of at most {longest}"),
            None if values > 0 && width.is_multiple_of(cell) && height.is_multiple_of(cell) => return Ok(()),
            None => format!("sides that are multiples of {cell}"),
        };
        let message = format!("The picture was resized to {width}×{height}, but the vision tower takes {rule}.");
        let hint = "The processor's config may not belong to this model. Download the model again.";
        Err(invalid("picture", message, hint))
    }
}
