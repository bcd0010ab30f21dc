//! Fitting a conversation into the context, by leaving out its oldest exchanges.

use sconce_protocol::{Code, Diagnostic, Message, ReplyOptions, Role};

use super::{Job, Stop, invalid};
use crate::text::{ChatFormat, Prompt, Rendered, Switches};

/// A text longer than this is refused by its length where that suffices, without being encoded for an exact count.
pub const MAX_COUNTED_BYTES: usize = 4 << 20;

/// From this context on, reading the whole window again takes long enough to be worth avoiding.
const COSTLY_CONTEXT: usize = 2048;

/// About what a template puts around a message.
const MARKUP_TOKENS: usize = 5;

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
        if let Ok(whole) = self.attempt(chat, 0, if last == 0 { context - 1 } else { roomy })? {
            return Ok(whole);
        }
        let shortest = self.attempt(chat, last, context - 1)?.map_err(|need| self.exceeded(need, context))?;

        let (mut too_few, mut enough, mut prompt) = (0, last, shortest);
        while too_few + 1 < enough {
            if job.control.is_cancelled() {
                return Err(Stop::Cancelled);
            }
            let middle = too_few.midpoint(enough);
            match self.attempt(chat, middle, roomy)? {
                Ok(longer) => (enough, prompt) = (middle, longer),
                Err(_) => too_few = middle,
            }
        }
        if context >= COSTLY_CONTEXT
            && let Some(steady) = self.steady_cut(chat, enough, context)
            && let Ok(shorter) = self.attempt(chat, steady, roomy)?
        {
            (enough, prompt) = (steady, shorter);
        }
        job.report(self.trimmed(enough, context));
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
    ///
    /// Such cuts lie about a quarter of the context apart, and each depends only on the messages before it.
    fn steady_cut(&self, chat: &ChatFormat, least: usize, context: usize) -> Option<usize> {
        let size = |message: &Message| {
            MARKUP_TOKENS + chat.tokenizer.encode_plain(&message.content).map_or(0, |text| text.tokens.len())
        };
        let mut tokens = 0;
        for cut in 1..self.starts.len() - 1 {
            tokens += self.messages[self.starts[cut - 1]..self.starts[cut]].iter().map(size).sum::<usize>();
            if tokens >= context / 4 {
                if cut >= least {
                    return Some(cut);
                }
                tokens = 0;
            }
        }
        None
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
