//! Drafts with a smaller model that has the target's vocabulary and a sequence of its own.
//!
//! The sequence keeps what it has read from one reply to the next, and catches up only when a draft is wanted. If the
//! conversation is longer than the draft model's context, or not worth reading whole, it skips all but the latest part.

use super::drafter::{Draft, Drafter, Guess};
use crate::generate::prefill;
use crate::job::{Abort, Job, invalid};
use crate::model::weights::{ExpertBytes, Weights};
use crate::model::{Network, Segment, Sequence, common_prefix};

/// The first tokens are never skipped. They are attention sinks, without which a model guesses much worse.
const SINKS: usize = 4;
/// Up to this many unread tokens join the step of the first guess, instead of taking a step of their own.
const MOST_DEFERRED: usize = 3;
/// How many tokens before the end of a long read a snapshot is taken. The read ends just after a prompt, and the next
/// prompt may differ from that one in its last few tokens.
const SNAPSHOT_MARGIN: usize = 16;

pub struct DraftModel {
    name: String,
    sequence: Sequence,
    cost: f64,
    /// How many of the target's tokens after the sinks are left out.
    skipped: usize,
    /// The tokens that catching up has left for the first guess.
    deferred: Vec<u32>,
}

impl DraftModel {
    pub fn new(name: String, sequence: Sequence, target: &Network) -> Self {
        // A step of one token takes about as long as reading its weights.
        let bytes = |weights: &Weights| (weights.always_read_bytes() + ExpertBytes::of(&weights.layers).chosen) as f64;
        let cost = bytes(&sequence.network().weights) / bytes(&target.weights);
        Self { name, sequence, cost, skipped: 0, deferred: Vec::new() }
    }

    /// The target's embedding table may be padded further than this model's. Any token can stand in for such a row.
    fn readable(&self, token: u32) -> u32 {
        if (token as usize) < self.sequence.network().spec.vocabulary { token } else { 0 }
    }

    /// Rewinds to what the sequence shares with the part of `text` that is not skipped, and returns the rest of that part.
    fn align(&mut self, text: &[u32]) -> Vec<u32> {
        let (sinks, rest) = text.split_at(SINKS.min(text.len()));
        let kept = sinks.iter().chain(rest.iter().skip(self.skipped));
        let mut wanted: Vec<u32> = kept.map(|&token| self.readable(token)).collect();
        self.sequence.rewind(common_prefix(self.sequence.tokens(), &wanted));
        wanted.split_off(self.sequence.tokens().len())
    }
}

impl Drafter for DraftModel {
    fn name(&self) -> String {
        format!("the draft model {}", self.name)
    }

    fn cost(&self) -> f64 {
        self.cost
    }

    fn forget(&mut self, _: &mut Sequence) {
        self.sequence.rewind(0);
        self.skipped = 0;
    }

    fn catch_up(&mut self, target: &mut Sequence, budget: usize, job: &Job<'_>) -> Result<usize, Abort> {
        // A draft model has no tower, and placeholders would only mislead it.
        let (text, context) = (&target.contents().text_tokens(), self.sequence.network().context);
        let mut unread = self.align(text);
        let seen = self.sequence.tokens().len() + unread.len();

        // A fresh start leaves half of the context free, so that the next one is far off.
        let affordable = if text.len() < context { text.len() } else { context / 2 }.min(budget);
        let must_skip = unread.len() > budget || seen >= context;
        let can_see_more = self.skipped > 0 && (affordable == text.len() || affordable >= 2 * seen);
        if must_skip || can_see_more {
            self.skipped = text.len() - affordable;
            unread = self.align(text);
        }

        if unread.len() <= MOST_DEFERRED {
            self.deferred = unread;
            return Ok(0);
        }
        self.deferred.clear();
        let mut rest = &unread[..];
        if self.sequence.network().needs_snapshots() && rest.len() > SNAPSHOT_MARGIN {
            let (early, late) = rest.split_at(rest.len() - SNAPSHOT_MARGIN);
            prefill::append(&mut self.sequence, early, 0, job)?;
            self.sequence.snapshot()?;
            rest = late;
        }
        prefill::append(&mut self.sequence, rest, 0, job)?;
        Ok(unread.len())
    }

    fn guess(&mut self, _: &mut Sequence, draft: &Draft<'_>, job: &Job<'_>) -> Result<Option<Guess>, Abort> {
        let mut step = std::mem::take(&mut self.deferred);
        step.push(self.readable(draft.last_token()));
        if self.sequence.tokens().len() + step.len() > self.sequence.network().context {
            return Ok(None);
        }
        // From here on, the sequence reads guesses, which may have to be undone.
        if draft.guesses.len() == 1 {
            self.sequence.mark()?;
        }
        prefill::step(&mut self.sequence, Segment::Tokens(&step), 1, job)?;
        match Guess::sampled(self.sequence.sample(0, &draft.request)?) {
            Some(guess) => Ok(Some(guess)),
            None => Err(invalid("draft", "Its logits are NaN or infinite.", "Download it again.")),
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use sconce_protocol::Sampling;

    use super::*;
    use crate::backend::sampling::SampleRequest;
    use crate::generate::sampler::Sampler;
    use crate::generate::speculation::{Drafters, Speculation, Speculator};
    use crate::testing::{copy_of, load_with_context, with_job, with_long_context};

    fn drafting_with(own: &Sequence, target: &Sequence) -> DraftModel {
        DraftModel::new("small".into(), Sequence::new(own.network().clone()).unwrap(), target.network())
    }

    /// Returns how many tokens the model read to catch up, and its greedy guesses after token 7.
    fn draft(model: &mut DraftModel, target: &mut Sequence, budget: usize, length: usize) -> (usize, Vec<Guess>) {
        let mut sampler = Sampler::new(&Sampling::default());
        let request = SampleRequest { wants_logprobs: true, ..sampler.next_request() };
        with_job(&mut Vec::new(), |job| {
            let (read, mut guesses) = (model.catch_up(target, budget, job).unwrap(), Vec::new());
            for _ in 0..length {
                let guess = model.guess(target, &Draft { next: 7, guesses: &guesses, request }, job).unwrap();
                guesses.extend(guess);
            }
            (read, guesses)
        })
    }

    fn extend(target: &mut Sequence, random: &mut Rng, count: usize) {
        let tokens: Vec<u32> = (0..count).map(|_| random.u32(..256)).collect();
        target.step(Segment::Tokens(&tokens), 0, &|| false).unwrap();
    }

    #[test]
    fn guesses_are_those_of_a_cold_run_and_no_accepted_token_is_read_twice() {
        for case in ["llama", "mistral", "qwen3_5"] {
            let (fresh, mut random) = (with_long_context(case), Rng::with_seed(1));
            let (mut target, mut cold) = (with_long_context("llama")(), fresh());
            let mut model = drafting_with(&cold, &target);
            extend(&mut target, &mut random, 50);
            for round in 0..20 {
                let (read, guesses) = draft(&mut model, &mut target, 99, 4);
                assert_eq!(read, if round == 0 { 50 } else { 0 }, "{case} in round {round}");

                let tokens: Vec<u32> = std::iter::once(7).chain(guesses.iter().map(|guess| guess.token)).collect();
                cold.rewind(0);
                cold.step(Segment::Tokens(&[target.tokens(), &tokens[..4]].concat()), 4, &|| false).unwrap();
                for (row, guess) in guesses.iter().enumerate() {
                    let logits = cold.logits(row..row + 1).unwrap();
                    let (logit, total) = (logits[guess.token as usize], logits.iter().map(|it| it.exp()).sum::<f32>());
                    assert!(logits.iter().all(|&other| other < logit + 0.03), "{case} in round {round}");
                    assert!((guess.confidence.ln() as f32 - logit + total.ln()).abs() < 0.03, "{case}");
                }
                target.feed(&tokens[..=round % 5], &|| false).unwrap();
            }
        }
    }

    #[test]
    fn guesses_are_drawn_with_the_targets_random_numbers() {
        let (mut target, mut sampling) = (with_long_context("llama")(), Sampling::default());
        (sampling.seed, sampling.temperature, sampling.top_k) = (Some(1), Some(100.0), Some(10));
        let model = DraftModel { cost: 0.05, ..drafting_with(&target, &target) };
        let mut drafters = Drafters::with(target.network(), Some(Box::new(model)));
        target.feed(&[1], &|| false).unwrap();
        let mut speculator = Speculator::new(&mut target, &mut drafters, Speculation::Repeatable);
        let (mut sampler, mut unread) = (Sampler::new(&sampling), Vec::new());
        with_job(&mut Vec::new(), |job| {
            for _ in 0..300 {
                unread = vec![speculator.read(&mut target, job, &unread, 99, &sampler.next_requests()).unwrap().token];
            }
        });
        // Ten tokens are equally likely, so another random number would guess one in ten.
        assert!(speculator.accepted > 150, "{} of {}", speculator.accepted, speculator.drafted);
    }

    #[test]
    fn a_small_budget_reads_the_latest_tokens_and_a_larger_one_reads_the_rest() {
        let (mut target, mut random) = (with_long_context("llama")(), Rng::with_seed(2));
        let mut model = drafting_with(&target, &target);
        extend(&mut target, &mut random, 300);
        let text = target.tokens().to_vec();
        assert_eq!(draft(&mut model, &mut target, 40, 0).0, 40);
        assert_eq!(model.sequence.tokens(), [&text[..SINKS], &text[260 + SINKS..]].concat());
        // Starting again is worth its cost only if it doubles what the model sees.
        assert_eq!([79, 80, 300, 999].map(|budget| draft(&mut model, &mut target, budget, 0).0), [0, 76, 296, 0]);
        assert_eq!(model.sequence.tokens(), text);

        target.rewind(200);
        extend(&mut target, &mut random, 30);
        assert_eq!(draft(&mut model, &mut target, 40, 0).0, 30);
        assert_eq!(model.sequence.tokens(), target.tokens());
    }

    #[test]
    fn a_short_context_slides_along_the_conversation() {
        let (folder, mut random) = (copy_of("llama"), Rng::with_seed(3));
        let mut target = with_long_context("llama")();
        let mut model = drafting_with(&load_with_context(folder.path(), 64).0.unwrap(), &target);
        let mut all_read = 0;
        for _ in 0..100 {
            extend(&mut target, &mut random, 5);
            let (read, guesses) = draft(&mut model, &mut target, 999, 1);
            all_read += read;
            assert_eq!(guesses.len(), 1);
            assert!(model.sequence.tokens().ends_with(&[&target.tokens()[target.tokens().len() - 5..], &[7]].concat()));
        }
        assert!(all_read < 2 * 500, "{all_read}");
    }
}
