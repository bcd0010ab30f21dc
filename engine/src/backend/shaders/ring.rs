//! The KV cache of a sliding-window layer, as a ring in which new positions overwrite the oldest.
//!
//! A snapshot's window has to outlast its slots. Just before a step would overwrite it, it is spilled to the host's
//! memory, and a rewind to the snapshot brings it back. The ring knows which positions it holds, so reading any other
//! is an error and not a wrong value.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::Gpu;
use super::cache::{Cache, require_within};
use super::driver::Driver;
use crate::backend::{Backend, CacheShape, Error, Result, Slide, ring_capacity};

/// Where the positions of a ring are.
pub struct Ring {
    /// The number of positions that the cache was made for.
    limit: usize,
    /// The positions that are in the slots.
    held: Range<usize>,
    /// The entry of each position that has been copied to the host.
    spilled: BTreeMap<usize, Vec<u8>>,
    /// The ranges that the last slide kept. Nothing outside them is spilled.
    kept: Vec<Range<usize>>,
}

impl Ring {
    pub(super) fn claim(&mut self, positions: Range<usize>, capacity: usize) -> Result<()> {
        require_within(positions.end, self.limit)?;
        if positions.len() > capacity {
            return Err(Error::failed(format!("{} positions do not fit in a ring of {capacity}", positions.len())));
        }
        self.truncate(positions.start);
        let start = if self.held.end == positions.start { self.held.start } else { positions.start };
        self.held = start.max(positions.end.saturating_sub(capacity))..positions.end;
        Ok(())
    }

    pub(super) fn require_held(&self, positions: Range<usize>) -> Result<()> {
        if !positions.is_empty() && self.held_of(&positions) != positions {
            return Err(self.missing(&positions));
        }
        Ok(())
    }

    /// The entries of `positions`, up to the first that is not spilled.
    pub(super) fn spilled_prefix(&self, positions: Range<usize>) -> Vec<&[u8]> {
        positions.map_while(|position| self.spilled.get(&position).map(Vec::as_slice)).collect()
    }

    fn held_of(&self, positions: &Range<usize>) -> Range<usize> {
        positions.start.max(self.held.start)..positions.end.min(self.held.end)
    }

    /// Forgets the positions from `end` on.
    fn truncate(&mut self, end: usize) {
        self.held = self.held.start.min(end)..self.held.end.min(end);
        self.spilled.split_off(&end);
    }

    fn missing(&self, positions: &Range<usize>) -> Error {
        Error::failed(format!("positions {positions:?} are needed, and a sliding window's cache holds {:?}", self.held))
    }
}

impl<D: Driver> Gpu<D> {
    pub(super) fn new_ring(&self, shape: CacheShape, positions: usize, span: usize) -> Result<Cache<D>> {
        let capacity = ring_capacity(span, positions);
        let ring = Ring { limit: positions, held: 0..0, spilled: BTreeMap::new(), kept: Vec::new() };
        Ok(Cache { ring: (capacity < positions).then(|| RefCell::new(ring)), ..self.new_cache(shape, capacity)? })
    }

    /// Waits for the GPU only if entries have to move, so most steps cost it nothing.
    pub(super) fn slide_ring(&self, cache: &mut Cache<D>, step: &Slide) -> Result<()> {
        let Some(limit) = cache.ring.as_ref().map(|ring| ring.borrow().limit) else { return Ok(()) };
        let end = step.earlier.end + step.tokens;
        require_within(end, limit)?;
        if end - step.earlier.start > cache.capacity {
            self.grow(cache, ring_capacity(end - step.earlier.start, limit), step)?;
        }
        let Some(ring) = &cache.ring else { return Ok(()) };
        let ring = &mut *ring.borrow_mut();
        ring.truncate(step.earlier.end);
        if ring.held.end < step.earlier.end {
            self.vacate(cache, ring, step)?;
        }
        self.restore(cache, ring, step.earlier.start)?;
        if ring.kept != step.kept {
            ring.spilled.retain(|position, _| step.kept.iter().any(|range| range.contains(position)));
            ring.kept = step.kept.to_vec();
        }

        let overwritten_end = end.saturating_sub(cache.capacity);
        for range in step.kept {
            let held = ring.held_of(range);
            if let Some(first) = (held.start..held.end.min(overwritten_end)).find(|it| !ring.spilled.contains_key(it)) {
                // The rest of the range goes along, so that the next tokens need not wait. The context's last positions
                // are never overwritten.
                self.spill(cache, ring, first..held.end.min(limit - cache.capacity))?;
            }
        }
        Ok(())
    }

    /// Gives the ring more slots, for a step that is longer than it was made for. The new slots are empty.
    fn grow(&self, cache: &mut Cache<D>, capacity: usize, step: &Slide) -> Result<()> {
        let larger = self.new_cache(cache.shape, capacity)?;
        if let Some(ring) = &cache.ring {
            self.vacate(cache, &mut ring.borrow_mut(), step)?;
        }
        *cache = Cache { ring: cache.ring.take(), ..larger };
        Ok(())
    }

    /// Spills all that is still needed, and starts the ring anew where the step begins.
    fn vacate(&self, cache: &Cache<D>, ring: &mut Ring, step: &Slide) -> Result<()> {
        ring.kept = [step.kept, std::slice::from_ref(&step.earlier)].concat();
        for range in step.kept.iter().chain([&step.earlier]) {
            self.spill(cache, ring, ring.held_of(range))?;
        }
        ring.held = step.earlier.end..step.earlier.end;
        Ok(())
    }

    fn spill(&self, cache: &Cache<D>, ring: &mut Ring, positions: Range<usize>) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        self.wait()?;
        let mut entries = vec![vec![0; Self::cache_bytes(cache.shape, 1) as usize]; positions.len()];
        for strip in cache.strips() {
            let slots = strip.read(&self.driver, positions.clone())?;
            for (index, entry) in entries.iter_mut().enumerate() {
                entry[strip.in_entry()].copy_from_slice(&slots[index * strip.slot_bytes..][..strip.slot_bytes]);
            }
        }
        ring.spilled.extend(positions.zip(entries));
        Ok(())
    }

    /// Brings spilled positions back, so that the slots hold all from `start` on.
    fn restore(&self, cache: &Cache<D>, ring: &mut Ring, start: usize) -> Result<()> {
        let positions = start..ring.held.start;
        if positions.is_empty() {
            return Ok(());
        }
        let entries = ring.spilled_prefix(positions.clone());
        if entries.len() < positions.len() {
            return Err(ring.missing(&positions));
        }
        self.wait()?;
        for strip in cache.strips() {
            let slots: Vec<&[u8]> = entries.iter().map(|entry| &entry[strip.in_entry()]).collect();
            strip.write(&self.driver, start, &slots.concat())?;
        }
        ring.held.start = start;
        Ok(())
    }
}
