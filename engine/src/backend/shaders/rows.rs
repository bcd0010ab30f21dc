//! Operations that read only activations and norms.

use super::arguments::{
    AddArgs, CopyArgs, Gate, Gated, Items, MAP_CLAMP, MAP_EXACT_GELU, MAP_GELU, MAP_SCALE, MAP_SOFT_CAP, MapArgs,
    NormArgs, RopeLayout,
};
use super::driver::Driver;
use super::memory::{Memory, Rows};
use super::source::Shader;
use super::{Gpu, by_value};
use crate::backend::{Norm, Pointwise, Result};

/// An in-place operation on `x` that waits for the next launch, which can often fuse it: a norm adds the residual
/// branch, and a store applies RoPE to the keys. Before any other launch, it runs by itself.
pub struct Deferred<D: Driver> {
    pub x: Memory<D>,
    /// The rows to add, or RoPE's angles.
    pub operand: Memory<D>,
    pub change: Change,
}

/// A [`Norm`] whose weights are on the device.
pub struct DeviceNorm<D: Driver> {
    pub weights: Memory<D>,
    pub biases: Option<Memory<D>>,
    /// How many values are normalized together. The weights may span several such groups.
    pub width: usize,
    pub epsilon: f32,
}

impl<D: Driver> Clone for DeviceNorm<D> {
    fn clone(&self) -> Self {
        Self { weights: self.weights.clone(), biases: self.biases.clone(), ..*self }
    }
}

#[derive(Clone, Copy)]
pub enum Change {
    Add { scale: f32 },
    Rotate(RopeLayout),
}

impl<D: Driver> Gpu<D> {
    pub fn rotate_heads(&self, x: &Rows<D>, angles: &Rows<D>, rotation: RopeLayout) -> Result<()> {
        self.defer(x, angles, Change::Rotate(rotation))
    }

    /// `x += scale · y`
    pub fn add_scaled(&self, x: &Rows<D>, y: &Rows<D>, scale: f32) -> Result<()> {
        self.defer(x, y, Change::Add { scale })
    }

    fn defer(&self, x: &Rows<D>, operand: &Rows<D>, change: Change) -> Result<()> {
        self.launch_deferred()?;
        self.deferred.replace(Some(Deferred { x: x.memory.clone(), operand: operand.memory.clone(), change }));
        Ok(())
    }

    /// Hands the deferred operation to the caller, who must then apply it, if it is on `x` and `accept` takes it.
    pub fn take_over<T>(&self, x: &Rows<D>, accept: impl Fn(Change) -> Option<T>) -> Option<(T, Memory<D>)> {
        let mut deferred = self.deferred.borrow_mut();
        let accepted = accept(deferred.as_ref().filter(|it| it.x.is(&x.memory))?.change)?;
        Some((accepted, deferred.take()?.operand))
    }

    pub(super) fn launch_deferred(&self) -> Result<()> {
        let Some(Deferred { x, operand, change }) = self.deferred.take() else { return Ok(()) };
        match change {
            Change::Add { scale } => self.add_repeated(&x, &operand, scale),
            Change::Rotate(how) => {
                let count = x.bytes / 4 / how.head_width * how.pairs;
                let bindings = vec![by_value(Items { count })?, by_value(how)?, x.bind(), operand.bind()];
                self.run_items(Shader::Rotate, count, bindings)
            }
        }
    }

    /// `x += scale · y`, where `y` is repeated to the length of `x`.
    pub fn add_repeated(&self, x: &Memory<D>, y: &Memory<D>, scale: f32) -> Result<()> {
        let addition = AddArgs { count: x.bytes / 4, period: y.bytes / 4, scale };
        self.run_items(Shader::Add, addition.count, vec![by_value(addition)?, x.bind(), y.bind()])
    }

    pub fn copy_runs(&self, from: &Rows<D>, to: &Rows<D>, runs: CopyArgs) -> Result<()> {
        self.run_items(Shader::Copy, runs.count, vec![by_value(runs)?, from.bind(), to.bind()])
    }

    pub(super) fn map_values(&self, x: &Rows<D>, function: Pointwise) -> Result<()> {
        let (kind, first, second) = match function {
            Pointwise::Scale(factor) => (MAP_SCALE, factor, 0.0),
            Pointwise::SoftCap(cap) => (MAP_SOFT_CAP, cap, 0.0),
            Pointwise::Gelu => (MAP_GELU, 0.0, 0.0),
            Pointwise::ExactGelu => (MAP_EXACT_GELU, 0.0, 0.0),
            Pointwise::Clamp { least, most } => (MAP_CLAMP, least, most),
        };
        let mapping = MapArgs { count: x.count(), kind, first, second };
        self.run_items(Shader::Map, x.count(), vec![by_value(mapping)?, x.bind()])
    }

    /// Applies a gated activation. If gate and up are interleaved, `gate` and `up` are the same rows.
    pub fn gated_activation(&self, gate: &Rows<D>, up: &Rows<D>, how: Gate) -> Result<Rows<D>> {
        let out = self.rows(up.tokens, up.width / how.stride)?;
        let gated = Gated { count: out.count(), sharing: up.width / gate.width };
        let bindings = vec![by_value(gated)?, by_value(how)?, gate.bind(), up.bind(), out.bind()];
        self.run_items(Shader::Gate, out.count(), bindings)?;
        Ok(out)
    }

    pub fn upload_norm(&self, Norm { weights, bias, epsilon }: &Norm) -> Result<DeviceNorm<D>> {
        let biases = bias.as_ref().map(|bias| self.vector(Some(bias))).transpose()?;
        Ok(DeviceNorm {
            weights: self.vector(Some(weights))?,
            biases,
            width: weights.values().len(),
            epsilon: *epsilon,
        })
    }

    pub fn normalize(&self, x: &Rows<D>, norm: &DeviceNorm<D>) -> Result<Rows<D>> {
        let (out, &DeviceNorm { ref weights, ref biases, width, epsilon }) = (self.rows(x.tokens, x.width)?, norm);
        let added = self.take_over(x, |change| if let Change::Add { scale } = change { Some(scale) } else { None });
        let (adds, centred) = (added.is_some(), biases.is_some());
        let (branch_scale, branch) = added.unwrap_or((0.0, self.placeholder.clone()));
        let how =
            by_value(NormArgs { width, groups: weights.bytes / 4 / width, epsilon, centred, adds, branch_scale })?;
        let bindings = vec![
            how,
            x.bind(),
            branch.bind(),
            weights.bind(),
            biases.as_ref().unwrap_or(&self.placeholder).bind(),
            out.bind(),
        ];
        self.run(Shader::Normalize, [x.count() / width, 1, 1], bindings)?;
        Ok(out)
    }
}
