//! Estimates whether a conversation leaves room to answer in a server's context. Only the server has the tokenizer.

use sconce_protocol::{Diagnostic, Message, Role, Tool};
use sconce_session::{BYTES_PER_TOKEN, message_bytes, tool_bytes};

/// The smallest context that Ollama has given a model by default.
const SMALLEST_CONTEXT: usize = 2048;

#[derive(Default)]
pub struct Room {
    /// The context in tokens, or zero while it is unknown.
    context: usize,
    /// The bytes of the last conversation that the server read whole, and its count of their tokens.
    last_read: Option<(usize, usize)>,
}

impl Room {
    pub fn new(context: usize) -> Self {
        Self { context, last_read: None }
    }

    /// Takes the server's count of the tokens in a prompt of so many `bytes`. A server that cuts a prompt gives away
    /// about how many it can hold.
    pub fn learn(&mut self, bytes: usize, counted: usize, was_cut: bool) {
        if was_cut && self.context == 0 {
            self.context = counted.max(self.last_read.map_or(0, |(_, tokens)| tokens)).max(SMALLEST_CONTEXT);
        } else if !was_cut && counted > 0 {
            self.last_read = Some((bytes, counted));
        }
    }

    /// Whether a prompt of so many `bytes` leaves less room for the reply than a local model would keep.
    pub fn is_short(&self, bytes: usize, max_tokens: Option<usize>) -> bool {
        let tokens = match (bytes, self.last_read) {
            (now, Some((then, tokens))) if now < then => (tokens as u64 * now as u64 / then as u64) as usize,
            (now, Some((then, tokens))) => tokens + (now - then) / BYTES_PER_TOKEN,
            (now, None) => now / BYTES_PER_TOKEN,
        };
        self.context > 0 && tokens + max_tokens.unwrap_or(1024).min(self.context / 4) > self.context
    }

    /// Whether the user's last message and the rounds after it could fit without the earlier exchanges.
    pub fn holds_last(&self, messages: &[Message]) -> bool {
        let last = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        let bytes: usize = messages[last..].iter().map(|message| message.content.len()).sum();
        self.context == 0 || bytes / BYTES_PER_TOKEN < self.context
    }
}

/// Whether a server has refused a prompt for its length, in the words of llama-server, vLLM, SGLang or OpenAI.
pub fn is_too_long(refusal: &Diagnostic) -> bool {
    let said = refusal.message.to_lowercase();
    said.starts_with("the server answered 4")
        && ["context size", "context length", "context window"].iter().any(|words| said.contains(words))
}

/// The size of a prompt.
pub fn bytes(messages: &[Message], tools: &[Tool]) -> usize {
    messages.iter().map(message_bytes).chain(tools.iter().map(tool_bytes)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_counts_correct_the_estimate() {
        let mut room = Room::new(4000);
        assert!(!room.is_short(9000, None));
        room.learn(8000, 2900, false);
        assert!(room.is_short(9000, None) && !room.is_short(9000, Some(100)));
        assert!(!room.is_short(4000, None));
    }

    #[test]
    fn a_cut_prompt_tells_an_unknown_context() {
        let mut room = Room::new(0);
        room.learn(16_000, 4000, false);
        assert!(!room.is_short(17_000, None));
        room.learn(17_000, 3500, true);
        assert!(room.is_short(17_000, None) && !room.is_short(8000, None));
    }
}
