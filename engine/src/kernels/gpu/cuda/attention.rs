//! The cache, and attention over it.

use super::value::Pending;
use super::{Cache, Cuda, Rows};
use crate::kernels::{Attend, Backend, Result};

impl Cuda {
    pub(super) fn store_entries(
        &self,
        cache: &Cache,
        position: usize,
        keys: Pending,
        values: Option<Pending>,
    ) -> Result<()> {
        let values = values.map(|values| self.complete(&values)).transpose()?;
        self.plain.store_entries(cache, position, &*self.complete(&keys)?, values.as_deref())
    }

    pub(super) fn attend_all(&self, queries: &Pending, cache: &Cache, how: &Attend) -> Result<Rows> {
        self.plain.attend(&*self.complete(queries)?, cache, how)
    }
}
