//! Joins the pieces of a server's tool calls.
//!
//! OpenAI gives each call an `index`, its id and name in the first piece, and its arguments in the rest. Others differ:
//!
//! - Ollama sends each call whole, and has given them all the index 0. Google's models give no index.
//! - SGLang has given two calls of one tool the same index.
//! - Some servers repeat the id and the name in every piece, some send the name in pieces, and some send no id.

use std::collections::HashSet;

use sconce_protocol::{BrokenCall, CallEvent, Message, Tool, ToolCall};
use sconce_session::MESSAGE_LIMIT;
use serde_json::Value;

use crate::call_form::{new_id, read_arguments, text_of};

/// The most calls in one completion.
const MOST_CALLS: usize = 128;

/// An item of a chunk's `tool_calls`, or all the items of one call so far.
#[derive(Debug, Default, PartialEq)]
pub struct CallPiece {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
}

impl CallPiece {
    pub fn of(item: &Value) -> Self {
        let [id, name, arguments] =
            [&item["id"], &item["function"]["name"], &item["function"]["arguments"]].map(text_of);
        Self { index: item["index"].as_u64(), id, name, arguments }
    }

    /// Whether this piece begins another call than `open`, which has its index.
    fn begins_after(&self, open: &Self) -> bool {
        if self.name.is_empty() || open.name.is_empty() {
            return false;
        }
        if !self.id.is_empty() && !open.id.is_empty() && self.id != open.id {
            return true;
        }
        // A last piece that only repeats the name must not become a second call.
        let is_echo = self.name == open.name && !self.arguments.trim_start().starts_with('{');
        !is_echo && open.arguments.trim_end().ends_with('}') && read_arguments(&open.arguments).is_ok()
    }

    fn text(&self) -> String {
        format!("{} {}", self.name, self.arguments).trim().to_owned()
    }
}

/// The calls of one completion.
#[derive(Default)]
pub struct Calls {
    calls: Vec<CallPiece>,
    bytes: usize,
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    /// Takes a piece, and returns its text if that is to be shown now. Only the first call's is, because the pieces of
    /// several calls may alternate. The error says why the reply cannot go on.
    pub fn push(&mut self, piece: &CallPiece) -> Result<Option<String>, String> {
        if piece.id.is_empty() && piece.name.is_empty() && piece.arguments.is_empty() {
            return Ok(None);
        }
        let has_id = |call: &CallPiece| !piece.id.is_empty() && call.id == piece.id;
        let has_index = |call: &CallPiece| piece.index.is_none() || call.index == piece.index;
        let same = self.calls.iter().rposition(|call| has_index(call) && has_id(call));
        let open = same.or_else(|| self.calls.iter().rposition(has_index));
        let place = open.filter(|open| !piece.begins_after(&self.calls[*open])).unwrap_or(self.calls.len());
        self.bytes += piece.name.len() + piece.arguments.len();
        if place == MOST_CALLS || self.bytes > MESSAGE_LIMIT {
            return Err(format!("its calls are over the limit of {MOST_CALLS} calls or {MESSAGE_LIMIT} bytes"));
        }
        if place == self.calls.len() {
            self.calls.push(CallPiece { index: piece.index, ..CallPiece::default() });
        }
        let call = &mut self.calls[place];
        if call.id.is_empty() {
            call.id.clone_from(&piece.id);
        }
        let name = if call.name == piece.name { "" } else { &piece.name };
        let space = if call.arguments.is_empty() && !piece.arguments.is_empty() { " " } else { "" };
        call.name += name;
        call.arguments += &piece.arguments;
        Ok(Some(format!("{name}{space}{}", piece.arguments)).filter(|text| place == 0 && !text.is_empty()))
    }

    /// Ends the calls. Only one that is whole and names one of `tools` is complete, and its id is unlike any in
    /// `messages`. `was_cut` says that the model did not end the reply itself.
    pub fn finish(self, tools: &[Tool], messages: &[Message], was_cut: bool) -> Vec<CallEvent> {
        let mut ids: HashSet<_> = messages.iter().flat_map(|it| &it.tool_calls).map(|call| call.id.clone()).collect();
        let mut events = Vec::new();
        for (place, call) in self.calls.into_iter().enumerate() {
            events.extend((place > 0).then(|| CallEvent::Text(call.text())));
            let broken = |reason: String| CallEvent::Broken(BrokenCall::new(call.text(), reason));
            let arguments = read_arguments(&call.arguments);
            events.push(match arguments {
                _ if was_cut && (arguments.is_err() || call.arguments.trim().is_empty()) => {
                    broken("The reply ended before the call did.".to_owned())
                }
                _ if call.name.is_empty() => broken("The call names no tool.".to_owned()),
                _ if !tools.iter().any(|tool| tool.name == call.name) => {
                    broken(format!("The model was offered no tool named {:.80}.", call.name))
                }
                Err(problem) => broken(format!("The call is malformed: {problem}.")),
                Ok(arguments) => {
                    let id =
                        if !call.id.is_empty() && ids.insert(call.id.clone()) { call.id.clone() } else { new_id() };
                    CallEvent::Complete(ToolCall::new(id, &call.name, arguments))
                }
            });
        }
        events
    }
}
