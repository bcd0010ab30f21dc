//! Starts a reply or a completion: checks the request, builds its prompt, and reads what is new in that.

use std::time::Instant;

use sconce_protocol::{
    Code, Diagnostic, MAX_ALTERNATIVES, Message, Outcome, RawPrompt, ReplyOptions, Role, Sampling, Usage, check_stop,
};

use super::{LoopGuard, Reply, StopStrings};
use crate::generate::constraint::{Beginning, Constraint, Language, TokenTrie};
use crate::generate::prefill::prefill;
use crate::generate::sampler::Sampler;
use crate::generate::window::{Conversation, MAX_COUNTED_BYTES, longer_context};
use crate::generate::{Drafters, ParkedCaches, PictureEncoder, PromptPictures};
use crate::job::{Abort, Job, invalid};
use crate::model::{Network, Sequence};
use crate::picture;
use crate::text::calls::ReplyParser;
use crate::text::{ChatFormat, Detokenizer, Part, Prompt, Splitter, unencodable};

/// The parts of a loaded model that a reply uses.
pub struct Model<'a> {
    pub sequence: &'a mut Sequence,
    pub parked: &'a mut ParkedCaches,
    pub drafters: &'a mut Drafters,
    pub trie: &'a TokenTrie,
    /// It is absent if the model cannot see.
    pub picture_encoder: Option<&'a mut PictureEncoder>,
    pub chat: &'a ChatFormat,
    /// The sampler settings for those that a request leaves unset.
    pub defaults: &'a Sampling,
}

/// All that differs between a reply in a conversation and the completion of a text.
struct Setup<'a> {
    began_at: Instant,
    prompt: Prompt,
    /// The conversation. It is empty for a completion.
    messages: &'a [Message],
    parser: ReplyParser<'a>,
    constraint: Option<Constraint<'a>>,
    /// The text that the reply is forced to start with.
    opening: String,
    budget: Option<usize>,
    is_later_round: bool,
    first_seen: Option<usize>,
    earlier_exchanges: usize,
}

pub fn reply(
    model: Model<'_>,
    messages: &[Message],
    options: &ReplyOptions,
    job: &mut Job<'_>,
) -> Result<Outcome, Abort> {
    let began_at = Instant::now();
    check(options)?;
    let (chat, network) = (model.chat, model.sequence.network());
    let conversation = Conversation::new(messages, options)?;
    let (prompt, dropped) = conversation.window(chat, network, options.max_tokens, job)?;
    if options.keep_all && dropped > 0 {
        return Ok(Outcome::Overflowed);
    }
    conversation.report_unseen(chat, network, dropped, job);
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
        let language = model.language(&prompt);
        let is_off = conversation.think() == Some(false) || prompt.text.trim_end().ends_with(reasoning.close());
        let may_reason = must_reason || (chat.reasoning_modes().reasons && !is_off);
        constraint = Constraint::new(language, options, Beginning { part, may_reason, answer: answer_so_far })?;
    }

    let setup = Setup {
        parser: chat.reply_parser(&prompt, messages, options),
        opening: if must_reason { reasoning.opening() } else { String::new() },
        budget: if cannot_switch_off { Some(0) } else { options.think_budget },
        is_later_round: conversation.rounds() > 0,
        first_seen: conversation.first_seen(dropped),
        earlier_exchanges: conversation.droppable_after(dropped),
        began_at,
        prompt,
        messages,
        constraint,
    };
    run(model, setup, options, job)
}

pub fn complete(model: Model<'_>, raw: RawPrompt, options: &ReplyOptions, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let began_at = Instant::now();
    check(options)?;
    if !options.tools.is_empty() {
        return Err(invalid("tools", "A text without a chat template has no place for tools.", "Ask for a reply."));
    }
    let prompt = raw_prompt(raw, model.chat, model.sequence.network())?;
    job.report_dropped(prompt.dropped);
    let mut constraint = None;
    if options.schema.is_some() {
        let beginning = Beginning { part: Part::Answer, may_reason: false, answer: "" };
        constraint = Constraint::new(model.language(&prompt), options, beginning)?;
    }
    let setup = Setup {
        parser: ReplyParser::new(prompt.splitter.clone(), None, false),
        opening: String::new(),
        budget: None,
        is_later_round: false,
        first_seen: None,
        earlier_exchanges: 0,
        messages: &[],
        began_at,
        prompt,
        constraint,
    };
    run(model, setup, options, job)
}

fn check(options: &ReplyOptions) -> Result<(), Abort> {
    options.sampling.check().map_err(|reason| invalid("sampling", format!("{reason}."), "Choose a value in range."))?;
    if let Some(count) = options.alternatives.filter(|&count| count > MAX_ALTERNATIVES) {
        return Err(invalid("alternatives", format!("{count} is over {MAX_ALTERNATIVES}."), "Ask for fewer."));
    }
    check_stop(&options.stop).map_err(|reason| invalid("stop", format!("{reason}."), "Change the stop strings."))
}

fn raw_prompt(raw: RawPrompt, chat: &ChatFormat, network: &Network) -> Result<Prompt, Abort> {
    let exceeded = |need: String, tokens: usize| {
        let message =
            format!("The prompt has {need} tokens. The context holds {}, the reply included.", network.context);
        let hint = format!("Shorten it, or {}.", longer_context(network, tokens.saturating_add(1)));
        Err(Diagnostic::new(Code::ContextExceeded, "context", message, hint).into())
    };
    let (text, tokens, dropped) = match raw {
        RawPrompt::Text(text) => {
            let (fewest, start) = (chat.tokenizer.fewest_tokens(text.len()), chat.tokenizer.start_tokens());
            if fewest >= network.context && text.len() > MAX_COUNTED_BYTES {
                return exceeded(format!("at least {fewest}"), fewest);
            }
            let own = chat.tokenizer.encode(&text, |_| true).map_err(unencodable)?;
            let tokens = if own.tokens.starts_with(start) { own.tokens } else { [start, &own.tokens].concat() };
            (text, tokens, own.dropped)
        }
        RawPrompt::Tokens(tokens) => (String::new(), tokens, 0),
        _ => return Err(invalid("prompt", "This engine does not know its kind.", "Update sconce-engine.")),
    };
    if tokens.len() >= network.context {
        return exceeded(tokens.len().to_string(), tokens.len());
    }
    if tokens.is_empty() {
        return Err(invalid("prompt", "It has no tokens.", "Send a text to continue."));
    }
    network.check_vocabulary(&tokens)?;
    let mut splitter = Splitter::for_unknown_prompt();
    splitter.resume(Part::Answer);
    Ok(Prompt { text, tokens, views: Vec::new(), dropped, splitter })
}

impl<'a> Model<'a> {
    /// What a constraint needs to know of the model.
    fn language(&self, prompt: &Prompt) -> Language<'a> {
        Language {
            tokenizer: &self.chat.tokenizer,
            size: self.sequence.network().spec.vocabulary,
            trie: self.trie,
            end_tokens: self.chat.end_tokens().collect(),
            reasoning: prompt.splitter.format(),
            call_format: self.chat.call_format(),
        }
    }
}

fn run<'a>(model: Model<'a>, setup: Setup<'a>, options: &'a ReplyOptions, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let Model { sequence, parked, drafters, picture_encoder, chat, defaults, .. } = model;
    let Setup { prompt, messages, .. } = setup;
    if options.shared_cache {
        parked.switch_to_shared(sequence, &prompt.contents(), messages, job);
    }
    let continues = messages.last().filter(|_| options.continue_last);
    let answer_so_far = continues.map_or("", |continued| &continued.content);
    let mut usage = Usage::default();
    let (whole_blocks, rest) = prompt.tokens.split_at(sequence.network().whole_blocks(prompt.tokens.len()));
    usage.prompt_tokens = prompt.tokens.len();
    usage.first_seen = setup.first_seen;
    let pictures = PromptPictures::new(picture_encoder, &prompt.views);
    prefill(sequence, &prompt.segments(whole_blocks.len()), setup.is_later_round, pictures, &mut usage, job)?;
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

    let mut reply = Reply {
        opening: chat.tokenizer.encode_following(&setup.opening).map_err(unencodable)?.into_iter(),
        detokenizer: Detokenizer::new(&chat.tokenizer, continues.is_none() && !messages.is_empty()),
        parser: setup.parser,
        budget: setup.budget,
        stop_strings: StopStrings::new(options.stop.iter().chain(&chat.generation.stop), answer_so_far),
        loop_guard: options.loop_guard.unwrap_or(true).then(|| LoopGuard::new(continues)),
        sampling,
        earlier_exchanges: setup.earlier_exchanges,
        reasoned: false,
        has_ended_reasoning: false,
        answered: !answer_so_far.trim().is_empty(),
        called: false,
        last_token_at: setup.began_at,
        sequence,
        chat,
        options,
        sampler,
        constraint: setup.constraint,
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
