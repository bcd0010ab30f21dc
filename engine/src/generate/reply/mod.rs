//! Generates one reply: samples, detokenizes and feeds one token at a time.

mod blocks;
mod calls;
mod constrained;
mod ending;
mod loops;
mod start;
mod stop_strings;

use std::time::Instant;

use ending::Ending;
pub use loops::LoopGuard;
use sconce_protocol::{Candidate, Diagnostic, Event, Limit, Outcome, ReplyOptions, Sampling, TokenChoice, Usage};
pub use start::{Model, complete, reply};
use stop_strings::StopStrings;

use super::constraint::{Constraint, Next};
use super::sampler::Sampler;
use super::speculation::{Drafters, Speculation, Speculator};
use crate::backend::sampling::{Choice, Logprobs};
use crate::job::{Abort, Job};
use crate::model::Sequence;
use crate::text::calls::{Output, Parsed, ReplyParser, TokenKind};
use crate::text::{ChatFormat, Detokenizer, Part, unencodable};

const DEFAULT_ALTERNATIVES: usize = 5;

struct Reply<'a, 'job> {
    sequence: &'a mut Sequence,
    chat: &'a ChatFormat,
    options: &'a ReplyOptions,
    job: &'a mut Job<'job>,
    /// The request's sampler settings, with the model's defaults for those that it leaves unset.
    sampling: Sampling,
    sampler: Sampler,
    /// It is absent if the request has neither a schema nor tools.
    constraint: Option<Constraint<'a>>,
    detokenizer: Detokenizer<'a>,
    parser: ReplyParser<'a>,
    /// The forced first tokens of the reply, which open its reasoning.
    opening: std::vec::IntoIter<u32>,
    /// The most tokens that reasoning may take.
    budget: Option<usize>,
    stop_strings: StopStrings<'a>,
    loop_guard: Option<LoopGuard>,
    /// How many exchanges the prompt has before this one. Dropping them could make room for more of the reply.
    earlier_exchanges: usize,
    reasoned: bool,
    /// Whether the model wanted to end inside its reasoning, and has to go on to an answer.
    has_ended_reasoning: bool,
    /// Whether the reply has text or has begun a call.
    answered: bool,
    /// Whether the reply has a complete call.
    called: bool,
    usage: Usage,
    last_token_at: Instant,
}

impl<'a> Reply<'a, '_> {
    fn generate(&mut self, drafters: &mut Drafters) -> Result<Ending, Abort> {
        let speculation = if self.options.speculate == Some(false) {
            Speculation::Off
        } else if self.sampler.is_repeatable() && !self.sequence.network().backend.is_batch_invariant() {
            Speculation::Repeatable
        } else {
            Speculation::Timed
        };
        let mut speculator = Speculator::new(self.sequence, drafters, speculation);
        let ending = self.generate_with(&mut speculator);
        speculator.finish(self.sequence);
        (self.usage.drafted_tokens, self.usage.accepted_tokens) = (speculator.drafted, speculator.accepted);
        ending
    }

    fn generate_with(&mut self, speculator: &mut Speculator<'_>) -> Result<Ending, Abort> {
        // Tokens of the reply that the model has yet to read.
        let mut unread = Vec::new();
        loop {
            self.reasoned |= self.parser.splitter.part() == Part::Reasoning;
            let mut next = self.next_allowed()?;
            if next == Next::End {
                return Ok(Ending::EndToken);
            }
            if self.is_long_enough() {
                return Ok(Ending::Cut(Limit::MaxTokens));
            }
            let closing = self.reasoning_must_end().then(|| self.closing_tokens()).transpose()?;
            unread.extend(closing.iter().flatten());
            let Some(room) = self.sequence.network().context.checked_sub(speculator.length() + unread.len() + 1) else {
                return Ok(Ending::Cut(Limit::Context));
            };
            if let Some(closing) = &closing {
                self.cut_reasoning(closing);
                next = self.next_allowed()?;
            }
            self.close_answer_at_end_of_context(room);
            self.sampler.observe_reply(&unread);
            let (room, wants_logprobs) = (room.min(self.tokens_left() - 1), self.options.token_probabilities);
            let expected = self.expected_tokens(&next);
            let mut requests = self.sampler.next_requests();
            requests.expected = &expected;
            requests.next.allowed = next.mask();
            requests.next.forced = self.opening.next();
            requests.next.wants_logprobs = wants_logprobs;
            let Choice { token, logprobs, host_time } =
                speculator.read(self.sequence, self.job, &unread, room, &requests)?;
            self.usage.sampling_time += host_time;
            if self.ends_only_reasoning(token) {
                unread.clear();
                continue;
            }
            if let Some(logprobs) = logprobs {
                self.job.send(Event::Token(self.describe(token, &logprobs)));
            }
            if let Some(ending) = self.take(token) {
                return Ok(ending);
            }
            unread = vec![token];
        }
    }

    /// Sends and counts the reply's next token, and returns the ending if the token ends the reply.
    fn take(&mut self, token: u32) -> Option<Ending> {
        let was_reasoning = self.parser.splitter.part() == Part::Reasoning;
        let ends = self.chat.ends_reply(token);
        if !ends {
            self.show(token);
        }
        self.count(was_reasoning && self.parser.splitter.part() == Part::Reasoning && !ends);
        if ends {
            Some(Ending::EndToken)
        } else if self.called && self.options.single_call {
            Some(Ending::SingleCall)
        } else if self.stop_strings.found().is_some() {
            Some(Ending::StopString)
        } else {
            self.close_loop_in_answer();
            self.loop_guard.as_ref()?.has_found_loop().then_some(Ending::Cut(Limit::LoopGuard))
        }
    }

    fn tokens_left(&self) -> usize {
        self.options.max_tokens.unwrap_or(usize::MAX).saturating_sub(self.usage.completion_tokens)
    }

    fn is_long_enough(&self) -> bool {
        self.tokens_left() == 0
    }

    fn cut_reasoning(&mut self, closing: &[u32]) {
        if self.keeps_header_open() {
            closing.iter().for_each(|&token| self.show(token));
        } else {
            self.parse(None, ReplyParser::interrupt);
            self.close_constraint(closing);
        }
        self.usage.reasoning_cut_short = !self.has_ended_reasoning;
    }

    fn reasoning_must_end(&self) -> bool {
        let spent = self.budget.is_some_and(|budget| self.usage.reasoning_tokens >= budget);
        self.parser.splitter.part() == Part::Reasoning
            && (spent || self.has_ended_reasoning || self.job.control.wants_answer())
    }

    fn closing_tokens(&self) -> Result<Vec<u32>, Diagnostic> {
        let format = self.parser.splitter.format();
        let closing =
            if self.keeps_header_open() { [format.close(), format.next_turn()].concat() } else { format.closing() };
        self.chat.tokenizer.encode_following(&closing).map_err(unencodable)
    }

    fn describe(&self, token: u32, logprobs: &Logprobs) -> TokenChoice {
        let tokenizer = &self.chat.tokenizer;
        let candidate = |id, logit| {
            let mut candidate = Candidate::new(tokenizer.label(id), logprobs.probability(logit) as f32);
            candidate.bytes = tokenizer.bytes(id);
            candidate.is_marker =
                tokenizer.is_control(id) || self.chat.ends_reply(id) || self.parser.heeds(tokenizer.spelling(id));
            candidate
        };
        let count = self.options.alternatives.unwrap_or(DEFAULT_ALTERNATIVES);
        let others = logprobs.best.iter().filter(|other| other.id != token).take(count);
        let mut choice = TokenChoice::default();
        choice.chosen = candidate(token, logprobs.logit);
        choice.alternatives = others.map(|other| candidate(other.id, other.score)).collect();
        choice
    }

    fn show(&mut self, token: u32) {
        let tokenizer = &self.chat.tokenizer;
        let spelling = tokenizer.spelling(token);
        let is_text = !tokenizer.is_control(token) || self.parser.heeds(spelling);
        let text = if is_text { self.detokenizer.push(token) } else { String::new() };
        if let Some(guard) = &mut self.loop_guard {
            // A model can also loop in what is never shown: control tokens, and ids without a token.
            guard.push(match (text.as_str(), spelling) {
                ("", "") => "?",
                ("", _) if !is_text => spelling,
                _ => &text,
            });
        }
        if !is_text {
            self.stop_strings.push_control(spelling);
        }
        let kind = if tokenizer.is_control(token) { TokenKind::Control } else { TokenKind::Added };
        // An added token's text may begin with the end of an unfinished character.
        let before = if is_text { text.strip_suffix(spelling).filter(|_| tokenizer.is_added(token)) } else { Some("") };
        self.parse(None, |parser, out| {
            parser.push(before.unwrap_or(&text), TokenKind::Ordinary, out);
            if before.is_some() {
                parser.push(spelling, kind, out);
            }
        });
        self.advance_constraint(token);
    }

    /// Runs one action of the parser, and sends on what it releases. `ending` is given once the reply has ended.
    fn parse(
        &mut self,
        ending: Option<&Result<Ending, Abort>>,
        action: impl FnOnce(&mut ReplyParser<'a>, &mut Output),
    ) {
        let mut out = Output::default();
        action(&mut self.parser, &mut out);
        for parsed in out.0 {
            match parsed {
                Parsed::Reasoning(text) => {
                    self.reasoned = true;
                    self.job.send(Event::Reasoning(text));
                }
                Parsed::Answer(text) => send_answer(self.job, self.stop_strings.push(&text), &mut self.answered),
                Parsed::Call(event) => {
                    send_answer(self.job, self.stop_strings.flush(), &mut self.answered);
                    self.send_call(event, ending);
                }
            }
        }
    }

    fn count(&mut self, reasoning: bool) {
        let now = Instant::now();
        let spent = now - std::mem::replace(&mut self.last_token_at, now);
        let usage = &mut self.usage;
        if usage.prompt_time.is_zero() {
            usage.prompt_time = spent;
        } else {
            usage.generation_time += spent;
            usage.reasoning_time += spent * u32::from(reasoning);
        }
        usage.completion_tokens += 1;
        usage.reasoning_tokens += usize::from(reasoning);
    }

    fn finish(mut self, ending: Result<Ending, Abort>) -> Outcome {
        let rest = self.detokenizer.flush();
        self.parse(Some(&ending), |parser, out| {
            parser.push(&rest, TokenKind::Ordinary, out);
            parser.finish(calls::unfinished_reason(&ending), out);
        });
        send_answer(self.job, self.stop_strings.flush(), &mut self.answered);
        if matches!(ending, Ok(Ending::EndToken)) {
            self.report_call_in_reasoning();
        }
        // The parser may have held back the end of a stop string.
        let ending = ending.map(|ending| if self.stop_strings.found().is_some() { Ending::StopString } else { ending });
        let requested = |found: &&str| self.options.stop.iter().any(|stop| stop == found);
        self.usage.stop_string = self.stop_strings.found().filter(requested).map(str::to_owned);
        let finish_reason = self.conclude(ending);
        Outcome::Replied { finish_reason, usage: self.usage }
    }
}

/// Sends a piece of the answer. White space alone does not count as having answered.
fn send_answer(job: &mut Job<'_>, text: String, answered: &mut bool) {
    *answered |= !text.trim().is_empty();
    if !text.is_empty() {
        job.send(Event::Text(text));
    }
}
