//! The CPU's KV cache: keys and values in f16, in tiles of 64 positions that attention reads from front to back.
//!
//! A head's tile is strips for [`tile::multiply`](super::tile::multiply): four of keys, `[dimension][16 positions]`,
//! then those of values, `[position][16 dimensions]`. Pages that no position has reached take no memory.

use std::io;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::MmapMut;

use super::buffers::Rows;
use super::panel::{STRIP, steps};
use super::pool::Pool;
use crate::backend::CacheShape;

pub const TILE: usize = 64;

pub type Line = [f16; STRIP];

pub struct Cache {
    pub shape: CacheShape,
    memory: MmapMut,
}

fn key_lines(shape: CacheShape) -> usize {
    TILE / STRIP * shape.key_width
}

fn head_lines(shape: CacheShape) -> usize {
    key_lines(shape) + shape.stored_value_width().div_ceil(STRIP) * TILE
}

impl Cache {
    pub fn bytes(shape: CacheShape, positions: usize) -> usize {
        positions.div_ceil(TILE).saturating_mul(shape.heads * head_lines(shape) * size_of::<Line>())
    }

    pub fn new(shape: CacheShape, positions: usize) -> io::Result<Self> {
        Ok(Self { shape, memory: MmapMut::map_anon(Self::bytes(shape, positions))? })
    }

    /// The bytes of the tiles that `positions` touch.
    fn extent(&self, positions: Range<usize>) -> Range<usize> {
        Self::bytes(self.shape, positions.start / TILE * TILE)..Self::bytes(self.shape, positions.end)
    }

    /// Writes the tiles that `positions` touch. Later slots of the last tile are written as zeros, since they may still
    /// hold an unsent draft or another conversation.
    pub fn export(&self, positions: Range<usize>, out: &mut dyn io::Write) -> io::Result<()> {
        let (shape, filled) = (self.shape, positions.end % TILE);
        let whole_end = positions.end - filled;
        out.write_all(&self.memory[self.extent(positions.start..whole_end)])?;
        let mut last: Vec<Line> = bytemuck::cast_slice(&self.memory[self.extent(whole_end..positions.end)]).to_vec();
        for head in last.chunks_mut(head_lines(shape)) {
            let (keys, values) = head.split_at_mut(key_lines(shape));
            for (strip, lines) in keys.chunks_mut(shape.key_width).enumerate() {
                let kept = filled.saturating_sub(strip * STRIP).min(STRIP);
                lines.iter_mut().for_each(|line| line[kept..].fill(f16::ZERO));
            }
            values.chunks_mut(TILE).for_each(|strip| strip[filled..].fill([f16::ZERO; STRIP]));
        }
        out.write_all(bytemuck::cast_slice(&last))
    }

    pub fn contents_mut(&mut self, positions: Range<usize>) -> &mut [u8] {
        let extent = self.extent(positions);
        &mut self.memory[extent]
    }

    /// Returns to the system the pages that hold nothing but `positions`.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn release(&mut self, positions: Range<usize>) {
        let tiles = self.extent(positions.start.next_multiple_of(TILE)..positions.end / TILE * TILE);
        #[cfg(unix)]
        if !tiles.is_empty() {
            super::pages::release(&mut self.memory, tiles);
        }
    }

    /// The stride in bytes from one tile of a head to its next.
    pub fn tile_bytes(&self) -> usize {
        Self::bytes(self.shape, TILE)
    }

    /// One head's tile, as its strips of keys and its strips of values.
    #[inline]
    pub fn tile(&self, tile: usize, head: usize) -> (&[Line], &[Line]) {
        let (lines, size): (&[Line], _) = (bytemuck::cast_slice(&self.memory), head_lines(self.shape));
        lines[(tile * self.shape.heads + head) * size..][..size].split_at(key_lines(self.shape))
    }

    pub fn store(&mut self, pool: &Pool, position: usize, keys: &Rows, values: Option<&Rows>) {
        let (shape, end) = (self.shape, position + keys.tokens());
        let (first, value_width) = (position / TILE * TILE, shape.stored_value_width());
        let tiles: &mut [Line] = bytemuck::cast_slice_mut(self.contents_mut(position..end));
        pool.chunks(tiles, shape.heads * head_lines(shape), |tile, lines| {
            let start = first + tile * TILE;
            let mut halves = vec![f16::ZERO; shape.heads * shape.key_width.max(value_width)];
            for place in start.max(position)..end.min(start + TILE) {
                let (token, slot) = (place - position, place - start);
                halves[..keys.width].convert_from_f32_slice(keys.row(token));
                for (lines, key) in lines.chunks_mut(head_lines(shape)).zip(halves.chunks(shape.key_width)) {
                    let strip = &mut lines[slot / STRIP * shape.key_width..];
                    strip.iter_mut().zip(key).for_each(|(line, value)| line[slot % STRIP] = *value);
                }
                let Some(values) = values else { continue };
                halves[..values.width].convert_from_f32_slice(values.row(token));
                for (lines, value) in lines.chunks_mut(head_lines(shape)).zip(halves.chunks(value_width)) {
                    for (strip, part) in lines[key_lines(shape)..].chunks_mut(TILE).zip(steps(0..value_width, STRIP)) {
                        strip[slot][..part.len()].copy_from_slice(&value[part]);
                    }
                }
            }
        });
    }
}
