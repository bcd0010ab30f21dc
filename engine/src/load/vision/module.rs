//! Finds a tower's weights under one name, in any of the shapes that transformers, MLX and GGUF give them.

use std::cell::RefCell;

use crate::backend::Norm;
use crate::checkpoint::{Shape, Store};
use crate::family::vision::{TableSpec, VisionSpec};
use crate::model::vision::weights::Table;
use crate::weights::{Bytes, FloatType, Format, Linear, Matrix, Repacker, Vector};

/// The tensors whose names start with `name`, as those of a PyTorch module do.
#[derive(Clone)]
pub struct Module<'a> {
    store: &'a Store<'a>,
    repacker: &'a RefCell<Repacker>,
    pub name: String,
}

impl<'a> Module<'a> {
    pub fn root(store: &'a Store<'a>, repacker: &'a RefCell<Repacker>) -> Self {
        Self { store, repacker, name: String::new() }
    }

    pub fn at(&self, child: &str) -> Self {
        let name = if self.name.is_empty() { child.to_owned() } else { format!("{}.{child}", self.name) };
        Self { name, ..*self }
    }

    pub fn exists(&self) -> bool {
        self.store.has(&self.name) || self.store.names_from(&format!("{}.", self.name)).next().is_some()
    }

    /// The first of the `spellings` that the file has, or else the first.
    pub fn any(&self, spellings: &[&str]) -> Self {
        spellings.iter().map(|it| self.at(it)).find(Self::exists).unwrap_or_else(|| self.at(spellings[0]))
    }

    /// The same as [`Self::any`] for a part of the whole model, which transformers may also keep under `model`.
    pub fn part(&self, spellings: &[&str]) -> Self {
        let all = spellings.iter().flat_map(|it| [self.at(it), self.at("model").at(it)]);
        all.into_iter().find(Self::exists).unwrap_or_else(|| self.at(spellings[0]))
    }

    /// Counts this module as known, though the tower has no use for it.
    pub fn ignore(&self) {
        self.store.ignore(&self.name);
    }

    pub fn shape(&self) -> &'a [usize] {
        self.store.shape(&self.name).unwrap_or_default()
    }

    pub fn vector(&self, length: usize) -> Vector {
        self.store.vector(&self.name, &[length])
    }

    pub fn scalar(&self) -> Vector {
        self.store.vector(&self.name, if self.shape() == [1] { &[1] } else { &[] })
    }

    pub fn rms_norm(&self, length: usize, epsilon: f32) -> Norm {
        Norm { weights: self.at("weight").vector(length), epsilon, bias: None }
    }

    pub fn layer_norm(&self, length: usize, epsilon: f32) -> Norm {
        Norm { bias: Some(self.at("bias").vector(length)), ..self.rms_norm(length, epsilon) }
    }

    pub fn matrix(&self, rows: usize, columns: usize) -> Matrix {
        self.store.matrices(&self.name, Shape { stack: None, rows, columns }).remove(0)
    }

    /// A linear layer with a bias.
    pub fn affine(&self, outputs: usize, inputs: usize) -> Linear {
        Linear { bias: Some(self.at("bias").vector(outputs)), ..Linear::new(self.matrix(outputs, inputs)) }
    }

    /// The convolution that embeds patches, as one matrix for pixels that have a plane for each colour. A picture's frames
    /// are equal, so their weights are added up.
    pub fn convolution(&self, spec: &VisionSpec) -> Linear {
        let (weight, &VisionSpec { hidden, patch, frames, .. }) = (self.at("weight"), spec);
        // GGUF has a tensor for each frame.
        let later_frames: Vec<_> = (1..frames).map(|frame| weight.at(&frame.to_string())).collect();
        let is_apart = later_frames.iter().all(Self::exists);
        let (area, depth) = (patch * patch, if is_apart { 1 } else { frames });
        let time = if depth > 1 || weight.shape().len() == 5 { &[depth][..] } else { &[] };
        let (flat, of_mlx) = (vec![hidden, 3 * depth * area], [&[hidden], time, &[patch, patch, 3]].concat());
        let of_pytorch = [&[hidden, 3], time, &[patch, patch]].concat();
        let channels_last = weight.shape() == of_mlx && of_mlx != of_pytorch;
        let shape = [flat, of_mlx].into_iter().find(|it| it == weight.shape()).unwrap_or(of_pytorch);

        let tensors = [&weight].into_iter().chain(later_frames.iter().filter(|_| is_apart));
        let stored: Vec<Vector> = tensors.map(|tensor| self.store.vector(&tensor.name, &shape)).collect();
        let fill = move |plane: &mut [u8]| {
            let rows = stored.iter().flat_map(|tensor| tensor.values().chunks(3 * depth * area).enumerate());
            let sums: &mut [f32] = bytemuck::cast_slice_mut(plane);
            for (output, row) in rows {
                for (index, value) in row.iter().enumerate() {
                    let (colour, pixel) = match channels_last {
                        true => (index % 3, index / 3 % area),
                        false => (index / (depth * area), index % area),
                    };
                    sums[(3 * output + colour) * area + pixel] += value;
                }
            }
            Ok(())
        };
        let planes =
            [self.repacker.borrow_mut().plane(4 * hidden * 3 * area, fill), Bytes::default(), Bytes::default()];
        Linear::new(
            Matrix::new(Format::Float(FloatType::F32), hidden, 3 * area, planes).expect("the plane has that size"),
        )
    }

    /// A linear layer that embeds patches, and whether its columns have the channels last. A GGUF has it as a convolution.
    pub fn patch_linear(&self, spec: &VisionSpec) -> (Linear, bool) {
        if self.at("weight").shape().len() == 4 {
            return (self.convolution(spec), false);
        }
        (Linear::new(self.matrix(spec.hidden, spec.patch_values())), true)
    }

    pub fn table(&self, spec: &VisionSpec) -> Table {
        let stored = [self.shape(), self.at("weight").shape()].concat();
        let (stack, rows) = match spec.table.expect("the family has a table") {
            TableSpec::Grid { rows, columns, .. } if stored.len() == 3 => (Some(rows), columns),
            TableSpec::Grid { rows, columns, .. } => (None, rows * columns),
            TableSpec::Axes { length } if stored.get(1) == Some(&2) && length != 2 => (Some(length), 2),
            TableSpec::Axes { length } => (Some(2), length),
        };
        let matrices = self.store.matrices(&self.name, Shape { stack, rows, columns: spec.hidden });
        Table { matrices, axes_alternate: stack != Some(2) }
    }
}
