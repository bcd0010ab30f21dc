//! Calibrates a drafter's confidence against how often its guesses are right.

use std::collections::VecDeque;

use super::Guess;
use super::tally::Tally;

/// The confidences at which one class of guesses ends and the next begins.
const CLASS_BOUNDS: [f64; 9] = [0.2, 0.35, 0.5, 0.6, 0.75, 0.85, 0.93, 0.97, 0.99];
/// A drafter's own confidence counts as much as this many checked guesses.
const PRIOR_WEIGHT: f64 = 6.0;
/// A mean reflects about the latest 50 of its guesses.
const FADE: f64 = 0.98;
/// How often a drafter is assumed to be right before any guess is checked.
const PRIOR_ACCEPTANCE: f64 = 0.7;

#[derive(Default)]
pub struct Acceptance {
    by_confidence: [Tally; CLASS_BOUNDS.len() + 1],
    overall: Tally,
    /// The guesses for the next tokens. They are checked whether or not a step verifies them, which costs nothing.
    open: VecDeque<Guess>,
}

impl Acceptance {
    /// The chance that `guess` is right, if those before it are.
    pub fn of(&self, guess: &Guess) -> f64 {
        self.by_confidence[class(guess)].mean_with(guess.confidence, PRIOR_WEIGHT)
    }

    /// The same chance for a guess that has not been made yet.
    pub fn of_any(&self) -> f64 {
        self.overall.mean_with(PRIOR_ACCEPTANCE, PRIOR_WEIGHT)
    }

    /// Sets the guesses that the next tokens are checked against.
    pub fn expect(&mut self, guesses: &[Guess]) {
        self.open.clear();
        self.open.extend(guesses);
    }

    /// Returns whether the reply's next `token` was guessed.
    pub fn check(&mut self, token: u32) -> bool {
        let Some(guess) = self.open.pop_front() else { return false };
        let right = guess.token == token;
        for tally in [&mut self.by_confidence[class(&guess)], &mut self.overall] {
            tally.fade(FADE);
            tally.add(f64::from(u8::from(right)), 1.0);
        }
        if !right {
            self.open.clear();
        }
        right
    }
}

fn class(guess: &Guess) -> usize {
    CLASS_BOUNDS.partition_point(|&bound| bound <= guess.confidence)
}
