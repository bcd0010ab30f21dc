//! What the dequantizers of `kernels/packed.cuh` need of a matrix, and the check that its layout gives them that.

use super::program::source;
use super::{Group, Stream};
use crate::backend::shaders::arguments::{MatrixLayout, RUN, TYPE_F32};
use crate::backend::shaders::{Dequantizer, Stack};
use crate::weights::{BlockType, Format};

/// The source of the packed dequantizers, for a kernel's list of files.
pub const DEQUANTIZERS: &str =
    concat!(source!("packed.cuh"), source!("packed_blocks.cuh"), source!("packed_streams.cuh"));

/// The constants of a packed dequantizer's `Format` in `packed.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packing {
    /// The dequantizer's name in the namespace `packed`.
    pub name: &'static str,
    /// The number of weights in a block, which takes `bytes` bytes.
    pub weights: usize,
    pub bytes: usize,
    pub is_float: bool,
    /// Whether the scales are in a separate plane.
    pub is_planar: bool,
}

impl Packing {
    pub fn new(format: Format) -> Self {
        let (weights, bytes) = match format {
            Format::Float(kind) => (RUN, RUN * kind.bytes()),
            Format::Blocks(kind) => (kind.weights(), kind.bytes()),
            Format::ScaledNvfp4Blocks(_) => (BlockType::Nvfp4.weights(), BlockType::Nvfp4.bytes()),
            _ => (32, format.row_bytes(32)[0]),
        };
        let (name, is_planar) = (Dequantizer::for_format(format).name(), format.row_bytes(weights)[1] > 0);
        Self { name, weights, bytes, is_float: format.is_float(), is_planar }
    }

    /// The group's packing, or why the dequantizers cannot read all its matrices. A group that has a packing has
    /// exactly one stack.
    pub fn of(group: &Group) -> Result<Self, &'static str> {
        if group.first.matrix.positions().is_some() {
            return Err("its columns are reordered");
        }
        let [stack] = &group.stacks[..] else { return Err("its matrices differ in format") };
        let packing = Self::new(group.first.matrix.format());
        // The answer is cached, because a layer has hundreds of experts and this is asked for each token.
        let obstacle = stack.obstacle.get_or_init(|| {
            stack.layouts.iter().try_for_each(|layout| packing.require_readable(group, stack, layout)).err()
        });
        obstacle.map_or(Ok(packing), Err)
    }

    /// The alignment that a block's address needs.
    pub fn alignment(self) -> usize {
        1 << self.bytes.trailing_zeros().min(4)
    }

    pub fn require_readable(self, group: &Group, stack: &Stack<Stream>, it: &MatrixLayout) -> Result<(), &'static str> {
        let require = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let (matrix, [codes, scales, biases]) = (&group.first.matrix, &stack.planes);
        require(it.present && it.columns == matrix.columns(), "its matrices differ in shape")?;
        require(matrix.rows() > 0 && it.columns > 0, "it is empty")?;
        require(it.columns.is_multiple_of(RUN), "its rows are no multiple of 16 weights")?;
        let code_start = it.code_start();
        require((code_start | it.code_stride).is_multiple_of(self.alignment()), "its rows are not aligned")?;
        let whole_rows = it.code_stride * self.weights >= it.columns * self.bytes;
        require(whole_rows && code_start + matrix.rows() * it.code_stride <= codes.bytes, "its codes are cut short")?;
        require(it.group_size > 0 && it.rows_per_scale > 0, "its groups are empty")?;

        let float_bytes = if it.scale_type == TYPE_F32 { 4 } else { 2 };
        let (planes, scale_bytes, per_scale, least_group) = match matrix.format() {
            Format::Float(_) | Format::Blocks(_) | Format::ScaledNvfp4Blocks(_) => return Ok(()),
            Format::Mxfp4 | Format::Mxfp8 => (1, 1, 32, 32),
            Format::Nvfp4 { .. } => (1, 1, 16, 16),
            Format::Affine { .. } => (2, float_bytes, it.group_size, 32),
            Format::BlockFp8 | Format::RowFp8 | Format::Int8 => (1, 4, it.group_size, 32),
            Format::Int4(..) => (1, float_bytes, it.group_size, 16),
        };
        require(per_scale.is_multiple_of(least_group), "its groups are too small")?;
        let divides = matches!(matrix.format(), Format::Int4(..));
        require(divides || per_scale.is_power_of_two(), "its groups are no power of two")?;
        let whole_rows = it.scale_stride >= it.columns.div_ceil(per_scale) * scale_bytes;
        let bytes = (it.skipped_rows + matrix.rows()).div_ceil(it.rows_per_scale) * it.scale_stride;
        let starts = [(it.scales_high << 32 | it.scales_low, scales), (it.biases_high << 32 | it.biases_low, biases)];
        starts.into_iter().take(planes).try_for_each(|(start, plane)| {
            require((start | it.scale_stride).is_multiple_of(scale_bytes), "its scales are not aligned")?;
            require(whole_rows && start + bytes <= plane.bytes, "its scales are cut short")
        })
    }
}
