//! Writes to the KV cache, and attention over it.

use super::arguments::{ATTENTION_ROWS, Attention, IndexArgs, Items, RopeLayout, StoreArgs, WIDE};
use super::batches::FAST_KERNEL_SPEEDUP;
use super::cache::Cache;
use super::check::FastKernel;
use super::driver::Driver;
use super::heads::Queries;
use super::memory::{Memory, Rows};
use super::rows::Change;
use super::source::Shader;
use super::{Gpu, by_value};
use crate::backend::{Attend, CacheShape, Result};

/// A few queries would leave most of the GPU idle, so their positions are split into parts of about this many.
const PART_POSITIONS: usize = 128;
/// The most parts for one head, summed over all its queries.
const MAX_PARTS: usize = 32;

impl<D: Driver> Gpu<D> {
    pub fn store_entries(
        &self,
        cache: &Cache<D>,
        position: usize,
        keys: &Rows<D>,
        values: Option<&Rows<D>>,
    ) -> Result<()> {
        cache.claim(position..position + keys.tokens)?;
        let (shape, value_width) = (cache.shape, cache.shape.stored_value_width());
        let rotated = self.take_over(keys, |change| match change {
            Change::Rotate(how) if how.heads == shape.heads => Some(how),
            _ => None,
        });
        let (rotation, angles) = rotated.unwrap_or((RopeLayout::default(), self.placeholder.clone()));
        let count = keys.tokens * shape.heads * (shape.key_width + value_width);
        let mut bindings = vec![
            by_value(StoreArgs { count, position, value_width })?,
            by_value(cache.entries())?,
            by_value(rotation)?,
        ];
        let values = values.map_or(&self.placeholder, |values| &values.memory);
        bindings.extend([&keys.memory, values, &angles, &cache.keys, &cache.values].map(Memory::bind));
        self.run_items(Shader::Store, count, bindings)
    }

    pub(super) fn attend_all(&self, queries: &Queries<D>, cache: &Cache<D>, how: &Attend) -> Result<Rows<D>> {
        let Rows { tokens, width, .. } = queries.rows;
        cache.require_visible(how, tokens)?;
        let out = self.rows(tokens, width / cache.shape.key_width * cache.shape.value_width())?;
        let done = self.attend_by_library(queries, cache, how, &out)?;
        if done < tokens {
            self.attend_from(done, &queries.rows, cache, how, &out)?;
        }
        Ok(out)
    }

    /// The tiled shader for heads of this shape, if there is one that may run.
    fn attention_tiles(&self, shape: CacheShape) -> Option<Shader> {
        let shader = match shape.key_width.max(shape.value_width()) {
            ..=128 => Shader::AttendTiles128,
            129..=256 => Shader::AttendTiles256,
            257..=576 => Shader::AttendTiles576,
            _ => return None,
        };
        let fits = shape.key_width.is_multiple_of(8) && shape.value_width().is_multiple_of(8);
        (fits && self.may_run(FastKernel::Shader(shader))).then_some(shader)
    }

    fn attend_from(
        &self,
        first: usize,
        queries: &Rows<D>,
        cache: &Cache<D>,
        how: &Attend,
        out: &Rows<D>,
    ) -> Result<()> {
        let (heads, value_width) = (queries.width / cache.shape.key_width, cache.shape.value_width());
        let (tokens, last) = (queries.tokens - first, how.range(queries.tokens - 1));
        let (words, mut selected) = (last.end.div_ceil(64), self.placeholder.clone());
        if how.selection.is_some() {
            selected = self.filled(&how.all_visible(queries.tokens, words))?;
        }
        let widest = last.len().max(how.range(first).len());
        let (sinks, work) = (self.vector(how.sinks)?, tokens * widest * (queries.width + out.width));
        let tiles = self.attention_tiles(cache.shape);
        for (piece, work) in self.pieces(tokens, if tiles.is_some() { work / FAST_KERNEL_SPEEDUP } else { work }) {
            let rows = piece.len() * heads / cache.shape.heads;
            let (shader, down, deep) = match tiles {
                Some(shader) => (shader, cache.shape.heads, rows.div_ceil(ATTENTION_ROWS)),
                None => (Shader::Attend, heads, piece.len()),
            };
            let attention = Attention {
                heads,
                value_width,
                parts: widest.div_ceil(PART_POSITIONS).min(MAX_PARTS.div_ceil(deep.min(piece.len()))),
                first_token: first + piece.start,
                position: how.position,
                block: how.block,
                two_way_end: how.two_way_end,
                window: how.window.map_or(last.end, |window| window.min(last.end)),
                scale: how.scale,
                soft_cap: how.soft_cap.unwrap_or(0.0),
                selection_words: if how.selection.is_some() { 2 * words } else { 0 },
                has_sinks: how.sinks.is_some(),
            };
            let parts = self.scratch(4 * piece.len() * heads * attention.parts * (value_width + 2))?;
            let mut bindings = Vec::from_iter(tiles.map(|_| by_value(Items { count: rows })).transpose()?);
            bindings.extend([by_value(attention)?, by_value(cache.entries())?]);
            bindings.extend([&queries.memory, &cache.keys, &cache.values, &selected, &parts].map(Memory::bind));
            self.run_heavy(shader, None, [attention.parts, down, deep], work, bindings)?;

            let count = piece.len() * out.width;
            let bindings =
                vec![by_value(Items { count })?, by_value(attention)?, parts.bind(), sinks.bind(), out.bind()];
            self.run_items(Shader::Merge, count, bindings)?;
        }
        Ok(())
    }

    pub(super) fn score_positions(
        &self,
        queries: &Rows<D>,
        weights: &Rows<D>,
        cache: &Cache<D>,
        position: usize,
    ) -> Result<Rows<D>> {
        let out = self.rows(queries.tokens, position + queries.tokens)?;
        let (count, width) = (out.count(), cache.shape.key_width);
        for (piece, work) in self.pieces(count.div_ceil(WIDE), count * queries.width) {
            let indexing =
                IndexArgs { first_item: piece.start * WIDE, count, positions: out.width, heads: weights.width, width };
            let bindings = vec![by_value(indexing)?, queries.bind(), weights.bind(), cache.keys.bind(), out.bind()];
            self.run_heavy(Shader::Index, None, [piece.len(), 1, 1], work, bindings)?;
        }
        Ok(out)
    }
}
