//! Finds weights by role, within the whole model or one layer.

use crate::backend::Norm;
use crate::checkpoint::{Shape, Store};
use crate::load::names::Name;
use crate::weights::{Linear, Vector};

#[derive(Clone)]
pub struct Scope<'a> {
    pub store: &'a Store<'a>,
    pub prefix: String,
    /// The expert's number, which replaces `#` in a name.
    pub expert: usize,
    /// The offset that is still to be added to the stored weights of norms.
    pub norm_offset: f32,
}

impl Scope<'_> {
    /// The scope of the names that go on with `prefix`.
    pub fn under(&self, prefix: &str) -> Self {
        Self { prefix: format!("{}{prefix}", self.prefix), ..self.clone() }
    }

    pub fn is_empty(&self) -> bool {
        self.store.names_from(&self.prefix).next().is_none()
    }

    fn spellings(&self, name: &Name) -> impl Iterator<Item = String> {
        let spellings = if self.store.is_gguf() { name.gguf } else { name.safetensors };
        spellings.iter().map(|it| format!("{}{}", self.prefix, it.replace('#', &self.expert.to_string())))
    }

    pub fn has(&self, name: &Name) -> bool {
        self.spellings(name).any(|module| self.store.has_module(&module))
    }

    /// The spelling of `name` that the file has, or else the usual one.
    pub fn module(&self, name: &Name) -> String {
        let stored = self.spellings(name).find(|module| self.store.has_module(module));
        stored.or_else(|| self.spellings(name).next()).unwrap_or_default()
    }

    pub fn vector(&self, name: &Name, length: usize) -> Vector {
        self.store.vector(&self.module(name), &[length])
    }

    pub fn norm(&self, name: &Name, length: usize, epsilon: f32) -> Norm {
        let (stored, offset) =
            (self.store.vector(&format!("{}.weight", self.module(name)), &[length]), self.norm_offset);
        Norm { weights: if offset == 0.0 { stored } else { stored.map(move |_, it| it + offset) }, epsilon, bias: None }
    }

    pub fn linear(&self, name: &Name, outputs: usize, inputs: usize, bias: bool) -> Linear {
        self.linears(name, Shape { stack: None, rows: outputs, columns: inputs }, false, bias).remove(0)
    }

    /// Loads a stack of linears. `shape` is that of the projection, even if it is stored `transposed`.
    pub fn linears(&self, name: &Name, shape: Shape, transposed: bool, bias: bool) -> Vec<Linear> {
        let (module, outputs) = (self.module(name), shape.rows);
        let stored = if transposed { Shape { rows: shape.columns, columns: shape.rows, ..shape } } else { shape };
        let matrices = self.store.matrices(&module, stored);

        let bias_name =
            Some(format!("{module}_bias")).filter(|it| self.store.has(it)).unwrap_or(format!("{module}.bias"));
        // GGUF has no key for biases, so any bias that is stored is used.
        let bias = bias || self.store.is_gguf() && self.store.has(&bias_name);
        let biases = bias.then(|| self.store.vector(&bias_name, &shape.stacked(&[outputs])));
        let linear = |(index, matrix)| {
            let bias = biases.as_ref().map(|all| all.slice(index * outputs..(index + 1) * outputs));
            Linear { matrix, transposed, bias }
        };
        matrices.into_iter().enumerate().map(linear).collect()
    }
}
