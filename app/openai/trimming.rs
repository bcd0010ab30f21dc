//! Notices that a server left out a part of the conversation, as Ollama does without telling its client.
//!
//! The only evidence is the server's count of the prompt's tokens, which is held against the fewest that it could be.

use sconce_protocol::{Code, Diagnostic, Message, ReasoningEffort, ReplyOptions, Role, Tool};

use super::tools::callable;

/// The last conversation that was sent, and the fewest tokens that all of it takes.
#[derive(Default)]
pub struct PromptSize {
    messages: Vec<Message>,
    /// The options for which a template may word the same messages differently.
    switches: (Option<bool>, Option<ReasoningEffort>, bool, Vec<Tool>),
    tokens: usize,
}

impl PromptSize {
    /// Returns a warning if the server has read fewer tokens than `messages` must have. `counted` is the server's
    /// count, or zero if it gave none.
    pub fn check(&mut self, messages: &[Message], options: &ReplyOptions, counted: usize) -> Option<Diagnostic> {
        if counted == 0 {
            return None;
        }
        let switches = (options.think, options.reasoning_effort, options.continue_last, callable(options).to_vec());
        // A template drops the reasoning of a reply's rounds once the user has written again.
        let mut last_exchange = self.messages.iter().rev().take_while(|message| message.role != Role::User);
        let may_shrink = last_exchange.any(|it| !it.tool_calls.is_empty() && !it.reasoning_content.is_empty())
            && messages.iter().skip(self.messages.len()).any(|message| message.role == Role::User);
        if switches != self.switches || may_shrink || !messages.starts_with(&self.messages) {
            *self = Self { switches, ..Self::default() };
        }
        let added = &messages[self.messages.len()..];
        // Tokenizers cut text at white space, so each word is at least one token.
        let fewest = self.tokens + added.iter().map(|it| it.content.split_whitespace().count()).sum::<usize>();
        self.messages.extend_from_slice(added);
        self.tokens = fewest.max(counted);
        (counted < fewest).then(|| {
            let message = format!(
                "The server read {counted} tokens of a conversation that has at least {fewest}. It left out the oldest \
                 text, which the model did not see."
            );
            let hint = "Start a new conversation, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH.";
            Diagnostic::new(Code::ContextTrimmed, "server", message, hint)
        })
    }
}

#[cfg(test)]
mod tests {
    use sconce_protocol::Role;

    use super::*;

    #[test]
    fn a_conversation_that_grows_is_held_to_the_servers_earlier_counts() {
        let messages = ["one", "two", "three", "four"].map(|text| Message::new(Role::User, text));
        let (mut size, mut options) = (PromptSize::default(), ReplyOptions::default());
        let mut is_cut = |count, counted| size.check(&messages[..count], &options, counted).is_some();
        assert_eq!([is_cut(1, 900), is_cut(2, 950), is_cut(2, 950), is_cut(2, 0)], [false; 4]);
        assert_eq!([is_cut(3, 600), is_cut(4, 700), is_cut(1, 900)], [true, true, false]);
        options.think = Some(false);
        assert_eq!(size.check(&messages[..2], &options, 800), None);
    }
}
