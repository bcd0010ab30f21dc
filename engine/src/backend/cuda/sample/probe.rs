//! Holds the sampler's kernels to the host's sampler.

use fastrand::Rng;
use sconce_protocol::Sampling;

use super::SLICE;
use crate::backend::cuda::check::Checker;
use crate::backend::sampling::{
    Logprobs, SampleRequest, Sampled, SamplingParams, TokenCounts, TokenMask, count_not_finite,
};
use crate::backend::{Backend, Error, Result};

const VOCABULARY: usize = SLICE + 1001;
/// The share of the weight by which rounding may move a boundary between tokens.
const SLACK: f32 = 2e-6;

pub fn run(checker: &Checker) -> Result<()> {
    let random = &mut Rng::with_seed(5);
    let logits: Vec<_> = (0..VOCABULARY).map(|_| 12.0 * random.f32() - 4.0).collect();
    let used = |token| TokenCounts { token, in_window: token % 4, in_reply: token % 4 / 2, suppressed: token % 7 == 0 };
    let seen: Vec<_> = (0..VOCABULARY as u32).step_by(3).map(used).collect();
    let allowed: TokenMask = (0..VOCABULARY as u32).filter(|token| token % 5 != 1).collect();
    let penalized = SamplingParams {
        repeat_penalty: 1.1,
        presence_penalty: 0.3,
        frequency_penalty: 0.2,
        ..SamplingParams::new(&Sampling::default())
    };
    let base = SamplingParams { temperature: 0.8, min_p: 0.01, ..penalized };
    let with_xtc = SamplingParams { xtc_probability: 0.5, xtc_threshold: 0.002, ..base };
    for (what, rules) in [
        ("a small top-k", SamplingParams { top_k: 200, top_p: 0.9, ..base }),
        ("a large top-k", SamplingParams { top_k: 900, top_p: 0.9, ..with_xtc }),
        ("no top-k", SamplingParams { top_k: 0, ..with_xtc }),
    ] {
        let exclude_top = rules.xtc_probability > 0.0;
        let request = SampleRequest {
            rules,
            exclude_top,
            point: 0.83,
            seen: &seen,
            allowed: Some(&allowed),
            forced: None,
            wants_logprobs: true,
        };
        // Tokens are not compared as numbers, so the probe gives its own verdict.
        checker.check_together(&format!("sampling with {what}"), 0.0, &[], &|| {
            let sampled = checker.backend.sample(&checker.backend.upload(&logits, VOCABULARY)?, 0, &request)?;
            let sampled = sampled.filter(|_| !checker.backend.stream().plans_only());
            sampled.map_or(Ok(()), |sampled| require_as_on_the_host(&sampled, &request, &logits)).map(|()| Vec::new())
        })?;
    }
    checker.backend.seen.take();
    Ok(())
}

pub fn require_as_on_the_host(sampled: &Sampled, request: &SampleRequest, logits: &[f32]) -> Result<()> {
    let choice = match (sampled, count_not_finite(logits)) {
        (Sampled::Token(choice), 0) => choice,
        (&Sampled::NotFinite(found), expected) if found == expected => return Ok(()),
        (_, expected) => {
            return Err(Error::failed(format!("the answer is {sampled:?}, and {expected} logits are not finite")));
        }
    };
    let token_of = |request: SampleRequest| SampleRequest { wants_logprobs: false, ..request }.sample(logits).token;
    if !within_rounding(request).any(|near| token_of(near) == choice.token) {
        return Err(Error::failed(format!("the token is {}, and the host chose {}", choice.token, token_of(*request))));
    }
    match (&choice.logprobs, request.wants_logprobs.then(|| Logprobs::of(choice.token, logits))) {
        (None, None) => Ok(()),
        (Some(found), Some(expected))
            if (found.logit, &found.best) == (expected.logit, &expected.best)
                && (found.log_total - expected.log_total).abs() < 1e-5 =>
        {
            Ok(())
        }
        (found, expected) => Err(Error::failed(format!("the logprobs are {found:?}, and the host has {expected:?}"))),
    }
}

/// Yields `request` itself, and then copies whose boundaries lie a little to either side.
fn within_rounding<'a>(request: &SampleRequest<'a>) -> impl Iterator<Item = SampleRequest<'a>> {
    const SHIFTS: [f32; 3] = [0.0, -SLACK, SLACK];
    let pairs = SHIFTS.into_iter().flat_map(|of_top_p| SHIFTS.map(|of_xtc| (of_top_p, of_xtc)));
    pairs.flat_map(move |(of_top_p, of_xtc)| {
        let mut rules = request.rules;
        if rules.top_p < 1.0 {
            rules.top_p = (rules.top_p + of_top_p).min(1f32.next_down());
        }
        rules.xtc_threshold *= 1.0 + of_xtc;
        SHIFTS.map(|shift| SampleRequest {
            rules,
            point: (request.point + f64::from(shift)).min(1.0 - 1e-12),
            ..*request
        })
    })
}
