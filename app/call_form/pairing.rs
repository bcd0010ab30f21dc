//! Pairs the results in a list of messages with their calls.

use std::collections::HashMap;

use sconce_protocol::{Message, Role};

/// Checks that each call is followed by exactly one result. Calls without ids, as Ollama and transformers write them, get
/// ids and take the results in order. The error is a sentence that counts messages from 1.
pub fn pair_results(messages: &mut [Message]) -> Result<(), String> {
    let mut number = 1;
    for group in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let size = group.len();
        match group {
            [first, results @ ..] if !first.tool_calls.is_empty() => pair_round(first, results, number)?,
            [first, ..] if first.role == Role::Tool => return Err(orphan(number)),
            [_, _, ..] => return Err(orphan(number + 1)),
            _ => {}
        }
        number += size;
    }
    Ok(())
}

fn orphan(number: usize) -> String {
    format!("Message {number} is a tool's result, and no call before it waits for one.")
}

/// Pairs the calls of `message`, which has this `number`, with the `results` that follow it.
fn pair_round(message: &mut Message, results: &mut [Message], number: usize) -> Result<(), String> {
    let mut places = HashMap::new();
    for (place, call) in message.tool_calls.iter_mut().enumerate() {
        if call.id.is_empty() {
            // The same file must give the same prompt each time.
            call.id = format!("m{number:05}{place:03}");
        }
        if places.insert(call.id.clone(), place).is_some() {
            return Err(format!("Message {number} has two calls with the id \"{:.40}\".", call.id));
        }
    }
    let mut is_answered = vec![false; places.len()];
    for (place, result) in results.iter_mut().enumerate() {
        let own_number = number + 1 + place;
        if result.tool_call_id.is_empty() {
            result.tool_call_id.clone_from(&message.tool_calls.get(place).ok_or_else(|| orphan(own_number))?.id);
        }
        let id = &result.tool_call_id;
        let unknown =
            || format!("Message {own_number} answers the call \"{id:.40}\", which message {number} does not have.");
        if std::mem::replace(&mut is_answered[*places.get(id).ok_or_else(unknown)?], true) {
            return Err(format!("Message {own_number} is a second result of the call \"{id:.40}\"."));
        }
    }
    match is_answered.iter().position(|is_answered| !is_answered) {
        Some(place) => {
            let name = &message.tool_calls[place].name;
            Err(format!("Call {} of message {number}, of {name:.40}, is not followed by its result.", place + 1))
        }
        None => Ok(()),
    }
}
