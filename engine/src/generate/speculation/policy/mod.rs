//! Decides which drafter guesses and how many of its guesses a step verifies, from measured acceptance and cost.
//!
//! The policy reads no clock and runs no model: it is told what happened. Costs are in plain steps, and a *rate* is
//! tokens for each unit of cost, so plain decoding has a rate of one. Before each step, the speculator calls:
//!
//! 1. [`Policy::weigh_lookup`]. If that takes any guesses, they are the draft.
//! 2. [`Policy::reading_budget`], and [`Policy::note_reading`] once the trained drafter has caught up.
//! 3. [`Policy::wants_guess`] before each guess, and [`Policy::weigh_guesses`] after the last.

mod acceptance;
mod account;
mod tally;
mod timing;

use std::time::Duration;

use acceptance::Acceptance;
use account::Account;
use tally::Tally;
use timing::Timing;

use super::drafter::Guess;
use crate::model::WIDEST_DRAFT_STEP;

/// Costs are uncertain, so a draft from prompt lookup must promise at least this rate.
const MARGIN: f64 = 1.15;
/// The rate that a trained drafter is assumed to reach, and the cost of the drafts whose measurement counts as much.
const PRIOR_RATE: (f64, f64) = (1.2, 4.0);
/// The rate of a good drafter on easy text, with its weight.
const HOPED_RATE: (f64, f64) = (2.5, 2.0);
/// What each step keeps of the earlier measurements of a trained drafter.
const FADE: f64 = 0.95;
/// The estimated cost of reading a token in a wide step, as a share of the cost of a guess.
const READING_SHARE: f64 = 0.15;
/// A drafter may always read this many tokens, as it could hardly guess from fewer.
const LEAST_READING: usize = 32;

pub struct Policy {
    timing: Timing,
    lookup: Acceptance,
    trained: Option<Trained>,
}

/// What is known of the trained drafter.
struct Trained {
    /// The estimated cost of a guess.
    estimate: f64,
    acceptance: Acceptance,
    account: Account,
    guess_cost: Tally,
    /// The cost of each token in catching up.
    reading_cost: Tally,
    rate: Tally,
    /// The last draft, until it is known how much of it was right.
    open: Option<OpenDraft>,
}

struct OpenDraft {
    /// The cost of the guesses, and of the step once it has run.
    cost: f64,
    verified: usize,
    accepted: usize,
}

impl Policy {
    /// `step_cost` estimates the cost of a step of two or more tokens, and `guess_cost` that of the trained drafter's
    /// guess, if there is such a drafter.
    pub fn new(step_cost: impl Fn(usize) -> f64, guess_cost: Option<f64>) -> Self {
        Self { timing: Timing::new(step_cost), lookup: Acceptance::default(), trained: guess_cost.map(Trained::new) }
    }

    /// Starts a reply that goes by the clock, and by all that earlier replies have shown.
    pub fn begin_timed_reply(&mut self) {
        self.timing.begin_timed_reply();
        self.lookup.expect(&[]);
        if let Some(trained) = &mut self.trained {
            trained.settle();
            trained.acceptance.expect(&[]);
        }
    }

    /// Starts a reply that goes by neither.
    pub fn begin_repeatable_reply(&mut self) {
        *self = Self::new(|width| self.timing.estimate(width), self.trained.as_ref().map(|trained| trained.estimate));
    }

    pub fn drop_drafter(&mut self) {
        self.trained = None;
    }

    /// Records the reply's next token.
    pub fn note_token(&mut self, token: u32) {
        self.lookup.check(token);
        let Some(trained) = &mut self.trained else { return };
        trained.account.note_token();
        let was_guessed = trained.acceptance.check(token);
        match &mut trained.open {
            Some(draft) if was_guessed && draft.accepted < draft.verified => draft.accepted += 1,
            _ => trained.settle(),
        }
    }

    /// Records the time of the target's step.
    pub fn note_step(&mut self, width: usize, took: Duration) {
        let cost = self.timing.note_step(width, took);
        let Some(trained) = &mut self.trained else { return };
        trained.rate.fade(FADE);
        if let Some(draft) = &mut trained.open {
            draft.cost += cost;
        }
    }

    /// How many of prompt lookup's `guesses` the step should verify. It is none if the trained drafter promises more.
    pub fn weigh_lookup(&mut self, guesses: &[Guess]) -> usize {
        self.lookup.expect(guesses);
        if self.timing.needs_plain_step() {
            return 0;
        }
        let rival = self.trained.as_ref().filter(|trained| trained.account.may_draft());
        let (mut best, mut best_rate) = (0, rival.map_or(MARGIN, |trained| trained.hoped_rate().max(MARGIN)));
        let (mut all_right, mut tokens) = (1.0, 1.0);
        for (length, guess) in (1..).zip(guesses) {
            all_right *= self.lookup.of(guess);
            tokens += all_right;
            let rate = tokens / self.timing.step(length + 1);
            if rate > best_rate {
                (best, best_rate) = (length, rate);
            }
        }
        best
    }

    /// How many tokens the trained drafter may read to catch up, or `None` if it is not to draft now.
    pub fn reading_budget(&self) -> Option<usize> {
        let trained = self.trained.as_ref().filter(|it| it.account.may_draft() && !self.timing.needs_plain_step())?;
        Some(LEAST_READING.max((trained.account.reading_budget() / trained.reading_cost()) as usize))
    }

    /// Records that the trained drafter read so many `tokens` to catch up.
    pub fn note_reading(&mut self, tokens: usize, took: Duration) {
        let Some(trained) = self.trained.as_mut().filter(|_| tokens > 0) else { return };
        let expected = trained.guess_cost().max(tokens as f64 * trained.reading_cost());
        // Long reads are too rare to correct a wrong estimate little by little.
        let cost = self.timing.cost_of(took, expected, 4.0 * expected + 2.0);
        trained.account.pay_for_reading(cost);
        // A narrow step costs about as much as a guess, and says little about wide ones.
        if tokens >= LEAST_READING {
            trained.reading_cost.fade(FADE);
            trained.reading_cost.add(cost, tokens as f64);
        }
    }

    /// Whether the trained drafter should add to `guesses`. It should if some number of further guesses promises more
    /// tokens than their cost would bring at the drafter's usual rate.
    pub fn wants_guess(&self, guesses: &[Guess]) -> bool {
        let Some(trained) = &self.trained else { return false };
        // Only a guess can show that a drafter has become better. The account bounds what such guesses cost.
        if guesses.is_empty() {
            return true;
        }
        let cost = |length: usize| length as f64 * trained.guess_cost() + self.timing.step(length + 1);
        let mut all_right: f64 = guesses.iter().map(|guess| trained.acceptance.of(guess)).product();
        let mut gained = 0.0;
        for length in guesses.len() + 1..WIDEST_DRAFT_STEP {
            if cost(length) - 1.0 > trained.account.stake() {
                break;
            }
            all_right *= trained.acceptance.of_any();
            gained += all_right;
            if gained > trained.rate() * (cost(length) - cost(guesses.len())) {
                return true;
            }
        }
        false
    }

    /// How many of the trained drafter's `guesses`, which `took` so long, the step should verify.
    pub fn weigh_guesses(&mut self, guesses: &[Guess], took: Duration) -> usize {
        let Some(trained) = &mut self.trained else { return 0 };
        let (mut best, mut best_profit) = (0, 0.0);
        let (mut all_right, mut gained) = (1.0, 0.0);
        for (length, guess) in (1..).zip(guesses) {
            all_right *= trained.acceptance.of(guess);
            gained += all_right;
            let profit = gained - trained.rate() * (self.timing.step(length + 1) - 1.0);
            if profit > best_profit {
                (best, best_profit) = (length, profit);
            }
        }
        let attempts = guesses.len().max(1) as f64;
        let expected = attempts * trained.guess_cost();
        let cost = self.timing.cost_of(took, expected, 2.0 * expected + 0.5);
        trained.guess_cost.fade(FADE);
        trained.guess_cost.add(cost, attempts);
        trained.acceptance.expect(guesses);
        trained.open = Some(OpenDraft { cost, verified: best, accepted: 0 });
        best
    }
}

impl Trained {
    fn new(estimate: f64) -> Self {
        Self {
            estimate,
            acceptance: Acceptance::default(),
            account: Account::new(),
            guess_cost: Tally::default(),
            reading_cost: Tally::default(),
            rate: Tally::default(),
            open: None,
        }
    }

    fn guess_cost(&self) -> f64 {
        self.guess_cost.mean_with(self.estimate, 2.0)
    }

    fn reading_cost(&self) -> f64 {
        self.reading_cost.mean_with(READING_SHARE * self.estimate, LEAST_READING as f64)
    }

    /// The rate of the drafter's latest drafts, or that of plain decoding if it is higher.
    fn rate(&self) -> f64 {
        self.rate.mean_with(PRIOR_RATE.0, PRIOR_RATE.1).max(1.0)
    }

    /// The rate that prompt lookup has to beat. It rises while the drafter is not asked, or a lookup that is only fair
    /// would keep a better drafter from ever being measured.
    fn hoped_rate(&self) -> f64 {
        if self.account.is_probing() { self.rate() } else { self.rate.mean_with(HOPED_RATE.0, HOPED_RATE.1) }
    }

    fn settle(&mut self) {
        let Some(draft) = self.open.take() else { return };
        // A cancelled step has reported no cost.
        let (tokens, cost) = ((1 + draft.accepted) as f64, draft.cost.max(1.0));
        self.account.settle_draft(tokens - cost);
        self.rate.add(tokens, cost);
    }
}

#[cfg(test)]
mod tests;
