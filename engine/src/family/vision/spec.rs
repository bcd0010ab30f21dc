//! A vision tower, described by its features.

use crate::backend::Pointwise;
pub use crate::checkpoint::VisionFamily;

/// A tower cuts a view into patches, runs them through its blocks, and merges each square *cell* of them into one row
/// of the decoder's input.
#[derive(Clone, Debug)]
pub struct VisionSpec {
    pub family: VisionFamily,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of every view, if the tower takes only one size.
    pub side: Option<usize>,
    /// How many frames of a video a patch spans. A picture is that many equal frames.
    pub frames: usize,
    pub hidden: usize,
    /// The width of the decoder's embeddings.
    pub output: usize,
    pub table: Option<TableSpec>,
    pub blocks: BlockSpec,
    /// The sides of the squares that are merged, in the order of the merges. Their product is the side of a cell.
    pub merges: Vec<usize>,
    /// The block after which the first of the `merges` happens, if that is before the projector.
    pub merges_after: Option<usize>,
    /// The blocks whose outputs are also projected, to be added after the decoder's first layers.
    pub deepstack: Vec<usize>,
    /// Whether each cell's mean is shifted and scaled by stored vectors.
    pub standardize: bool,
}

/// A learned embedding of positions, which is added to the patches.
#[derive(Clone, Copy, Debug)]
pub enum TableSpec {
    /// A grid of entries, which is resampled to the view's grid of patches.
    Grid { rows: usize, columns: usize, resampling: Resampling },
    /// One list of entries for columns and one for rows. A patch gets the sum of its two.
    Axes { length: usize },
}

#[derive(Clone, Copy, Debug)]
pub enum Resampling {
    Nearest,
    /// The corners of the two grids are aligned.
    Bilinear,
    /// As PyTorch does it: the edges of the two grids are aligned, and the border is repeated.
    Bicubic,
}

#[derive(Clone, Debug)]
pub struct BlockSpec {
    pub count: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// The factor of attention's scores.
    pub scale: f32,
    pub rope: Option<AxialRope>,
    pub windows: Option<Windows>,
    pub mlp_width: usize,
    pub activation: Pointwise,
    pub norm_epsilon: f32,
    /// Whether each linear layer clamps its input and its output to stored bounds.
    pub clamps: bool,
}

/// RoPE over two axes. Half of a head's pairs turn with the patch's row, and half with its column.
#[derive(Clone, Copy, Debug)]
pub struct AxialRope {
    pub base: f32,
    pub axes: RopeAxes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeAxes {
    /// Pairs span the head's halves. The row has the first pairs, and the column the rest.
    RowThenColumn,
    /// Pairs are adjacent values, and take the column and the row in turn.
    Alternating,
    /// The column has the head's first half and the row its second, and each half is paired within itself.
    HalfEach,
}

/// Attention within square windows, which are counted from the view's top left corner.
#[derive(Clone, Debug)]
pub struct Windows {
    /// The side of a window, in cells.
    pub side: usize,
    /// The blocks that attend to the whole view all the same.
    pub full_blocks: Vec<usize>,
}

impl VisionSpec {
    /// The side of a cell, in patches.
    pub fn cell_patches(&self) -> usize {
        self.merges.iter().product()
    }

    /// The side of a cell, in pixels. A view's sides are multiples of it.
    pub fn cell(&self) -> usize {
        self.patch * self.cell_patches()
    }

    /// The rows and columns of cells in a view of this size.
    pub fn grid(&self, width: usize, height: usize) -> (usize, usize) {
        (height / self.cell(), width / self.cell())
    }

    /// How many rows of the decoder's input a view of this size becomes.
    pub fn rows(&self, width: usize, height: usize) -> usize {
        let (rows, columns) = self.grid(width, height);
        rows * columns
    }

    /// The number of values in one patch's pixels.
    pub fn patch_values(&self) -> usize {
        3 * self.patch * self.patch
    }
}
