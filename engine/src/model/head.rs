//! Runs a [`DraftHead`] beside one sequence.
//!
//! A head reads a token together with the hidden state before it, and predicts the token after it. An MTP head caches
//! such a pair in the slot of its hidden state, so its cache is one slot behind the model's, and its last slot depends
//! on a token that a rewind removes. An assistant has no cache, and attends to the model's.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::ops::Range;

use super::attention::Step;
use super::state::{KvCache, LayerState, SequenceState};
use super::weights::{DraftHead, DraftHeadKind};
use super::{Network, Position, WIDEST_DRAFT_STEP};
use crate::backend::sampling::{SampleRequest, Sampled, count_not_finite};
use crate::backend::{Backend, Error, Normed, Part, Result};

/// A step that the model has just finished.
pub struct FinishedStep<'a, B: Backend> {
    pub tokens: &'a [u32],
    pub positions: &'a [Position],
    /// The residual after the last layer, for the step's last `rows`. A head with a cache needs all of them.
    pub residual: &'a B::Rows,
    pub rows: usize,
}

/// One token of a draft.
#[derive(Clone, Copy)]
pub struct DraftInput {
    pub token: u32,
    /// How many tokens of the draft the head has read before this one.
    pub depth: usize,
    /// The RoPE position of the draft's first token.
    pub position: usize,
}

pub struct HeadState<B: Backend> {
    /// The state of an MTP head's one layer. An assistant has none.
    own: Option<LayerState<B>>,
    /// The model's last hidden state at the lengths that a sequence is most often rewound to: the latest ones, and
    /// those of its snapshots. They are on the host, because rows that stayed in a GPU's pool would give each step other
    /// buffers, and a CUDA graph repeats only with the same ones.
    hidden: BTreeMap<usize, Vec<f32>>,
    draft: Option<DraftOutput<B>>,
}

struct DraftOutput<B: Backend> {
    /// What stands in for the model's hidden state at the next token of the draft.
    hidden: B::Rows,
    logits: B::Rows,
}

impl<B: Backend> HeadState<B> {
    pub fn new(backend: &B, head: &DraftHead, context: usize) -> Result<Self> {
        backend.enter(Part::Output);
        let cached = head.layers[0].attention().filter(|_| head.has_cache());
        // A head has no snapshots, so its cache keeps every slot, as for a step that takes the whole context.
        let own = cached.map(|attention| KvCache::new(backend, attention, context, context)).transpose()?;
        Ok(Self { own: own.map(LayerState::KvCache), hidden: BTreeMap::new(), draft: None })
    }

    pub fn has_cache(&self) -> bool {
        self.own.is_some()
    }

    /// Whether any token may follow the first `length`. Otherwise the cache is right only for the token that followed
    /// them before.
    pub fn can_resume_at(&self, length: usize) -> bool {
        !self.has_cache() || length == 0 || self.hidden.contains_key(&length)
    }

    pub fn rewind(&mut self, length: usize) {
        self.hidden.retain(|&at, _| at <= length);
        self.end_draft();
    }

    /// Frees the rows of the last draft.
    pub fn end_draft(&mut self) {
        self.draft = None;
    }

    /// Takes in the step that has brought the `model` to its present length.
    pub fn read(
        &mut self,
        backend: &B,
        network: &Network,
        model: &SequenceState<B>,
        step: &FinishedStep<B>,
    ) -> Result<()> {
        let FinishedStep { tokens, positions, residual, rows } = *step;
        let (start, end) = (model.length() - tokens.len(), model.length());
        backend.enter(Part::Output);
        let hidden = backend.norm(residual, &network.weights.final_norm)?;
        let (width, kept) = (network.spec.hidden, rows.min(WIDEST_DRAFT_STEP + 1));
        let latest = backend.download(&backend.tokens(&hidden, rows - kept..rows)?)?;

        if let Some(LayerState::KvCache(cache)) = &mut self.own {
            if let Some(before) = self.hidden.get(&start) {
                let before = backend.upload(before, width)?;
                fill_cache(backend, network, cache, start - 1..start, &tokens[..1], &positions[..1], &before)?;
            }
            if rows > 1 {
                let before = backend.tokens(&hidden, 0..rows - 1)?;
                fill_cache(backend, network, cache, start..end - 1, &tokens[1..], &positions[1..], &before)?;
            }
        }

        self.hidden.retain(|&at, _| at + WIDEST_DRAFT_STEP >= end || model.has_snapshot_at(at));
        for (at, row) in (end - kept + 1..).zip(latest.chunks(width)) {
            self.hidden.insert(at, row.to_vec());
        }
        Ok(())
    }

    /// Computes the logits of the token after `input`. Returns false if the head lacks the hidden state to start from.
    pub fn draft(
        &mut self,
        backend: &B,
        network: &Network,
        model: &mut SequenceState<B>,
        input: DraftInput,
    ) -> Result<bool> {
        let DraftInput { token, depth, position } = input;
        let (head, length) = (head_of(network), model.length());
        backend.enter(Part::Output);
        backend.begin_step(1)?;
        let mut hidden = self.draft.take().map(|earlier| earlier.hidden);
        if depth == 0 {
            hidden = self.hidden.get(&length).map(|row| backend.upload(row, row.len())).transpose()?;
        }
        let Some(hidden) = hidden else { return Ok(false) };
        // An assistant stays in one place: it sees the slots up to the model's last, from the position after that.
        let (states, ahead) = match &mut self.own {
            Some(own) => (std::slice::from_mut(own), depth),
            None => (model.layers_to_read(backend)?, 0),
        };
        let slot = length - 1 + ahead;
        let mut step = Step::new(backend, &head.spec, slot..slot + 1, &[[position + ahead; 3]])?;
        let mut x = project_input(backend, network, &[token], &hidden)?;
        for layer in &head.layers {
            step.layer(&mut x, layer, states, None)?;
        }

        let normed = backend.norm(&x, &head.norm)?;
        self.draft = Some(match &head.kind {
            DraftHeadKind::Mtp { .. } => {
                let [logits] = backend.project(&normed, [&network.weights.head])?;
                DraftOutput { hidden: normed, logits }
            }
            DraftHeadKind::Assistant { output, feedback } => {
                let [logits] = backend.project(&normed, [output])?;
                let [hidden] = backend.project(&normed, [feedback])?;
                DraftOutput { hidden, logits }
            }
        });
        Ok(true)
    }

    pub fn logits(&self) -> Result<&B::Rows> {
        self.draft.as_ref().map(|draft| &draft.logits).ok_or_else(|| Error::failed("there is no draft"))
    }

    pub fn sample(&self, backend: &B, request: &SampleRequest) -> Result<Sampled> {
        if let Some(sampled) = backend.sample(self.logits()?, 0, request)? {
            return Ok(sampled);
        }
        let logits = backend.download(self.logits()?)?;
        Ok(match count_not_finite(&logits) {
            0 => Sampled::Token(request.sample(&logits)),
            bad => Sampled::NotFinite(bad),
        })
    }

    /// Writes the number of hidden states, each after its length (both as `u64`), and then the cache. An assistant
    /// writes nothing, since a reply always reads its prompt's last token again.
    pub fn export(&self, backend: &B, length: usize, out: &mut dyn Write) -> Result<()> {
        let Some(LayerState::KvCache(cache)) = &self.own else { return Ok(()) };
        out.write_all(&(self.hidden.len() as u64).to_le_bytes())?;
        for (&at, hidden) in &self.hidden {
            out.write_all(&(at as u64).to_le_bytes())?;
            out.write_all(bytemuck::cast_slice(hidden))?;
        }
        for cache in std::iter::once(&cache.attention).chain(&cache.indexer).filter(|_| length > 1) {
            backend.export(cache, 0..length - 1, out)?;
        }
        Ok(())
    }

    /// Reads what [`Self::export`] wrote. After an error the state must be rewound to zero.
    pub fn import(&mut self, backend: &B, width: usize, length: usize, input: &mut dyn Read) -> Result<()> {
        self.rewind(0);
        let Some(LayerState::KvCache(cache)) = &mut self.own else { return Ok(()) };
        for _ in 0..read_number(input, 0..length + 1)? {
            let (at, mut values) = (read_number(input, 1..length + 1)?, vec![0.0; width]);
            input.read_exact(bytemuck::cast_slice_mut(&mut values))?;
            self.hidden.insert(at, values);
        }
        for cache in std::iter::once(&mut cache.attention).chain(&mut cache.indexer).filter(|_| length > 1) {
            backend.import(cache, 0..length - 1, input)?;
        }
        Ok(())
    }
}

fn read_number(input: &mut dyn Read, allowed: Range<usize>) -> io::Result<usize> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes)?;
    let number = usize::try_from(u64::from_le_bytes(bytes)).ok().filter(|it| allowed.contains(it));
    number.ok_or_else(|| io::Error::other("it is damaged"))
}

fn head_of(network: &Network) -> &DraftHead {
    network.weights.draft_head.as_ref().expect("the state was made for this network's head")
}

/// The input of the head's first layer: a projection of each token's embedding and the `hidden` state before it.
fn project_input<B: Backend>(backend: &B, network: &Network, tokens: &[u32], hidden: &B::Rows) -> Result<B::Rows> {
    let head = head_of(network);
    let embedded = backend.embed(&network.weights.embedding, tokens, network.spec.embedding_scale)?;
    let joined = match &head.kind {
        DraftHeadKind::Mtp { embedding_norm, hidden_norm } => {
            backend.join(&backend.norm(&embedded, embedding_norm)?, &backend.norm(hidden, hidden_norm)?, 1)?
        }
        DraftHeadKind::Assistant { .. } => backend.join(&embedded, hidden, 1)?,
    };
    let [x] = backend.project(&joined, [&head.input])?;
    Ok(x)
}

/// Stores an MTP head's keys and values for tokens that the model has read. The rest of its layer need not run for them.
fn fill_cache<B: Backend>(
    backend: &B,
    network: &Network,
    cache: &mut KvCache<B>,
    slots: Range<usize>,
    tokens: &[u32],
    positions: &[Position],
    hidden: &B::Rows,
) -> Result<()> {
    let head = head_of(network);
    let layer = &head.layers[0];
    let attention = layer.attention().expect("a layer with a KV cache has attention");
    let x = project_input(backend, network, tokens, hidden)?;
    Step::new(backend, &head.spec, slots, positions)?.fill_cache(&Normed::new(&x, &layer.mixer_norm), attention, cache)
}
