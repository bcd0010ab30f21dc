//! Activations that are copied between the GPU and the CPU on demand.

use std::cell::OnceCell;

use super::Split;
use crate::backend::{Backend, Cpu, HeadRows, KeysAndValues, Normed, Result, Rope};

/// Activations on the GPU, on the CPU or on both. If both have them, the copies are equal.
pub struct Rows<G: Backend> {
    pub(super) on_gpu: OnceCell<G::Rows>,
    pub(super) on_cpu: OnceCell<<Cpu as Backend>::Rows>,
    pub(super) tokens: usize,
}

/// One side's back end, with access to that side's copy of any activations.
pub struct Half<'a, G: Backend, B: Backend> {
    split: &'a Split<G>,
    pub backend: &'a B,
    copy: fn(&Rows<G>) -> &OnceCell<B::Rows>,
    copy_mut: fn(&mut Rows<G>) -> &mut OnceCell<B::Rows>,
}

impl<G: Backend, B: Backend> Half<'_, G, B> {
    pub fn read<'x>(&self, x: &'x Rows<G>) -> Result<&'x B::Rows> {
        if let Some(here) = (self.copy)(x).get() {
            return Ok(here);
        }
        let values = self.split.download(x)?;
        let here = self.backend.upload(&values, (values.len() / x.tokens.max(1)).max(1))?;
        Ok((self.copy)(x).get_or_init(|| here))
    }

    /// Brings `x` to this side to be changed, and drops the other side's copy.
    pub fn write<'x>(&self, x: &'x mut Rows<G>) -> Result<&'x mut B::Rows> {
        *x = self.rows(self.take(x)?, x.tokens);
        Ok((self.copy_mut)(x).get_mut().expect("they were just put here"))
    }

    pub fn take(&self, x: &mut Rows<G>) -> Result<B::Rows> {
        self.read(x)?;
        Ok((self.copy_mut)(x).take().expect("reading brought them here"))
    }

    pub fn normed<'x>(&self, x: &Normed<'x, Rows<G>>) -> Result<Normed<'x, B::Rows>> {
        Ok(Normed::new(self.read(x.rows)?, x.norm))
    }

    pub fn head_rows<'x>(&self, mut x: HeadRows<'x, Rows<G>>) -> Result<HeadRows<'x, B::Rows>> {
        let rope = match x.rope {
            Some(Rope { heads, angles, pairing }) => Some(Rope { heads, angles: self.read(angles)?, pairing }),
            None => None,
        };
        Ok(HeadRows { rows: self.take(&mut x.rows)?, norm: x.norm, rope })
    }

    pub fn keys_and_values<'x>(&self, new: KeysAndValues<'x, Rows<G>>) -> Result<KeysAndValues<'x, B::Rows>> {
        let keys = self.head_rows(new.keys)?;
        Ok(KeysAndValues { keys, values: new.values.map(|values| self.head_rows(values)).transpose()? })
    }

    pub fn rows(&self, here: B::Rows, tokens: usize) -> Rows<G> {
        let mut rows = Rows { on_gpu: OnceCell::new(), on_cpu: OnceCell::new(), tokens };
        *(self.copy_mut)(&mut rows) = here.into();
        rows
    }
}

impl<G: Backend> Split<G> {
    pub(super) fn gpu_half(&self) -> Half<'_, G, G> {
        Half { split: self, backend: &self.gpu, copy: |x| &x.on_gpu, copy_mut: |x| &mut x.on_gpu }
    }

    pub(super) fn cpu_half(&self) -> Half<'_, G, Cpu> {
        Half { split: self, backend: &self.cpu, copy: |x| &x.on_cpu, copy_mut: |x| &mut x.on_cpu }
    }
}
