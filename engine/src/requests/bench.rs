//! Measures the speed of prefill and decoding, through the KV cache and the steps that a reply uses.

use std::hint::black_box;
use std::time::Instant;

use sconce_protocol::{BenchPlan, BenchRates, Outcome, Sampling, Stage};

use super::limits::{require_autoregressive, require_context};
use crate::generate::sampler::Sampler;
use crate::generate::{logits, prefill};
use crate::job::{Abort, Job, invalid};
use crate::model::{Segment, Sequence, WIDEST_DRAFT_STEP};

pub fn bench(sequence: &mut Sequence, plan: &BenchPlan, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let network = sequence.network();
    require_autoregressive(network, "no fixed time for a token")?;
    require_context(network, "The benchmark needs", plan.depth.saturating_add(plan.prompt.max(plan.generate)))?;
    if !(1..=WIDEST_DRAFT_STEP).contains(&plan.step) {
        let message = format!("A step cannot have {} tokens.", plan.step);
        return Err(invalid("step", message, &format!("Use 1 to {WIDEST_DRAFT_STEP}, as a draft does.")));
    }
    let phases = [(plan.prompt, Phase::Prefill), (plan.generate, Phase::Decode { step: plan.step })];
    let chunk = network.chunk;
    let runs = phases.iter().filter(|(tokens, _)| *tokens > 0).count().saturating_mul(plan.repeats);
    sequence.rewind(0);
    let mut bench = Bench { sequence, random: fastrand::Rng::with_seed(0), depth: plan.depth, job };

    let mut medians = [None; 2];
    let mut done = 0;
    for (median, (tokens, phase)) in medians.iter_mut().zip(phases) {
        if tokens == 0 || plan.repeats == 0 {
            continue;
        }
        bench.job.progress(Stage::Measuring, done, runs);
        // An untimed step first pages the weights in.
        bench.run(tokens.min(if let Phase::Decode { step } = phase { step } else { chunk }), phase)?;
        let mut rates = Vec::new();
        for _ in 0..plan.repeats {
            rates.push(bench.run(tokens, phase)?);
            done += 1;
            bench.job.progress(Stage::Measuring, done, runs);
        }
        rates.sort_by(f64::total_cmp);
        *median = Some(rates[(rates.len() - 1) / 2].midpoint(rates[rates.len() / 2]));
    }
    let mut rates = BenchRates::default();
    [rates.prefill_tps, rates.decode_tps] = medians;
    Ok(Outcome::Benched(rates))
}

#[derive(Clone, Copy)]
enum Phase {
    Prefill,
    Decode { step: usize },
}

struct Bench<'a, 'job> {
    sequence: &'a mut Sequence,
    random: fastrand::Rng,
    /// How many tokens the KV cache holds before each timed run.
    depth: usize,
    job: &'a mut Job<'job>,
}

impl Bench<'_, '_> {
    /// Returns the tokens a second for `count` random tokens. Prefill samples after the last token, as a prompt does.
    /// Decoding computes every token's logits and samples once in each step, as a reply does before it checks a draft.
    fn run(&mut self, count: usize, phase: Phase) -> Result<f64, Abort> {
        self.sequence.rewind(self.depth);
        let filling = self.random_tokens(self.depth - self.sequence.tokens().len());
        prefill::append(self.sequence, &filling, 0, self.job)?;
        self.sequence.snapshot()?;
        let tokens = self.random_tokens(count);
        let mut greedy = Sampler::new(&Sampling::default());
        let start = Instant::now();
        match phase {
            Phase::Prefill => {
                prefill::append(self.sequence, &tokens, 1, self.job)?;
                black_box(logits::sample(self.sequence, &greedy.next_request())?);
            }
            Phase::Decode { step } => {
                for step in tokens.chunks(step) {
                    prefill::step(self.sequence, Segment::Tokens(step), step.len(), self.job)?;
                    black_box(logits::sample(self.sequence, &greedy.next_request())?);
                }
            }
        }
        Ok(count as f64 / start.elapsed().as_secs_f64())
    }

    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.sequence.network().spec.vocabulary as u32;
        (0..count).map(|_| self.random.u32(..vocabulary)).collect()
    }
}
