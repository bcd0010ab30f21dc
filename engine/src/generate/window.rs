//! Fits a conversation into the context by leaving out its oldest exchanges.

use sconce_protocol::{Code, Diagnostic, HintPhrase, Message, PictureDetail, ReplyOptions, Role, Tool};

use super::constraint::schema_instruction;
use crate::job::{Abort, Job, invalid};
use crate::model::Network;
use crate::text::{ChatFormat, Omission, Prompt, Rendered, TemplateOptions, check_calls, check_pictures, check_tools};

/// A text longer than this is refused by its length where that suffices, without being tokenized for an exact count.
pub const MAX_COUNTED_BYTES: usize = 4 << 20;

/// With a context of this many tokens or more, reading the whole window again is slow, so several old exchanges are
/// dropped at once.
const COSTLY_CONTEXT: usize = 2048;

/// About twice the bytes that a token of prose has. The estimate only orders the search, and never changes its result.
const BYTES_PER_TOKEN: usize = 8;

pub struct Conversation<'a> {
    messages: &'a [Message],
    /// The unfinished reply that is to be continued, if there is one.
    continued: Option<&'a Message>,
    tools: &'a [Tool],
    /// What the model is told of the answer's schema, if there is one.
    instruction: Option<String>,
    template_options: TemplateOptions,
    detail: PictureDetail,
    /// The index of the first message of each exchange that may be dropped, and then of the last exchange. An exchange
    /// is what the user said, and what was answered, with all its calls and results.
    starts: Vec<usize>,
    /// Whether each message is never dropped, as a system prompt or a part of a pinned exchange.
    stays: Vec<bool>,
    /// Whether nothing may be dropped, so that all the messages count as one exchange.
    is_indivisible: bool,
}

/// How many tokens a prompt needs, when they are too many.
enum Need {
    Exactly(usize),
    AtLeast(usize),
}

impl<'a> Conversation<'a> {
    pub fn new(messages: &'a [Message], options: &'a ReplyOptions) -> Result<Self, Abort> {
        check_pictures(messages)?;
        check_tools(&options.tools, &options.tool_choice)?;
        check_calls(messages)?;
        let (messages, continued) = match messages.split_last() {
            Some((last, earlier)) if options.continue_last && last.role == Role::Assistant => (earlier, Some(last)),
            _ if options.continue_last => {
                return Err(invalid("messages", "The last message is not a reply.", "Only a reply can be continued."));
            }
            _ => (messages, None),
        };
        if messages.is_empty() {
            return Err(invalid("messages", "The conversation is empty.", "Send at least one message."));
        }
        let starts = (0..messages.len())
            .filter(|&index| index == 0 || messages[index].role == Role::User && !options.refuse_overflow);
        let mut starts: Vec<_> = starts.collect();
        if starts.len() > 1 && messages[..starts[1]].iter().all(|message| message.role == Role::System) {
            starts.remove(0);
        }
        let mut stays: Vec<bool> = messages.iter().map(|message| message.role == Role::System).collect();
        let mut is_pinned = vec![false; starts.len()];
        for index in &options.pinned {
            // The last exchange stays anyway.
            let next = starts.partition_point(|start| start <= index);
            if (1..starts.len()).contains(&next) {
                is_pinned[next - 1] = true;
                stays[starts[next - 1]..starts[next]].fill(true);
            }
        }
        let starts = starts.into_iter().zip(is_pinned).filter(|(_, pinned)| !pinned).map(|(start, _)| start).collect();
        let effort = options.reasoning_effort.filter(|_| options.think != Some(false));
        let template_options =
            TemplateOptions { think: options.think.or(effort.map(|_| true)), effort, time: options.started_at };
        let instruction = options.schema.as_ref().map(schema_instruction).transpose()?;
        Ok(Self {
            instruction,
            messages,
            continued,
            tools: &options.tools,
            template_options,
            detail: options.picture_detail,
            starts,
            stays,
            is_indivisible: options.refuse_overflow,
        })
    }

    /// Whether the request turns reasoning on or off.
    pub fn think(&self) -> Option<bool> {
        self.template_options.think
    }

    /// How many times the model has called tools since the user's last message.
    pub fn rounds(&self) -> usize {
        let last_exchange = self.messages.iter().rev().take_while(|message| message.role != Role::User);
        last_exchange.filter(|message| !message.tool_calls.is_empty()).count()
    }

    /// The indices of the messages that are left without the first `dropped` exchanges.
    fn kept(&self, dropped: usize) -> impl Iterator<Item = usize> {
        let first = self.starts[dropped];
        (0..first).filter(|&index| self.stays[index]).chain(first..self.messages.len())
    }

    fn kept_messages(&self, dropped: usize) -> Vec<Message> {
        self.kept(dropped).map(|index| self.messages[index].clone()).collect()
    }

    /// Adds the instruction to the first message. Every template shows that one, and later turns find it in the KV cache.
    fn instructed(&self, mut messages: Vec<Message>) -> Vec<Message> {
        if let (Some(instruction), Some(first)) = (&self.instruction, messages.first_mut()) {
            first.content = format!("{}\n\n{instruction}", first.content);
        }
        messages
    }

    pub fn render(&self, chat: &ChatFormat, dropped: usize) -> Result<Rendered, Diagnostic> {
        chat.render(
            self.instructed(self.kept_messages(dropped)),
            self.continued,
            self.tools,
            self.template_options,
            self.detail,
        )
    }

    /// Renders the conversation with `content` in place of its last message's text and pictures.
    pub fn render_ending_in(&self, chat: &ChatFormat, dropped: usize, content: &str) -> Result<Rendered, Diagnostic> {
        let mut messages = self.kept_messages(dropped);
        if let Some(last) = messages.last_mut() {
            last.content = content.to_owned();
            last.pictures.clear();
        }
        chat.render(self.instructed(messages), self.continued, self.tools, self.template_options, self.detail)
    }

    /// Warns of the messages that the template leaves out, wholly or in part.
    pub fn report_omissions(&self, chat: &ChatFormat, dropped: usize, job: &mut Job<'_>) {
        const NAMED: usize = 5;
        let omissions = chat.omissions(self.kept_messages(dropped), self.tools, self.template_options);
        let omitted: Vec<_> = self.kept(dropped).zip(omissions).filter_map(|(index, it)| Some((index, it?))).collect();
        if omitted.is_empty() {
            return;
        }
        let name = |&(index, omission): &(usize, Omission)| {
            let Message { role, content, .. } = &self.messages[index];
            let part = if omission == Omission::Part { "a part of " } else { "" };
            format!("{part}message {} ({role}, {})", index + 1, opening_words(content))
        };
        let mut names: Vec<_> = omitted.iter().take(NAMED).map(name).collect();
        if omitted.len() > NAMED {
            names.push(format!("{} more", omitted.len() - NAMED));
        }
        let message = format!("The chat template leaves out {}, so the model does not see it.", names.join(", "));
        let hint = &format!("Move that text into another message. {} shows the prompt.", HintPhrase::ShowPrompt);
        job.report(Diagnostic::new(Code::TextDropped, "messages", message, hint));
    }

    /// Warns of all that the model does not see if `dropped` exchanges are left out.
    pub fn report_unseen(&self, chat: &ChatFormat, network: &Network, dropped: usize, job: &mut Job<'_>) {
        if dropped > 0 {
            job.report(self.trimmed(dropped, network));
        }
        self.report_omissions(chat, dropped, job);
    }

    /// The index of the first message after the `dropped` exchanges, if there are any.
    pub fn first_seen(&self, dropped: usize) -> Option<usize> {
        (dropped > 0).then(|| self.starts[dropped])
    }

    /// How many more exchanges could be dropped.
    pub fn droppable_after(&self, dropped: usize) -> usize {
        self.starts.len() - 1 - dropped
    }

    /// Returns the longest prompt that leaves room to answer in the context, and how many exchanges it drops.
    pub fn window(
        &self,
        chat: &ChatFormat,
        network: &Network,
        max_tokens: Option<usize>,
        job: &Job<'_>,
    ) -> Result<(Prompt, usize), Abort> {
        let context = network.context;
        let room = max_tokens.unwrap_or(1024).min(context / 4).max(1);
        let roomy = context.saturating_sub(room);
        let last = self.starts.len() - 1;
        // Most conversations fit whole. One that is far too long is not worth tokenizing to find that out.
        let bytes: usize = self.messages.iter().map(|message| message.content.len()).sum();
        if bytes / BYTES_PER_TOKEN <= context
            && let Ok(whole) = self.attempt(chat, 0, roomy)?
        {
            return Ok((whole, 0));
        }
        let mut prompt = self.attempt(chat, last, context - 1)?.map_err(|need| self.exceeded(need, chat, network))?;

        // Dropping `enough` exchanges fits, and dropping fewer than `least` does not. What is kept at most doubles with
        // each attempt, so the search costs a few windows however long the conversation is.
        let (mut least, mut enough) = (0, last);
        while least < enough {
            if job.control.is_cancelled() {
                return Err(Abort::Cancelled);
            }
            let dropped = least.midpoint(enough).max(enough.saturating_sub(self.starts.len() - enough));
            match self.attempt(chat, dropped, roomy)? {
                Ok(longer) => (enough, prompt) = (dropped, longer),
                Err(_) => least = dropped + 1,
            }
        }
        if context >= COSTLY_CONTEXT
            && let Ok(shorter) = self.attempt(chat, self.steady_cut(enough), roomy)?
            && shorter.tokens.len() > context / 2
        {
            (enough, prompt) = (self.steady_cut(enough), shorter);
        }
        Ok((prompt, enough))
    }

    fn attempt(&self, chat: &ChatFormat, dropped: usize, limit: usize) -> Result<Result<Prompt, Need>, Diagnostic> {
        let rendered = self.render(chat, dropped)?;
        let fewest = chat.tokenizer.fewest_tokens(rendered.text.len());
        if fewest > limit && rendered.text.len() > MAX_COUNTED_BYTES {
            return Ok(Err(Need::AtLeast(fewest)));
        }
        let prompt = chat.encode(rendered)?;
        Ok(if prompt.tokens.len() <= limit { Ok(prompt) } else { Err(Need::Exactly(prompt.tokens.len())) })
    }

    /// A number of exchanges to drop, at least `least`, that the next few turns will choose too, so that they can reuse
    /// the KV cache.
    fn steady_cut(&self, least: usize) -> usize {
        let kept = self.starts.len() - least;
        least.next_multiple_of(kept.div_ceil(4).next_power_of_two())
    }

    fn trimmed(&self, dropped: usize, network: &Network) -> Diagnostic {
        let context = network.context;
        let quote = |exchange: usize| {
            let mut messages = self.messages[self.starts[exchange]..].iter();
            match messages.find(|message| message.role != Role::System) {
                Some(message) if message.content.trim().is_empty() && !message.pictures.is_empty() => {
                    "a picture".into()
                }
                message => opening_words(message.map_or("", |message| &message.content)),
            }
        };
        let turns = match dropped {
            _ if self.has_pins(self.starts[dropped]) => {
                format!("the turns up to {} and their replies, but for those that are pinned", quote(dropped - 1))
            }
            1 => format!("turn 1 ({}) and its reply", quote(0)),
            _ => format!("turns 1 to {dropped} ({} to {}) and their replies", quote(0), quote(dropped - 1)),
        };
        Diagnostic::new(
            Code::ContextTrimmed,
            "context",
            format!("The conversation has outgrown the context of {context} tokens. The model no longer sees {turns}."),
            format!("Start a new conversation, or {}.", longer_context(network, context + 1)),
        )
    }

    /// Whether a pinned exchange comes before the message at `end`.
    fn has_pins(&self, end: usize) -> bool {
        (0..end).any(|index| self.stays[index] && self.messages[index].role != Role::System)
    }

    fn exceeded(&self, need: Need, chat: &ChatFormat, network: &Network) -> Diagnostic {
        let (Need::Exactly(tokens) | Need::AtLeast(tokens)) = need;
        let pictures = self.kept(self.starts.len() - 1).flat_map(|index| &self.messages[index].pictures);
        let pictures: Vec<_> = pictures.collect();
        let in_pictures_at = |detail| -> usize {
            pictures.iter().filter_map(|placed| Some(chat.measure(&placed.picture, detail).ok()?.tokens)).sum()
        };
        let in_pictures = in_pictures_at(self.detail);
        let remedy = match in_pictures {
            _ if self.is_indivisible => "Shorten the conversation",
            _ if self.continued.is_some() => "Ask for the rest in a new message",
            _ if self.rounds() > 0 => "Ask again for less at a time, so that the results are fewer or shorter",
            0 if !self.tools.is_empty() => "Shorten the message, offer fewer tools",
            0 => "Shorten the message",
            _ if in_pictures_at(PictureDetail::Low) >= in_pictures => "Send fewer pictures or less text",
            _ => "Set the picture detail to low, send fewer pictures or less text",
        };
        let pictures = if in_pictures > 0 { format!(", {in_pictures} of them for pictures") } else { String::new() };
        let context = network.context;
        let need = match need {
            Need::Exactly(tokens) => tokens.to_string(),
            Need::AtLeast(tokens) => format!("at least {tokens}"),
        };
        let what = match self.rounds() {
            _ if self.is_indivisible => "the messages".to_owned(),
            _ if self.continued.is_some() => "the last message and its reply".to_owned(),
            0 => "the last message".to_owned(),
            1 => "the last message with its round of calls and results".to_owned(),
            rounds => format!("the last message with its {rounds} rounds of calls and results"),
        };
        let tools = if self.tools.is_empty() { "" } else { ", the tools" };
        let (pins, unpin) =
            if self.has_pins(self.messages.len()) { (", the pinned turns", ", unpin a turn") } else { ("", "") };
        Diagnostic::new(
            Code::ContextExceeded,
            "context",
            format!(
                "The system prompt{tools}{pins} and {what} need {need} tokens{pictures}. The context holds {context}, the \
                 reply included."
            ),
            format!("{remedy}{unpin}, or {}.", longer_context(network, tokens.saturating_add(1))),
        )
    }
}

/// The clause of a hint that says how to get a context of `tokens`, within the model's limit and the memory.
pub fn longer_context(network: &Network, tokens: usize) -> String {
    match network.context_range {
        range if tokens <= range.reachable => {
            format!("raise the context, up to {} ({})", range.reachable, HintPhrase::WhereToSetContext)
        }
        range if tokens <= range.limit => "free some memory and load the model with a longer context".to_owned(),
        range => format!("choose a model whose limit is over this one's {} tokens", range.limit),
    }
}

/// The first words of a message, in quotes and on one line.
pub fn opening_words(text: &str) -> String {
    const LENGTH: usize = 32;
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let words: String = characters.by_ref().take(LENGTH).collect();
    format!("\"{}{}\"", words.trim_end(), if characters.next().is_some() { "…" } else { "" })
}
