//! The transformer decoder that runs every family. A `Spec` steers it, and a [`Backend`] does its arithmetic.

use std::io::{Read, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::attention::Step;
use super::head::{DraftInput, FinishedStep, HeadState};
use super::output::Output;
use super::shared_backend::lock;
use super::state::{LayerState, SequenceState};
use super::weights::{Layer, Mixer, PerLayerEmbedding, PerLayerInput};
use super::{Network, Position, Segment, recurrent};
use crate::backend::sampling::{SampleRequest, Sampled};
use crate::backend::{Backend, Error, Norm, Normed, Part, Pointwise, Result, rotary_angles};
use crate::family::{RopeSpec, Spec};
use crate::weights::Linear;

/// What one step reads.
pub struct StepInput<'a> {
    pub segment: Segment<'a>,
    /// The rows of the segment to read.
    pub rows: Range<usize>,
    /// The RoPE position of each of those rows. They fill the next free cache slots, whatever their positions.
    pub positions: &'a [Position],
    /// How many of the last rows need logits or hidden states.
    pub outputs: usize,
    /// Whether the network's draft head, if it has one, follows the step.
    pub with_head: bool,
}

/// A [`Decoder`] on any back end. [`Sequence`](super::Sequence) documents the methods, and checks their input.
pub trait AnyDecoder: Send {
    /// Returns false if the step was cancelled. The decoder must then be rewound.
    fn step(&mut self, network: &Network, input: &StepInput<'_>, cancelled: &dyn Fn() -> bool) -> Result<bool>;
    fn logits(&self, network: &Network, outputs: Range<usize>) -> Result<Vec<f32>>;
    fn hidden_states(&self, network: &Network, outputs: Range<usize>) -> Result<Vec<f32>>;
    fn sample(&mut self, network: &Network, output: usize, request: &SampleRequest) -> Result<Sampled>;
    /// Returns the number of slots that it could keep, which is at most `length`.
    fn rewind(&mut self, network: &Network, length: usize) -> usize;
    fn rewindable(&self, length: usize) -> usize;
    fn snapshot(&mut self, is_provisional: bool) -> Result<()>;
    fn mark(&mut self) -> Result<()>;
    fn export(&self, out: &mut dyn Write) -> Result<()>;
    fn import(&mut self, network: &Network, length: usize, input: &mut dyn Read) -> Result<()>;
    /// Makes the state of the network's draft head, if it has one. The decoder must be empty.
    fn start_head(&mut self, network: &Network) -> Result<()>;
    fn drop_head(&mut self);
    fn has_head_cache(&self) -> bool;
    /// Whether the draft head stays right for any token that follows the first `length`.
    fn can_resume_at(&self, length: usize) -> bool;
    fn draft(&mut self, network: &Network, input: DraftInput) -> Result<bool>;
    fn sample_draft(&self, request: &SampleRequest) -> Result<Sampled>;
    #[cfg(test)]
    fn draft_logits(&self) -> Result<Vec<f32>>;
}

/// The part of a sequence that lives on a back end.
pub struct Decoder<B: Backend> {
    state: SequenceState<B>,
    head: Option<HeadState<B>>,
    output: Option<Output<B>>,
    backend: Arc<Mutex<B>>,
}

impl<B: Backend> Decoder<B> {
    pub fn new(backend: Arc<Mutex<B>>, network: &Network) -> Result<Self> {
        let state = SequenceState::new(&*lock(&backend), &network.weights.layers, network.context, network.chunk)?;
        Ok(Self { state, head: None, output: None, backend })
    }

    fn head(&self) -> Result<&HeadState<B>> {
        self.head.as_ref().ok_or_else(|| Error::failed("there is no draft head"))
    }
}

impl<B: Backend> AnyDecoder for Decoder<B> {
    fn step(&mut self, network: &Network, input: &StepInput<'_>, cancelled: &dyn Fn() -> bool) -> Result<bool> {
        self.output = None;
        if let Some(head) = &mut self.head {
            head.end_draft();
        }
        let backend = &*lock(&self.backend);
        let Network { spec, weights, prefetcher, .. } = network;
        let StepInput { segment, positions, outputs, with_head, .. } = *input;
        let tokens = &segment.tokens()[input.rows.clone()];
        let embeddings = if let Segment::Embeddings(embeddings) = segment { Some(embeddings) } else { None };
        // The values of the step's last `count` rows.
        let last_rows = |count: usize| (input.rows.end - count) * spec.hidden..input.rows.end * spec.hidden;

        backend.enter(Part::Layer(0));
        let slots = self.state.length()..self.state.length() + tokens.len();
        let mut step = Step::new(backend, spec, slots, positions)?;
        step.is_picture = embeddings.is_some();

        backend.begin_step(tokens.len())?;
        let mut x = match embeddings {
            None => backend.embed(&weights.embedding, tokens, spec.embedding_scale)?,
            Some(embeddings) => backend.upload(&embeddings.rows[last_rows(tokens.len())], spec.hidden)?,
        };
        let pads = embeddings.map(|_| vec![spec.pad_token; tokens.len()]);
        let looked_up = pads.as_deref().unwrap_or(tokens);
        let per_layer = weights.per_layer_embedding.as_ref();
        let mut per_layer = per_layer.map(|it| step.per_layer_embeddings(it, looked_up, &x)).transpose()?;

        let states = self.state.begin_step(backend, tokens.len())?;
        // Once the last layer with state has seen a row, the row matters only if it is an output, or if an MTP head
        // needs its hidden state.
        let head = self.head.as_mut().filter(|_| with_head);
        let rows = if head.as_ref().is_some_and(|head| head.has_cache()) { tokens.len() } else { outputs };
        let last_with_state = weights.layers.iter().rposition(Layer::has_state).filter(|_| rows < tokens.len());
        for (index, layer) in weights.layers.iter().enumerate() {
            // One token is soon done, and stopping inside it would cost a recurrent model its state.
            if tokens.len() > 1 && cancelled() {
                return Ok(false);
            }
            backend.enter(Part::Layer(index));
            step.prefetcher = prefetcher.as_ref().filter(|it| it.serves(index));
            if last_with_state == Some(index) {
                step.update_state_before_outputs(outputs, &x, layer, &mut states[index])?;
                if outputs == 0 {
                    break;
                }
                step.keep_last(outputs, per_layer.iter_mut().chain([&mut x]))?;
            }
            step.layer(&mut x, layer, &mut states[..=index], per_layer.as_ref())?;
            if let Some(more) = embeddings.and_then(|it| it.deepstack.get(index)) {
                backend.add(&mut x, &backend.upload(&more[last_rows(step.slots.len())], spec.hidden)?, 1.0)?;
            }
        }
        self.state.end_step(backend, tokens.len());
        if let Some(head) = head.filter(|_| rows > 0) {
            head.read(backend, network, &self.state, &FinishedStep { tokens, positions, residual: &x, rows })?;
        }
        if (1..rows).contains(&outputs) {
            x = backend.tokens(&x, rows - outputs..rows)?;
        }
        self.output = (outputs > 0).then(|| Output::new(x, outputs));
        Ok(true)
    }

    fn logits(&self, network: &Network, outputs: Range<usize>) -> Result<Vec<f32>> {
        let Some(output) = &self.output else { return Err(Error::failed("there is no output")) };
        output.logits(&*lock(&self.backend), network, outputs)
    }

    fn hidden_states(&self, network: &Network, outputs: Range<usize>) -> Result<Vec<f32>> {
        let Some(output) = &self.output else { return Err(Error::failed("there is no output")) };
        output.hidden_states(&*lock(&self.backend), network, outputs)
    }

    fn sample(&mut self, network: &Network, row: usize, request: &SampleRequest) -> Result<Sampled> {
        let Some(output) = &mut self.output else { return Err(Error::failed("there is no output")) };
        output.sample(&*lock(&self.backend), network, row, request)
    }

    fn rewind(&mut self, network: &Network, length: usize) -> usize {
        let kept = self.state.rewind(&lock(&self.backend), &network.weights.layers, length);
        if let Some(head) = &mut self.head {
            head.rewind(kept);
        }
        kept
    }

    fn rewindable(&self, length: usize) -> usize {
        self.state.rewindable(length)
    }

    fn snapshot(&mut self, is_provisional: bool) -> Result<()> {
        self.state.snapshot(&lock(&self.backend), is_provisional)
    }

    fn mark(&mut self) -> Result<()> {
        self.state.mark(&lock(&self.backend))
    }

    fn export(&self, out: &mut dyn Write) -> Result<()> {
        let backend = &*lock(&self.backend);
        self.state.export(backend, out)?;
        self.head.as_ref().map_or(Ok(()), |head| head.export(backend, self.state.length(), out))
    }

    fn import(&mut self, network: &Network, length: usize, input: &mut dyn Read) -> Result<()> {
        let backend = &*lock(&self.backend);
        self.state.import(backend, length, input)?;
        self.head.as_mut().map_or(Ok(()), |head| head.import(backend, network.spec.hidden, length, input))
    }

    fn start_head(&mut self, network: &Network) -> Result<()> {
        if let Some(head) = &network.weights.draft_head {
            self.head = Some(HeadState::new(&*lock(&self.backend), head, network.context)?);
        }
        Ok(())
    }

    fn drop_head(&mut self) {
        let _backend = lock(&self.backend);
        self.head = None;
    }

    fn has_head_cache(&self) -> bool {
        self.head.as_ref().is_some_and(HeadState::has_cache)
    }

    fn can_resume_at(&self, length: usize) -> bool {
        self.head.as_ref().is_none_or(|head| head.can_resume_at(length))
    }

    fn draft(&mut self, network: &Network, input: DraftInput) -> Result<bool> {
        let Some(head) = &mut self.head else { return Ok(false) };
        head.draft(&lock(&self.backend), network, &mut self.state, input)
    }

    fn sample_draft(&self, request: &SampleRequest) -> Result<Sampled> {
        self.head()?.sample(&lock(&self.backend), request)
    }

    #[cfg(test)]
    fn draft_logits(&self) -> Result<Vec<f32>> {
        lock(&self.backend).download(self.head()?.logits()?)
    }
}

/// A row of RoPE's cosines and sines for each position. A GPU computes those of consecutive positions itself.
fn rope_angles<B: Backend>(backend: &B, rope: &RopeSpec, positions: &[Position]) -> Result<B::Rows> {
    let consecutive = positions[0][0]..positions[0][0] + positions.len();
    if positions.iter().copied().eq(consecutive.clone().map(|it| [it; 3])) {
        return backend.angles(&rope.frequencies, rope.magnitude, consecutive);
    }
    let pairs = rope.frequencies.len();
    let mut angles = Vec::with_capacity(positions.len() * 2 * pairs);
    for position in positions {
        let by_axis = rotary_angles(&rope.frequencies, rope.magnitude, position.iter().copied());
        angles.extend((0..2 * pairs).map(|index| by_axis[rope.axis(index % pairs) * 2 * pairs + index]));
    }
    backend.upload(&angles, 2 * pairs)
}

impl<'a, B: Backend> Step<'a, B> {
    pub fn new(backend: &'a B, spec: &'a Spec, slots: Range<usize>, positions: &[Position]) -> Result<Self> {
        let angles = spec.ropes.iter().map(|rope| rope_angles(backend, rope, positions)).collect::<Result<_>>()?;
        let temperature = spec.attention_temperature.filter(|it| positions.iter().any(|&[time, ..]| time >= it.period));
        let scales = temperature.map(|it| positions.iter().map(|&[time, ..]| it.query_scale(time)).collect::<Vec<_>>());
        let query_scales = scales.map(|scales| backend.upload(&scales, 1)).transpose()?;
        Ok(Self { backend, spec, slots, angles, query_scales, is_picture: false, selection: None, prefetcher: None })
    }

    /// Runs one layer on the residual `x`. The last of `states` is this layer's, if it has any.
    pub fn layer(
        &mut self,
        x: &mut B::Rows,
        layer: &Layer,
        states: &mut [LayerState<B>],
        per_layer: Option<&B::Rows>,
    ) -> Result<()> {
        let backend = self.backend;
        let index = states.len() - 1;
        let [mixer_post_norm, mlp_post_norm] = layer.post_norms.each_ref().map(Option::as_ref);
        self.prefetch_likely_experts(x, layer)?;

        let normed = Normed::new(&*x, &layer.mixer_norm);
        let mixed = match (&layer.mixer, &mut states[index]) {
            (Mixer::Attention(attention), _) => Some((self.attend(&normed, attention, states)?, &attention.output)),
            (Mixer::Recurrent(it), LayerState::Recurrent(state)) => {
                Some((recurrent::mix(backend, &normed, self.slots.len(), it, state)?, &it.output))
            }
            (Mixer::Recurrent(_), _) => unreachable!("each state was made for its layer"),
            (Mixer::None, _) => None,
        };
        if let Some((mixed, output)) = mixed {
            self.add_projection(x, &mixed, output, mixer_post_norm)?;
        }
        self.add_feed_forward(x, layer, mlp_post_norm)?;

        if let Some((weights, per_layer)) = layer.per_layer_input.as_ref().zip(per_layer) {
            self.add_per_layer_input(x, weights, per_layer, index)?;
        }
        if let Some(scale) = &layer.scale {
            backend.map(x, Pointwise::Scale(scale.values()[0]))?;
        }
        Ok(())
    }

    /// Updates the layer's state with the rows of `x` before the last `outputs`, so that only those need to run on.
    fn update_state_before_outputs(
        &self,
        outputs: usize,
        x: &B::Rows,
        layer: &Layer,
        state: &mut LayerState<B>,
    ) -> Result<()> {
        let norm = &layer.mixer_norm;
        match (&layer.mixer, state) {
            // The outputs' keys and values are stored again later, which does no harm.
            (Mixer::Attention(attention), LayerState::KvCache(cache)) => {
                self.fill_cache(&Normed::new(x, norm), attention, cache)
            }
            (Mixer::Recurrent(it), LayerState::Recurrent(state)) => {
                let tokens = self.slots.len() - outputs;
                let earlier = self.backend.tokens(x, 0..tokens)?;
                recurrent::mix(self.backend, &Normed::new(&earlier, norm), tokens, it, state).map(drop)
            }
            _ => unreachable!("each state was made for its layer"),
        }
    }

    /// Narrows the step, and each of `activations` with it, to its last `count` rows.
    fn keep_last<'r>(&mut self, count: usize, activations: impl Iterator<Item = &'r mut B::Rows>) -> Result<()> {
        let kept = self.slots.len() - count..self.slots.len();
        self.slots.start += kept.start;
        if let Some(selection) = &mut self.selection {
            selection.skip(kept.start);
        }
        for rows in self.angles.iter_mut().chain(&mut self.query_scales) {
            *rows = self.backend.tokens(rows, kept.clone())?;
        }
        for rows in activations {
            *rows = self.backend.tokens(rows, kept.clone())?;
        }
        Ok(())
    }

    /// `x += scale · post_norm(linear(y))`
    fn add_projection(&self, x: &mut B::Rows, y: &B::Rows, linear: &Linear, post_norm: Option<&Norm>) -> Result<()> {
        let scale = self.spec.residual_scale;
        let Some(norm) = post_norm else { return self.backend.project_add(x, y, linear, scale) };
        let [branch] = self.backend.project(y, [linear])?;
        self.backend.norm_add(x, &branch, norm, scale)
    }

    /// Each token's embeddings for all layers: a row of the table plus a projection of the token's main embedding.
    /// Both have unit variance; scaling each by 1/√2 keeps it for the sum.
    fn per_layer_embeddings(&self, weights: &PerLayerEmbedding, tokens: &[u32], x: &B::Rows) -> Result<B::Rows> {
        let backend = self.backend;
        let width = weights.norm.weights.values().len() as f32;
        let [mut projected] = backend.project(x, [&weights.projection])?;
        backend.map(&mut projected, Pointwise::Scale((self.spec.hidden as f32).powf(-0.5)))?;
        let mut sum = backend.embed(&weights.table, tokens, (width / 2.0).sqrt())?;
        backend.norm_add(&mut sum, &projected, &weights.norm, std::f32::consts::FRAC_1_SQRT_2)?;
        Ok(sum)
    }

    fn add_per_layer_input(
        &self,
        x: &mut B::Rows,
        weights: &PerLayerInput,
        per_layer: &B::Rows,
        layer: usize,
    ) -> Result<()> {
        let backend = self.backend;
        let width = weights.gate.outputs();
        let [gate] = backend.project(x, [&weights.gate])?;
        let embedding = backend.columns(per_layer, 1, layer * width..(layer + 1) * width)?;
        let gated = backend.gate(gate, &embedding, self.spec.gating)?;
        self.add_projection(x, &gated, &weights.projection, Some(&weights.norm))
    }
}
