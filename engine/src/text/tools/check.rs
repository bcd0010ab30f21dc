//! Refuses tools that no model can be offered, and calls and results that do not belong together.

use std::collections::HashSet;

use sconce_protocol::{Code, Diagnostic, Message, Role, Tool, ToolChoice};

use crate::checkpoint::excerpt;
use crate::text::calls::{MAX_DEPTH, MAX_NAME_BYTES, is_deeper_than, is_name_character};

pub fn check_tools(tools: &[Tool], choice: &ToolChoice) -> Result<(), Diagnostic> {
    let invalid = |message: String, hint| Err(Diagnostic::new(Code::InputInvalid, "tools", message, hint));
    let mut names = HashSet::new();
    for Tool { name, parameters, .. } in tools {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_character) {
            let rule = format!("1 to {MAX_NAME_BYTES} of the ASCII letters, the digits and `_-./`");
            return invalid(format!("The tool name {} is not made of {rule}.", quoted(name)), "Rename the tool.");
        }
        if !names.insert(name) {
            return invalid(format!("Two tools are named {name}."), "Rename one of them.");
        }
        if !parameters.is_object() || is_deeper_than(parameters, MAX_DEPTH) {
            let message =
                format!("The parameters of {name} are not a JSON object that nests at most {MAX_DEPTH} deep.");
            return invalid(message, "Give the tool a JSON Schema of its arguments, or leave it out.");
        }
    }
    match choice {
        ToolChoice::Required if tools.is_empty() => {
            invalid("A call is required, and no tool is offered.".into(), "Offer a tool, or let the model choose.")
        }
        ToolChoice::Named(name) if !names.contains(name) => {
            let message = format!("A call of {} is required, and no such tool is offered.", quoted(name));
            invalid(message, "Offer that tool, or let the model choose.")
        }
        _ => Ok(()),
    }
}

/// Every call must have one result, among the messages that directly follow its own.
pub fn check_calls(messages: &[Message]) -> Result<(), Diagnostic> {
    let invalid = |message: String| {
        let hint = "After a reply with calls, send one tool message for each call, with that call's id.";
        Err(Diagnostic::new(Code::InputInvalid, "messages", message, hint))
    };
    let mut unanswered = HashSet::new();
    for (number, message) in (1..).zip(messages) {
        if message.role == Role::Tool && !unanswered.remove(&message.tool_call_id) {
            let id = quoted(&message.tool_call_id);
            return invalid(format!(
                "Message {number} is the result of the call {id}, and no such call waits for one."
            ));
        }
        if message.role != Role::Assistant && !message.tool_calls.is_empty() {
            return invalid(format!("Message {number} has calls, and its role is {}.", message.role));
        }
        if message.role != Role::Tool && !unanswered.is_empty() {
            break;
        }
        for call in &message.tool_calls {
            if !unanswered.insert(&call.id) {
                return invalid(format!("Message {number} has two calls with the id {}.", quoted(&call.id)));
            }
            if !call.arguments.is_object() || is_deeper_than(&call.arguments, MAX_DEPTH) {
                let rule = format!("a JSON object that nests at most {MAX_DEPTH} deep");
                return invalid(format!("The arguments of a call in message {number} are not {rule}."));
            }
        }
    }
    match unanswered.into_iter().min() {
        Some(id) => invalid(format!("The call {} has no result.", quoted(id))),
        None => Ok(()),
    }
}

fn quoted(text: &str) -> String {
    excerpt(format_args!("{text:?}"))
}
