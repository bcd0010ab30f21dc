//! Measures what the target's steps cost. The unit of every cost is a plain step, which reads one token.

use std::time::Duration;

use super::tally::Tally;
use crate::model::WIDEST_DRAFT_STEP;

/// How many plain steps start a reply. Their time depends on the length of the conversation.
const FIRST_PLAIN_STEPS: usize = 2;
/// After this many steps with a draft, a plain step is timed again.
const PLAIN_STEP_INTERVAL: usize = 48;
/// What each step keeps of the earlier times of plain steps.
const PLAIN_FADE: f64 = 0.97;
/// What each step keeps of the earlier times of wider steps. A width that a busy machine made look slow thus returns to
/// its estimate, and is tried again.
const WIDE_FADE: f64 = 0.995;
/// The weight of an estimate, as the cost of the drafted tokens whose measurement counts as much.
const PRIOR_WEIGHT: f64 = 2.0;

pub struct Timing {
    /// The estimated cost of a step of each width.
    estimates: [f64; WIDEST_DRAFT_STEP + 1],
    /// Whether the clock is heeded. If not, every cost is its estimate.
    timed: bool,
    /// The seconds that a plain step takes.
    plain: Tally,
    plain_steps_due: usize,
    steps_since_plain: usize,
    /// For each width, the ratio of what its drafted tokens cost to their estimate.
    by_width: [Tally; WIDEST_DRAFT_STEP + 1],
    /// The same ratio over all widths, which stands in for those that have seldom run.
    all_widths: Tally,
}

impl Timing {
    pub fn new(estimate: impl Fn(usize) -> f64) -> Self {
        Self {
            estimates: std::array::from_fn(|width| if width > 1 { estimate(width) } else { 1.0 }),
            timed: false,
            plain: Tally::default(),
            plain_steps_due: 0,
            steps_since_plain: 0,
            by_width: Default::default(),
            all_widths: Tally::default(),
        }
    }

    pub fn estimate(&self, width: usize) -> f64 {
        self.estimates[width]
    }

    pub fn begin_timed_reply(&mut self) {
        self.timed = true;
        self.plain = Tally::default();
        self.plain_steps_due = FIRST_PLAIN_STEPS;
    }

    pub fn needs_plain_step(&self) -> bool {
        self.timed && (self.plain_steps_due > 0 || self.steps_since_plain >= PLAIN_STEP_INTERVAL)
    }

    /// The cost of work that `took` so long and was `expected` to cost so much. It is at most `most`, so that one stall
    /// of the machine moves a mean only a little.
    pub fn cost_of(&self, took: Duration, expected: f64, most: f64) -> f64 {
        match self.plain.mean() {
            Some(plain) if plain > 0.0 => f64::min(took.as_secs_f64() / plain, most),
            _ => expected,
        }
    }

    /// The cost of a step of `width` tokens.
    pub fn step(&self, width: usize) -> f64 {
        let overall = self.all_widths.mean_with(1.0, PRIOR_WEIGHT);
        let added = |width| self.estimated_addition(width) * self.by_width[width].mean_with(overall, PRIOR_WEIGHT);
        // No step costs less than a narrower one, whatever noise says.
        1.0 + (2..=width).map(added).fold(0.0, f64::max)
    }

    /// Records the time of a step, and returns its cost.
    pub fn note_step(&mut self, width: usize, took: Duration) -> f64 {
        if !self.timed {
            return self.step(width);
        }
        self.plain.fade(PLAIN_FADE);
        self.all_widths.fade(WIDE_FADE);
        self.by_width.iter_mut().for_each(|tally| tally.fade(WIDE_FADE));
        if width == 1 {
            self.note_plain_step(took.as_secs_f64());
            return 1.0;
        }
        self.steps_since_plain += 1;
        let expected = self.step(width);
        let cost = self.cost_of(took, expected, 2.0 * expected).max(1.0);
        let estimated = self.estimated_addition(width);
        self.by_width[width].add(cost - 1.0, estimated);
        self.all_widths.add(cost - 1.0, estimated);
        cost
    }

    fn note_plain_step(&mut self, seconds: f64) {
        self.plain_steps_due = self.plain_steps_due.saturating_sub(1);
        self.steps_since_plain = 0;
        let usual = self.plain.mean().unwrap_or(seconds);
        // A stall only ever adds time, so a much faster step shows that the earlier ones had stalled.
        if 2.0 * seconds < usual {
            self.plain = Tally::default();
        }
        self.plain.add(seconds.min(1.5 * usual), 1.0);
    }

    /// What the drafted tokens of a step of `width` are estimated to add to its cost.
    fn estimated_addition(&self, width: usize) -> f64 {
        self.estimates[width] - 1.0
    }
}
