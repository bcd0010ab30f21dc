//! Chooses the drafters of a loaded model.

use super::drafter::Drafter;
use super::head::HeadDrafter;
use super::policy::Policy;
use crate::model::Network;

/// What speculation keeps from one reply of a loaded model to the next. Prompt lookup starts afresh with each reply.
pub struct Drafters {
    /// The trained drafter, which guesses wherever prompt lookup promises less.
    pub(super) trained: Option<Box<dyn Drafter>>,
    pub(super) policy: Policy,
}

impl Drafters {
    /// Chooses the drafters for `target`.
    pub fn new(target: &Network) -> Self {
        Self::with(target, HeadDrafter::new(target).map(|head| Box::new(head) as _))
    }

    pub(super) fn with(target: &Network, trained: Option<Box<dyn Drafter>>) -> Self {
        let policy = Policy::new(target.step_costs, trained.as_ref().map(|drafter| drafter.cost()));
        Self { trained, policy }
    }
}
