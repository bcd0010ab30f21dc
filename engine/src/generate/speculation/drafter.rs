//! The interface of everything that guesses a reply's next tokens.

use crate::backend::sampling::{SampleRequest, Sampled};
use crate::job::{Abort, Job};
use crate::model::Sequence;

/// Guesses the tokens that the target will sample, one at a time. A guess can only change how fast a reply comes.
///
/// Each method gets the `target`, which holds exactly the accepted tokens, and must leave those as they are. If a
/// method fails, the user is warned and the drafter is dropped.
pub trait Drafter: Send {
    /// What a warning calls the drafter, such as "the MTP head".
    fn name(&self) -> String;

    /// An estimate of what one guess costs, in the target's steps of one token. Measured times correct it.
    fn cost(&self) -> f64;

    /// Drops whatever earlier replies have left that could change a guess. It is called before a reply whose drafts
    /// must be the same in every run.
    fn forget(&mut self, _target: &mut Sequence) {}

    /// Reads the target's tokens that the drafter has not seen, and returns how many it read. It is called before each
    /// draft, but any number of the target's steps, rewinds and replies may lie between two drafts.
    ///
    /// Reading more than `budget` tokens is not worth its time, so a drafter that can skip older ones should.
    fn catch_up(&mut self, _target: &mut Sequence, _budget: usize, _job: &Job<'_>) -> Result<usize, Abort> {
        Ok(0)
    }

    /// Guesses the token that follows `draft`, or returns `None` to end the draft. The first call for a draft has no
    /// guesses, and each later one has one more.
    fn guess(&mut self, target: &mut Sequence, draft: &Draft<'_>, job: &Job<'_>) -> Result<Option<Guess>, Abort>;
}

/// A draft so far.
pub struct Draft<'a> {
    /// The token that the target has sampled and is about to read.
    pub next: u32,
    /// The guesses that follow `next`.
    pub guesses: &'a [Guess],
    /// The rules and the random number with which the target will sample the token that is to be guessed. A drafter
    /// that samples by them agrees with the target more often. The request asks for log-probabilities.
    pub request: SampleRequest<'a>,
}

impl Draft<'_> {
    /// The token that the next guess follows.
    pub fn last_token(&self) -> u32 {
        self.guesses.last().map_or(self.next, |guess| guess.token)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: u32,
    /// The drafter's own estimate, from 0 to 1, that the guess is right if the earlier ones are. The policy calibrates it.
    pub confidence: f64,
}

impl Guess {
    /// The guess that a drafter has sampled with [`Draft::request`], or `None` if its logits were not finite.
    pub fn sampled(sampled: Sampled) -> Option<Self> {
        let Sampled::Token(choice) = sampled else { return None };
        let logprobs = choice.logprobs?;
        Some(Self { token: choice.token, confidence: logprobs.probability(logprobs.logit) })
    }
}
