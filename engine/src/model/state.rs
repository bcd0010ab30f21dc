//! A sequence's KV caches and recurrent state on a back end, and how far they can be rewound.
//!
//! Full attention can be rewound to any slot. A sliding-window layer releases the slots that have left its window, and
//! recurrent state cannot be undone at all. With either, a rewind needs a snapshot, which keeps the state and the
//! window of its time. A mark serves to undo a draft: it leads back to any of the few tokens that follow it, and is
//! never saved.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::ops::Range;

use super::WIDEST_DRAFT_STEP;
use super::recurrent_state::{RecurrentState, input_bytes, state_bytes};
use super::weights::{Attention, Layer, Mixer};
use crate::backend::{Backend, CacheShape, Cpu, Part, Result, Slide, ring_capacity};

/// Three snapshots allow a retry, and an edit of either of the last two messages.
const SNAPSHOTS: usize = 3;
/// Sliding-window layers release this many slots at a time, and keep at least this many behind the window.
const RELEASE_STEP: usize = 128;

pub enum LayerState<B: Backend> {
    KvCache(KvCache<B>),
    Recurrent(RecurrentState<B>),
    /// The layer has no mixer, or reads an earlier layer's KV cache.
    None,
}

impl<B: Backend> LayerState<B> {
    pub fn recurrent(&self) -> Option<&RecurrentState<B>> {
        if let Self::Recurrent(state) = self { Some(state) } else { None }
    }
}

pub struct KvCache<B: Backend> {
    pub attention: B::Cache,
    pub indexer: Option<B::Cache>,
    window: Option<usize>,
}

struct Snapshot {
    length: usize,
    /// The parts of each recurrent layer's state, in order.
    values: Vec<Vec<f32>>,
    /// Whether the next snapshot replaces this one.
    is_provisional: bool,
}

pub struct SequenceState<B: Backend> {
    layers: Vec<LayerState<B>>,
    length: usize,
    /// The widest sliding window, if any layer has one.
    window: Option<usize>,
    /// Sliding-window layers hold every slot from this one on.
    held_from: usize,
    /// The snapshots, oldest first.
    snapshots: VecDeque<Snapshot>,
    /// The length at which the recurrent layers copied their values.
    mark: Option<usize>,
    recurrent: bool,
    validity: Validity,
}

/// Whether the recurrent layers' values match the sequence's length.
#[derive(PartialEq)]
enum Validity {
    Current,
    /// A step was begun and not finished, so only some layers may have taken it.
    Torn,
    /// The values must be restored from the last snapshot, or set to zeros if there is none.
    Rewound,
}

/// Whether a model of these layers can only be rewound far by a snapshot.
pub fn needs_snapshots(layers: &[Layer]) -> bool {
    layers
        .iter()
        .any(|layer| layer.recurrent().is_some() || layer.attention().is_some_and(|it| it.spec.window.is_some()))
}

/// The most consecutive slots that a sliding-window layer needs at once, when a step takes `chunk` tokens.
fn span(window: usize, chunk: usize) -> usize {
    window.saturating_add(2 * RELEASE_STEP + chunk)
}

/// The shape of each cache that `layers` own, and its window if it has one.
fn caches(layers: &[Layer]) -> impl Iterator<Item = (CacheShape, Option<usize>)> {
    let owners = layers.iter().filter_map(Layer::attention).filter(|it| it.shares_cache_of().is_none());
    owners.flat_map(|it| [(it.cache, it.spec.window)].into_iter().chain(it.indexer().map(|it| (it.cache, None))))
}

/// The shape and the number of slots of each cache that a GPU makes for one sequence.
pub fn gpu_caches(layers: &[Layer], context: usize, chunk: usize) -> impl Iterator<Item = (CacheShape, usize)> {
    let slots = move |window| ring_capacity(span(window, chunk), context);
    caches(layers).map(move |(shape, window)| (shape, window.map_or(context, slots)))
}

fn recurrent_bytes(layers: &[Layer]) -> u64 {
    let bytes = |it| (SNAPSHOTS as u64 + 2) * state_bytes(it) + input_bytes(it, WIDEST_DRAFT_STEP);
    layers.iter().filter_map(Layer::recurrent).map(bytes).sum()
}

/// The memory of the snapshots' recurrent state. It is a part of [`bytes`] and of [`gpu_bytes`], and is on the host
/// wherever the layers run.
pub fn snapshot_bytes(layers: &[Layer]) -> u64 {
    SNAPSHOTS as u64 * layers.iter().filter_map(Layer::recurrent).map(state_bytes).sum::<u64>()
}

/// The most memory that one sequence can take on a back end that releases slots, when its steps take `chunk` tokens.
pub fn bytes<B: Backend>(layers: &[Layer], context: usize, chunk: usize) -> u64 {
    let held = |window| span(window, 0).saturating_mul(SNAPSHOTS + 1).saturating_add(chunk).min(context);
    let bytes = caches(layers).map(|(shape, window)| B::cache_bytes(shape, window.map_or(context, held)));
    bytes.fold(recurrent_bytes(layers), u64::saturating_add)
}

/// The memory that one sequence takes on a GPU, where a sliding-window layer's cache is a ring.
pub fn gpu_bytes<B: Backend>(layers: &[Layer], context: usize, chunk: usize) -> u64 {
    let bytes = gpu_caches(layers, context, chunk).map(|(shape, slots)| B::cache_bytes(shape, slots));
    bytes.fold(recurrent_bytes(layers), u64::saturating_add)
}

/// The most of the host's memory that a GPU's rings take, for the snapshots' windows that they have overwritten.
pub fn spilled_bytes(layers: &[Layer], context: usize, chunk: usize) -> u64 {
    let spilled =
        |window: usize| window.saturating_mul(SNAPSHOTS).min(context - ring_capacity(span(window, chunk), context));
    let bytes = caches(layers).map(|(shape, window)| Cpu::cache_bytes(shape, window.map_or(0, spilled)));
    bytes.fold(0, u64::saturating_add)
}

impl<B: Backend> SequenceState<B> {
    pub fn new(backend: &B, layers: &[Layer], context: usize, chunk: usize) -> Result<Self> {
        let state = |(index, layer): (usize, &Layer)| -> Result<_> {
            backend.enter(Part::Layer(index));
            Ok(match &layer.mixer {
                Mixer::Recurrent(it) => LayerState::Recurrent(RecurrentState::new(backend, it)?),
                Mixer::Attention(it) if layer.has_state() => {
                    LayerState::KvCache(KvCache::new(backend, it, context, chunk)?)
                }
                Mixer::Attention(_) | Mixer::None => LayerState::None,
            })
        };
        Ok(Self {
            layers: layers.iter().enumerate().map(state).collect::<Result<_>>()?,
            length: 0,
            window: layers.iter().filter_map(|layer| layer.attention()?.spec.window).max(),
            held_from: 0,
            snapshots: VecDeque::new(),
            mark: None,
            recurrent: layers.iter().any(|layer| layer.recurrent().is_some()),
            validity: Validity::Current,
        })
    }

    pub fn length(&self) -> usize {
        self.length
    }

    pub fn has_snapshot_at(&self, length: usize) -> bool {
        self.snapshots.iter().any(|snapshot| snapshot.length == length)
    }

    /// The layers' state outside a step, for layers that only attend to it.
    pub fn layers_to_read(&mut self, backend: &B) -> Result<&mut [LayerState<B>]> {
        self.slide(backend, 0)?;
        Ok(&mut self.layers)
    }

    /// Makes the sliding-window layers ready for a step of so many `tokens`.
    fn slide(&mut self, backend: &B, tokens: usize) -> Result<()> {
        let step = Slide { earlier: self.held_from..self.length, tokens, kept: &self.snapshot_windows() };
        for layer in &mut self.layers {
            if let LayerState::KvCache(KvCache { attention, window: Some(_), .. }) = layer {
                backend.slide(attention, &step)?;
            }
        }
        Ok(())
    }

    fn snapshot_windows(&self) -> Vec<Range<usize>> {
        self.snapshots.iter().map(|it| self.window_start(it.length)..it.length).collect()
    }

    /// The first slot that the token after `length` others may need from a sliding-window layer.
    fn window_start(&self, length: usize) -> usize {
        self.window.map_or(0, |window| length.saturating_sub(window))
    }

    pub fn begin_step(&mut self, backend: &B, tokens: usize) -> Result<&mut [LayerState<B>]> {
        if self.mark.is_some_and(|mark| self.length > mark && self.length + tokens > mark + WIDEST_DRAFT_STEP) {
            self.drop_mark();
        }
        self.apply_rewind(backend)?;
        self.slide(backend, tokens)?;
        self.validity = Validity::Torn;
        Ok(&mut self.layers)
    }

    fn apply_rewind(&mut self, backend: &B) -> Result<()> {
        if self.validity == Validity::Rewound {
            self.set_values(backend, &self.rewound_values())?;
            self.validity = Validity::Current;
        }
        Ok(())
    }

    pub fn end_step(&mut self, backend: &B, tokens: usize) {
        (self.length, self.validity) = (self.length + tokens, Validity::Current);
        if tokens > WIDEST_DRAFT_STEP {
            self.drop_mark();
        }
        let needed_from = self.window_start(self.length).saturating_sub(RELEASE_STEP);
        if needed_from < self.held_from + RELEASE_STEP {
            return;
        }
        self.held_from = needed_from;
        let kept = self.held();
        for layer in &mut self.layers {
            let LayerState::KvCache(KvCache { attention, window: Some(_), .. }) = layer else { continue };
            let ends = [0].into_iter().chain(kept.iter().map(|range| range.end));
            for gap in ends.zip(&kept).map(|(end, next)| end..next.start).filter(|gap| !gap.is_empty()) {
                backend.release(attention, gap);
            }
        }
    }

    /// The slots that sliding-window layers hold, in order: the window of each snapshot, then the present one.
    fn held(&self) -> Vec<Range<usize>> {
        let windows = self.snapshot_windows().into_iter().map(|it| it.start..it.end.min(self.held_from));
        windows.filter(|range| !range.is_empty()).chain(std::iter::once(self.held_from..self.length)).collect()
    }

    /// How many slots [`Self::rewind`] would keep.
    pub fn rewindable(&self, length: usize) -> usize {
        let length = length.min(self.length);
        if self.window_fits(length) && (self.state_fits(length) || self.mark.is_some_and(|mark| mark <= length)) {
            return length;
        }
        self.snapshots.iter().map(|snapshot| snapshot.length).rfind(|&at| at <= length).unwrap_or(0)
    }

    fn state_fits(&self, length: usize) -> bool {
        !self.recurrent || length == self.length && self.validity != Validity::Torn
    }

    fn window_fits(&self, length: usize) -> bool {
        self.window_start(length) >= self.held_from
    }

    /// Goes back to at most `length` slots, and returns how many it could keep. It uses up the mark.
    pub fn rewind(&mut self, backend: &B, layers: &[Layer], length: usize) -> usize {
        let length = length.min(self.length);
        self.snapshots.retain(|snapshot| snapshot.length <= length);
        let window_fits = self.window_fits(length);
        if window_fits && self.state_fits(length) {
            self.length = length;
        } else if window_fits
            && let Some(mark) = self.mark.filter(|&mark| mark <= length)
            // If the device fails in the replay, the snapshot is still a way back.
            && self.replay(backend, layers, length - mark).is_ok()
        {
            (self.length, self.validity) = (length, Validity::Current);
        } else {
            self.length = self.snapshots.back().map_or(0, |snapshot| snapshot.length);
            self.held_from = self.held_from.min(self.window_start(self.length));
            self.validity = Validity::Rewound;
        }
        self.drop_mark();
        self.length
    }

    /// Brings each recurrent layer to the state that it had so many `tokens` after the mark.
    fn replay(&mut self, backend: &B, layers: &[Layer], tokens: usize) -> Result<()> {
        for (index, (state, layer)) in self.layers.iter_mut().zip(layers).enumerate() {
            if let (LayerState::Recurrent(state), Some(layer)) = (state, layer.recurrent()) {
                backend.enter(Part::Layer(index));
                state.replay(backend, layer, tokens)?;
            }
        }
        Ok(())
    }

    pub fn snapshot(&mut self, backend: &B, is_provisional: bool) -> Result<()> {
        if let Some(last) = self.snapshots.back_mut().filter(|last| last.length == self.length) {
            last.is_provisional &= is_provisional;
        } else if self.length > 0 {
            self.snapshots.retain(|snapshot| !snapshot.is_provisional);
            if self.snapshots.len() == SNAPSHOTS {
                self.snapshots.pop_front();
            }
            self.snapshots.push_back(Snapshot { length: self.length, values: self.values(backend)?, is_provisional });
        }
        Ok(())
    }

    /// Copies the recurrent state. Sliding-window layers need no copy to go back by less than [`RELEASE_STEP`].
    pub fn mark(&mut self, backend: &B) -> Result<()> {
        self.drop_mark();
        self.apply_rewind(backend)?;
        let marked = self.recurrent_states_mut().try_for_each(|state| state.mark(backend));
        marked.inspect_err(|_| self.drop_mark())?;
        self.mark = self.recurrent.then_some(self.length);
        Ok(())
    }

    fn drop_mark(&mut self) {
        self.mark = None;
        self.recurrent_states_mut().for_each(RecurrentState::drop_mark);
    }

    fn recurrent_states_mut(&mut self) -> impl Iterator<Item = &mut RecurrentState<B>> {
        self.layers.iter_mut().filter_map(|it| if let LayerState::Recurrent(state) = it { Some(state) } else { None })
    }

    fn recurrent_states(&self) -> impl Iterator<Item = &RecurrentState<B>> {
        self.layers.iter().filter_map(LayerState::recurrent)
    }

    fn zeros(&self) -> Vec<Vec<f32>> {
        self.recurrent_states().flat_map(|state| &state.sizes).map(|(rows, width)| vec![0.0; rows * width]).collect()
    }

    fn rewound_values(&self) -> Vec<Vec<f32>> {
        self.snapshots.back().map_or_else(|| self.zeros(), |snapshot| snapshot.values.clone())
    }

    fn values(&self, backend: &B) -> Result<Vec<Vec<f32>>> {
        if self.validity == Validity::Rewound {
            return Ok(self.rewound_values());
        }
        self.recurrent_states().flat_map(|state| &state.parts).map(|it| backend.download(it)).collect()
    }

    fn set_values(&mut self, backend: &B, values: &[Vec<f32>]) -> Result<()> {
        let parts = self.recurrent_states_mut().flat_map(|state| state.parts.iter_mut().zip(&state.sizes));
        for ((part, &(_, width)), values) in parts.zip(values) {
            *part = backend.upload(values, width)?;
        }
        Ok(())
    }

    /// Writes `held_from` and each snapshot's length (zero for none) as `u64`, the recurrent state now and in each
    /// snapshot, then what each cache holds for all of them.
    pub fn export(&self, backend: &B, out: &mut dyn Write) -> Result<()> {
        let lengths = (0..SNAPSHOTS).map(|place| self.snapshots.get(place).map_or(0, |snapshot| snapshot.length));
        for number in [self.held_from].into_iter().chain(lengths) {
            out.write_all(&(number as u64).to_le_bytes())?;
        }
        for values in self.values(backend)?.iter().chain(self.snapshots.iter().flat_map(|snapshot| &snapshot.values)) {
            out.write_all(bytemuck::cast_slice(values))?;
        }
        let sliding = self.held();
        for layer in &self.layers {
            let LayerState::KvCache(cached) = layer else { continue };
            for range in cached.ranges(&sliding, self.length) {
                backend.export(&cached.attention, range, out)?;
            }
            cached.indexer.iter().try_for_each(|indexer| backend.export(indexer, 0..self.length, out))?;
        }
        Ok(())
    }

    /// Reads what [`Self::export`] wrote. After an error the state must be rewound to zero.
    pub fn import(&mut self, backend: &B, length: usize, input: &mut dyn Read) -> Result<()> {
        let mut numbers = [[0; 8]; 1 + SNAPSHOTS];
        input.read_exact(numbers.as_flattened_mut())?;
        let [held_from, lengths @ ..] =
            numbers.map(|bytes| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX));
        let lengths: Vec<usize> = lengths.into_iter().filter(|&it| it > 0).collect();
        if held_from > self.window_start(length) || !lengths.iter().chain([&length]).is_sorted() {
            return Err(std::io::Error::other("it is damaged").into());
        }
        (self.length, self.held_from, self.validity) = (length, held_from, Validity::Current);
        let mut read_values = |mut all: Vec<Vec<f32>>| {
            all.iter_mut().try_for_each(|values| input.read_exact(bytemuck::cast_slice_mut(values))).map(|()| all)
        };
        self.set_values(backend, &read_values(self.zeros())?)?;
        self.snapshots.clear();
        self.drop_mark();
        for length in lengths {
            self.snapshots.push_back(Snapshot { length, values: read_values(self.zeros())?, is_provisional: false });
        }
        let (sliding, kept) = (self.held(), &self.snapshot_windows());
        for layer in &mut self.layers {
            let LayerState::KvCache(cached) = layer else { continue };
            for range in cached.ranges(&sliding, length) {
                if cached.window.is_some() {
                    let step = Slide { earlier: range.start..range.start, tokens: range.len(), kept };
                    backend.slide(&mut cached.attention, &step)?;
                }
                backend.import(&mut cached.attention, range, input)?;
            }
            cached.indexer.iter_mut().try_for_each(|indexer| backend.import(indexer, 0..length, input))?;
        }
        Ok(())
    }
}

impl<B: Backend> KvCache<B> {
    /// A sliding window's cache is sized for steps of `chunk` tokens. A longer step makes it grow.
    pub fn new(backend: &B, attention: &Attention, context: usize, chunk: usize) -> Result<Self> {
        Ok(Self {
            attention: match attention.spec.window {
                Some(window) => backend.sliding_cache(attention.cache, context, span(window, chunk))?,
                None => backend.cache(attention.cache, context)?,
            },
            indexer: attention.indexer().map(|indexer| backend.cache(indexer.cache, context)).transpose()?,
            window: attention.spec.window,
        })
    }

    fn ranges(&self, sliding: &[Range<usize>], length: usize) -> Vec<Range<usize>> {
        if self.window.is_some() { sliding.to_vec() } else { std::iter::once(0..length).collect() }
    }
}
