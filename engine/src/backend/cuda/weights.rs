//! Weights are copied as they are stored, into one buffer, so that a launch can reach any of a layer's experts. Those
//! that stay on the host only get a place in the slab.

use super::Cuda;
use crate::backend::check::Workload;
use crate::backend::shaders::{Driver, RUN_ALIGNMENT, runs};
use crate::backend::{Error, Result};
use crate::weights::Matrix;

/// The number of bytes that are uploaded between two checks for cancellation.
const PIECE: usize = 64 << 20;

impl Cuda {
    pub(super) fn upload_weights(&self, workload: &Workload, cancelled: &dyn Fn() -> bool) -> Result<()> {
        self.tables.borrow_mut().extend(workload.tables.iter().map(|table| table.planes()[0].as_ptr().addr()));
        let matrices = workload.linears.iter().map(|linear| &linear.matrix).chain(workload.tables.iter().copied());
        self.portable.reserve_slab(workload)?;
        let runs = runs(matrices.flat_map(Matrix::planes).filter(|plane| !self.portable.is_streamed(plane)));
        let memory = self.portable.allocate(runs.iter().map(|run| run.len().next_multiple_of(RUN_ALIGNMENT)).sum())?;
        let mut offset = 0;
        for run in runs {
            for (start, piece) in (offset..).step_by(PIECE).zip(run.chunks(PIECE)) {
                if cancelled() {
                    return Err(Error::Cancelled);
                }
                self.stream().write(&memory.buffer, start, piece)?;
            }
            let length = run.len();
            self.portable.add_region(run, memory.clone(), offset);
            offset += length.next_multiple_of(RUN_ALIGNMENT);
        }
        Ok(())
    }
}
