//! One conversation on a network: what its KV cache holds, and the steps that extend it.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sconce_protocol::{Code, Diagnostic, HintPhrase};

use super::decoder::{AnyDecoder, StepInput};
use super::head::DraftInput;
use super::{CacheGrowth, Contents, Embeddings, Grid, Network, Segment, device_errors};
use crate::backend;
use crate::backend::sampling::{SampleRequest, Sampled};
use crate::job::{Abort, invalid};

/// How long steps may go on before the model's files are checked again. On a network disk a check is a round trip.
const FILE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// One conversation's KV cache, recurrent state and snapshots, and the outputs of its last step.
pub struct Sequence {
    decoder: Box<dyn AnyDecoder>,
    network: Arc<Network>,
    contents: Contents,
    growth: Option<CacheGrowth>,
    files_checked_at: Instant,
    /// Whether the network's draft head, if it has one, follows the steps.
    with_head: bool,
    /// Why the draft head was dropped, until a draft is asked for.
    head_fault: Option<Diagnostic>,
}

impl Sequence {
    /// An empty sequence. It fails if the system refuses the memory for the KV cache.
    pub fn new(network: Arc<Network>) -> Result<Self, Diagnostic> {
        let refused = |error: backend::Error| device_errors::cache_refused(network.context, &error);
        let mut decoder = network.backend.new_decoder(&network).map_err(refused)?;
        let head_fault = decoder.start_head(&network).map_err(refused).err();
        Ok(Self {
            decoder,
            head_fault,
            contents: Contents::default(),
            growth: network.growth.clone(),
            files_checked_at: Instant::now(),
            with_head: true,
            network,
        })
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.network
    }

    /// The segments that the KV cache holds.
    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// The token in each filled slot of the KV cache. A row of embeddings has its placeholder.
    pub fn tokens(&self) -> &[u32] {
        self.contents.tokens()
    }

    /// Keeps at most the first `length` slots. [`Self::tokens`] then tells how many could be kept.
    pub fn rewind(&mut self, length: usize) {
        self.truncate(self.resumable(length));
    }

    /// How many slots [`Self::rewind`] would keep.
    pub fn rewindable(&self, length: usize) -> usize {
        self.decoder.rewindable(self.contents.whole_segments(self.network.whole_blocks(self.resumable(length))))
    }

    fn resumable(&self, length: usize) -> usize {
        // An MTP head needs the hidden state of the last token that stays. If that is gone, the token is read again.
        let resumable = !self.with_head || length > self.tokens().len() || self.decoder.can_resume_at(length);
        if resumable { length } else { length - 1 }
    }

    fn truncate(&mut self, length: usize) {
        let whole = self.contents.whole_segments(self.network.whole_blocks(length));
        self.contents.truncate(self.decoder.rewind(&self.network, whole));
    }

    /// Makes sure that the sequence can be rewound to its present length. The oldest snapshot may be dropped.
    pub fn snapshot(&mut self) -> Result<(), Abort> {
        self.take_snapshot(false)
    }

    /// Takes a snapshot that the next one replaces, so that the two together cost only one older snapshot.
    pub fn provisional_snapshot(&mut self) -> Result<(), Abort> {
        self.take_snapshot(true)
    }

    fn take_snapshot(&mut self, is_provisional: bool) -> Result<(), Abort> {
        if !self.network.needs_snapshots() {
            return Ok(());
        }
        self.decoder.snapshot(is_provisional).map_err(|error| self.failure(&error))
    }

    /// Makes sure that the next rewind can go back to any token from here on, with no second pass through the weights.
    /// The mark lapses once more than [`WIDEST_DRAFT_STEP`](super::WIDEST_DRAFT_STEP) tokens follow it. It
    /// still undoes a wider first step that does not finish.
    pub fn mark(&mut self) -> Result<(), Abort> {
        self.decoder.mark().map_err(|error| self.failure(&error))
    }

    /// Runs `segment` through the network in one step. Its last `outputs` rows then have logits and hidden states.
    ///
    /// Under block diffusion both counts are whole blocks. A step that does not finish is rewound.
    pub fn step(&mut self, segment: Segment<'_>, outputs: usize, cancelled: &dyn Fn() -> bool) -> Result<(), Abort> {
        let (held, tokens) = (self.tokens().len(), segment.tokens());
        self.check_tokens(held, tokens)?;
        self.check_embeddings(segment)?;
        if self.files_checked_at.elapsed() > FILE_CHECK_INTERVAL {
            self.check_files()?;
        }
        self.make_room(held + tokens.len())?;
        if tokens.is_empty() {
            return Ok(());
        }
        let stop = match self.run(segment, outputs, cancelled) {
            Ok(true) => {
                self.contents.push(segment);
                return Ok(());
            }
            Ok(false) => Abort::Cancelled,
            Err(error) => self.failure(&error),
        };
        self.truncate(held);
        Err(stop)
    }

    /// Returns false if it was cancelled. A large picture goes through the decoder in chunks, which bounds the memory,
    /// unless its rows have to see each other.
    fn run(&mut self, segment: Segment<'_>, outputs: usize, cancelled: &dyn Fn() -> bool) -> backend::Result<bool> {
        let (network, positions) = (&self.network, self.contents.positions_of(segment));
        let is_divisible = matches!(segment, Segment::Embeddings(_)) && !network.spec.has_two_way_pictures();
        let mut start = 0;
        while start < positions.len() {
            let is_last = !is_divisible || start + network.chunk + outputs.max(1) > positions.len();
            let rows = start..if is_last { positions.len() } else { start + network.chunk };
            start = rows.end;
            let outputs = if is_last { outputs } else { 0 };
            let input =
                StepInput { segment, positions: &positions[rows.clone()], rows, outputs, with_head: self.with_head };
            if !self.decoder.step(network, &input, cancelled)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs a step in which every token is an output.
    #[cfg(test)]
    pub fn feed(&mut self, tokens: &[u32], cancelled: &dyn Fn() -> bool) -> Result<(), Abort> {
        self.step(Segment::Tokens(tokens), tokens.len(), cancelled)
    }

    /// The logits of some of the last step's outputs, one row after another.
    pub fn logits(&self, outputs: Range<usize>) -> Result<Vec<f32>, Abort> {
        self.decoder.logits(&self.network, outputs).map_err(|error| self.failure(&error))
    }

    /// The hidden states of some of the last step's outputs, after the final norm, one row after another.
    #[cfg_attr(not(test), expect(dead_code, reason = "no request reads hidden states"))]
    pub fn hidden_states(&self, outputs: Range<usize>) -> Result<Vec<f32>, Abort> {
        self.decoder.hidden_states(&self.network, outputs).map_err(|error| self.failure(&error))
    }

    /// Samples a token from the logits of one of the last step's outputs. The result may instead report logits that
    /// are not finite, even if they belong to another output.
    pub fn sample(&mut self, output: usize, request: &SampleRequest) -> Result<Sampled, Abort> {
        self.decoder.sample(&self.network, output, request).map_err(|error| self.failure(&error))
    }

    /// Says whether the draft head follows the next steps, which costs a little time. A head cannot catch up with
    /// tokens that it has missed, so turning it on again empties the sequence.
    pub fn use_head(&mut self, wanted: bool) {
        if wanted && !self.with_head && self.network.weights.draft_head.is_some() {
            self.rewind(0);
        }
        self.with_head = wanted;
    }

    /// Stops the draft head for good, and frees its state. The model's own state stays as it is.
    pub fn drop_head(&mut self) {
        self.decoder.drop_head();
    }

    /// Whether [`Self::export_cache`] also writes an MTP head's entries.
    pub fn has_head_cache(&self) -> bool {
        self.decoder.has_head_cache()
    }

    /// Runs the draft head on `token`, which follows the sequence and the `depth` tokens that the head has read since.
    /// Returns false if the head cannot guess here. The sequence itself stays as it is.
    pub fn draft(&mut self, token: u32, depth: usize) -> Result<bool, Abort> {
        if let Some(fault) = self.head_fault.take() {
            return Err(fault.into());
        }
        if self.check_tokens(self.tokens().len() + depth, &[token]).is_err() {
            return Ok(false);
        }
        let input = DraftInput { token, depth, position: self.contents.next_position() };
        self.decoder.draft(&self.network, input).map_err(|error| self.failure(&error))
    }

    /// Samples a token from the logits of the last [`Self::draft`].
    pub fn sample_draft(&self, request: &SampleRequest) -> Result<Sampled, Abort> {
        self.decoder.sample_draft(request).map_err(|error| self.failure(&error))
    }

    #[cfg(test)]
    pub fn draft_logits(&self) -> Vec<f32> {
        self.decoder.draft_logits().unwrap()
    }

    /// Writes the cache's entries for [`Self::contents`], in the layout of the back end.
    pub fn export_cache(&self, out: &mut dyn Write) -> io::Result<()> {
        self.decoder.export(out).map_err(io::Error::other)
    }

    /// Reads what [`Self::export_cache`] wrote for `contents`. After an error the sequence is empty.
    pub fn import_cache(&mut self, contents: Contents, input: &mut dyn Read) -> io::Result<()> {
        self.rewind(0);
        if !contents.is_well_formed() {
            return Err(io::Error::other("it is damaged"));
        }
        let length = contents.tokens().len();
        self.check_tokens(0, contents.tokens()).map_err(io::Error::other)?;
        self.make_room(length).map_err(|_| io::Error::other("there is not enough free memory for it"))?;
        self.decoder.import(&self.network, length, input).inspect_err(|_| self.rewind(0)).map_err(io::Error::other)?;
        self.contents = contents;
        Ok(())
    }

    /// Fails if another program has written to the weights. The sequence is then emptied, as it may hold their results.
    /// A write to a draft head's own files costs only the head.
    pub fn check_files(&mut self) -> Result<(), Diagnostic> {
        self.files_checked_at = Instant::now();
        if let Some(Err(changed)) = self.network.weights.draft_head.as_ref().map(|head| head.files.check()) {
            self.drop_head();
            self.head_fault = Some(changed);
        }
        self.network.files.check().inspect_err(|_| self.rewind(0))
    }

    /// The host's memory that would be left if the cache grew to so many `tokens`, if that is known. It may be negative.
    pub fn spare_bytes(&self, tokens: usize) -> Option<i64> {
        self.growth.as_ref()?.spare_bytes(tokens.min(self.network.context))
    }

    fn make_room(&mut self, tokens: usize) -> Result<(), Diagnostic> {
        self.growth.as_mut().map_or(Ok(()), |growth| growth.make_room(tokens))
    }

    fn failure(&self, error: &backend::Error) -> Abort {
        device_errors::failure(self.network.backend.device, error).into()
    }

    /// Checks `tokens` that are to follow `held` others.
    fn check_tokens(&self, held: usize, tokens: &[u32]) -> Result<(), Diagnostic> {
        let context = self.network.context;
        self.network.check_vocabulary(tokens)?;
        if self.network.whole_blocks(tokens.len()) != tokens.len() {
            let message = format!("{} tokens are not whole blocks, which block diffusion needs.", tokens.len());
            return Err(Diagnostic::new(Code::InputInvalid, "tokens", message, "Ask this model for a reply instead."));
        }
        if held + tokens.len() > context {
            let message = format!("{} tokens do not fit in the context of {context}.", held + tokens.len());
            let hint = format!("Use fewer, or a larger {}.", HintPhrase::Context);
            return Err(Diagnostic::new(Code::ContextExceeded, "context", message, hint));
        }
        Ok(())
    }

    fn check_embeddings(&self, segment: Segment<'_>) -> Result<(), Abort> {
        let Segment::Embeddings(embeddings) = segment else { return Ok(()) };
        let Embeddings { rows, deepstack, tokens, grid, .. } = embeddings;
        let (spec, count) = (&self.network.spec, tokens.len());
        let message = if let Some(values) = deepstack.iter().chain([rows]).find(|it| it.len() != count * spec.hidden) {
            format!("{count} rows of embeddings need {} values, but have {}.", count * spec.hidden, values.len())
        } else if deepstack.len() > spec.layers.len() {
            format!("The embeddings are for {} layers, but the model has {}.", deepstack.len(), spec.layers.len())
        } else if let Some(Grid { rows, columns }) = grid.filter(|it| !it.has_cells(count)) {
            format!("{count} rows of embeddings do not fill a grid of {rows} by {columns}.")
        } else if grid.is_some() && spec.ropes.iter().all(|rope| rope.sections.is_none()) {
            "The embeddings need positions on three axes (M-RoPE), which this model does not have.".into()
        } else {
            return Ok(());
        };
        Err(invalid("embeddings", message, "Use embeddings that were made for this model."))
    }
}
