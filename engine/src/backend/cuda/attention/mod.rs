//! Attention over the KV cache.

mod layout;
pub mod probes;
mod store;

use std::cell::{Cell, RefCell};

use half::f16;
use layout::{FEW_ROWS, Layout};
use store::{MAX_HEAD_WIDTH, NewEntries};

use super::operand::{FusedInput, Operand};
use super::pointer::{In, Out};
use super::program::{Kernel, Program, source};
use super::{Cache, Cuda, Grid, Memory, Rows};
use crate::backend::shaders::abi::arguments;
use crate::backend::{Attend, Backend, CacheShape, Result};

arguments! {
    /// The number of parts that a merging thread loads before it uses the first.
    const MERGED_AT_ONCE = 16;
    ---
    struct Planes {
        keys: Out<f16>,
        values: Out<f16>,
        heads: usize,
        /// The number of slots. A position's slot is its remainder by this.
        capacity: usize,
        key_width: usize,
        /// The stored width of the values, which is zero if they are a prefix of the keys.
        value_width: usize,
    }

    struct Store { cache: Planes, keys: Operand, values: Operand, position: In<u32>, tokens: usize }

    struct Parts {
        /// The weighted values, as `[part][row][width]`. With one part, this is `out`.
        sums: Out<f32>,
        /// Each `[part][row]`'s softmax state: the score whose weight is one, and the sum of the weights.
        scales: Out<f32>,
        out: Out<f32>,
        count: usize,
        rows: usize,
        width: usize,
    }

    struct AttentionArgs {
        cache: Planes,
        queries: Operand,
        /// The step's keys and values if this launch writes them to the cache, and otherwise null.
        keys: Operand,
        values: Operand,
        parts: Parts,
        position: In<u32>,
        sinks: In<f32>,
        /// The sparse selection, as `selection_words` words of 64 bits for each token. It is null if attention is
        /// dense.
        selected: In<u32>,
        /// Counters of the finished parts of each block's rows. They are null unless this launch merges the parts.
        finished: Out<u32>,
        selection_words: usize,
        tokens: usize,
        /// The number of query heads that share one cache head.
        group: usize,
        last_row_block: usize,
        block: usize,
        two_way_end: usize,
        window: usize,
        scale: f32,
        /// The cap on the scores, which only a program with `SOFT_CAP` reads.
        soft_cap: f32,
    }
}

static ATTEND: Kernel = Kernel {
    name: "attend_tiles",
    declarations,
    files: &[
        source!("tensor.cuh"),
        source!("heads.cuh"),
        source!("parts.cuh"),
        source!("attention_warp.cuh"),
        source!("attention_block.cuh"),
        source!("attention_results.cuh"),
        source!("attention.cu"),
    ],
};
static MERGE: Kernel =
    Kernel { name: "merge_attention", declarations, files: &[source!("parts.cuh"), source!("merge.cu")] };

/// Launches are planned for the depth's next power of two, and at least for this, so that they seldom change and can
/// stay a graph.
const MIN_PLANNED_DEPTH: usize = 256;
/// The most rounds of loads for a merge inside the attention kernel. With more, a separate launch is faster.
const MAX_MERGE_ROUNDS: usize = 4;
/// The longest step whose keys and values the attention kernel writes itself.
const MAX_FUSED_TOKENS: usize = 16;
const COUNTERS: usize = 1024;
/// Roughly how many multiply-adds the tensor cores do in the time that a portable shader does one.
const TENSOR_CORE_SPEEDUP: usize = 128;

#[derive(Default)]
pub struct Attention {
    /// The counters for [`AttentionArgs::finished`], which are zero between launches.
    counters: RefCell<Option<Memory>>,
    /// A number of parts that overrides the plan. Probes and tests set it, since their caches are too short to be
    /// split.
    pub forced_parts: Cell<Option<usize>>,
}

/// The launches for one step of one layer.
struct Plan {
    layout: Layout,
    program: Program,
    group: usize,
    row_blocks: usize,
    /// An upper bound on the number of positions that a row sees.
    positions: usize,
    parts: usize,
    /// The program that merges the parts, if they need a launch of their own.
    merge: Option<Program>,
}

fn planned_depth(depth: usize) -> usize {
    depth.next_power_of_two().max(MIN_PLANNED_DEPTH)
}

impl Cuda {
    /// Writes the `new` entries to the cache, in the same launch if the step is short, and attends.
    pub(super) fn attend_all(
        &self,
        queries: FusedInput,
        mut new: Option<NewEntries>,
        cache: &Cache,
        how: &Attend,
    ) -> Result<Rows> {
        let (shape, tokens) = (cache.shape, queries.rows.tokens);
        cache.require_visible(how, tokens)?;
        let Some(plan) = self.plan_attention(&queries.rows, shape, how) else {
            if let Some(new) = new {
                self.store_entries(cache, how.position, new)?;
            }
            return self.portable.attend(&self.apply_norm_and_rope(queries)?, cache, how);
        };
        // Blocks cannot wait for each other, so the kernel can write the new entries only if each has a single reader.
        let fuses_store = tokens <= MAX_FUSED_TOKENS && plan.layout.few_rows && plan.row_blocks == 1;
        if let Some(new) = new.take_if(|_| !fuses_store) {
            self.store_entries(cache, how.position, new)?;
        }
        let queries = self.by_heads(queries, shape.key_width)?;
        let (rows, width) = (tokens * shape.heads * plan.group, shape.value_width());
        let out = self.portable.rows(tokens, shape.heads * plan.group * width)?;
        let sums = (plan.parts > 1).then(|| self.portable.scratch(4 * plan.parts * rows * (width + 2))).transpose()?;
        let parts = Parts {
            sums: sums.as_ref().unwrap_or(out.memory()).into(),
            scales: sums.as_ref().map(|sums| Out::at(sums, 4 * plan.parts * rows * width)).unwrap_or_default(),
            out: out.memory().into(),
            count: plan.parts,
            rows,
            width,
        };
        let position = self.position(how.position)?;
        let sinks = how.sinks.map(|sinks| self.portable.vector(Some(sinks))).transpose()?;
        let selection = self.selection_bits(how, tokens)?;
        let finished = (plan.parts > 1 && plan.merge.is_none()).then(|| self.counters()).transpose()?;
        let (keys, values) = new.as_ref().map(NewEntries::operands).unwrap_or_default();
        let mut arguments = AttentionArgs {
            cache: cache.planes(),
            queries: queries.operand(),
            keys,
            values,
            parts,
            position: (&position).into(),
            sinks: sinks.as_ref().into(),
            selected: selection.as_ref().map(|(bits, _)| bits).into(),
            finished: finished.as_ref().into(),
            selection_words: selection.as_ref().map_or(0, |&(_, words)| words),
            tokens,
            group: plan.group,
            last_row_block: 0,
            block: how.block,
            two_way_end: how.two_way_end,
            window: how.window.unwrap_or(usize::MAX).min(u32::MAX as usize),
            scale: how.scale,
            soft_cap: how.soft_cap.unwrap_or(0.0),
        };
        let (threads, shared_bytes) = (plan.layout.threads(), plan.layout.shared_bytes());
        let work = rows * plan.positions * (shape.key_width + width) / TENSOR_CORE_SPEEDUP;
        for (piece, _) in self.portable.pieces(plan.row_blocks, work) {
            arguments.last_row_block = piece.end - 1;
            let blocks = [piece.len() * shape.heads, plan.parts, 1];
            self.launch(plan.program.clone(), Grid { blocks, threads, shared_bytes }, &arguments)?;
        }
        if let Some(merge) = plan.merge {
            self.launch(merge, Grid::items(rows * width / 4), &arguments.parts)?;
        }
        Ok(out)
    }

    /// Returns `None` to leave the step to the portable path.
    fn plan_attention(&self, queries: &Rows, shape: CacheShape, how: &Attend) -> Option<Plan> {
        let (device, key_width, width) = (self.stream().device, shape.key_width, shape.value_width());
        let group = queries.width / key_width / shape.heads;
        let rows = Some(queries.tokens * group).filter(|&rows| rows > 0)?;
        let copies_whole = [key_width, width].iter().all(|it| it % 8 == 0 && (1..=MAX_HEAD_WIDTH).contains(it));
        let Some(layout) = Layout::choose(shape, rows <= FEW_ROWS, device).filter(|_| copies_whole) else {
            self.decline(&ATTEND, || format!("keys of {key_width} values and values of {width}"));
            return None;
        };
        let settings = layout.settings(how.soft_cap.is_some());
        let program = Some(Program { kernel: &ATTEND, settings }).filter(|it| self.may_run(it))?;

        let (row_blocks, depth) = (rows.div_ceil(layout.block_rows()), how.position + queries.tokens);
        let ahead = how.two_way_end.saturating_sub(how.position);
        let positions = planned_depth(depth).min(how.window.map_or(usize::MAX, |window| window.saturating_add(ahead)));
        let blocks = row_blocks * shape.heads;
        let best = || layout::parts(positions, blocks, device.multiprocessors);
        let parts = self.attention.forced_parts.get().unwrap_or_else(best);
        let rounds =
            (rows.min(layout.block_rows()) * width / 4).div_ceil(layout.threads()) * parts.div_ceil(MERGED_AT_ONCE);
        let plan = Plan { layout, program, group, row_blocks, positions, parts, merge: None };
        if parts == 1 || layout.few_rows && rounds <= MAX_MERGE_ROUNDS && blocks <= COUNTERS {
            return Some(plan);
        }
        let merge = MERGE.program();
        Some(if self.may_run(&merge) { Plan { merge: Some(merge), ..plan } } else { Plan { parts: 1, ..plan } })
    }

    /// Uploads the sparse selection, and returns it with the number of words for each token. There is one spare word,
    /// since a span of positions may start anywhere.
    fn selection_bits(&self, how: &Attend, tokens: usize) -> Result<Option<(Memory, usize)>> {
        let words = (how.position + tokens).div_ceil(64) + 1;
        how.selection.map(|_| Ok((self.input(&how.all_visible(tokens, words))?, words))).transpose()
    }

    fn counters(&self) -> Result<Memory> {
        let counters = &mut *self.attention.counters.borrow_mut();
        match counters {
            Some(counters) => Ok(counters.clone()),
            None => Ok(counters.insert(self.portable.filled(&[0u32; COUNTERS])?).clone()),
        }
    }
}
