//! An adapter's tensors by module. Each is handed out once, so what is left in the end was not applied.

use std::collections::BTreeMap;
use std::path::Path;

use sconce_protocol::{Code, Diagnostic};

use super::settings::Scaling;
use super::{AdapterFormat, MERGE};
use crate::checkpoint::store::report_unsupported_type;
use crate::checkpoint::tensor::{Kind, Tensor, Tensors};
use crate::checkpoint::{Findings, Shape, corrupt, excerpt};
use crate::weights::{Bytes, Factor, FloatType, Matrix};

/// What PEFT puts before the model's own names.
const PEFT_PREFIX: &str = "base_model.model.";
/// The modules that wrap a language model. Libraries and their versions nest them differently, so they are dropped.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "text_model.", "backbone."];
/// The endings of the tensors of an update, in each format, and which factor each is.
const ENDINGS: [(&str, Role); 10] = [
    (".lora_A.weight", Role::A),
    (".lora_B.weight", Role::B),
    (".lora_embedding_A", Role::A),
    (".lora_embedding_B", Role::B),
    (".weight.lora_a", Role::A),
    (".weight.lora_b", Role::B),
    (".lora_a", Role::A),
    (".lora_b", Role::B),
    (".weight", Role::Whole),
    ("", Role::Other),
];
const GGUF_EMBEDDING: &str = "token_embd";
const OTHER_BASE: &str = "The adapter was made for another model. Open the base model that it was trained on.";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// The factor on the side of the inputs.
    A,
    /// The factor on the side of the outputs.
    B,
    /// A weight that takes the place of the model's.
    Whole,
    Other,
}

/// The update of one projection: `scale · outputsᵀ · inputs`.
#[derive(Clone)]
pub struct Update {
    pub inputs: Factor,
    pub outputs: Factor,
    pub scale: f32,
}

impl Update {
    /// The update of `length` of the outputs, which are `step` apart from `first` on.
    pub fn part(&self, first: usize, step: usize, length: usize) -> Self {
        Self { outputs: self.outputs.part(first, step, length), ..self.clone() }
    }
}

struct Stored {
    name: String,
    /// The module's name in the model that was trained, which the config's patterns match.
    module: String,
    tensor: Tensor,
}

/// How a tensor holds one factor, or a stack of them.
struct Layout {
    shape: Vec<usize>,
    /// The distances between values: from one factor of a stack to the next, along the rank, and along the length.
    strides: [usize; 3],
}

pub struct AdapterTensors {
    format: AdapterFormat,
    scaling: Scaling,
    /// The tensors by their module's name without its [`WRAPPERS`].
    left: BTreeMap<(String, Role), Stored>,
}

impl AdapterTensors {
    pub(super) fn new(path: &Path, format: AdapterFormat, scaling: Scaling, all: Tensors) -> Result<Self, Diagnostic> {
        let mut left = BTreeMap::new();
        for (name, tensor) in all {
            let own = name.strip_prefix(PEFT_PREFIX).unwrap_or(&name);
            let split = ENDINGS.into_iter().find_map(|(ending, role)| Some((own.strip_suffix(ending)?, role)));
            let (module, role) = split.expect("every name has the empty ending");
            let (key, module) = ((unwrapped(module).to_owned(), role), module.to_owned());
            if let Some(Stored { name: other, .. }) = left.insert(key, Stored { name, module, tensor }) {
                return Err(corrupt(path, format!("holds {} twice, under two names", excerpt(other))));
            }
        }
        Ok(Self { format, scaling, left })
    }

    fn get(&self, module: &str, role: Role) -> Option<&Stored> {
        self.left.get(&(unwrapped(module).to_owned(), role))
    }

    fn take(&mut self, module: &str, role: Role) -> Option<Stored> {
        self.left.remove(&(unwrapped(module).to_owned(), role))
    }

    pub fn has_update(&self, module: &str) -> bool {
        self.get(module, Role::A).or(self.get(module, Role::B)).is_some()
    }

    /// Whether `module` has an update for projections of this `shape`.
    pub fn fits(&self, module: &str, shape: Shape) -> bool {
        let Some((a, b)) = self.get(module, Role::A).zip(self.get(module, Role::B)) else { return false };
        let (_, [for_a, for_b]) = self.layouts(module, shape, &a.tensor);
        a.tensor.shape == for_a.shape && b.tensor.shape == for_b.shape
    }

    /// The rank that `a` shows, and the layouts that `A` and `B` must then have.
    fn layouts(&self, module: &str, shape: Shape, a: &Tensor) -> (usize, [Layout; 2]) {
        let Shape { stack, rows: outputs, columns: inputs } = shape;
        let a_is_by_input = stack.is_none() && (self.format == AdapterFormat::Mlx || module == GGUF_EMBEDDING);
        let b_is_by_rank = stack.is_none() && self.format == AdapterFormat::Mlx;
        // PEFT puts the factors of all experts in one matrix, and interleaves those of `B`.
        let joined = stack.filter(|_| self.format == AdapterFormat::Peft);
        let axis = a.shape.iter().rev().nth(usize::from(!a_is_by_input)).copied().unwrap_or(1);
        // An empty tensor may declare any size.
        let rank = (axis / joined.unwrap_or(1)).clamp(1, a.bytes.len().max(1));
        let by_rank = |length| Layout { shape: shape.stacked(&[rank, length]), strides: [rank * length, length, 1] };
        let by_length = |length| Layout { shape: shape.stacked(&[length, rank]), strides: [rank * length, 1, rank] };
        let layouts = match joined {
            Some(count) => [
                Layout { shape: vec![count * rank, inputs], ..by_rank(inputs) },
                Layout { shape: vec![outputs, count * rank], strides: [1, count, count * rank] },
            ],
            None => [
                if a_is_by_input { by_length(inputs) } else { by_rank(inputs) },
                if b_is_by_rank { by_rank(outputs) } else { by_length(outputs) },
            ],
        };
        (rank, layouts)
    }

    /// Takes the update of `module`, or one for each projection of a stack. PEFT saves the update of an expert's
    /// `parameter` under the name of its module. Returns `None` if there is none, or after a fault, which is reported.
    pub fn updates(
        &mut self,
        module: &str,
        parameter: Option<&str>,
        shape: Shape,
        findings: &Findings,
    ) -> Option<Vec<Update>> {
        let (a, b) = match (self.take(module, Role::A), self.take(module, Role::B)) {
            (Some(a), Some(b)) => (a, b),
            (None, None) => return None,
            (Some(half), None) | (None, Some(half)) => {
                let message = format!("{} is in the adapter without its other factor.", excerpt(&half.name));
                return mismatch(findings, &half.name, message, "Download or save the adapter again.");
            }
        };
        let (rank, [for_a, for_b]) = self.layouts(module, shape, &a.tensor);
        let [inputs, outputs] =
            [(&a, for_a, shape.columns), (&b, for_b, shape.rows)].map(|(stored, layout, length)| {
                require_shape(stored, &layout.shape, OTHER_BASE, findings)?;
                let ((kind, bytes), [apart, rank_stride, stride]) = (floats(stored, findings)?, layout.strides);
                Some((Factor { kind, bytes, rank, length, start: 0, rank_stride, stride, order: None }, apart))
            });
        let (inputs, outputs) = (inputs?, outputs?);
        let name = match parameter {
            Some(parameter) => format!("{}.{parameter}", a.module.trim_end_matches(".base_layer")),
            None => a.module,
        };
        let scale = self.scaling.of(&name, rank).map_err(|declared| {
            let message = format!("{} has rank {rank}, but the config gives it {declared}.", excerpt(&a.name));
            let hint = "The config and the weights do not belong together. Download or save the adapter again.";
            mismatch::<()>(findings, &a.name, message, hint);
        });
        let scale = scale.ok()?;
        let nth = |(first, apart): &(Factor, usize), index| Factor { start: index * apart, ..first.clone() };
        let update = |index| Update { inputs: nth(&inputs, index), outputs: nth(&outputs, index), scale };
        Some((0..shape.count()).map(update).collect())
    }

    /// Takes the matrix that the adapter has in place of the model's embedding or output matrix, if it has one.
    pub fn table(&mut self, module: &str, rows: usize, columns: usize, findings: &Findings) -> Option<Matrix> {
        let stored = self.take(module, Role::Whole)?;
        let is_resized = matches!(stored.tensor.shape[..], [_, width] if width == columns);
        let resized = format!("The adapter has another vocabulary than the model. {MERGE}");
        require_shape(&stored, &[rows, columns], if is_resized { &resized } else { OTHER_BASE }, findings)?;
        matrix(&stored, findings)
    }

    /// Drops the update of a module that the model has and never runs.
    pub fn skip(&mut self, module: &str) {
        self.take(module, Role::A);
        self.take(module, Role::B);
    }

    /// Drops the tensors of the modules that `is_left_out` picks, and returns their number.
    pub fn leave_out(&mut self, is_left_out: impl Fn(&str) -> bool) -> usize {
        self.left.extract_if(.., |(module, _), _| is_left_out(module)).count()
    }

    /// Refuses each tensor that nothing has taken, since the model would answer differently without it.
    pub fn refuse_leftovers(&self, findings: &Findings) {
        for ((_, role), Stored { name, .. }) in &self.left {
            let name = excerpt(name);
            if matches!(role, Role::A | Role::B) {
                let message = format!("{name} updates a matrix that this model lacks, or that sconce cannot adapt.");
                let hint = format!("Check that this is the adapter's base model. If it is: {MERGE}");
                mismatch::<()>(findings, &name, message, &hint);
            } else {
                let message = format!("{name} is neither a LoRA factor nor a whole embedding or output matrix.");
                findings.add(Diagnostic::new(Code::AdapterUnsupported, name, message, MERGE));
            }
        }
    }
}

fn unwrapped(mut name: &str) -> &str {
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    name
}

fn require_shape(stored: &Stored, expected: &[usize], hint: &str, findings: &Findings) -> Option<()> {
    let Stored { name, tensor, .. } = stored;
    if tensor.shape == expected {
        return Some(());
    }
    mismatch(findings, name, format!("{} is {tensor}, but this model needs {expected:?}.", excerpt(name)), hint)
}

/// The tensor as a matrix whose rows are its last axis. Its shape must have been checked.
fn matrix(Stored { name, tensor, .. }: &Stored, findings: &Findings) -> Option<Matrix> {
    let Some(format) = tensor.kind.format() else {
        report_unsupported_type(findings, &excerpt(name), &tensor.kind);
        return None;
    };
    let (&columns, outer) = tensor.shape.split_last()?;
    let planes = [tensor.bytes.clone(), Bytes::default(), Bytes::default()];
    Some(Matrix::new(format, outer.iter().product(), columns, planes).expect("a tensor has the size of its shape"))
}

/// The tensor's values. Those of a quantized GGUF adapter are dequantized at once.
fn floats(stored: &Stored, findings: &Findings) -> Option<(FloatType, Bytes)> {
    if let Kind::Float(kind) = stored.tensor.kind {
        return Some((kind, stored.tensor.bytes.clone()));
    }
    let copy = Bytes::holding(bytemuck::cast_slice(&matrix(stored, findings)?.to_floats()));
    Some((FloatType::F32, copy.map_err(|error| findings.add(super::no_memory(&error))).ok()?))
}

fn mismatch<T>(findings: &Findings, name: &str, message: String, hint: &str) -> Option<T> {
    findings.add(Diagnostic::new(Code::AdapterMismatch, excerpt(name), message, hint));
    None
}
