//! Estimates a tower's memory from the same spec and weights that will run.

use super::TowerPlan;
use crate::backend::{Backend, Cpu, Reference};
use crate::model::vision::order::CHUNK;
use crate::model::vision::weights::Step;

/// The side of a usual view, for a tower that takes any size.
const USUAL_SIDE: usize = 1024;

impl TowerPlan {
    /// The memory that the weights take from the first picture on.
    pub fn weights_bytes(&self) -> u64 {
        self.weights_bytes
    }

    /// The same as [`Self::working_bytes`], for a view of a usual size.
    pub fn usual_working_bytes(&self) -> u64 {
        let side = self.spec.side.unwrap_or(USUAL_SIDE);
        self.working_bytes(side, side)
    }

    /// The host memory for encoding one view of this size on the CPU, with its pixels and its results.
    pub fn working_bytes(&self, width: usize, height: usize) -> u64 {
        let (spec, blocks) = (&self.spec, &self.spec.blocks);
        let (patches, cells) = ((width / spec.patch) * (height / spec.patch), spec.rows(width, height));
        let cache = if self.is_reference { Reference::cache_bytes } else { Cpu::cache_bytes };
        let attention = blocks.heads * blocks.head_width;

        // Each patch keeps its pixels, its residual, its queries and its angles. One list of results is held twice, while
        // it is put in order.
        let kept = patches * (spec.patch_values() + spec.hidden + attention + blocks.head_width)
            + cells * spec.output * (spec.deepstack.len() + 2);
        // A product holds its input a second time, packed, and the buffers of each size are kept for the next block.
        let mlp = blocks.mlp_width * if blocks.clamps { 4 } else { 3 };
        let for_a_patch = 3 * spec.patch_values() + 6 * spec.hidden.max(attention) + mlp;
        let widest =
            self.weights.steps().map(|step| if let Step::Project(it) = step { it.linear.outputs() } else { 0 });
        let chunk = CHUNK.min(patches);
        let mut passing = chunk * for_a_patch + chunk.div_ceil(spec.cell_patches().pow(2)) * widest.max().unwrap_or(0);
        if self.is_reference {
            // The reference kernels hold a few copies of one head's scores.
            passing += 5 * chunk * patches;
        }
        4 * (kept + passing) as u64 + cache(spec.cache_shape(), patches)
    }
}
