//! candle's matrix products, for f16, bf16 and GGUF's blocks.

use super::{CandleKernel, int, long};
use crate::backend::shaders::{Binding, Kernel, Launch, ProductCall};
use crate::weights::{BlockType, FloatType, Format};

/// The threadgroup memory in which a matmul keeps its tiles.
const TILE_BYTES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductKernel {
    pub format: &'static str,
    /// `None` for the matmul, which works in tiles of 32 tokens and 64 outputs.
    pub matvec: Option<Matvec>,
    /// Whether the matvec looks up each slot's expert.
    pub routed: bool,
}

/// The threadgroup of a matrix-vector product, which each format's kernel fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matvec {
    rows: usize,
    tokens: usize,
    threads: [usize; 2],
    /// The threadgroup memory into which it copies a codebook.
    shared_bytes: usize,
}

/// A format's name in candle's kernels, and its matvec if it has one.
fn kernels(format: Format) -> Option<(&'static str, Option<Matvec>)> {
    let of = |rows, threads, shared_bytes| Some(Matvec { rows, tokens: 1, threads, shared_bytes });
    Some(match format {
        Format::Blocks(BlockType::Q4_0) => ("q4_0", of(8, [8, 8], 0)),
        Format::Blocks(BlockType::Q4_1) => ("q4_1", of(8, [8, 8], 0)),
        Format::Blocks(BlockType::Q5_0) => ("q5_0", of(8, [8, 8], 0)),
        Format::Blocks(BlockType::Q5_1) => ("q5_1", of(8, [8, 8], 0)),
        Format::Blocks(BlockType::Q8_0) => ("q8_0", of(8, [8, 8], 0)),
        Format::Blocks(BlockType::Q2K) => ("q2_K", of(8, [2, 32], 0)),
        Format::Blocks(BlockType::Q3K) => ("q3_K", of(4, [2, 32], 0)),
        Format::Blocks(BlockType::Q4K) => ("q4_K", of(4, [4, 8], 0)),
        Format::Blocks(BlockType::Q5K) => ("q5_K", of(4, [2, 32], 0)),
        Format::Blocks(BlockType::Q6K) => ("q6_K", of(2, [2, 32], 0)),
        Format::Blocks(BlockType::Iq1S) => ("iq1_s", of(8, [4, 16], 0)),
        Format::Blocks(BlockType::Iq1M) => ("iq1_m", of(8, [4, 16], 0)),
        Format::Blocks(BlockType::Iq2Xxs) => ("iq2_xxs", of(8, [4, 16], 256 * 8 + 128)),
        Format::Blocks(BlockType::Iq2Xs) => ("iq2_xs", of(8, [4, 16], 512 * 8 + 128)),
        Format::Blocks(BlockType::Iq2S) => ("iq2_s", of(8, [4, 16], 0)),
        Format::Blocks(BlockType::Iq3Xxs) => ("iq3_xxs", of(8, [4, 16], 256 * 4 + 128)),
        Format::Blocks(BlockType::Iq3S) => ("iq3_s", of(8, [4, 16], 512 * 4)),
        Format::Blocks(BlockType::Iq4Nl) => ("iq4_nl", of(4, [4, 16], 32 * 4)),
        Format::Blocks(BlockType::Iq4Xs) => ("iq4_xs", of(4, [4, 16], 32 * 4)),
        Format::Float(FloatType::F16) => {
            ("f16", Some(Matvec { rows: 1, tokens: 4, threads: [32, 1], shared_bytes: 0 }))
        }
        Format::Float(FloatType::Bf16) => ("bf16", None),
        _ => return None,
    })
}

impl ProductKernel {
    pub fn name(self) -> String {
        let (shape, routed) = (if self.matvec.is_some() { "mv" } else { "mm" }, if self.routed { "_id" } else { "" });
        format!("kernel_mul_{shape}{routed}_{}_f32", self.format)
    }

    pub fn choose(call: &ProductCall) -> Option<Self> {
        let (matrix, routed) = (&call.linear.matrix, call.experts.is_some());
        let (format, matvec) = kernels(matrix.format())?;
        // The kernels load whole vectors, and run past the last row of a threadgroup that is not full. Some count a
        // matrix's bytes in 32 bits.
        let stride = call.experts.map_or(0, |experts| experts.stride);
        let is_aligned = [call.offset, stride, matrix.rows()].iter().all(|it| it.is_multiple_of(8));
        let is_small = u32::try_from(matrix.rows() * matrix.row_bytes()).is_ok();
        if call.linear.transposed || !is_aligned || !is_small || !matrix.columns().is_multiple_of(32) {
            return None;
        }
        if !call.in_tiles {
            return matvec.map(|_| Self { format, matvec, routed });
        }
        // The routed matmul is left out, because each of its threads scans the choices of all tokens.
        (!routed && matrix.columns() >= 64).then_some(Self { format, matvec: None, routed })
    }

    /// The comments give ggml's names of the sizes (`ne`) and the strides in bytes (`nb`).
    pub fn launch<'a, B>(
        self,
        call: &ProductCall,
        work: usize,
        mut bindings: Vec<Binding<'a, B>>,
    ) -> Launch<'a, B, CandleKernel> {
        let (matrix, tokens) = (&call.linear.matrix, call.tokens);
        let (outputs, inputs, row) = (matrix.rows(), matrix.columns(), matrix.row_bytes());
        let (sizes, groups) = match (self.matvec, call.experts) {
            (None, _) => {
                let (weights, x) = (outputs * row, 4 * tokens * inputs);
                // ne00, ne02, nb01, nb02, nb03, ne12, nb10, nb11, nb12, nb13, ne0, ne1
                let sizes = vec![inputs, 1, row, weights, weights, 1, 4, 4 * inputs, x, x, outputs, tokens];
                (sizes, [tokens.div_ceil(32), outputs.div_ceil(64), 1])
            }
            (Some(matvec), None) => {
                // ne00, ne01, ne02, nb00, nb01, nb02, ne10, ne11, ne12, nb10, nb11, nb12, ne0, ne1
                let sizes = vec![inputs, outputs, 1, 0, row, 0, inputs, tokens, 1, 4, 4 * inputs, 0, outputs, tokens];
                (sizes, [outputs / matvec.rows, tokens.div_ceil(matvec.tokens), 1])
            }
            (Some(matvec), Some(experts)) => {
                let (chosen, input_rows) = (experts.per_token, experts.inputs_per_token);
                let sizes = [
                    // nei0, nei1, nbi1
                    &[chosen, tokens, 4 * chosen][..],
                    // ne00, ne01, ne02, nb00, nb01, nb02
                    &[inputs, outputs, experts.count, 0, row, experts.stride],
                    // ne10, ne11, ne12, ne13, nb10, nb11, nb12
                    &[inputs, input_rows, tokens, 1, 4, 4 * inputs, 4 * inputs * input_rows],
                    // ne0, ne1, nb1
                    &[outputs, chosen, 4 * outputs],
                ];
                (sizes.concat(), [outputs / matvec.rows, 1, tokens * chosen])
            }
        };
        bindings.extend(sizes.into_iter().map(long).map(Binding::Words));
        if !self.routed {
            // These are r2 and r3, which repeat the weights over a batch.
            bindings.extend([int(1), int(1)].map(Binding::Words));
        }
        let (threads, shared_bytes) = match self.matvec {
            // Some kernels declare threadgroup memory that they never use, and Metal's validation wants it set.
            Some(Matvec { threads: [across, down], shared_bytes, .. }) => ([across, down, 1], shared_bytes.max(16)),
            None => ([128, 1, 1], TILE_BYTES),
        };
        Launch { kernel: Kernel::Library(CandleKernel::Product(self)), bindings, groups, threads, shared_bytes, work }
    }
}
