//! Turns a streamed chat completion into events.

use std::io::BufReader;
use std::time::Instant;

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Event, FinishReason, Outcome, Usage};
use serde_json::Value;

use super::server::{Connection, complaint};
use super::sse;
use super::tags::Tags;
use crate::Stopped;
use crate::net::Response;

pub(super) fn stream(
    connection: &Connection,
    body: &Value,
    control: &Control,
    emit: &mut dyn FnMut(Event),
) -> Result<Outcome, Stopped> {
    let mut reply = Reply::new(emit);
    let ending = reply.read(connection.complete(body, control)?);
    let held = reply.tags.finish();
    reply.pass_on(held);

    let began = reply.reasoned || reply.answered;
    let finish_reason = match ending {
        Ok(reason) => reason,
        Err(_) if control.is_cancelled() && began => FinishReason::Cancelled,
        Err(_) if control.is_cancelled() => return Err(Stopped::Cancelled),
        Err(problem) => {
            let hint = "See the server's log, and try again. For a slow server, raise timeout_s in its entry.";
            let diagnostic = connection.failed(&format!("The reply broke off: {problem}"), hint);
            if !began {
                return Err(diagnostic.into());
            }
            (reply.emit)(Event::Diagnostic(diagnostic));
            FinishReason::Error
        }
    };
    if reply.reasoned && !reply.answered && matches!(finish_reason, FinishReason::Stop | FinishReason::Length) {
        let (message, hint) = ("The reply ended inside its reasoning.", "Raise max-tokens, or turn thinking off.");
        (reply.emit)(Event::Diagnostic(Diagnostic::new(Code::AnswerEmpty, "max-tokens", message, hint)));
    }
    Ok(Outcome::Replied { finish_reason, usage: reply.usage })
}

struct Reply<'a> {
    emit: &'a mut dyn FnMut(Event),
    tags: Tags,
    asked_at: Instant,
    reasoned: bool,
    answered: bool,
    /// Counted in pieces, which are single tokens as a rule, until the server gives its own figures.
    usage: Usage,
}

impl<'a> Reply<'a> {
    fn new(emit: &'a mut dyn FnMut(Event)) -> Self {
        let (tags, usage) = (Tags::default(), Usage::default());
        Self { emit, tags, asked_at: Instant::now(), reasoned: false, answered: false, usage }
    }

    /// How the reply ended, or what went wrong.
    fn read(&mut self, response: Response) -> Result<FinishReason, String> {
        let mut stream = BufReader::new(response);
        let mut finish_reason = None;
        loop {
            // Only the figures follow the finish reason, so the reply is whole without them.
            let data = match sse::next_data(&mut stream) {
                Ok(Some(data)) if data == "[DONE]" => return Ok(finish_reason.unwrap_or(FinishReason::Stop)),
                Ok(Some(data)) => data,
                Ok(None) => return finish_reason.ok_or("the stream ended before the reply did".into()),
                Err(error) => return finish_reason.ok_or(error.to_string()),
            };
            let chunk: Value =
                serde_json::from_str(&data).map_err(|error| format!("an event is not JSON ({error})"))?;
            if !chunk["error"].is_null() || chunk["object"] == "error" {
                return Err(complaint(chunk));
            }
            let choice = &chunk["choices"][0];
            self.take_delta(&choice["delta"]);
            self.take_figures(&chunk);
            finish_reason = match choice["finish_reason"].as_str() {
                None | Some("") => finish_reason,
                Some("length") => Some(FinishReason::Length),
                Some("stop" | "eos" | "eos_token") => Some(FinishReason::Stop),
                Some(other) => return Err(format!("the server ended it with `{other}`")),
            };
        }
    }

    fn take_delta(&mut self, delta: &Value) {
        let text = |key: &str| delta[key].as_str().filter(|text| !text.is_empty());
        // A server in between the two names sends the same text under both.
        let (reasoning, content) = (text("reasoning_content").or(text("reasoning")), text("content"));
        if reasoning.or(content).is_none() {
            return;
        }
        if self.usage.prompt_time.is_zero() {
            self.usage.prompt_time = self.asked_at.elapsed();
        }
        self.usage.generation_time = self.asked_at.elapsed().saturating_sub(self.usage.prompt_time);
        self.usage.completion_tokens += 1;
        if let Some(reasoning) = reasoning {
            self.tags.expect_answer();
            self.pass_on([Event::Reasoning(reasoning.to_owned())]);
        }
        let events = self.tags.push(content.unwrap_or_default());
        self.pass_on(events);
    }

    fn take_figures(&mut self, chunk: &Value) {
        let usage = &mut self.usage;
        for (figure, place) in [
            (&mut usage.prompt_tokens, "/usage/prompt_tokens"),
            (&mut usage.completion_tokens, "/usage/completion_tokens"),
            (&mut usage.cached_tokens, "/usage/prompt_tokens_details/cached_tokens"),
            (&mut usage.reasoning_tokens, "/usage/completion_tokens_details/reasoning_tokens"),
        ] {
            let given = chunk.pointer(place).and_then(Value::as_u64).and_then(|count| u32::try_from(count).ok());
            *figure = given.map_or(*figure, |count| count as usize);
        }
    }

    fn pass_on(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            if let Event::Reasoning(_) = event {
                self.reasoned = true;
                self.usage.reasoning_tokens = self.usage.completion_tokens;
                self.usage.reasoning_time = self.usage.generation_time;
            } else {
                self.answered = true;
            }
            (self.emit)(event);
        }
    }
}
