//! A tower's weights, as the list of steps that it runs.

use crate::backend::check::{Heads, Workload};
use crate::backend::{CacheShape, Norm, Pointwise, Values};
use crate::family::vision::VisionSpec;
use crate::weights::{Linear, Matrix, Vector};

#[derive(Clone)]
pub struct TowerWeights {
    pub pixels: PixelLayout,
    /// The steps from a patch's pixels to the first block's input.
    pub stem: Vec<Step>,
    pub blocks: Vec<Block>,
    /// The steps from the last block's output to the decoder's input.
    pub projector: Vec<Step>,
}

/// How the first step wants a patch's pixels.
#[derive(Clone, Copy, Default)]
pub struct PixelLayout {
    /// Whether a pixel's three colours are side by side. Otherwise each colour has a plane.
    pub channels_last: bool,
    /// Whether each value `x` becomes `2x − 1`.
    pub centred: bool,
}

/// An operation that needs no patch from outside a cell.
#[derive(Clone)]
pub enum Step {
    Norm(Norm),
    Project(Box<Projection>),
    Map(Pointwise),
    /// Adds each patch's embedding of its position.
    AddPositions(Table),
    /// Puts each run of this many rows side by side.
    Join(usize),
    /// Replaces each run of this many rows by their mean.
    Mean(usize),
    /// `(x − shift) · scale`
    Standardize {
        shift: Vector,
        scale: Vector,
    },
}

/// The entries of a [`TableSpec`](crate::family::vision::TableSpec), as matrices of one size whose rows follow each other.
#[derive(Clone)]
pub struct Table {
    pub matrices: Vec<Matrix>,
    /// For a table of two axes, whether their entries take turns. Otherwise all the columns' entries come first.
    pub axes_alternate: bool,
}

#[derive(Clone)]
pub struct Projection {
    pub linear: Linear,
    /// The least and the most of the input, and then of the output.
    pub clamps: Option<[[Vector; 2]; 2]>,
}

impl From<Linear> for Projection {
    fn from(linear: Linear) -> Self {
        Self { linear, clamps: None }
    }
}

#[derive(Clone)]
pub struct Block {
    pub attention: Attention,
    pub feed_forward: FeedForward,
    /// The steps that make a deepstack input from this block's output.
    pub deepstack: Option<Vec<Step>>,
}

#[derive(Clone)]
pub struct Attention {
    pub norm: Norm,
    /// The projections of the queries, the keys and the values, and the norms of each one's heads.
    pub inputs: [Projection; 3],
    pub head_norms: Option<[Norm; 3]>,
    pub output: Projection,
    pub post_norm: Option<Norm>,
    pub reach: Reach,
}

/// The patches that a patch attends to.
#[derive(Clone, Copy)]
pub enum Reach {
    View,
    Window,
    /// The run of this many patches that it is about to be merged with.
    Run(usize),
}

#[derive(Clone)]
pub enum FeedForward {
    Mlp(Box<Mlp>),
    /// Each run of `count` rows becomes one: their mean, plus what the `steps` make of them.
    Merge {
        count: usize,
        steps: Vec<Step>,
    },
}

#[derive(Clone)]
pub struct Mlp {
    pub norm: Norm,
    /// With a gate, the activation is applied to it and multiplies `up`. Without one it is applied to `up`.
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: Projection,
    pub post_norm: Option<Norm>,
}

impl VisionSpec {
    /// The keys and values of one patch.
    pub fn cache_shape(&self) -> CacheShape {
        let width = self.blocks.head_width;
        CacheShape { heads: self.blocks.key_heads, key_width: width, values: Values::Own(width) }
    }
}

impl TowerWeights {
    /// Every step outside attention and the MLPs.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        let in_blocks = self.blocks.iter().flat_map(|block| {
            let merge = if let FeedForward::Merge { steps, .. } = &block.feed_forward { &steps[..] } else { &[] };
            merge.iter().chain(block.deepstack.iter().flatten())
        });
        self.stem.iter().chain(in_blocks).chain(&self.projector)
    }

    /// The weights that a GPU must hold, and the products and the attention that it must check.
    pub fn workload(&self, spec: &VisionSpec) -> Workload<'_> {
        let mut together: Vec<Vec<&Projection>> = Vec::new();
        together.extend(
            self.steps().filter_map(|step| if let Step::Project(it) = step { Some(vec![&**it]) } else { None }),
        );
        for Block { attention, feed_forward, .. } in &self.blocks {
            together.extend([attention.inputs.iter().collect(), vec![&attention.output]]);
            if let FeedForward::Mlp(mlp) = feed_forward {
                together.extend([mlp.gate.iter().chain([&mlp.up]).collect(), vec![&mlp.down]]);
            }
        }
        let mut workload = Workload { sees_views: true, ..Workload::default() };
        for projections in together {
            let linears: Vec<&Linear> = projections.iter().map(|it| &it.linear).collect();
            workload.linears.extend(&linears);
            // Each projection with clamps has an input of its own.
            let at_once = if projections[0].clamps.is_some() { 1 } else { linears.len() };
            workload.projections.extend(linears.chunks(at_once).map(Vec::from));
        }
        if !self.blocks.is_empty() {
            let (queries, cache) = (spec.blocks.heads, spec.cache_shape());
            workload.attention.push(Heads { queries, cache, sinks: false, soft_cap: false });
        }
        workload
    }
}
