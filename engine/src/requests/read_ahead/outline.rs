//! The prompt that an unsent message would have, and how much of it further typing is unlikely to change.

use sconce_protocol::{Role, UnsentMessage};

use crate::generate::prefill::SNAPSHOT_MARGIN;
use crate::generate::window::Conversation;
use crate::job::{Abort, Job, invalid};
use crate::model::{Contents, Network};
use crate::text::{ChatFormat, Prompt, unencodable};

/// The last tokens of a message, which the next letters may merge with, are not settled.
const UNSETTLED: usize = 2;
/// A model that rewinds by snapshots stays further behind, so that correcting a word needs no rewind.
const UNSETTLED_WITH_SNAPSHOTS: usize = 16;

pub struct Outline<'a> {
    /// The prompt, if the message were sent as it is.
    pub prompt: Prompt,
    /// What a KV cache would hold of that prompt.
    pub contents: Contents,
    /// Whether nothing has been written or attached yet.
    pub is_blank: bool,
    /// How many old exchanges the context has no room for.
    pub dropped: usize,
    unsent: UnsentMessage,
    chat: &'a ChatFormat,
    network: &'a Network,
}

/// Where the unsent message lies among the prompt's tokens.
pub struct MessageSlots {
    /// The first token that depends on the message.
    pub start: usize,
    /// The start of the part that is being typed, after attachments and pastes.
    pub typed: usize,
    /// The end of what is worth reading ahead.
    pub settled: usize,
}

impl<'a> Outline<'a> {
    pub fn new(
        mut unsent: UnsentMessage,
        chat: &'a ChatFormat,
        network: &'a Network,
        job: &Job<'_>,
    ) -> Result<Self, Abort> {
        let mut is_blank = false;
        if !unsent.options.continue_last {
            let Some(last) = unsent.messages.last_mut().filter(|last| last.role == Role::User) else {
                return Err(invalid("messages", "The last message is not the user's.", "Add one, which may be empty."));
            };
            is_blank = last.content.trim().is_empty() && last.pictures.is_empty();
            // A template may skip or refuse an empty message.
            if is_blank {
                last.content = other_than("").to_owned();
            }
        }
        job.unless_cancelled()?;
        let conversation = Conversation::new(&unsent.messages, &unsent.options)?;
        let (prompt, dropped) = conversation.window(chat, network, unsent.options.max_tokens, job)?;
        Ok(Self { contents: prompt.contents(), prompt, is_blank, dropped, unsent, chat, network })
    }

    /// Finds the message by comparing the prompt with that of another message, since a template may do anything to it.
    pub fn locate_message(&self, job: &Job<'_>) -> Result<MessageSlots, Abort> {
        let UnsentMessage { messages, options, typed_bytes, .. } = &self.unsent;
        // The reply reads at least this margin itself, and takes its snapshot where the margin starts.
        let tokens = &self.prompt.tokens;
        let most = self.whole_steps(tokens.len().saturating_sub(SNAPSHOT_MARGIN));
        if options.continue_last {
            return Ok(MessageSlots { start: most, typed: most, settled: most });
        }
        job.unless_cancelled()?;
        let content = messages.last().map_or("", |last| &last.content);
        let conversation = Conversation::new(messages, options)?;
        let other = self.chat.encode(conversation.render_ending_in(self.chat, self.dropped, other_than(content))?)?;
        let start = self.contents.common_prefix(&other.contents());
        let suffix = tokens.iter().rev().zip(other.tokens.iter().rev()).take_while(|(a, b)| a == b).count();
        let end = tokens.len() - suffix;

        let unsettled = if self.network.needs_snapshots() { UNSETTLED_WITH_SNAPSHOTS } else { UNSETTLED };
        let settled = if self.is_blank { start } else { end.saturating_sub(unsettled).max(start) };
        let typed_text = &content[content.floor_char_boundary(content.len().saturating_sub(*typed_bytes))..];
        let typed_tokens = self.chat.tokenizer.encode_plain(typed_text).map_err(unencodable)?.tokens.len();
        // The first typed letters may merge with what stands before them.
        let typed = end.saturating_sub(typed_tokens + UNSETTLED).max(start);
        // No typing after a picture changes it.
        let last_picture = messages.last().and_then(|last| last.pictures.last());
        let is_before_typing = last_picture.is_some_and(|placed| placed.offset <= content.len() - typed_text.len());
        let pictures_end = self.prompt.views.last().filter(|_| is_before_typing).map_or(0, |view| view.span.end);
        let [typed, settled] = [typed, settled].map(|slot| self.whole_steps(slot.max(pictures_end)).min(most));
        Ok(MessageSlots { start, typed, settled })
    }

    /// Rounds `length` down to where a step may end.
    fn whole_steps(&self, length: usize) -> usize {
        self.contents.whole_segments(self.network.whole_blocks(length))
    }

    /// The prompt with which the last reply would be written again. It is empty if there is no such reply.
    pub fn retry_prompt(&self, job: &Job<'_>) -> Result<Contents, Abort> {
        let earlier = &self.unsent.messages[..self.unsent.messages.len() - 1];
        let Some(question) = earlier.iter().rposition(|message| message.role == Role::User) else {
            return Ok(Contents::default());
        };
        job.unless_cancelled()?;
        let mut options = self.unsent.options.clone();
        options.continue_last = false;
        let conversation = Conversation::new(&earlier[..=question], &options)?;
        match conversation.window(self.chat, self.network, options.max_tokens, job) {
            Ok((prompt, _)) => Ok(prompt.contents()),
            Err(Abort::Cancelled) => Err(Abort::Cancelled),
            // A retry that would be refused needs nothing from the KV cache.
            Err(Abort::Failed(_)) => Ok(Contents::default()),
        }
    }
}

/// A short message whose first token cannot be that of `content`.
fn other_than(content: &str) -> &'static str {
    if content.trim_start().starts_with(['A', 'a']) { "B" } else { "A" }
}
