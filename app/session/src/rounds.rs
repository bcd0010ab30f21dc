//! The rounds of a reply that uses tools: what the model called, and what came back.

use sconce_protocol::{CallEvent, Message, Role, ToolCall, Usage};
use serde::{Deserialize, Serialize};

use crate::Turn;

/// What the model reads as the result of a call that has none, since every template and server expects one.
const NOT_RUN: &str = "This call was not run, because the reply was stopped first.";
const ALSO_BROKEN: &str = "\n\n[Another call of that message was malformed, and was not run.]";
const REFUSED: &str = "The user did not allow this call, so it was not run. Do not repeat it unless the user asks.";
const STARTED: &str = "This call was started, but the program ended before its result came. It may or may not have \
                       taken effect. Do not repeat it unless the user asks.";

/// A message of the model that ended in calls, and their results.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub message: Message,
    /// The results so far, in the order of `message.tool_calls`. A call without one has not been started.
    #[serde(default)]
    pub results: Vec<CallResult>,
    /// The usage of the request that wrote `message`.
    #[serde(default)]
    pub usage: Usage,
    /// Whether the message had a further call, which was broken.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_broken_call: bool,
}

/// How a call ended, and what the model reads of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallResult {
    pub status: CallStatus,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallStatus {
    /// The call was started. It is stored so before it runs, and stays so for good if the program is killed meanwhile.
    Started,
    Done,
    /// The tool reported an error, or could not be reached in time.
    Failed,
    /// The user did not allow the call.
    Refused,
    /// The user stopped the call while it ran.
    Cancelled,
}

impl CallResult {
    /// The result of a call that the user did not allow.
    pub fn refused() -> Self {
        Self { status: CallStatus::Refused, text: REFUSED.to_owned() }
    }

    /// What stands for a call's result while it runs. Its text is true if nothing ever replaces it.
    pub(crate) fn started() -> Self {
        Self { status: CallStatus::Started, text: STARTED.to_owned() }
    }
}

impl Round {
    /// Each call, with its result unless it was never started.
    pub fn calls(&self) -> impl Iterator<Item = (&ToolCall, Option<&CallResult>)> {
        self.message.tool_calls.iter().enumerate().map(|(index, call)| (call, self.results.get(index)))
    }

    /// The model's message, and then one result for each of its calls.
    pub(crate) fn to_messages(&self) -> impl Iterator<Item = Message> {
        let result = |(call, result): (_, Option<&CallResult>)| {
            Message::tool_result(call, result.map_or(NOT_RUN, |it| &it.text))
        };
        let mut messages: Vec<_> = std::iter::once(self.message.clone()).chain(self.calls().map(result)).collect();
        // The model is not shown a broken call again, and would otherwise take it for done.
        if let Some(last) = messages.last_mut().filter(|_| self.has_broken_call) {
            last.content += ALSO_BROKEN;
        }
        messages.into_iter()
    }

    /// The round as text alone, for a search or a copy.
    pub(crate) fn to_text(&self) -> String {
        let said = Some(self.message.content.trim_end()).filter(|text| !text.is_empty());
        let mut text = said.map(|said| format!("{said}\n\n")).unwrap_or_default();
        for (call, result) in self.calls() {
            text += &format!("{} {}\n{}\n\n", call.name, call.arguments, result.map_or(NOT_RUN, |it| &it.text));
        }
        text
    }
}

impl Turn {
    /// Adds a call that the model has ended. A broken one is kept apart, where nothing can run it.
    pub fn add_call(&mut self, event: CallEvent) {
        match event {
            CallEvent::Text(_) => {}
            CallEvent::Complete(call) => self.message.tool_calls.push(call),
            CallEvent::Broken(broken) => {
                let reply = self.reply.get_or_insert_default();
                reply.broken_calls.push(broken);
                reply.has_untold_broken_call = true;
            }
        }
    }

    /// Makes a round of the message if it has calls, and returns whether it had. Call it whenever a request has ended,
    /// however it ended.
    pub fn end_round(&mut self, usage: &Usage) -> bool {
        if self.message.tool_calls.is_empty() {
            return false;
        }
        let message = std::mem::replace(&mut self.message, Message::new(Role::Assistant, ""));
        let has_broken_call = std::mem::take(&mut self.reply.get_or_insert_default().has_untold_broken_call);
        self.rounds.push(Round { message, results: Vec::new(), usage: usage.clone(), has_broken_call });
        true
    }

    /// The first call that was never started, unless the model has written on without its result.
    pub fn pending_call(&self) -> Option<&ToolCall> {
        let round = self.rounds.last().filter(|_| is_blank(&self.message))?;
        round.message.tool_calls.get(round.results.len())
    }

    /// The messages that the model reads: those of each round, and then the turn's own. Every call has a result.
    pub fn to_messages(&self) -> Vec<Message> {
        if !self.message.tool_calls.is_empty() {
            let mut ended = self.clone();
            ended.end_round(&Usage::default());
            return ended.to_messages();
        }
        self.rounds.iter().flat_map(Round::to_messages).chain([self.to_message()]).collect()
    }
}

/// Whether the model has written nothing of a message.
pub(crate) fn is_blank(message: &Message) -> bool {
    message.content.is_empty() && message.reasoning_content.is_empty() && message.tool_calls.is_empty()
}
