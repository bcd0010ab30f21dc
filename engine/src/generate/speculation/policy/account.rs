//! Bounds what a trained drafter may lose. All amounts are in plain steps.
//!
//! A drafter spends only what it has saved, plus a small allowance, so a bad one cannot cost more than that allowance.
//! After a run of losses it also rests, twice as long each time.

/// What a drafter may spend before it has saved anything.
const FIRST_CREDIT: f64 = 2.0;
/// What each token of a reply adds to the credit.
const ALLOWANCE: f64 = 0.02;
/// The most credit that is kept. Half of it may go into catching up at once, which the user sees as a pause.
const MOST_CREDIT: f64 = 32.0;
/// The run of losses after which a drafter rests: at first, after a rest, and once it has proved itself.
const FIRST_SLACK: f64 = 1.5;
const PROBE_SLACK: f64 = 0.75;
const MOST_SLACK: f64 = 5.0;
/// The bounds of a rest, in tokens.
const SHORTEST_REST: usize = 8;
const LONGEST_REST: usize = 512;

pub struct Account {
    credit: f64,
    /// How much more the drafts may lose before the drafter rests.
    slack: f64,
    /// How many tokens are left of the present rest.
    resting: usize,
    next_rest: usize,
}

impl Account {
    pub fn new() -> Self {
        Self { credit: FIRST_CREDIT, slack: FIRST_SLACK, resting: 0, next_rest: SHORTEST_REST }
    }

    pub fn may_draft(&self) -> bool {
        self.resting == 0 && self.credit > 0.0
    }

    /// Whether the drafter has had to rest, and has not proved itself since.
    pub fn is_probing(&self) -> bool {
        self.next_rest > SHORTEST_REST
    }

    /// The most that the next draft may lose.
    pub fn stake(&self) -> f64 {
        self.slack.min(self.credit)
    }

    /// The most that catching up may cost now.
    pub fn reading_budget(&self) -> f64 {
        if self.is_probing() { self.stake() / 2.0 } else { self.credit / 2.0 }
    }

    pub fn note_token(&mut self) {
        self.credit = MOST_CREDIT.min(self.credit + ALLOWANCE);
        self.resting = self.resting.saturating_sub(1);
    }

    pub fn pay_for_reading(&mut self, cost: f64) {
        self.credit -= cost;
    }

    /// Records what a draft saved, which is negative for a loss.
    pub fn settle_draft(&mut self, saved: f64) {
        self.credit = MOST_CREDIT.min(self.credit + saved);
        self.slack = MOST_SLACK.min(self.slack + saved);
        if self.slack == MOST_SLACK {
            self.next_rest = SHORTEST_REST;
        } else if self.slack <= 0.0 {
            self.slack = PROBE_SLACK;
            self.resting = self.next_rest;
            self.next_rest = LONGEST_REST.min(2 * self.next_rest);
        }
    }
}
