//! Writes a step's keys and values to the KV cache, with their norms and RoPE applied on the way.

use super::{Planes, Store, declarations};
use crate::backend::cuda::operand::{FusedInput, Operand};
use crate::backend::cuda::program::{Kernel, Program, Setting, source};
use crate::backend::cuda::{Cache, Cuda, Grid, Rows};
use crate::backend::shaders::arguments::WIDE;
use crate::backend::{CacheShape, KeysAndValues, Result};

/// A wider head would not fit a warp's registers.
pub const MAX_HEAD_WIDTH: usize = 1024;

static STORE: Kernel = Kernel {
    name: "store_heads",
    declarations,
    files: &[source!("tensor.cuh"), source!("heads.cuh"), source!("store.cu")],
};

/// A step's keys and values, left with only the norms and the RoPE that the kernels can apply.
pub struct NewEntries {
    keys: FusedInput,
    values: Option<FusedInput>,
}

impl NewEntries {
    pub fn operands(&self) -> (Operand, Operand) {
        (self.keys.operand(), self.values.as_ref().map(FusedInput::operand).unwrap_or_default())
    }
}

impl Cache {
    pub(super) fn planes(&self) -> Planes {
        let Self { shape, capacity, ref keys, ref values, .. } = *self;
        let (CacheShape { heads, key_width, .. }, value_width) = (shape, shape.stored_value_width());
        Planes { keys: keys.into(), values: values.into(), heads, capacity, key_width, value_width }
    }
}

impl Cuda {
    pub fn new_entries(&self, cache: &Cache, position: usize, new: KeysAndValues<Rows>) -> Result<NewEntries> {
        cache.claim(position..position + new.keys.rows.tokens)?;
        let fit = |x, width| self.by_heads(self.head_input(x)?, width);
        let keys = fit(new.keys, cache.shape.key_width)?;
        let values = new.values.map(|values| fit(values, cache.shape.value_width())).transpose()?;
        Ok(NewEntries { keys, values })
    }

    /// Writes the entries in a launch of their own.
    pub fn store_entries(&self, cache: &Cache, position: usize, new: NewEntries) -> Result<()> {
        let (key_width, value_width) = (cache.shape.key_width, cache.shape.stored_value_width());
        let widest = key_width.max(value_width).next_multiple_of(64);
        let program = Program { kernel: &STORE, settings: vec![("MAX_WIDTH", Setting::Number(widest))] };
        let fits = key_width % 8 == 0 && value_width % 8 == 0 && widest <= MAX_HEAD_WIDTH;
        if !fits {
            self.decline(&STORE, || format!("keys of {key_width} values and values of {value_width}"));
        }
        if !fits || !self.may_run(&program) {
            let values = new.values.map(|values| self.apply_norm_and_rope(values)).transpose()?;
            return self.portable.store_entries(cache, position, &self.apply_norm_and_rope(new.keys)?, values.as_ref());
        }
        // This must match `HEAD_LANES` in `heads.cuh`.
        let lanes = (widest / 16).next_power_of_two().clamp(8, 32);
        let (tokens, position) = (new.keys.rows.tokens, self.position(position)?);
        let blocks = [(tokens * cache.shape.heads).div_ceil(WIDE / lanes), 1 + usize::from(new.values.is_some()), 1];
        let (keys, values) = new.operands();
        let store = Store { cache: cache.planes(), keys, values, position: (&position).into(), tokens };
        self.launch(program, Grid::wide(blocks), &store)
    }

    /// Runs first whatever the kernels cannot fuse. They take only a norm of each head, and RoPE in multiples of four
    /// pairs.
    pub(super) fn by_heads(&self, x: FusedInput, width: usize) -> Result<FusedInput> {
        if x.rope.as_ref().is_some_and(|(rotation, _)| rotation.head_width != width || rotation.pairs % 4 != 0) {
            return Ok(self.apply_norm_and_rope(x)?.into());
        }
        if x.norm.as_ref().is_some_and(|norm| norm.width != width) {
            return Ok(FusedInput { rows: self.apply_norm(&x)?, norm: None, rope: x.rope });
        }
        Ok(x)
    }
}
