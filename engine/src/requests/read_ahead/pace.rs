//! The measured speed of prefill, which sizes the steps of reading ahead and estimates the time that is left.

use std::time::Duration;

use crate::model::Network;

/// The time that a step should take. A cancellation loses the running step.
const STEP_SECONDS: f64 = 0.4;
/// Steps are multiples of this. A narrower one spends most of its time on reading the weights.
const STEP_TOKENS: usize = 32;
/// A step of fewer tokens says little about the speed of a long prompt.
const FEWEST_TIMED: usize = 16;

/// Sums over the timed steps, in which each step counts twice as much as the one before.
#[derive(Default)]
pub struct Pace {
    tokens: f64,
    seconds: f64,
}

impl Pace {
    pub fn note(&mut self, tokens: usize, took: Duration) {
        if tokens >= FEWEST_TIMED {
            self.tokens = self.tokens / 2.0 + tokens as f64;
            self.seconds = self.seconds / 2.0 + took.as_secs_f64();
        }
    }

    pub fn time_for(&self, tokens: usize) -> Option<Duration> {
        (self.seconds > 0.0).then(|| Duration::from_secs_f64(tokens as f64 * self.seconds / self.tokens))
    }

    pub fn step_tokens(&self, network: &Network) -> usize {
        // With experts on disk, a narrow step reads nearly as much from the disk as a wide one.
        let tokens = if network.prefetcher.is_some() { network.chunk } else { self.tokens_in_step(network.chunk) };
        tokens.next_multiple_of(network.spec.diffusion.map_or(1, |diffusion| diffusion.block))
    }

    fn tokens_in_step(&self, most: usize) -> usize {
        let in_time = if self.seconds > 0.0 { (STEP_SECONDS * self.tokens / self.seconds) as usize } else { 0 };
        (in_time - in_time % STEP_TOKENS).max(STEP_TOKENS).min(most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_and_estimates_follow_the_recent_speed() {
        let mut pace = Pace::default();
        pace.note(3, Duration::from_secs(1));
        assert_eq!((pace.time_for(1500), pace.tokens_in_step(512)), (None, 32));
        pace.note(500, Duration::from_secs(2));
        assert_eq!((pace.time_for(1500), pace.tokens_in_step(512)), (Some(Duration::from_secs(6)), 96));
        for _ in 0..20 {
            pace.note(500, Duration::from_millis(100));
        }
        assert_eq!((pace.time_for(15_000).unwrap().as_secs(), pace.tokens_in_step(512)), (3, 512));
    }
}
