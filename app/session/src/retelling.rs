//! Retells calls and their results as plain text, for a model whose chat template has no tools.
//!
//! The text is added to the user's message, as an attachment would be. In the model's own voice it would teach the model
//! to make up results, and as messages of its own it would break the templates that need the roles to alternate.

use std::collections::HashMap;

use sconce_protocol::{Message, Role};

use crate::format::fenced;

const HEADING: &str = "[These tools have already been used for this message. You cannot use tools yourself.]";

/// Whether a message is a part of a round.
pub(crate) fn is_of_round(message: &Message) -> bool {
    message.role == Role::Tool || !message.tool_calls.is_empty()
}

/// Returns the messages without calls and results, each with the index that it had.
pub(crate) fn retell(messages: Vec<Message>) -> Vec<(usize, Message)> {
    let mut retold: Vec<(usize, Message)> = Vec::new();
    let (mut calls, mut is_retelling) = (HashMap::new(), false);
    for (index, message) in messages.into_iter().enumerate() {
        if !is_of_round(&message) {
            retold.push((index, message));
            is_retelling = false;
            continue;
        }
        let mut text = if is_retelling { String::new() } else { format!("\n\n{HEADING}") };
        is_retelling = true;
        if let Some((name, arguments)) = calls.get(&message.tool_call_id).filter(|_| message.role == Role::Tool) {
            text += &format!("\n\nResult of {name} with {arguments}:\n{}", fenced(&message.content));
        } else if !message.content.trim().is_empty() {
            text += &format!("\n\nYou wrote:\n{}", fenced(message.content.trim()));
        }
        calls.extend(message.tool_calls.into_iter().map(|call| (call.id, (call.name, call.arguments))));
        match retold.last_mut() {
            Some((_, question)) if question.role == Role::User => question.content += &text,
            _ => retold.push((index, Message::new(Role::User, text.trim_start()))),
        }
    }
    retold
}
