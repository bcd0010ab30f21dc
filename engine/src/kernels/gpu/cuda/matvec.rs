//! Products of a few tokens, which are bound by reading the weights.

use std::sync::Arc;

use super::product::{Destination, GatedProduct, Product};
use super::value::Pending;
use super::{Cuda, Group, Rows};
use crate::kernels::Result;

/// A step's size for each program that this module can choose.
pub const PROBED_TOKENS: &[usize] = &[1];

impl Cuda {
    pub(super) fn matvec_product(&self, _product: &Product, _to: Destination) -> Result<bool> {
        Ok(false)
    }

    pub(super) fn matvec_projections(&self, _x: &Pending, _groups: &[Arc<Group>]) -> Result<Option<Vec<Rows>>> {
        Ok(None)
    }

    pub(super) fn matvec_gated(&self, _gated: &GatedProduct) -> Result<Option<Rows>> {
        Ok(None)
    }
}
