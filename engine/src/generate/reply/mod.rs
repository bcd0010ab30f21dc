//! Generates one reply: reads what is new in the prompt, then samples, detokenizes and feeds one token at a time.

mod blocks;
mod calls;
mod constrained;
mod ending;
mod loops;
mod stop_strings;

use std::time::Instant;

use ending::Ending;
pub use loops::LoopGuard;
use sconce_protocol::{
    Candidate, Code, Diagnostic, Event, Limit, Message, Outcome, ReplyOptions, Role, Sampling, TokenChoice, Usage,
    check_stop,
};
use stop_strings::StopStrings;

use super::constraint::{Beginning, Constraint, Language, Next, TokenTrie};
use super::prefill::prefill;
use super::sampler::Sampler;
use super::speculation::{Drafters, Speculation, Speculator};
use super::window::Conversation;
use super::{PictureEncoder, PromptPictures};
use crate::backend::sampling::{Choice, Logprobs, TOP_LOGPROBS};
use crate::job::{Abort, Job, invalid};
use crate::model::Sequence;
use crate::picture;
use crate::text::calls::{Output, Parsed, ReplyParser, TokenKind};
use crate::text::{ChatFormat, Detokenizer, Part, unencodable};

const ALTERNATIVES: usize = TOP_LOGPROBS - 1;

/// The parts of a loaded model that a reply uses.
pub struct Model<'a> {
    pub sequence: &'a mut Sequence,
    pub drafters: &'a mut Drafters,
    pub trie: &'a TokenTrie,
    /// It is absent if the model cannot see.
    pub picture_encoder: Option<&'a mut PictureEncoder>,
    pub chat: &'a ChatFormat,
    /// The sampler settings for those that a request leaves unset.
    pub defaults: &'a Sampling,
}

pub fn reply(
    model: Model<'_>,
    messages: &[Message],
    options: &ReplyOptions,
    job: &mut Job<'_>,
) -> Result<Outcome, Abort> {
    let start = Instant::now();
    let Model { sequence, drafters, trie, picture_encoder, chat, defaults } = model;
    options.sampling.check().map_err(|reason| invalid("sampling", format!("{reason}."), "Choose a value in range."))?;
    check_stop(&options.stop).map_err(|reason| invalid("stop", format!("{reason}."), "Change the stop strings."))?;
    let conversation = Conversation::new(messages, options)?;
    let (prompt, dropped) = conversation.window(chat, sequence.network(), options.max_tokens, job)?;
    if options.keep_all && dropped > 0 {
        return Ok(Outcome::Overflowed);
    }
    conversation.report_unseen(chat, sequence.network(), dropped, job);
    if prompt.dropped > 0 {
        job.report_dropped(newly_dropped(chat, messages));
    }
    job.report_all(animation_notes(messages));

    let continues = messages.last().filter(|_| options.continue_last);
    let answer_so_far = continues.map_or("", |continued| &continued.content);
    let (part, reasoning) = (prompt.splitter.part(), prompt.splitter.format());
    let cannot_switch_off = conversation.think() == Some(false) && !chat.reasoning_modes().switch;
    // Templates drop the reasoning of earlier replies, and a model that sees those may follow suit and skip its own.
    let must_reason = conversation.think().unwrap_or_else(|| chat.reasoning_modes().by_default)
        && continues.is_none()
        && part == Part::Undecided
        && messages.iter().any(|message| message.role == Role::Assistant)
        && chat.reasoning_modes().switch;
    let mut constraint = None;
    if options.schema.is_some() || !options.tools.is_empty() {
        let call_format = if options.tools.is_empty() { None } else { chat.call_format() };
        let (size, end_tokens) = (sequence.network().spec.vocabulary, chat.end_tokens().collect());
        let language = Language { tokenizer: &chat.tokenizer, size, trie, end_tokens, reasoning, call_format };
        let is_off = conversation.think() == Some(false) || prompt.text.trim_end().ends_with(reasoning.close());
        let may_reason = must_reason || (chat.reasoning_modes().reasons && !is_off);
        constraint = Constraint::new(language, options, Beginning { part, may_reason, answer: answer_so_far })?;
    }

    let mut usage = Usage::default();
    let (whole_blocks, rest) = prompt.tokens.split_at(sequence.network().whole_blocks(prompt.tokens.len()));
    usage.prompt_tokens = prompt.tokens.len();
    usage.first_seen = conversation.first_seen(dropped);
    let pictures = PromptPictures::new(picture_encoder, &prompt.views);
    prefill(sequence, &prompt.segments(whole_blocks.len()), conversation.rounds() > 0, pictures, &mut usage, job)?;
    let sampling = options.sampling.or(defaults);
    let mut sampler = Sampler::new(&sampling);
    sampler.suppress(&chat.generation.suppressed);
    if let Some(view) = prompt.views.first() {
        // The placeholder has no meaning as a token of its own.
        sampler.suppress(&view.blank.tokens[..1]);
    }
    let so_far = continues.map_or(0, |continued| token_count(chat, continued));
    let text = prompt.contents().text_tokens();
    let (before_reply, reply_so_far) = text.split_at(text.len().saturating_sub(so_far));
    sampler.observe_prompt(before_reply);
    sampler.observe_reply(reply_so_far);

    let opening = if must_reason { reasoning.opening() } else { String::new() };
    let mut reply = Reply {
        opening: chat.tokenizer.encode_following(&opening).map_err(unencodable)?.into_iter(),
        detokenizer: Detokenizer::new(&chat.tokenizer, continues.is_none()),
        parser: chat.reply_parser(&prompt, messages, options),
        budget: if cannot_switch_off { Some(0) } else { options.think_budget },
        stop_strings: StopStrings::new(options.stop.iter().chain(&chat.generation.stop), answer_so_far),
        loop_guard: options.loop_guard.unwrap_or(true).then(|| LoopGuard::new(continues)),
        sampling,
        earlier_exchanges: conversation.droppable_after(dropped),
        reasoned: false,
        has_ended_reasoning: false,
        answered: !answer_so_far.trim().is_empty(),
        called: false,
        last_token_at: start,
        sequence,
        chat,
        options,
        sampler,
        constraint,
        usage,
        job,
    };
    let ending = match reply.sequence.network().spec.diffusion {
        Some(diffusion) => reply.generate_blocks(diffusion, rest.to_vec()),
        None => reply.generate(drafters),
    };
    Ok(reply.finish(ending))
}

fn token_count(chat: &ChatFormat, message: &Message) -> usize {
    let count = |text| chat.tokenizer.encode_plain(text).map_or(0, |it| it.tokens.len());
    count(&message.reasoning_content) + count(&message.content)
}

/// Counts the characters without a token in the messages since the last reply, so that a conversation warns once for
/// each message.
fn newly_dropped(chat: &ChatFormat, messages: &[Message]) -> usize {
    let newest = messages.iter().rev().take_while(|message| message.role != Role::Assistant);
    newest.filter_map(|message| chat.tokenizer.encode_plain(&message.content).ok()).map(|it| it.dropped).sum()
}

/// Notes the animations in the messages since the last reply, so that a conversation tells of each once.
fn animation_notes(messages: &[Message]) -> impl Iterator<Item = Diagnostic> {
    let newest = messages.iter().rev().take_while(|message| message.role != Role::Assistant);
    newest.flat_map(|message| (1..).zip(&message.pictures)).filter_map(|(number, placed)| {
        let format = picture::probe(placed.picture.bytes()).ok().filter(|header| header.animated)?.format;
        let message = format!("Picture {number} is an animated {format}. The model sees only its first frame.");
        Some(Diagnostic::new(Code::PictureAnimated, "picture", message, ""))
    })
}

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
            candidate.is_marker =
                tokenizer.is_control(id) || self.chat.ends_reply(id) || self.parser.heeds(tokenizer.spelling(id));
            candidate
        };
        let others = logprobs.best.iter().filter(|other| other.id != token).take(ALTERNATIVES);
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
