//! Hands attention to a library's kernels.

use super::arguments::Items;
use super::cache::Cache;
use super::check::FastKernel;
use super::driver::Driver;
use super::heads::Queries;
use super::library::{AttentionCall, LibraryKernel};
use super::memory::{Memory, Rows};
use super::source::Shader;
use super::{Gpu, by_value};
use crate::backend::{Attend, Result};

impl<D: Driver> Gpu<D> {
    /// Runs a library's kernel on as many of the first queries as it takes, and returns their number. Such a kernel has
    /// one type for all its buffers, so queries and results are cast through f16.
    pub(super) fn attend_by_library(
        &self,
        queries: &Queries<D>,
        cache: &Cache<D>,
        how: &Attend,
        out: &Rows<D>,
    ) -> Result<usize> {
        let Some(call) = D::Library::for_attention(cache.shape, how, out.tokens) else { return Ok(0) };
        if cache.wraps(&call.positions) || !self.may_run(FastKernel::Library(call.kernel)) {
            return Ok(0);
        }
        let (count, width) = (call.tokens * out.width, cache.shape.key_width);
        let (heads, work) = (out.width / width, 2 * count * call.positions.len());
        let halves = match &queries.halves {
            Some(halves) => halves.clone(),
            None => {
                let halves = self.scratch(2 * count)?;
                self.cast(Shader::CastToF16, count, &queries.rows.memory, &halves)?;
                halves
            }
        };
        let (results, start) = (self.scratch(2 * count)?, 2 * (call.positions.start % cache.capacity) * width);
        for (tokens, work) in self.library_pieces(call.tokens, work) {
            let positions = call.positions.start..how.range(tokens.end - 1).end;
            let [halves, results] = [&halves, &results].map(|it| it.bind_from(2 * tokens.start * out.width));
            let bindings = [halves, cache.keys.bind_from(start), cache.values.bind_from(start), results];
            let piece = AttentionCall { kernel: call.kernel, tokens: tokens.len(), positions };
            self.launch(D::Library::attention(&piece, heads, cache.entries(), how.scale, work, bindings))?;
        }
        self.cast(Shader::CastToF32, count, &results, &out.memory)?;
        Ok(call.tokens)
    }

    fn cast(&self, shader: Shader, count: usize, from: &Memory<D>, to: &Memory<D>) -> Result<()> {
        self.run_items(shader, count, vec![by_value(Items { count })?, from.bind(), to.bind()])
    }
}
