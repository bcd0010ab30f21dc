//! The slab: one buffer through which the weights that stay on the host are streamed, a layer at a time.
//!
//! Each streamed plane has a fixed place in the slab, so the tables and graphs that name it never go stale. The planes of
//! one layer lie side by side, and all layers take the same space in turn. That is sound because an operation reads the
//! matrices of only one layer, and asks for their groups before it launches anything on them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::Gpu;
use super::driver::Driver;
use super::memory::Memory;
use super::product::Slots;
use super::runs::{RUN_ALIGNMENT, runs};
use crate::backend::check::{StreamedLayer, Workload};
use crate::backend::{Mlp, Result};
use crate::weights::{Bytes, Linear};

pub struct Slab<D: Driver> {
    /// The streamed runs of planes, by their host addresses. No two overlap.
    runs: BTreeMap<usize, Run<D>>,
    /// The [`ends`] of each group that is one projection of all of a layer's streamed experts.
    routed: HashSet<[usize; 2]>,
    layers: usize,
    /// The layer that was staged last, and those of its planes that the slab holds.
    held_layer: usize,
    held: HashSet<Piece>,
}

impl<D: Driver> Default for Slab<D> {
    fn default() -> Self {
        Self { runs: BTreeMap::new(), routed: HashSet::new(), layers: 0, held_layer: 0, held: HashSet::new() }
    }
}

struct Run<D: Driver> {
    bytes: Bytes,
    layer: usize,
    /// The slab of the run's network, and the run's place in it.
    memory: Memory<D>,
    offset: usize,
}

/// A streamed plane: the host address of its run, and its range in that run.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Piece {
    run: usize,
    range: Range<usize>,
}

/// The size of the slab for these layers. It is known from the headers, before any plane is repacked.
pub fn slab_bytes(layers: &[StreamedLayer]) -> usize {
    let bytes =
        |layer: &StreamedLayer| planes(layer.linears()).map(|it| it.len().next_multiple_of(RUN_ALIGNMENT)).sum();
    layers.iter().map(bytes).max().unwrap_or(0)
}

fn planes<'a>(linears: impl Iterator<Item = &'a Linear>) -> impl Iterator<Item = &'a Bytes> {
    linears.flat_map(|linear| linear.matrix.planes())
}

fn addresses(bytes: &Bytes) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

/// The host addresses of a group's first and last matrix.
fn ends(first: &Linear, last: &Linear) -> [usize; 2] {
    [first, last].map(|linear| linear.matrix.planes()[0].as_ptr().addr())
}

/// The starts of those `ranges` that overlap another.
fn overlapping(mut ranges: Vec<Range<usize>>) -> HashSet<usize> {
    ranges.sort_by_key(|range| range.start);
    let (mut found, mut end) = (HashSet::new(), 0);
    for (index, range) in ranges.iter().enumerate() {
        if range.start < end || ranges.get(index + 1).is_some_and(|next| next.start < range.end) {
            found.insert(range.start);
        }
        end = end.max(range.end);
    }
    found
}

impl<D: Driver> Slab<D> {
    fn piece(&self, plane: &Bytes) -> Option<Piece> {
        let Range { start, end } = addresses(plane);
        let (&first, run) = self.runs.range(..=start).next_back()?;
        (start < end && end <= first + run.bytes.len()).then(|| Piece { run: first, range: start - first..end - first })
    }

    /// The buffer and the offset at which kernels read `plane`, if it is streamed.
    pub fn locate(&self, plane: &Bytes) -> Option<(Memory<D>, usize)> {
        let Piece { run, range } = self.piece(plane)?;
        let run = &self.runs[&run];
        Some((run.memory.clone(), run.offset + range.start))
    }

    /// What must be staged whenever a group of these linears is used. That is nothing for a layer's experts together,
    /// since [`Gpu::stage_chosen`] stages those that are read.
    pub fn pieces_of_group(&self, linears: &[&Linear]) -> Vec<Piece> {
        if let [first, .., last] = linears
            && self.routed.contains(&ends(first, last))
        {
            return Vec::new();
        }
        planes(linears.iter().copied()).filter_map(|plane| self.piece(plane)).collect()
    }
}

impl<D: Driver> Gpu<D> {
    /// Allocates the slab for the workload's streamed layers, and gives each of their planes its place in it.
    pub fn reserve_slab(&self, workload: &Workload) -> Result<()> {
        let bytes = slab_bytes(&workload.streamed);
        if bytes == 0 {
            return Ok(());
        }
        let memory = self.allocate(bytes)?;
        let (slab, mut placed) = (&mut *self.slab.borrow_mut(), Vec::new());
        for (layer, streamed) in (slab.layers..).zip(&workload.streamed) {
            let mut offset = 0;
            for bytes in runs(planes(streamed.linears())) {
                let length = bytes.len().next_multiple_of(RUN_ALIGNMENT);
                placed.push(Run { bytes, layer, memory: memory.clone(), offset });
                offset += length;
            }
            if let [first, .., last] = streamed.experts {
                slab.routed.extend(first.linears().zip(last.linears()).map(|(first, last)| ends(first, last)));
            }
        }
        slab.layers += workload.streamed.len();

        // A file may give two layers the same bytes. One operation could then need two planes that have the same place
        // in the slab, so such runs become resident.
        let streamed: HashSet<_> =
            workload.streamed.iter().flat_map(|it| it.linears()).map(std::ptr::from_ref).collect();
        let resident = workload.linears.iter().copied().filter(|&it| !streamed.contains(&std::ptr::from_ref(it)));
        let resident = runs(planes(resident).chain(workload.tables.iter().flat_map(|table| table.planes())));
        let shared = overlapping(resident.iter().chain(placed.iter().map(|run| &run.bytes)).map(addresses).collect());
        let by_address = placed.into_iter().map(|run| (addresses(&run.bytes).start, run));
        slab.runs.extend(by_address.filter(|(start, _)| !shared.contains(start)));
        Ok(())
    }

    pub fn is_streamed(&self, plane: &Bytes) -> bool {
        self.slab.borrow().piece(plane).is_some()
    }

    /// If these `experts` are streamed, reads the router's choices back, and stages only the experts that were chosen.
    pub fn stage_chosen(&self, experts: &[Mlp], slots: &Slots<D>) -> Result<()> {
        let is_streamed = self.slab.borrow().routed.contains(&ends(&experts[0].down, &experts[experts.len() - 1].down));
        let Some(choices) = slots.chosen.as_ref().filter(|_| is_streamed) else { return Ok(()) };
        self.wait()?;
        let mut chosen = vec![0u32; slots.count()];
        self.driver.read(&choices.buffer, 0, bytemuck::cast_slice_mut(&mut chosen))?;
        chosen.sort_unstable();
        chosen.dedup();
        // During the check, a faulty router may name an expert that does not exist.
        let linears = chosen.iter().filter_map(|&expert| experts.get(expert as usize)).flat_map(Mlp::linears);
        let pieces: Vec<_> = planes(linears).filter_map(|plane| self.slab.borrow().piece(plane)).collect();
        self.stage(&pieces)
    }

    /// Copies those of one layer's `pieces` that the slab does not hold yet.
    pub(super) fn stage(&self, pieces: &[Piece]) -> Result<()> {
        let Some(first) = pieces.first() else { return Ok(()) };
        let slab = &mut *self.slab.borrow_mut();
        let layer = slab.runs[&first.run].layer;
        if layer != slab.held_layer {
            slab.held_layer = layer;
            slab.held.clear();
        }
        let mut missing: Vec<_> = pieces.iter().filter(|piece| !slab.held.contains(piece)).cloned().collect();
        if missing.is_empty() {
            return Ok(());
        }
        // Launches that are queued or running may still read the previous layer, and a write would overtake them.
        self.wait()?;
        missing.sort_by_key(|piece| (piece.run, piece.range.start));
        for neighbours in missing.chunk_by(|a, b| a.run == b.run && b.range.start <= a.range.end) {
            let (run, start) = (&slab.runs[&neighbours[0].run], neighbours[0].range.start);
            let end = neighbours.iter().fold(start, |end, piece| end.max(piece.range.end));
            self.driver.write(&run.memory.buffer, run.offset + start, &run.bytes[start..end])?;
        }
        slab.held.extend(missing);
        Ok(())
    }
}
