//! Which function of `kernels/formats.h` dequantizes a format, and what it must be told about the scales.

use super::arguments::{MatrixLayout, RUN, TYPE_BF16, TYPE_F16, TYPE_F32};
use crate::weights::{Bits, BlockType, FP8_BLOCK, FloatType, Format, GroupSize, Matrix};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dequantizer {
    name: &'static str,
    /// The function of `kernels/words.h` that takes its place in dot products.
    word_dot: Option<&'static str>,
}

impl Dequantizer {
    /// The dequantizers for reordered columns of four and of eight bits. They take the positions as their codebook.
    pub const REORDERED: [Self; 2] = [Self::named("decode_reordered<4u>"), Self::named("decode_reordered<8u>")];

    const fn named(name: &'static str) -> Self {
        Self { name, word_dot: None }
    }

    /// Returns `None` if no shader can read the matrix's scales, as when a row ends inside a block.
    pub fn of(matrix: &Matrix) -> Option<Self> {
        let format = matrix.format();
        let whole = match format {
            Format::Blocks(kind) => kind.weights(),
            Format::ScaledNvfp4Blocks(_) => BlockType::Nvfp4.weights(),
            Format::Affine { .. } | Format::Mxfp4 | Format::Nvfp4 { .. } | Format::Mxfp8 => RUN,
            Format::Float(_) | Format::BlockFp8 | Format::RowFp8 | Format::Int8 | Format::Int4(..) => 1,
        };
        let readable = matrix.columns().is_multiple_of(whole) && group_size(format).is_multiple_of(RUN);
        readable.then(|| Self::for_matrix(matrix))
    }

    pub fn for_matrix(matrix: &Matrix) -> Self {
        match (matrix.positions(), matrix.format()) {
            (None, format) => Self::for_format(format),
            (Some(_), Format::Affine { bits: Bits::Four, .. }) => Self::REORDERED[0],
            (Some(_), _) => Self::REORDERED[1],
        }
    }

    pub fn for_format(format: Format) -> Self {
        Self::named(match format {
            Format::Float(FloatType::F32) => "decode_floats<TYPE_F32>",
            Format::Float(FloatType::F16) => "decode_floats<TYPE_F16>",
            Format::Float(FloatType::Bf16) => "decode_floats<TYPE_BF16>",
            Format::Blocks(BlockType::Q4_0) => "decode_q4_0",
            Format::Blocks(BlockType::Q4_1) => "decode_q4_1",
            Format::Blocks(BlockType::Q5_0) => "decode_q5_0",
            Format::Blocks(BlockType::Q5_1) => "decode_q5_1",
            Format::Blocks(BlockType::Q8_0) => "decode_q8_0",
            Format::Blocks(BlockType::Q2K) => "decode_q2_k",
            Format::Blocks(BlockType::Q3K) => "decode_q3_k",
            Format::Blocks(BlockType::Q4K) => "decode_q4_k",
            Format::Blocks(BlockType::Q5K) => "decode_q5_k",
            Format::Blocks(BlockType::Q6K) => "decode_q6_k",
            Format::Blocks(BlockType::Iq1S) => "decode_iq1_s",
            Format::Blocks(BlockType::Iq1M) => "decode_iq1_m",
            Format::Blocks(BlockType::Iq2Xxs) => "decode_iq2_xxs",
            Format::Blocks(BlockType::Iq2Xs) => "decode_iq2_xs",
            Format::Blocks(BlockType::Iq2S) => "decode_iq2_s",
            Format::Blocks(BlockType::Iq3Xxs) => "decode_iq3_xxs",
            Format::Blocks(BlockType::Iq3S) => "decode_iq3_s",
            Format::Blocks(BlockType::Iq4Nl) => "decode_iq4_nl",
            Format::Blocks(BlockType::Iq4Xs) => "decode_iq4_xs",
            Format::Blocks(BlockType::Mxfp4) => "decode_mxfp4_blocks",
            Format::Blocks(BlockType::Nvfp4) | Format::ScaledNvfp4Blocks(_) => "decode_nvfp4_blocks",
            Format::Affine { bits: Bits::Two, .. } => "decode_affine<2u>",
            Format::Affine { bits: Bits::Three, .. } => "decode_affine<3u>",
            Format::Affine { bits: Bits::Four, .. } => "decode_affine<4u>",
            Format::Affine { bits: Bits::Five, .. } => "decode_affine<5u>",
            Format::Affine { bits: Bits::Six, .. } => "decode_affine<6u>",
            Format::Affine { bits: Bits::Eight, .. } => "decode_affine<8u>",
            Format::Mxfp4 => "decode_mxfp4",
            Format::Nvfp4 { .. } => "decode_nvfp4",
            Format::Mxfp8 => "decode_mxfp8",
            Format::BlockFp8 | Format::RowFp8 => "decode_block_fp8",
            Format::Int8 => "decode_int8",
            Format::Int4(..) => "decode_int4",
        })
    }

    /// The same dequantizer with a dot product that reads whole words, if its format has one.
    pub fn by_words(self) -> Option<Self> {
        let word_dot = match self.name {
            "decode_floats<TYPE_F16>" => "dot_halves<TYPE_F16>",
            "decode_floats<TYPE_BF16>" => "dot_halves<TYPE_BF16>",
            "decode_affine<2u>" => "dot_affine<2u>",
            "decode_affine<3u>" => "dot_affine<3u>",
            "decode_affine<4u>" => "dot_affine<4u>",
            "decode_affine<5u>" => "dot_affine<5u>",
            "decode_affine<6u>" => "dot_affine<6u>",
            "decode_affine<8u>" => "dot_affine<8u>",
            "decode_mxfp4" => "dot_mxfp4",
            "decode_nvfp4" => "dot_nvfp4",
            "decode_mxfp4_blocks" => "dot_mxfp4_blocks",
            "decode_nvfp4_blocks" => "dot_nvfp4_blocks",
            _ => return None,
        };
        Some(Self { word_dot: Some(word_dot), ..self })
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    pub fn word_dot(self) -> Option<&'static str> {
        self.word_dot
    }
}

/// The number of columns that share a scale, for the formats in which it varies. It is never zero.
fn group_size(format: Format) -> usize {
    match format {
        Format::Affine { group, .. } | Format::Int4(group, _) => group.columns(),
        Format::BlockFp8 => FP8_BLOCK,
        _ => GroupSize::WHOLE_ROW.columns(),
    }
}

/// The matrix's layout, without its offsets in the device's buffers.
pub fn layout(matrix: &Matrix) -> MatrixLayout {
    let format = matrix.format();
    let [code_stride, scale_stride, _] = format.row_bytes(matrix.columns());
    MatrixLayout {
        present: true,
        code_stride,
        scale_stride,
        skipped_rows: matrix.skipped_rows(),
        rows_per_scale: format.rows_per_scale(),
        columns: matrix.columns(),
        group_size: group_size(format),
        scale_type: match format {
            Format::Affine { scales: FloatType::F16, .. } | Format::Int4(_, FloatType::F16) => TYPE_F16,
            Format::Affine { scales: FloatType::Bf16, .. } | Format::Int4(_, FloatType::Bf16) => TYPE_BF16,
            _ => TYPE_F32,
        },
        factor: match format {
            Format::ScaledNvfp4Blocks(factor) | Format::Nvfp4 { global_scale: factor } => factor,
            _ => 1.0,
        },
        ..MatrixLayout::default()
    }
}

/// The format's codebook, which is empty if it has none.
pub fn codebook(format: Format) -> &'static [u8] {
    match format {
        Format::Blocks(BlockType::Iq1S | BlockType::Iq1M) => {
            include_bytes!("../../weights/formats/codebooks/iq1_s.bin")
        }
        Format::Blocks(BlockType::Iq2Xxs) => include_bytes!("../../weights/formats/codebooks/iq2_xxs.bin"),
        Format::Blocks(BlockType::Iq2Xs) => include_bytes!("../../weights/formats/codebooks/iq2_xs.bin"),
        Format::Blocks(BlockType::Iq2S) => include_bytes!("../../weights/formats/codebooks/iq2_s.bin"),
        Format::Blocks(BlockType::Iq3Xxs) => include_bytes!("../../weights/formats/codebooks/iq3_xxs.bin"),
        Format::Blocks(BlockType::Iq3S) => include_bytes!("../../weights/formats/codebooks/iq3_s.bin"),
        _ => &[],
    }
}
