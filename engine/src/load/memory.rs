//! Estimates a model's memory from the same spec and weights that will run.

use sconce_protocol::{Code, Diagnostic, HintPhrase, Kernels, Memory, format_bytes};

use super::context::{Fit, with_room_to_spare};
use super::draft::DraftPlan;
use crate::backend::{Boundary, Cpu, Mlp, Reference};
use crate::family::Spec;
use crate::model::weights::{ExpertBytes, Layer, Mixer, Weights, stored_bytes};
use crate::model::{WIDEST_DRAFT_STEP, state};
use crate::weights::{Format, Linear, Matrix};

/// The memory of the program itself, with a large tokenizer.
const BASE_BYTES: u64 = 20 << 20;

/// Adds a draft model's memory to its target's. None of it can stay on disk.
pub fn add(memory: &mut Memory, draft: Memory) {
    memory.weights_bytes += draft.weights_bytes;
    memory.cache_bytes = memory.cache_bytes.saturating_add(draft.cache_bytes);
    memory.working_bytes += draft.working_bytes;
}

fn repacked<'a>(linears: impl Iterator<Item = &'a Linear>) -> u64 {
    linears.map(|linear| linear.matrix.repacked_bytes()).sum()
}

fn repacked_experts(layers: &[Layer]) -> u64 {
    repacked(layers.iter().flat_map(|layer| &layer.experts).flat_map(|(it, _)| &it.mlps).flat_map(Mlp::linears))
}

/// Estimates how much of the host's memory a model needs.
#[derive(Clone, Copy)]
pub struct MemoryEstimate<'a> {
    pub spec: &'a Spec,
    pub weights: &'a Weights,
    pub stored_bytes: u64,
    /// The part of `stored_bytes` that is an adapter's updates. The host keeps them even if a GPU has a copy.
    pub update_bytes: u64,
    pub kernels: Kernels,
    pub chunk: usize,
    /// The part of the model that a GPU holds in memory of its own.
    pub gpu_share: Option<Boundary>,
    /// The draft model, which runs only beside a model that is all on one device.
    pub draft: Option<&'a DraftPlan>,
}

impl MemoryEstimate<'_> {
    pub fn at(&self, context: usize) -> Memory {
        let on_cpu = &self.weights.layers[self.gpu_share.map_or(0, |it| it.layers)..];
        let experts = ExpertBytes::of(self.with_work_for_the_cpu());
        let repacked_experts = repacked_experts(self.with_work_for_the_cpu());
        let mut memory = Memory::default();
        memory.weights_bytes = match self.gpu_share {
            // Most of an embedding table never leaves the disk.
            None => {
                self.stored_bytes.saturating_sub(self.weights.lookup_bytes() - self.repacked_tables())
                    + self.weights.draft_head.as_ref().map_or(0, |head| head.stored_bytes)
            }
            Some(boundary) => {
                let head = (!boundary.output).then_some(&self.weights.head);
                let always_read = || on_cpu.iter().flat_map(Layer::always_read).chain(head);
                // The host keeps what it has repacked for the GPU.
                let for_the_gpu = self.repacked_bytes() - repacked(always_read()) - repacked_experts;
                stored_bytes(always_read()) + experts.all + for_the_gpu + self.update_bytes
            }
        };
        memory.cache_bytes = self.cache_bytes(context);
        memory.working_bytes =
            BASE_BYTES + self.activation_bytes(self.with_work_for_the_cpu(), self.chunk.min(context));
        memory.expert_bytes = experts.all;
        // The experts of the running layer must be in memory, and so must all that is repacked.
        memory.streamable_bytes =
            experts.all.saturating_sub(experts.layer + repacked_experts).min(memory.weights_bytes);
        if let Some(draft) = self.draft.filter(|_| self.gpu_share.is_none()) {
            add(&mut memory, draft.plan.estimate().beside_another(draft.context_beside(context)));
        }
        memory
    }

    /// The part of the weights that is in the process's own memory: what is repacked, and an adapter's updates. Unlike
    /// mapped files, it no longer counts as free once it is loaded.
    pub fn copied_bytes(&self) -> u64 {
        self.repacked_bytes() + self.update_bytes
    }

    fn repacked_bytes(&self) -> u64 {
        let Weights { layers, head, .. } = self.weights;
        let always_read = repacked(layers.iter().flat_map(Layer::always_read).chain([head]));
        always_read + repacked_experts(layers) + self.repacked_tables()
    }

    fn repacked_tables(&self) -> u64 {
        self.weights.lookup_tables().map(Matrix::repacked_bytes).sum()
    }

    /// The memory that this model adds to a program that already runs another.
    pub fn beside_another(&self, context: usize) -> Memory {
        let mut memory = self.at(context);
        memory.working_bytes -= BASE_BYTES;
        memory
    }

    fn cache_bytes(&self, context: usize) -> u64 {
        let is_reference = self.kernels == Kernels::Reference;
        let cache = if is_reference { state::bytes::<Reference> } else { state::bytes::<Cpu> };
        // If no slot is given back, sliding-window layers take as much as for one step of the whole context.
        let step = if is_reference || !Cpu::RELEASES_PAGES { context } else { self.chunk };
        let (on_gpu, on_cpu) = self.weights.layers.split_at(self.gpu_share.map_or(0, |it| it.layers));
        // A draft head runs only beside a model that is all on one device.
        let head = if self.gpu_share.is_none() { cache(self.weights.draft_layers(), context, context) } else { 0 };
        let for_the_gpu = [state::snapshot_bytes(on_gpu), state::spilled_bytes(on_gpu, context, self.chunk)];
        for_the_gpu.into_iter().chain([head]).fold(cache(on_cpu, context, step), u64::saturating_add)
    }

    /// The memory that a sequence takes only as it reads so many `tokens`: their cache, and the activations of the
    /// widest step.
    pub fn grown_bytes(&self, tokens: usize) -> u64 {
        let activations = self.activation_bytes(self.with_work_for_the_cpu(), self.chunk.min(tokens));
        self.cache_bytes(tokens).saturating_add(activations)
    }

    /// How well the model fits in `free` bytes. If `free` is not known, everything fits.
    pub fn fit(&self, context: usize, free: Option<u64>) -> Fit {
        let (memory, free) = (self.at(context), free.unwrap_or(u64::MAX));
        if memory.total_bytes() <= with_room_to_spare(free) {
            Fit::Roomy
        } else if memory.total_bytes() <= free {
            Fit::Tight
        } else if memory.least_bytes() <= free {
            Fit::Spilled
        } else {
            Fit::TooBig
        }
    }

    /// The layers of which the CPU runs at least the routed experts, if there are any.
    fn with_work_for_the_cpu(&self) -> &[Layer] {
        &self.weights.layers[self.gpu_share.map_or(0, |it| it.expert_layers)..]
    }

    /// The memory for the activations of a step of so many `tokens` through `layers`, and for the logits.
    pub fn activation_bytes(&self, layers: &[Layer], tokens: usize) -> u64 {
        let widest = layers.iter().map(|layer| self.floats_for_a_token(layer)).max().unwrap_or(0);
        4 * (tokens * widest + 2 * WIDEST_DRAFT_STEP * self.spec.vocabulary) as u64
    }

    /// How many of one token's activations are alive at once in a layer.
    fn floats_for_a_token(&self, layer: &Layer) -> usize {
        let hidden = self.spec.hidden;
        let mixer = 3 * match &layer.mixer {
            Mixer::Attention(attention) => attention.spec.heads * attention.cache.key_width,
            Mixer::Recurrent(recurrent) => recurrent.inputs().iter().map(|it| it.outputs()).max().unwrap_or(0),
            Mixer::None => 0,
        };
        let per_layer = 3 * self.spec.layers.len() * self.spec.per_layer_width.unwrap_or(0);
        // An MLP holds its gate, its up projection, and the quantized input of its down projection.
        let dense = layer.mlp.as_ref().map_or(0, |mlp| 5 * mlp.down.inputs() / 2);
        let experts =
            layer.experts.as_ref().map_or(0, |(it, _)| it.routing.chosen * (5 * it.mlps[0].down.inputs() / 2 + hidden));
        4 * hidden + mixer + per_layer + dense + experts
    }

    /// The warning for a model that runs with experts on disk, or the error for one that cannot run.
    pub fn shortage(&self, context: usize, free: u64) -> Option<Diagnostic> {
        let memory = self.at(context);
        if memory.total_bytes() <= free {
            return None;
        }
        let need = format!(
            "{} needs {} (weights {}, cache {} for {context} tokens, working memory {}), and {} is free.",
            if self.gpu_share.is_some() { "In the host's memory, what the GPU does not hold" } else { "The model" },
            format_bytes(memory.total_bytes()),
            format_bytes(memory.weights_bytes),
            format_bytes(memory.cache_bytes),
            format_bytes(memory.working_bytes),
            format_bytes(free),
        );
        let shorter = |needed: fn(&Memory) -> u64, outcome: &str| {
            let fits = (8..=context.ilog2()).rev().map(|power| 1 << power).find(|&it| needed(&self.at(it)) <= free)?;
            Some(format!("A context of {fits} tokens would {outcome}: use {}.", HintPhrase::ContextOf(fits)))
        };
        let hint = shorter(Memory::total_bytes, "fit");
        let on_gpu = self.gpu_share.map_or(0, |_| {
            Self { gpu_share: None, ..*self }.at(context).weights_bytes.saturating_sub(memory.weights_bytes)
        });
        let mut smaller_model = format!(
            "Free some memory, or choose a model or a quantization whose weights are under {}.",
            format_bytes(on_gpu + free.saturating_sub(memory.cache_bytes + memory.working_bytes).max(free / 2)),
        );
        if self.weights.are_floats() {
            smaller_model += &format!(" This one's weights are floats, so you can also {}.", HintPhrase::Quantize);
        }
        if memory.least_bytes() <= free {
            let message = format!("{need} {}", self.disk_forecast(memory.total_bytes() - free));
            return Some(Diagnostic::new(Code::ExpertsOnDisk, "memory", message, hint.unwrap_or(smaller_model)));
        }
        let message = match memory.streamable_bytes {
            0 if repacked_experts(self.with_work_for_the_cpu()) > 0 => {
                format!("{need} Its experts cannot stay on disk, because their format is repacked at load.")
            }
            0 => need,
            _ => format!("{need} Even with its experts left on disk it needs {}.", format_bytes(memory.least_bytes())),
        };
        let hint = hint.or_else(|| shorter(Memory::least_bytes, "run, with experts read from disk"));
        Some(Diagnostic::new(Code::MemoryShort, "memory", message, hint.unwrap_or(smaller_model)))
    }

    /// Forecasts the reading from disk, assuming that all experts are chosen equally often. Real models have
    /// favourites, which stay in memory.
    fn disk_forecast(&self, missing: u64) -> String {
        let experts = ExpertBytes::of(self.with_work_for_the_cpu());
        let for_a_token = experts.chosen as f64 * missing as f64 / experts.all as f64;
        format!(
            "So {} of its {} of experts stay on disk, and are read as they are chosen. Expect about {} of reading \
             for each token, which allows {:.1} tokens a second for each GB/s of the disk, and up to {} for each {} \
             tokens of a prompt.",
            format_bytes(missing),
            format_bytes(experts.all),
            format_bytes(for_a_token as u64),
            1e9 / for_a_token,
            format_bytes(experts.all),
            self.chunk,
        )
    }
}

impl Weights {
    /// Whether no matrix is quantized.
    pub fn are_floats(&self) -> bool {
        let experts = self.layers.iter().flat_map(|layer| &layer.experts).flat_map(|(it, _)| &it.mlps);
        let linears = self.layers.iter().flat_map(Layer::always_read).chain(experts.flat_map(Mlp::linears));
        let mut matrices = linears.chain([&self.head]).map(|linear| &linear.matrix).chain(self.lookup_tables());
        matrices.all(|matrix| matches!(matrix.format(), Format::Float(_)))
    }
}
