//! Hands out a checkpoint's tensors as checked weights, and remembers which were asked for.
//!
//! A weight that is missing or wrong is reported and a placeholder returned, so that loading goes on and finds every
//! fault.

mod colibri;
mod declared;
mod integers;
mod methods;
mod quant;
mod repack;
mod scheme;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;

pub use declared::Declared;
pub use quant::report_unsupported_type;
use sconce_protocol::{Code, Diagnostic};

use super::tensor::{Kind, Tensor};
use super::{Checkpoint, Container, Findings, gguf};
use crate::weights::{Bytes, Matrix, Repacker, Vector};

const OTHER_COPY: &str = "The config and the weights do not belong together, or the conversion was incomplete. \
                          Download the model again, or use another conversion of it.";

/// The endings of tensors that a quantization method stores and the decoder does not need: a copy of a weight's shape,
/// and the parameters for quantizing activations and the KV cache.
const UNNEEDED_BY_METHODS: [&str; 10] = [
    ".weight_shape",
    ".activation_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".q_scale",
    ".kv_scale",
    ".k_zero_point",
    ".v_zero_point",
];

/// The shape that the config calls for.
#[derive(Clone, Copy)]
pub struct Shape {
    /// How many such matrices are stacked in one tensor, if it is a stack.
    pub stack: Option<usize>,
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub fn count(&self) -> usize {
        self.stack.unwrap_or(1)
    }

    /// The shape `inner`, after the stack's axis if there is one.
    pub fn stacked(&self, inner: &[usize]) -> Vec<usize> {
        self.stack.iter().chain(inner).copied().collect()
    }
}

pub struct Store<'a> {
    checkpoint: &'a Checkpoint,
    declared: Declared,
    pub findings: &'a Findings,
    taken: RefCell<HashSet<String>>,
    /// Known tensors that are never read, and so take no memory.
    ignored: RefCell<HashSet<String>>,
    /// How many weights each format holds.
    formats: RefCell<BTreeMap<String, usize>>,
    repacker: RefCell<Repacker>,
    /// The size of the tensors that are read only to be repacked.
    released_bytes: Cell<u64>,
}

impl<'a> Store<'a> {
    /// Returns `None` if the weights' files are damaged, or quantized by a method that sconce does not read.
    pub fn new(checkpoint: &'a Checkpoint, findings: &'a Findings) -> Option<Self> {
        checkpoint.findings.iter().for_each(|found| findings.add_for(&found.subject, found.clone()));
        let declared = match &checkpoint.container {
            Container::Folder { config, sidecar, .. } => Declared::read(config, sidecar.as_ref(), findings)?,
            Container::Gguf(_) => Declared::Nothing,
        };
        let (taken, ignored, formats, repacker, released_bytes) = Default::default();
        let is_damaged = checkpoint.findings.iter().any(Diagnostic::is_error);
        (!is_damaged).then_some(Self {
            checkpoint,
            declared,
            findings,
            taken,
            ignored,
            formats,
            repacker,
            released_bytes,
        })
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.checkpoint.container, Container::Gguf(_))
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors.contains_key(name)
    }

    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        Some(&self.checkpoint.tensors.get(name)?.shape)
    }

    pub fn names_from(&self, prefix: &str) -> impl Iterator<Item = &'a str> {
        let later = self.checkpoint.tensors.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.map(|(name, _)| name.as_str()).take_while(move |name| name.starts_with(prefix))
    }

    /// The tensor that holds the codes or values of `module`. Stacked experts often have no `.weight`.
    fn weight_name(&self, module: &str) -> Option<String> {
        let endings = [".weight", "", "_blocks", ".qweight", ".weight_packed"];
        endings.into_iter().map(|ending| format!("{module}{ending}")).find(|name| self.has(name))
    }

    pub fn has_module(&self, module: &str) -> bool {
        self.weight_name(module).is_some()
    }

    fn take(&self, name: &str) -> Option<&'a Tensor> {
        let (name, tensor) = self.checkpoint.tensors.get_key_value(name)?;
        self.taken.borrow_mut().insert(name.clone());
        Some(tensor)
    }

    /// A plane of `length` bytes that `fill` will write when the model is loaded.
    fn repack(&self, length: usize, fill: impl FnOnce(&mut [u8]) -> Result<(), Diagnostic> + Send + 'static) -> Bytes {
        self.repacker.borrow_mut().plane(length, fill)
    }

    /// Notes that repacked planes take the place of `tensors`, which then need no memory.
    fn release<'t>(&self, tensors: impl IntoIterator<Item = &'t Tensor>) {
        let bytes: usize = tensors.into_iter().map(|tensor| tensor.bytes.len()).sum();
        self.released_bytes.update(|released| released + bytes as u64);
    }

    fn colibri_format(&self, name: &str) -> Option<&str> {
        let Container::Folder { colibri_formats, .. } = &self.checkpoint.container else { return None };
        colibri_formats.get(name).map(String::as_str)
    }

    /// Counts the tensors under `prefix` as known, though the model has no use for them.
    pub fn ignore(&self, prefix: &str) {
        self.ignored.borrow_mut().extend(self.names_from(prefix).map(String::from));
    }

    pub fn unused(&self) -> Vec<&'a str> {
        let (taken, ignored) = (self.taken.borrow(), self.ignored.borrow());
        let names = self.checkpoint.tensors.keys().map(String::as_str);
        let is_method = matches!(self.declared, Declared::Method(_));
        let is_unneeded = |name: &str| is_method && UNNEEDED_BY_METHODS.iter().any(|ending| name.ends_with(ending));
        names.filter(|&name| !taken.contains(name) && !ignored.contains(name) && !is_unneeded(name)).collect()
    }

    /// The size of the tensors that were taken, as they will be once they are repacked.
    pub fn used_bytes(&self) -> u64 {
        let taken: u64 = self.taken.borrow().iter().map(|name| self.checkpoint.tensors[name].bytes.len() as u64).sum();
        (taken + self.repacker.borrow().bytes()).saturating_sub(self.released_bytes.get())
    }

    /// The usual name of this checkpoint's format, such as `bf16` or `Q4_K_M`.
    pub fn format_name(&self) -> String {
        let mix =
            if let Container::Gguf(metadata) = &self.checkpoint.container { gguf::mix_name(metadata) } else { None };
        let commonest = || self.formats.borrow().iter().max_by_key(|(_, count)| **count).map(|(name, _)| name.clone());
        mix.map(String::from).or_else(commonest).unwrap_or_default()
    }

    /// Takes a tensor, and reports it if it is missing.
    fn require(&self, name: &str) -> Option<&'a Tensor> {
        if !self.has(name) {
            let message = format!("{name} is not in the checkpoint.");
            self.findings.add(Diagnostic::new(Code::TensorMissing, name, message, OTHER_COPY));
        }
        self.take(name)
    }

    fn has_shape(&self, name: &str, tensor: &Tensor, expected: &[usize]) -> bool {
        // GGUF may leave out or add axes of one.
        let axes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
        let fits = tensor.shape == expected || self.is_gguf() && axes(&tensor.shape) == axes(expected);
        if !fits {
            let message = format!("{name} is {tensor}, but the config makes it {expected:?}.");
            self.findings.add(Diagnostic::new(Code::TensorShape, name, message, OTHER_COPY));
        }
        fits
    }

    /// Returns one matrix, or each matrix of a stack. After a fault, one placeholder stands for the whole stack, since
    /// its declared size cannot be trusted.
    pub fn matrices(&self, module: &str, shape: Shape) -> Vec<Matrix> {
        #[cfg(test)]
        super::blank::note(&format!("{module}.weight"), &shape.stacked(&[shape.rows, shape.columns]), true);
        let Some((matrices, format)) = quant::matrices(self, module, shape) else {
            // The scales of a faulty weight must not be reported as a second fault.
            self.ignore(&format!("{module}."));
            self.ignore(&format!("{module}_scale"));
            return vec![Matrix::blank(shape.rows)];
        };
        let weights = shape.count() * shape.rows * shape.columns;
        *self.formats.borrow_mut().entry(format).or_default() += weights;
        matrices
    }

    /// A tensor of floats, flattened.
    pub fn vector(&self, name: &str, shape: &[usize]) -> Vector {
        #[cfg(test)]
        super::blank::note(name, shape, false);
        let read = || {
            let tensor = self.require(name)?;
            let Kind::Float(kind) = tensor.kind else { return quant::unsupported_type(self, name, &tensor.kind) };
            self.has_shape(name, tensor, shape).then(|| Vector::new(kind, tensor.bytes.clone()))?
        };
        read().unwrap_or_else(|| Vector::ones(shape.iter().product()))
    }
}
