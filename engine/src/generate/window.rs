//! Fitting a conversation into the context, by leaving out its oldest exchanges.

use sconce_protocol::{Code, Diagnostic, Message, ReplyOptions, Role};

use super::{Job, Stop, invalid};
use crate::text::{ChatFormat, Prompt, Rendered, Switches};

/// A text longer than this is refused by its length where that suffices, without being encoded for an exact count.
pub const MAX_COUNTED_BYTES: usize = 4 << 20;

/// From this context on, reading the whole window again takes long enough to be worth avoiding.
const COSTLY_CONTEXT: usize = 2048;

/// About twice what prose has. It only orders the search, and never changes its result.
const BYTES_PER_TOKEN: usize = 8;

pub struct Conversation<'a> {
    messages: &'a [Message],
    /// A reply to go on with.
    cut: Option<&'a Message>,
    switches: Switches,
    /// Where each exchange starts. An exchange is what the user said, and what was answered.
    starts: Vec<usize>,
}

/// Tokens that a prompt needs, when they are too many.
enum Need {
    Exactly(usize),
    AtLeast(usize),
}

impl<'a> Conversation<'a> {
    pub fn new(messages: &'a [Message], options: &ReplyOptions) -> Result<Self, Stop> {
        let (messages, cut) = match messages.split_last() {
            Some((last, earlier)) if options.continue_last && last.role == Role::Assistant => (earlier, Some(last)),
            _ if options.continue_last => {
                return Err(invalid("messages", "The last message is not a reply.", "Only a reply can be continued."));
            }
            _ => (messages, None),
        };
        if messages.is_empty() {
            return Err(invalid("messages", "The conversation is empty.", "Send at least one message."));
        }
        let starts = (0..messages.len()).filter(|&index| index == 0 || messages[index].role == Role::User);
        let mut starts: Vec<_> = starts.collect();
        if starts.len() > 1 && messages[..starts[1]].iter().all(|message| message.role == Role::System) {
            starts.remove(0);
        }
        Ok(Self { messages, cut, switches: Switches { think: options.think, time: options.started_at }, starts })
    }

    /// Renders it without its first `dropped` exchanges. System prompts always stay.
    pub fn render(&self, chat: &ChatFormat, dropped: usize) -> Result<Rendered, Diagnostic> {
        let (old, recent) = self.messages.split_at(self.starts[dropped]);
        let kept = old.iter().filter(|message| message.role == Role::System).chain(recent);
        chat.render(kept.cloned().collect(), self.cut, self.switches)
    }

    /// The longest prompt that leaves room to answer in `context`. Says what had to go.
    pub fn fit(
        &self,
        chat: &ChatFormat,
        context: usize,
        max_tokens: Option<usize>,
        job: &mut Job<'_>,
    ) -> Result<Prompt, Stop> {
        let room = max_tokens.unwrap_or(1024).min(context / 4).max(1);
        let roomy = context.saturating_sub(room);
        let last = self.starts.len() - 1;
        // Most conversations fit whole. One that is far too long is not worth encoding to find that out.
        let bytes: usize = self.messages.iter().map(|message| message.content.len()).sum();
        if bytes / BYTES_PER_TOKEN <= context
            && let Ok(whole) = self.attempt(chat, 0, roomy)?
        {
            return Ok(whole);
        }
        let mut prompt = self.attempt(chat, last, context - 1)?.map_err(|need| self.exceeded(need, context))?;

        // Dropping `enough` exchanges fits, and dropping fewer than `least` does not. What is kept at most doubles with
        // each attempt, so the search costs a few windows however long the conversation is.
        let (mut least, mut enough) = (0, last);
        while least < enough {
            if job.control.is_cancelled() {
                return Err(Stop::Cancelled);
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
        if enough > 0 {
            job.report(self.trimmed(enough, context));
        }
        Ok(prompt)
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

    /// A cut at or after `least` that the next few turns will choose too, so that they find the cache valid.
    fn steady_cut(&self, least: usize) -> usize {
        let kept = self.starts.len() - least;
        least.next_multiple_of(kept.div_ceil(4).next_power_of_two())
    }

    fn trimmed(&self, dropped: usize, context: usize) -> Diagnostic {
        let quote = |exchange: usize| {
            let mut messages = self.messages[self.starts[exchange]..].iter();
            opening_words(messages.find(|message| message.role != Role::System).map_or("", |message| &message.content))
        };
        let turns = match dropped {
            1 => format!("turn 1 ({}) and its reply", quote(0)),
            _ => format!("turns 1 to {dropped} ({} to {}) and their replies", quote(0), quote(dropped - 1)),
        };
        Diagnostic::new(
            Code::ContextTrimmed,
            "context",
            format!("The conversation has outgrown the context of {context} tokens. The model no longer sees {turns}."),
            "Raise the context (--context, or /set context), or start a new conversation.",
        )
    }

    fn exceeded(&self, need: Need, context: usize) -> Diagnostic {
        let need = match need {
            Need::Exactly(tokens) => tokens.to_string(),
            Need::AtLeast(tokens) => format!("at least {tokens}"),
        };
        let what = if self.cut.is_some() { "the last message and its reply" } else { "the last message" };
        Diagnostic::new(
            Code::ContextExceeded,
            "context",
            format!(
                "The system prompt and {what} need {need} tokens. The context holds {context}, the reply included."
            ),
            "Shorten the message, or raise the context (--context, or /set context).",
        )
    }
}

/// Enough of a message to find it by, in quotes and on one line.
fn opening_words(text: &str) -> String {
    const LENGTH: usize = 32;
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let words: String = characters.by_ref().take(LENGTH).collect();
    format!("\"{}{}\"", words.trim_end(), if characters.next().is_some() { "…" } else { "" })
}
