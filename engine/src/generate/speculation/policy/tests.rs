//! Runs the policy on simulated drafters and a simulated clock.

use fastrand::Rng;

use super::*;

/// The tokens of a simulated reply. A right guess is this token, and a wrong one is another.
const RIGHT: u32 = 1;
const SEEDS: std::ops::Range<u64> = 0..20;

/// Gives a guess's confidence, and its true chance of being right.
type Guesser = fn(&mut Rng) -> (f64, f64);

/// 62% of the guesses are right, and the confidence tells which, though it is too low.
fn prose(random: &mut Rng) -> (f64, f64) {
    let chance = 0.24 + 0.76 * random.f64();
    (chance * chance, chance)
}

/// 93% of the guesses are right.
fn code(random: &mut Rng) -> (f64, f64) {
    if random.f64() < 0.12 { (0.4, 0.5) } else { (0.95, 0.99) }
}

struct Simulation {
    policy: Policy,
    random: Rng,
    trained: Guesser,
    /// The true cost of a guess. The policy's estimate is 0.08.
    guess_cost: f64,
    /// The true cost of each drafted token in the target's step.
    token_cost: f64,
    /// The confidence and the true chance of prompt lookup's guesses, if it has any.
    lookup: Option<(f64, f64)>,
    /// The tokens that the trained drafter has not read.
    unread: usize,
    /// How often the trained drafter has been asked for a draft.
    drafts: usize,
}

impl Simulation {
    fn new(seed: u64, trained: Guesser) -> Self {
        let policy = Policy::new(|width| 1.0 + 0.14 * (width - 1) as f64, Some(0.08));
        let random = Rng::with_seed(seed);
        Self { policy, random, trained, guess_cost: 0.08, token_cost: 0.14, lookup: None, unread: 0, drafts: 0 }
    }

    /// What a clock shows for work of this `cost`: a tenth more or less, and now and then a stall.
    fn clock(&mut self, cost: f64) -> Duration {
        let stall = if self.random.u8(..100) == 0 { 5.0 } else { 1.0 };
        Duration::from_secs_f64(0.05 * cost * stall * (0.9 + 0.2 * self.random.f64()))
    }

    fn guess(&mut self, (confidence, chance): (f64, f64)) -> Guess {
        Guess { token: if self.random.f64() < chance { RIGHT } else { RIGHT + 1 }, confidence }
    }

    /// Returns the next draft, and what it cost to make.
    fn draft(&mut self) -> (Vec<Guess>, f64) {
        let mut guesses = Vec::new();
        if let Some(odds) = self.lookup {
            guesses = (1..WIDEST_DRAFT_STEP).map(|_| self.guess(odds)).collect();
        }
        guesses.truncate(self.policy.weigh_lookup(&guesses));
        let Some(budget) = self.policy.reading_budget().filter(|_| guesses.is_empty()) else { return (guesses, 0.0) };

        self.drafts += 1;
        let read = std::mem::take(&mut self.unread).min(budget);
        let reading = if read == 0 { 0.0 } else { self.guess_cost * (1.0 + 0.15 * read as f64) };
        let took = self.clock(reading);
        self.policy.note_reading(read, took);
        while self.policy.wants_guess(&guesses) {
            let odds = (self.trained)(&mut self.random);
            guesses.push(self.guess(odds));
        }
        let guessing = self.guess_cost * guesses.len() as f64;
        let took = self.clock(guessing);
        guesses.truncate(self.policy.weigh_guesses(&guesses, took));
        (guesses, reading + guessing)
    }

    /// Generates a reply of so many `tokens` after a prompt, and returns its rate.
    fn reply(&mut self, prompt: usize, tokens: usize) -> f64 {
        self.policy.begin_timed_reply();
        self.unread += prompt;
        let (mut made, mut spent) = (0, 0.0);
        while made < tokens {
            let (draft, drafting) = self.draft();
            let step = 1.0 + self.token_cost * draft.len() as f64;
            let took = self.clock(step);
            self.policy.note_step(1 + draft.len(), took);
            let gained = 1 + draft.iter().take_while(|guess| guess.token == RIGHT).count();
            for _ in 0..gained {
                self.policy.note_token(RIGHT);
            }
            self.unread += if drafting > 0.0 { 0 } else { gained };
            made += gained;
            spent += drafting + step;
        }
        made as f64 / spent
    }
}

fn mean_rate(rate: impl Fn(u64) -> f64) -> f64 {
    SEEDS.count() as f64 / SEEDS.map(|seed| rate(seed).recip()).sum::<f64>()
}

/// The best rate of any fixed length of draft, by Leviathan et al. (2023), theorem 3.8, with a cost for wider steps.
fn best_fixed_rate(acceptance: f64, cost_of_each: f64) -> f64 {
    let rate = |length| (1.0 - acceptance.powi(length + 1)) / (1.0 - acceptance) / (1.0 + cost_of_each * length as f64);
    (0..WIDEST_DRAFT_STEP as i32).map(rate).fold(0.0, f64::max)
}

#[test]
fn stopping_by_confidence_beats_every_fixed_length() {
    for (guesser, acceptance) in [(prose as Guesser, 0.62), (code, 0.93)] {
        let rate = mean_rate(|seed| Simulation::new(seed, guesser).reply(50, 1000));
        assert!(rate > best_fixed_rate(acceptance, 0.08 + 0.14), "{rate} at {acceptance}");
    }
}

#[test]
fn a_good_drafter_pays_in_its_first_short_reply_even_after_a_long_prompt() {
    for (guesser, least) in [(prose as Guesser, 1.3), (code, 2.0)] {
        for prompt in [50, 5000] {
            let rate = mean_rate(|seed| Simulation::new(seed, guesser).reply(prompt, 128));
            assert!(rate > least, "{rate} after {prompt} tokens");
        }
    }
}

#[test]
fn a_bad_drafter_costs_under_a_twentieth() {
    let guessers: [Guesser; 4] = [|_| (1.0, 0.0), |_| (0.01, 0.0), |it| (it.f64(), 0.1), |it| (it.f64(), 0.25)];
    for (index, guesser) in guessers.into_iter().enumerate() {
        for (guess_cost, prompt, tokens) in [(0.08, 50, 100), (0.08, 5000, 100), (0.3, 5000, 200), (1.0, 50, 400)] {
            let rate =
                mean_rate(|seed| Simulation { guess_cost, ..Simulation::new(seed, guesser) }.reply(prompt, tokens));
            assert!(rate > 1.0 / 1.05, "{rate} for guesser {index} at a cost of {guess_cost} after {prompt} tokens");
        }
    }
}

#[test]
fn a_bad_drafter_is_tried_ever_more_seldom_and_returns_when_it_gets_better() {
    for seed in SEEDS {
        let mut simulation = Simulation::new(seed, |_| (0.9, 0.0));
        simulation.reply(50, 1000);
        let later: Vec<f64> = (0..20).map(|_| simulation.reply(50, 100)).collect();
        assert!(later.iter().sum::<f64>() / 20.0 > 0.99, "{later:?}");
        simulation.trained = code;
        simulation.reply(50, 1500);
        assert!(simulation.reply(50, 300) > 1.8, "seed {seed}");
    }
}

#[test]
fn a_drafter_that_turns_bad_does_not_spend_its_savings() {
    let rate = mean_rate(|seed| {
        let mut simulation = Simulation::new(seed, code);
        simulation.reply(50, 500);
        simulation.trained = |_| (0.95, 0.0);
        simulation.reply(50, 400)
    });
    assert!(rate > 1.0 / 1.05, "{rate}");
}

#[test]
fn drafts_stop_where_a_wide_step_is_no_cheaper_and_return_when_it_is() {
    for seed in SEEDS {
        let mut simulation = Simulation { token_cost: 1.0, lookup: Some((0.9, 0.8)), ..Simulation::new(seed, prose) };
        simulation.reply(50, 200);
        let slow = simulation.reply(50, 1000);
        simulation.token_cost = 0.14;
        simulation.reply(50, 1000);
        let fast = simulation.reply(50, 500);
        assert!(slow > 1.0 / 1.05 && fast > 1.7, "{slow} and {fast} with seed {seed}");
    }
}

#[test]
fn prompt_lookup_drafts_only_where_it_promises_more() {
    for seed in SEEDS {
        let mut copying = Simulation { lookup: Some((0.95, 0.98)), ..Simulation::new(seed, code) };
        assert!(copying.reply(50, 500) > 3.0 && copying.drafts < 5, "seed {seed}");
        let mut fresh = Simulation { lookup: Some((0.65, 0.5)), ..Simulation::new(seed, code) };
        assert!(fresh.reply(50, 500) > 2.0, "seed {seed}");
    }
}

#[test]
fn a_repeatable_reply_goes_neither_by_the_clock_nor_by_earlier_replies() {
    let lengths = |token_cost, earlier_tokens| {
        let mut simulation = Simulation { token_cost, ..Simulation::new(1, prose) };
        simulation.reply(50, earlier_tokens);
        simulation.policy.begin_repeatable_reply();
        (simulation.random, simulation.unread, simulation.guess_cost) = (Rng::with_seed(2), 50, token_cost);
        let step = |_| {
            let (draft, _) = simulation.draft();
            let took = simulation.clock(1.0 + token_cost * draft.len() as f64);
            simulation.policy.note_step(1 + draft.len(), took);
            for _ in 0..=draft.iter().take_while(|guess| guess.token == RIGHT).count() {
                simulation.policy.note_token(RIGHT);
            }
            draft.len()
        };
        (0..100).map(step).collect::<Vec<_>>()
    };
    assert_eq!(lengths(0.01, 1), lengths(2.0, 300));
    assert!(lengths(0.01, 1).iter().any(|&length| length > 0));
}
