//! Chooses the drafters of a loaded model.

use super::draft_model::DraftModel;
use super::drafter::Drafter;
use super::head::HeadDrafter;
use super::policy::Policy;
use crate::load::LoadedDraft;
use crate::model::Network;

/// What speculation keeps from one reply of a loaded model to the next. Prompt lookup starts afresh with each reply.
pub struct Drafters {
    /// The trained drafter, which guesses wherever prompt lookup promises less.
    pub(super) trained: Option<Box<dyn Drafter>>,
    pub(super) policy: Policy,
}

impl Drafters {
    /// Chooses the drafters for `target`: its `draft` model, or else its own head if it has one.
    pub fn new(target: &Network, draft: Option<LoadedDraft>) -> Self {
        let trained: Option<Box<dyn Drafter>> = match draft {
            Some(LoadedDraft { name, sequence }) => Some(Box::new(DraftModel::new(name, sequence, target))),
            None => HeadDrafter::new(target).map(|head| Box::new(head) as _),
        };
        Self::with(target, trained)
    }

    pub(super) fn with(target: &Network, trained: Option<Box<dyn Drafter>>) -> Self {
        let step_cost = |width| target.step_costs.step(width) + target.step_costs.undoing();
        let policy = Policy::new(step_cost, trained.as_ref().map(|drafter| drafter.cost()));
        Self { trained, policy }
    }
}
