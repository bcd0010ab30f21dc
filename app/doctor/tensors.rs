//! Seeded random tensors, and their safetensors file.
//!
//! Each matrix has a variance of one over its inputs, so that every branch of a layer adds about as much to the residual
//! as the embedding does. A wrong result anywhere then moves the logits by far more than rounding does.

use fastrand::Rng;
use serde_json::{Map, json};

pub struct Tensor {
    pub name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub struct Tensors {
    pub list: Vec<Tensor>,
    /// What the names of new tensors start with.
    pub prefix: String,
    /// Whether [`Self::linear`] writes MLX's 4-bit affine format in place of bf16.
    pub is_affine: bool,
    pub random: Rng,
}

/// The number of weights that share a scale in MLX's affine format.
pub const AFFINE_GROUP: usize = 64;

impl Tensors {
    pub fn new(seed: u64) -> Self {
        Self { list: Vec::new(), prefix: String::new(), is_affine: false, random: Rng::with_seed(seed) }
    }

    /// Uniform values with this mean and standard deviation.
    pub fn values(&mut self, count: usize, mean: f32, deviation: f32) -> Vec<f32> {
        let width = 12f32.sqrt() * deviation;
        (0..count).map(|_| mean + width * (self.random.f32() - 0.5)).collect()
    }

    fn push(&mut self, name: &str, dtype: &'static str, shape: &[usize], bytes: Vec<u8>) {
        self.list.push(Tensor { name: format!("{}{name}", self.prefix), dtype, shape: shape.to_vec(), bytes });
    }

    /// Adds a bf16 tensor of these values, which are truncated.
    pub fn given(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        let mut bytes = Vec::with_capacity(2 * values.len());
        for value in values {
            bytes.extend_from_slice(&value.to_le_bytes()[2..]);
        }
        self.push(name, "BF16", shape, bytes);
    }

    pub fn floats(&mut self, name: &str, shape: &[usize], mean: f32, deviation: f32) {
        let values = self.values(shape.iter().product(), mean, deviation);
        self.given(name, shape, &values);
    }

    pub fn norm(&mut self, module: &str, width: usize, mean: f32) {
        self.floats(&format!("{module}.weight"), &[width], mean, 0.25);
    }

    pub fn bias(&mut self, module: &str, width: usize) {
        self.floats(&format!("{module}.bias"), &[width], 0.0, 0.5);
    }

    pub fn linear(&mut self, module: &str, outputs: usize, inputs: usize) {
        self.matrix(module, outputs, inputs, (inputs as f32).powf(-0.5));
    }

    pub fn matrix(&mut self, module: &str, rows: usize, columns: usize, deviation: f32) {
        if !self.is_affine {
            return self.floats(&format!("{module}.weight"), &[rows, columns], 0.0, deviation);
        }
        // Uniform codes from 0 to 15 have a mean of 7.5 and a standard deviation of 4.6.
        let (groups, step) = ([rows, columns / AFFINE_GROUP], deviation / 4.6);
        let scales = self.values(groups[0] * groups[1], step, step / 4.0);
        let biases: Vec<f32> = scales.iter().map(|scale| -7.5 * scale).collect();
        let codes = self.codes(rows * columns);
        self.push(&format!("{module}.weight"), "U32", &[rows, columns / 8], codes);
        self.given(&format!("{module}.scales"), &groups, &scales);
        self.given(&format!("{module}.biases"), &groups, &biases);
    }

    /// Adds a stack of MXFP4 matrices with 256 columns, as gpt-oss stores its experts.
    pub fn mxfp4(&mut self, module: &str, experts: usize, rows: usize) {
        let blocks = experts * rows * 8;
        let codes = self.codes(32 * blocks);
        // The codes' root mean square is 2.9, and the scales are 2⁻⁶ and 2⁻⁵. That gives the weights about 1/16.
        let scales = (0..blocks).map(|_| self.random.u8(121..=122)).collect();
        self.push(&format!("{module}_blocks"), "U8", &[experts, rows, 8, 16], codes);
        self.push(&format!("{module}_scales"), "U8", &[experts, rows, 8], scales);
        self.floats(&format!("{module}_bias"), &[experts, rows], 0.0, 0.5);
    }

    /// Random 4-bit codes, two in a byte.
    fn codes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count / 2];
        self.random.fill(&mut bytes);
        bytes
    }

    pub fn to_safetensors(&self) -> Vec<u8> {
        let (mut header, mut data) = (Map::new(), Vec::new());
        for Tensor { name, dtype, shape, bytes } in &self.list {
            let offsets = [data.len(), data.len() + bytes.len()];
            header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
            data.extend_from_slice(bytes);
        }
        let mut header = json!(header).to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
    }
}
