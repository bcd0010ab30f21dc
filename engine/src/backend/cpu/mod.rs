//! The fast CPU back end. Its kernels read weights from the mapped file, in their stored format.

mod attention;
mod buffers;
mod by_input;
mod cache;
mod chains;
mod convolution;
mod delta;
mod elementwise;
mod float_panel;
mod float_rows;
mod input;
mod integer_panel;
mod integer_rows;
mod integer_unpack;
mod mlp;
mod packed;
#[cfg(unix)]
mod pages;
mod panel;
mod parts;
mod pool;
mod product;
mod reordered;
mod rows;
mod scan;
mod softmax;
mod tile;
#[cfg(target_arch = "x86_64")]
mod word_panel;

use std::io::{Read, Write};
use std::ops::Range;

use buffers::{BufferPool, Rows};
use cache::Cache;
use pool::Pool;
use product::Product;

use super::{
    Attend, Backend, CacheShape, Convolution, DeltaRule, Experts, Gating, Mlp, Norm, Pairing, Pointwise, Result, Scan,
};
use crate::simd::InstructionSet;
use crate::weights::{Linear, Matrix};

pub struct Cpu {
    set: InstructionSet,
    pool: Pool,
    memory: BufferPool,
}

impl Cpu {
    /// Whether [`Backend::release`] gives memory back. On Windows a cache is a section of the paging file, which is
    /// committed as a whole and cannot be decommitted in part.
    pub const RELEASES_PAGES: bool = cfg!(unix);

    pub fn new(set: InstructionSet, threads: usize) -> std::io::Result<Self> {
        Ok(Self { set, pool: Pool::new(threads)?, memory: BufferPool::default() })
    }

    /// Has `multiply` fill in the product of all of `x` with each of the `linears`.
    fn project_by<const N: usize>(
        &self,
        x: &Rows,
        linears: [&Linear; N],
        multiply: impl Fn(Vec<Product>),
    ) -> [Rows; N] {
        let tokens: Vec<usize> = (0..x.tokens()).collect();
        let mut outs = linears.map(|linear| self.memory.rows(tokens.len(), linear.outputs()));
        let products = linears.into_iter().zip(&mut outs);
        multiply(products.map(|(linear, out)| Product { linear, tokens: &tokens, out: &mut out.values }).collect());
        outs
    }

    /// Transposes `[head][token][width]` to one row of all heads for each token.
    fn by_token(&self, by_head: &Rows, tokens: usize) -> Rows {
        let (heads, width) = (by_head.tokens() / tokens, by_head.width);
        let mut out = self.memory.rows(tokens, heads * width);
        self.pool.rows(&mut out.values, width, |row, out| {
            out.copy_from_slice(by_head.row(row % heads * tokens + row / heads))
        });
        out
    }
}

impl Backend for Cpu {
    type Rows = Rows;
    type Cache = Cache;

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows> {
        let mut rows = self.memory.rows(values.len() / width, width);
        rows.values.copy_from_slice(values);
        Ok(rows)
    }

    fn download(&self, x: &Rows) -> Result<Vec<f32>> {
        Ok(x.values.to_vec())
    }

    fn tokens(&self, x: &Rows, range: Range<usize>) -> Result<Rows> {
        self.upload(&x.values[range.start * x.width..range.end * x.width], x.width)
    }

    fn columns(&self, x: &Rows, heads: usize, range: Range<usize>) -> Result<Rows> {
        let (mut out, width) = (self.memory.rows(x.tokens(), heads * range.len()), x.width / heads);
        self.pool.rows(&mut out.values, range.len(), |head, out| {
            out.copy_from_slice(&x.values[head * width..][range.clone()]);
        });
        Ok(out)
    }

    fn join(&self, a: &Rows, b: &Rows, heads: usize) -> Result<Rows> {
        let (mut out, first, second) =
            (self.memory.rows(a.tokens(), a.width + b.width), a.width / heads, b.width / heads);
        self.pool.rows(&mut out.values, first + second, |head, out| {
            out[..first].copy_from_slice(&a.values[head * first..][..first]);
            out[first..].copy_from_slice(&b.values[head * second..][..second]);
        });
        Ok(out)
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], scale: f32) -> Result<Rows> {
        let mut out = self.memory.rows(tokens.len(), table.columns());
        self.pool.rows(&mut out.values, out.width, |token, out| {
            table.read_rows(self.set, tokens[token] as usize, out);
            out.iter_mut().for_each(|value| *value *= scale);
        });
        Ok(out)
    }

    fn add(&self, x: &mut Rows, y: &Rows, scale: f32) -> Result<()> {
        self.pool.rows(&mut x.values, x.width, |token, x| elementwise::add(self.set, x, y.row(token), scale));
        Ok(())
    }

    fn map(&self, x: &mut Rows, function: Pointwise) -> Result<()> {
        self.pool.chunks(&mut x.values, 1 << 14, |_, values| elementwise::map(self.set, values, function));
        Ok(())
    }

    fn gate(&self, mut gate: Rows, up: &Rows, gating: Gating) -> Result<Rows> {
        if gate.width != up.width {
            let single = std::mem::replace(&mut gate, self.memory.rows(up.tokens(), up.width));
            gate.values.chunks_mut(up.width).zip(single.values.iter()).for_each(|(row, value)| row.fill(*value));
        }
        self.pool
            .rows(&mut gate.values, up.width, |token, gate| elementwise::gate(self.set, gate, up.row(token), gating));
        Ok(gate)
    }

    fn norm(&self, x: &Rows, norm: &Norm) -> Result<Rows> {
        self.group_norm(x, norm, 1)
    }

    fn group_norm(&self, x: &Rows, norm: &Norm, groups: usize) -> Result<Rows> {
        let (mut out, width) = (self.memory.rows(x.tokens(), x.width), norm.weights.values().len() / groups);
        self.pool.rows(&mut out.values, width, |run, out| {
            elementwise::norm(self.set, &x.values[run * width..][..width], norm, run % groups * width, out);
        });
        Ok(out)
    }

    fn project<const N: usize>(&self, x: &Rows, linears: [&Linear; N]) -> Result<[Rows; N]> {
        Ok(self.project_by(x, linears, |products| self.multiply(&x.values, products)))
    }

    #[cfg(target_arch = "x86_64")]
    fn project_rounded<const N: usize>(&self, x: &Rows, linears: [&Linear; N]) -> Result<[Rows; N]> {
        if !linears.iter().all(|linear| word_panel::takes(self.set, linear)) {
            return self.project(x, linears);
        }
        Ok(self.project_by(x, linears, |products| word_panel::multiply(self, x, products)))
    }

    fn project_heads(&self, x: &Rows, linears: &[Linear]) -> Result<Rows> {
        let (tokens, heads, width) = (x.tokens(), linears.len(), linears[0].outputs());
        // Each head of each token is a row of the input. The products leave their rows head by head.
        let rows: Vec<usize> = (0..heads).flat_map(|head| (0..tokens).map(move |token| token * heads + head)).collect();
        let mut by_head = self.memory.rows(heads * tokens, width);
        self.multiply(&x.values, mlp::products(linears.iter().zip(rows.chunks(tokens)), &mut by_head.values).collect());
        Ok(self.by_token(&by_head, tokens))
    }

    fn mlp(&self, x: &Rows, mlp: &Mlp) -> Result<Rows> {
        Ok(mlp::run(self, x, &[(mlp, &(0..x.tokens()).collect::<Vec<_>>())]))
    }

    fn experts(&self, x: &Rows, routed_by: &Rows, experts: &Experts) -> Result<Rows> {
        let [logits] = self.project(routed_by, [&experts.router])?;
        Ok(mlp::experts(self, x, &logits, experts))
    }

    fn convolve(&self, x: &Rows, how: &Convolution, earlier: &mut Rows) -> Result<Rows> {
        Ok(convolution::run(self, x, how, earlier))
    }

    fn scan(&self, xbc: &Rows, dt: &Rows, scan: &Scan, memory: &mut Rows) -> Result<Rows> {
        Ok(scan::run(self, xbc, dt, scan, memory))
    }

    fn delta(&self, qkv: &Rows, a_and_b: [&Rows; 2], rule: &DeltaRule, memory: &mut Rows) -> Result<Rows> {
        Ok(delta::run(self, qkv, a_and_b, rule, memory))
    }

    fn rotate(&self, x: &mut Rows, heads: usize, angles: &Rows, pairing: Pairing) -> Result<()> {
        self.pool.rows(&mut x.values, x.width, |token, x| {
            elementwise::rotate(self.set, x, x.len() / heads, angles.row(token), pairing);
        });
        Ok(())
    }

    fn attend(&self, queries: &Rows, cache: &Cache, how: &Attend) -> Result<Rows> {
        Ok(attention::attend(self, queries, cache, how))
    }

    fn index(&self, queries: &Rows, weights: &Rows, cache: &Cache, position: usize) -> Result<Vec<f32>> {
        Ok(attention::index(self, queries, weights, cache, position))
    }

    fn cache_bytes(shape: CacheShape, positions: usize) -> u64 {
        Cache::bytes(shape, positions) as u64
    }

    fn cache(&self, shape: CacheShape, positions: usize) -> Result<Cache> {
        Ok(Cache::new(shape, positions)?)
    }

    fn store(&self, cache: &mut Cache, position: usize, keys: &Rows, values: Option<&Rows>) -> Result<()> {
        cache.store(&self.pool, position, keys, values);
        Ok(())
    }

    fn release(&self, cache: &mut Cache, positions: Range<usize>) {
        cache.release(positions);
    }

    fn export(&self, cache: &Cache, positions: Range<usize>, out: &mut dyn Write) -> Result<()> {
        Ok(cache.export(positions, out)?)
    }

    fn import(&self, cache: &mut Cache, positions: Range<usize>, input: &mut dyn Read) -> Result<()> {
        Ok(input.read_exact(cache.contents_mut(positions))?)
    }
}
