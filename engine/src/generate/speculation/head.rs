//! Drafts with the target's own draft head: an MTP head, or Gemma 4's assistant.

use super::drafter::{Draft, Drafter, Guess};
use crate::job::{Abort, Job, invalid};
use crate::model::weights::{ExpertBytes, stored_bytes};
use crate::model::{Network, Sequence};

/// The head's state is a part of the target's sequence, which keeps it in step. So there is nothing to catch up with.
pub struct HeadDrafter {
    name: &'static str,
    cost: f64,
}

impl HeadDrafter {
    /// Returns `None` if the target has no head.
    pub fn new(target: &Network) -> Option<Self> {
        let weights = &target.weights;
        let head = weights.draft_head.as_ref()?;
        // Both a guess and a step of one token take about as long as reading their weights.
        let shared_output = head.has_cache().then_some(&weights.head);
        let own = stored_bytes(head.always_read().into_iter().chain(shared_output));
        let guess = own + ExpertBytes::of(&head.layers).chosen;
        let step = weights.always_read_bytes() + ExpertBytes::of(&weights.layers).chosen;
        Some(Self { name: head.name(), cost: guess as f64 / step as f64 })
    }
}

impl Drafter for HeadDrafter {
    fn name(&self) -> String {
        format!("the {}", self.name)
    }

    fn cost(&self) -> f64 {
        self.cost
    }

    fn guess(&mut self, target: &mut Sequence, draft: &Draft<'_>, _: &Job<'_>) -> Result<Option<Guess>, Abort> {
        if !target.draft(draft.last_token(), draft.guesses.len())? {
            return Ok(None);
        }
        match Guess::sampled(target.sample_draft(&draft.request)?) {
            Some(guess) => Ok(Some(guess)),
            None => Err(invalid("draft", "Its logits are not finite.", "Download it again.")),
        }
    }
}
