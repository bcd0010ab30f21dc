//! The KV cache on a GPU, and how its entries move to and from the host.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::ops::Range;

use super::Gpu;
use super::arguments::CacheLayout;
use super::driver::Driver;
use super::memory::Memory;
use super::ring::Ring;
use crate::backend::{Attend, CacheShape, Error, Result};

/// Keys and values in f16, each laid out as `[head][slot][dimension]`. Position `p` is in slot `p % capacity`. The cache
/// takes all its memory at once.
pub struct Cache<D: Driver> {
    pub shape: CacheShape,
    /// The number of slots.
    pub capacity: usize,
    pub keys: Memory<D>,
    /// The same buffer as `keys`, if the cache stores no separate values.
    pub values: Memory<D>,
    /// Set if the cache was made with fewer slots than positions.
    pub(super) ring: Option<RefCell<Ring>>,
}

/// The slots of one head's keys, or of one head's values.
pub(super) struct Strip<'a, D: Driver> {
    buffer: &'a D::Buffer,
    start: usize,
    capacity: usize,
    pub slot_bytes: usize,
    /// Where the strip's part begins in an entry, which is one position's slots of all strips in a row.
    entry_start: usize,
}

impl<D: Driver> Strip<'_, D> {
    pub fn in_entry(&self) -> Range<usize> {
        self.entry_start..self.entry_start + self.slot_bytes
    }

    /// The offset in the buffer of `position`, and how many of the `bytes` from there on come before the wrap.
    fn locate(&self, position: usize, bytes: usize) -> (usize, usize) {
        let slot = position % self.capacity;
        (self.start + slot * self.slot_bytes, bytes.min((self.capacity - slot) * self.slot_bytes))
    }

    /// No unfinished launch may use the cache.
    pub fn read(&self, driver: &D, positions: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; positions.len() * self.slot_bytes];
        let (offset, unwrapped) = self.locate(positions.start, bytes.len());
        driver.read(self.buffer, offset, &mut bytes[..unwrapped])?;
        if unwrapped < bytes.len() {
            driver.read(self.buffer, self.start, &mut bytes[unwrapped..])?;
        }
        Ok(bytes)
    }

    /// Fills the slots from that of `position` on. No unfinished launch may use the cache.
    pub fn write(&self, driver: &D, position: usize, bytes: &[u8]) -> Result<()> {
        let (offset, unwrapped) = self.locate(position, bytes.len());
        driver.write(self.buffer, offset, &bytes[..unwrapped])?;
        if unwrapped < bytes.len() {
            driver.write(self.buffer, self.start, &bytes[unwrapped..])?;
        }
        Ok(())
    }
}

impl<D: Driver> Cache<D> {
    pub(super) fn entries(&self) -> CacheLayout {
        let CacheShape { heads, key_width, .. } = self.shape;
        let value_stride = if self.values.is(&self.keys) { key_width } else { self.shape.value_width() };
        CacheLayout { heads, capacity: self.capacity, key_width, value_stride }
    }

    /// Must precede each write to `positions`. A ring loses the positions whose slots they take, and all later ones.
    pub fn claim(&self, positions: Range<usize>) -> Result<()> {
        match &self.ring {
            Some(ring) => ring.borrow_mut().claim(positions, self.capacity),
            None => require_within(positions.end, self.capacity),
        }
    }

    /// Fails unless the slots hold all that so many queries attend to. It must precede each attention.
    pub fn require_visible(&self, how: &Attend, tokens: usize) -> Result<()> {
        let Some(last) = tokens.checked_sub(1) else { return Ok(()) };
        self.require_held(how.range(0).start..how.range(last).end)
    }

    fn require_held(&self, positions: Range<usize>) -> Result<()> {
        match &self.ring {
            Some(ring) => ring.borrow().require_held(positions),
            None => require_within(positions.end, self.capacity),
        }
    }

    /// Whether `positions` run past the last slot, and go on in the first.
    pub(super) fn wraps(&self, positions: &Range<usize>) -> bool {
        positions.start % self.capacity + positions.len() > self.capacity
    }

    /// The strips of all heads' keys, and then those of their values.
    pub(super) fn strips(&self) -> impl Iterator<Item = Strip<'_, D>> {
        let (CacheShape { heads, key_width, .. }, capacity) = (self.shape, self.capacity);
        let planes = [
            (&self.keys, 2 * key_width, 0),
            (&self.values, 2 * self.shape.stored_value_width(), 2 * heads * key_width),
        ];
        planes.into_iter().flat_map(move |(plane, slot_bytes, plane_start)| {
            (0..heads).map(move |head| Strip {
                buffer: &*plane.buffer,
                start: head * capacity * slot_bytes,
                capacity,
                slot_bytes,
                entry_start: plane_start + head * slot_bytes,
            })
        })
    }
}

pub(super) fn require_within(end: usize, positions: usize) -> Result<()> {
    if end > positions {
        return Err(Error::failed(format!("position {end} is past the end of the cache")));
    }
    Ok(())
}

impl<D: Driver> Gpu<D> {
    pub(super) fn new_cache(&self, shape: CacheShape, capacity: usize) -> Result<Cache<D>> {
        let mut reserved = self.reserved.borrow_mut();
        if let Some(place) = reserved.iter().position(|it| it.shape == shape && it.capacity == capacity) {
            return Ok(reserved.swap_remove(place));
        }
        let plane = |width: usize| self.allocate(capacity.saturating_mul(2 * shape.heads * width));
        let keys = plane(shape.key_width)?;
        let values = if shape.stored_value_width() == 0 { keys.clone() } else { plane(shape.value_width())? };
        self.driver.keep_resident(&keys.buffer);
        self.driver.keep_resident(&values.buffer);
        Ok(Cache { shape, capacity, keys, values, ring: None })
    }

    /// Writes `positions` strip by strip. The bytes do not depend on the cache's capacity.
    pub(super) fn export_entries(&self, cache: &Cache<D>, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        let ring = cache.ring.as_ref().map(RefCell::borrow);
        let spilled = ring.as_ref().map(|ring| ring.spilled_prefix(positions.clone())).unwrap_or_default();
        let on_device = positions.start + spilled.len()..positions.end;
        cache.require_held(on_device.clone())?;
        self.wait()?;
        for strip in cache.strips() {
            for entry in &spilled {
                out.write_all(&entry[strip.in_entry()])?;
            }
            out.write_all(&strip.read(&self.driver, on_device.clone())?)?;
        }
        Ok(())
    }

    pub(super) fn import_entries(&self, cache: &Cache<D>, positions: Range<usize>, input: &mut dyn Read) -> Result<()> {
        cache.claim(positions.clone())?;
        self.wait()?;
        for strip in cache.strips() {
            let mut bytes = vec![0; positions.len() * strip.slot_bytes];
            input.read_exact(&mut bytes)?;
            strip.write(&self.driver, positions.start, &bytes)?;
        }
        Ok(())
    }
}
