//! OpenRouter's `reasoning_details`, which hold the signed reasoning of Anthropic's and Google's models. They have to come
//! back with the calls that followed them, or the next round may be refused.

use serde_json::Value;

/// The details of each round since the user's last message, by the id of the round's first call.
#[derive(Default)]
pub struct Signatures(Vec<(String, Vec<Value>)>);

impl Signatures {
    /// Keeps the details that were streamed in these `pieces`.
    pub fn keep(&mut self, call_id: String, pieces: Vec<Value>) {
        let mut details: Vec<Value> = Vec::new();
        for piece in pieces {
            let goes_on = |last: &&mut Value| {
                last["type"] == "reasoning.text" && piece["type"] == last["type"] && piece["index"] == last["index"]
            };
            let (Some(Value::Object(last)), Some(fields)) = (details.last_mut().filter(goes_on), piece.as_object())
            else {
                details.push(piece);
                continue;
            };
            for (key, value) in fields.iter().filter(|(_, value)| !value.is_null() && *value != "") {
                match (last.get_mut(key), value) {
                    (Some(Value::String(text)), Value::String(more)) if key == "text" => *text += more,
                    _ => drop(last.insert(key.clone(), value.clone())),
                }
            }
        }
        if !details.is_empty() {
            self.0.push((call_id, details));
        }
    }

    /// Adds the details to their messages in a request's body, and forgets those of earlier replies.
    pub fn add_to_body(&mut self, body: &mut Value) {
        let Some(messages) = body["messages"].as_array_mut() else { return };
        let start = messages.iter().rposition(|message| message["role"] == "user").unwrap_or(0);
        self.0.retain(|(id, details)| {
            let message = messages[start..].iter_mut().find(|message| message["tool_calls"][0]["id"] == *id);
            message.map(|message| message["reasoning_details"] = details.as_slice().into()).is_some()
        });
    }
}
