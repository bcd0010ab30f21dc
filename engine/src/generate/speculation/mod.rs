//! Feeds a reply's tokens to the model, with speculative decoding.
//!
//! A step also reads a draft of what may follow. Each token of the reply is still sampled from its own logits; if it
//! equals the draft's, the next logits are already there. A [`Drafter`] guesses, and the [`Policy`] decides which
//! drafter is asked and for how many tokens.

mod draft_model;
mod drafter;
mod drafters;
mod head;
mod lookup;
mod policy;

use std::time::{Duration, Instant};

use drafter::{Draft, Drafter, Guess};
pub use drafters::Drafters;
use lookup::Lookup;
use policy::Policy;
use sconce_protocol::{Code, Diagnostic, HintPhrase};

use super::sampler::Requests;
use super::{logits, prefill};
use crate::backend::sampling::{Choice, SampleRequest, Sampled};
use crate::job::{Abort, Job};
use crate::model::{Segment, Sequence, WIDEST_DRAFT_STEP};

/// How often the model is assumed to split text that a grammar forces into the tokens that were expected.
const FORCED_CONFIDENCE: f64 = 0.95;

#[derive(Clone, Copy, PartialEq)]
pub enum Speculation {
    Off,
    /// Drafts follow from this reply and from estimated costs alone. Where the width of a step changes how its sums are
    /// rounded, a reply that must be repeatable can go neither by the clock nor by earlier replies.
    Repeatable,
    /// Drafts are also steered by how long steps really take, and by what earlier replies have shown.
    Timed,
}

pub struct Speculator<'a> {
    speculation: Speculation,
    lookup: Lookup,
    trained: &'a mut Option<Box<dyn Drafter>>,
    policy: &'a mut Policy,
    /// How many tokens of the prompt and the reply have been read. The sequence holds those, followed by what is left
    /// of the draft.
    length: usize,
    /// The length before the last step that had a draft. Every token of that step has a row of logits.
    before_draft: usize,
    /// The time that the last draft took to undo. It counts towards the next one.
    undoing: Duration,
    /// How many tokens were drafted.
    pub drafted: usize,
    /// How many drafted tokens turned out to be right.
    pub accepted: usize,
}

impl<'a> Speculator<'a> {
    /// `sequence` must have just read the prompt, with logits for its last token.
    pub fn new(sequence: &mut Sequence, drafters: &'a mut Drafters, speculation: Speculation) -> Self {
        let Drafters { trained, policy } = drafters;
        match speculation {
            Speculation::Off => {}
            Speculation::Timed => policy.begin_timed_reply(),
            Speculation::Repeatable => {
                policy.begin_repeatable_reply();
                if let Some(trained) = trained {
                    trained.forget(sequence);
                }
            }
        }
        Self {
            speculation,
            lookup: match speculation {
                Speculation::Off => Lookup::default(),
                _ => Lookup::new(&sequence.contents().text_tokens()),
            },
            trained,
            policy,
            length: sequence.tokens().len(),
            before_draft: 0,
            undoing: Duration::ZERO,
            drafted: 0,
            accepted: 0,
        }
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// Reads `tokens` and samples the next one. Only the first call may leave `tokens` empty. A draft takes at most
    /// `room` tokens.
    pub fn read(
        &mut self,
        sequence: &mut Sequence,
        job: &mut Job<'_>,
        tokens: &[u32],
        room: usize,
        requests: &Requests<'_>,
    ) -> Result<Choice, Abort> {
        if self.speculation != Speculation::Off {
            for &token in tokens {
                self.lookup.push(token);
                self.policy.note_token(token);
            }
        }
        let choice = if tokens.is_empty() {
            logits::sample(sequence, &requests.next)?
        } else if sequence.tokens()[self.length..].starts_with(tokens)
            && let Some(choice) = self.sample_in_draft(sequence, self.length + tokens.len() - 1, &requests.next)?
        {
            job.unless_cancelled()?;
            self.accepted += tokens.len();
            choice
        } else {
            self.step(sequence, job, tokens, room, requests)?
        };
        self.length += tokens.len();
        Ok(choice)
    }

    /// Removes what is left of the draft from the KV cache.
    pub fn finish(&self, sequence: &mut Sequence) {
        sequence.rewind(self.length);
    }

    fn step(
        &mut self,
        sequence: &mut Sequence,
        job: &mut Job<'_>,
        tokens: &[u32],
        room: usize,
        requests: &Requests<'_>,
    ) -> Result<Choice, Abort> {
        self.undo_draft(sequence)?;
        if let &[next] = tokens
            && self.speculation != Speculation::Off
        {
            let draft = self.draft(sequence, job, next, room.min(WIDEST_DRAFT_STEP - 1), requests)?;
            if !draft.is_empty() {
                let step: Vec<u32> = std::iter::once(next).chain(draft.iter().map(|guess| guess.token)).collect();
                if let Some(choice) = self.try_draft(sequence, job, &step, &requests.next)? {
                    return Ok(choice);
                }
                self.undo_draft(sequence)?;
            }
        }
        // A step of several tokens can be cancelled halfway.
        if tokens.len() > 1 {
            sequence.mark()?;
        }
        let start = Instant::now();
        prefill::append(sequence, tokens, 1, job)?;
        let choice = logits::sample(sequence, &requests.next)?;
        if tokens.len() == 1 && self.speculation != Speculation::Off {
            self.policy.note_step(1, start.elapsed().saturating_sub(choice.host_time));
        }
        Ok(choice)
    }

    /// The guesses, at most `room`, that are worth verifying in the step that reads `next`.
    fn draft(
        &mut self,
        sequence: &mut Sequence,
        job: &mut Job<'_>,
        next: u32,
        room: usize,
        requests: &Requests<'_>,
    ) -> Result<Vec<Guess>, Abort> {
        let mut copied = ask(&mut self.lookup, sequence, job, next, requests, |guesses| guesses.len() < room)?;
        let expected = &requests.expected[..requests.expected.len().min(room)];
        if !copied.iter().map(|guess| &guess.token).take(expected.len()).eq(expected) {
            copied.clear();
        }
        let forced = expected.iter().map(|&token| Guess { token, confidence: FORCED_CONFIDENCE });
        copied.splice(..expected.len().min(copied.len()), forced);
        copied.truncate(self.policy.weigh_lookup(&copied));
        let may_guess = copied.is_empty() && room > 0 && requests.next.forced.is_none();
        let budget = self.policy.reading_budget().filter(|_| may_guess);
        let (Some(drafter), Some(budget)) = (self.trained.as_deref_mut(), budget) else { return Ok(copied) };

        let mut guess = || {
            let start = Instant::now();
            let read = drafter.catch_up(sequence, budget, job)?;
            self.policy.note_reading(read, start.elapsed());
            let start = Instant::now();
            let wants_more = |guesses: &[Guess]| guesses.len() < room && self.policy.wants_guess(guesses);
            let mut guesses = ask(drafter, sequence, job, next, requests, wants_more)?;
            guesses.truncate(self.policy.weigh_guesses(&guesses, start.elapsed()));
            Ok(guesses)
        };
        let result = guess();
        let Err(Abort::Failed(causes)) = result else { return result };
        job.report(drafter_failed(&drafter.name(), &causes));
        *self.trained = None;
        sequence.drop_head();
        self.policy.drop_drafter();
        self.undo_draft(sequence).map(|()| Vec::new())
    }

    fn try_draft(
        &mut self,
        sequence: &mut Sequence,
        job: &Job<'_>,
        step: &[u32],
        request: &SampleRequest,
    ) -> Result<Option<Choice>, Abort> {
        let start = Instant::now();
        sequence.mark()?;
        prefill::step(sequence, Segment::Tokens(step), step.len(), job)?;
        self.before_draft = self.length;
        self.drafted += step.len() - 1;
        let Some(choice) = self.sample_in_draft(sequence, self.length, request)? else { return Ok(None) };
        let took = start.elapsed().saturating_sub(choice.host_time) + std::mem::take(&mut self.undoing);
        self.policy.note_step(step.len(), took);
        Ok(Some(choice))
    }

    /// Samples from the logits of a drafted position. Returns `None` if they are not finite: that may be the draft's
    /// fault alone, so a plain step has to decide.
    fn sample_in_draft(
        &mut self,
        sequence: &mut Sequence,
        position: usize,
        request: &SampleRequest,
    ) -> Result<Option<Choice>, Abort> {
        match sequence.sample(position - self.before_draft, request)? {
            Sampled::Token(choice) => Ok(Some(choice)),
            Sampled::NotFinite(_) => {
                self.speculation = Speculation::Off;
                Ok(None)
            }
        }
    }

    /// Rewinds what is left of the draft. Only a failing device loses accepted tokens with it.
    fn undo_draft(&mut self, sequence: &mut Sequence) -> Result<(), Abort> {
        let (start, has_draft) = (Instant::now(), sequence.tokens().len() > self.length);
        sequence.rewind(self.length);
        if has_draft {
            self.undoing = start.elapsed();
        }
        if sequence.tokens().len() == self.length {
            return Ok(());
        }
        let message = "The model's state could not be restored after a draft.";
        let hint = "Try again. If it happens again, turn speculation off, and please report it.";
        Err(Diagnostic::new(Code::InternalError, "speculation", message, hint).into())
    }
}

/// Asks `drafter` for the tokens after `next`, for as long as it has guesses and `wants_more` holds for them.
fn ask(
    drafter: &mut dyn Drafter,
    target: &mut Sequence,
    job: &Job<'_>,
    next: u32,
    requests: &Requests<'_>,
    wants_more: impl Fn(&[Guess]) -> bool,
) -> Result<Vec<Guess>, Abort> {
    let mut guesses = Vec::new();
    while wants_more(&guesses) {
        let request = SampleRequest { wants_logprobs: true, ..requests.ahead(guesses.len()) };
        match drafter.guess(target, &Draft { next, guesses: &guesses, request }, job)? {
            Some(guess) if request.allowed.is_some_and(|allowed| !allowed.allows(guess.token)) => break,
            // A drafter's embedding table may be padded further than the target's.
            Some(guess) if (guess.token as usize) < target.network().spec.vocabulary => guesses.push(guess),
            _ => break,
        }
    }
    Ok(guesses)
}

fn drafter_failed(name: &str, causes: &[Diagnostic]) -> Diagnostic {
    let causes: Vec<&str> = causes.iter().map(|cause| cause.message.as_str()).collect();
    let message = format!("Drafting with {name} has stopped. {}", causes.join(" "));
    let hint = format!("Replies go on without it, and may be slower. To use it again, {}.", HintPhrase::Reload);
    Diagnostic::new(Code::DraftUnused, "draft", message, hint)
}

#[cfg(test)]
mod tests;
