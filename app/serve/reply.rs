//! Gathers the engine's events into a reply, which an API's [`Output`] writes whole or as it grows.

use std::time::Duration;

use sconce_protocol::{CallEvent, Code, Diagnostic, Event, FinishReason, Outcome, Progress, Stage, TokenChoice};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout, timeout_at};

use super::api::{Block, Output, Reply, Sse};
use super::refusal::Refusal;

/// How long a stream's status is held back while the request waits, so that a refusal can still be an HTTP error.
const LONGEST_WAIT_FOR_STATUS: Duration = Duration::from_secs(20);
/// Clients give up on a silent stream, and reading a long prompt takes minutes.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

pub struct Replying {
    pub is_streamed: bool,
    events: UnboundedReceiver<Event>,
    output: Box<dyn Output>,
    reply: Reply,
    /// The tokens whose text has not come yet.
    tokens: Vec<TokenChoice>,
    errors: Vec<Diagnostic>,
    /// What is ready to be sent. It is absent until the stream has begun.
    stream: Option<Sse>,
    has_ended: bool,
}

impl Replying {
    pub fn new(model: String, is_streamed: bool, output: Box<dyn Output>, events: UnboundedReceiver<Event>) -> Self {
        let reply = Reply::new(model);
        Self {
            is_streamed,
            events,
            output,
            reply,
            tokens: Vec::new(),
            errors: Vec::new(),
            stream: None,
            has_ended: false,
        }
    }

    pub async fn whole(mut self) -> Result<Value, Refusal> {
        while !self.has_ended {
            let event = self.events.recv().await;
            self.take(event)?;
        }
        Ok(self.output.whole(&self.reply))
    }

    /// Waits until the model reads the prompt, by when the request has passed every check, and begins the stream.
    pub async fn until_accepted(&mut self) -> Result<(), Refusal> {
        let deadline = Instant::now() + LONGEST_WAIT_FOR_STATUS;
        while self.reply.usage.prompt_tokens == 0
            && !self.has_ended
            && let Ok(event) = timeout_at(deadline, self.events.recv()).await
        {
            self.take(event)?;
        }
        self.output.begin(&self.reply, self.stream.insert(Sse::default()));
        Ok(())
    }

    /// The next server-sent events, or `None` after the last.
    pub async fn next_events(&mut self) -> Option<String> {
        let gather = async {
            while !self.has_ended && self.stream.as_ref().is_some_and(Sse::is_empty) {
                let event = self.events.recv().await;
                if let (Err(refusal), Some(stream)) = (self.take(event), &mut self.stream) {
                    self.output.fail(&self.reply, &refusal, stream);
                }
            }
        };
        if timeout(LONGEST_SILENCE, gather).await.is_err() {
            self.output.keep_alive(&self.reply, self.stream.as_mut()?);
        }
        self.stream.as_mut()?.take()
    }

    fn take(&mut self, event: Option<Event>) -> Result<(), Refusal> {
        match event.unwrap_or(Event::Finished(Outcome::Cancelled)) {
            Event::Progress(Progress { stage: Stage::ReadingPrompt, done, total })
                if self.reply.usage.prompt_tokens == 0 =>
            {
                (self.reply.usage.prompt_tokens, self.reply.usage.cached_tokens) = (total as usize, done as usize);
            }
            Event::Progress(_) | Event::Unread(_) => {}
            Event::Diagnostic(diagnostic) if diagnostic.is_error() => self.errors.push(diagnostic),
            Event::Diagnostic(diagnostic) => self.reply.warnings.push(diagnostic),
            // A marker ends the reasoning or the reply, and the tokens before it have had their text.
            Event::Token(token) if token.chosen.is_marker => self.tokens.clear(),
            Event::Token(token) => self.tokens.push(token),
            Event::Text(text) => {
                let tokens = std::mem::take(&mut self.tokens);
                self.add(Block::Text(text, tokens));
            }
            Event::Reasoning(text) => self.add(Block::Reasoning(text)),
            Event::Call(CallEvent::Text(_)) => self.tokens.clear(),
            Event::Call(CallEvent::Complete(call)) => self.add(Block::Call(call)),
            // A client must never run it, but its user should see it.
            Event::Call(CallEvent::Broken(call)) => self.add(Block::Text(call.text, Vec::new())),
            Event::Finished(outcome) => return self.finish(outcome),
        }
        Ok(())
    }

    fn add(&mut self, piece: Block) {
        self.tokens.clear();
        let is_new = !self.reply.blocks.last().is_some_and(|last| last.goes_on_with(&piece));
        if is_new {
            self.close_block();
            self.reply.blocks.push(piece.emptied());
        }
        if let Some(stream) = &mut self.stream {
            if is_new {
                self.output.open(&self.reply, stream);
            }
            self.output.delta(&self.reply, &piece, stream);
        }
        if let Some(last) = self.reply.blocks.last_mut() {
            last.append(piece);
        }
    }

    fn close_block(&mut self) {
        if let Some(stream) = self.stream.as_mut().filter(|_| !self.reply.blocks.is_empty()) {
            self.output.close(&self.reply, stream);
        }
    }

    fn finish(&mut self, outcome: Outcome) -> Result<(), Refusal> {
        use FinishReason::{Length, Stop, ToolCalls};
        self.has_ended = true;
        match outcome {
            Outcome::Prompt { tokens, .. } => self.reply.usage.prompt_tokens = tokens.len(),
            Outcome::Replied { finish_reason: finish_reason @ (Stop | ToolCalls | Length), usage } => {
                (self.reply.finish_reason, self.reply.usage) = (finish_reason, usage);
                // A limit has cut the reply, which is then no valid answer, and the APIs tell that by its finish reason.
                self.reply.warnings.append(&mut self.errors);
            }
            _ => return Err(self.refusal()),
        }
        self.close_block();
        if let Some(stream) = &mut self.stream {
            self.output.end(&self.reply, stream);
        }
        Ok(())
    }

    /// The first error, with the others in its message. A model that is refused often has several faults.
    fn refusal(&mut self) -> Refusal {
        const MOST_NAMED: usize = 5;
        let mut errors = std::mem::take(&mut self.errors).into_iter();
        let mut cause = errors.next().unwrap_or_else(|| {
            Diagnostic::new(Code::InternalError, "server", "The request ended without a reply.", "Send it again.")
        });
        for other in errors.take(MOST_NAMED) {
            cause.message += &format!(" Also, {}: {}", other.subject, other.message);
        }
        cause.into()
    }
}
