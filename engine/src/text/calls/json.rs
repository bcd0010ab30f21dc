//! Reads JSON without the changes that serde_json makes in silence.

use std::collections::HashSet;

use serde_json::Value;

use super::call::shortened;

/// Reads JSON, but refuses a key that an object has twice, and an integer that would be rounded. `-0` is the integer 0.
/// The error is a clause.
pub fn exact_json(text: &str) -> Result<Value, String> {
    let read =
        |text: &str| serde_json::from_str::<Value>(text).map_err(|error| format!("the JSON is not valid ({error})"));
    let value = read(text)?;
    let (mut rest, mut restated) = (text, String::new());
    let mut open_objects: Vec<HashSet<String>> = Vec::new();
    while let Some(first) = rest.chars().next() {
        let (token, after) = rest.split_at(token_length(rest, first));
        match first {
            '{' => open_objects.push(HashSet::new()),
            '}' => drop(open_objects.pop()),
            '"' if after.trim_start().starts_with(':') => {
                let key: String = serde_json::from_str(token).unwrap_or_default();
                if open_objects.last_mut().is_some_and(|keys| !keys.insert(key.clone())) {
                    return Err(format!("the key {:?} is given twice", shortened(&key)));
                }
            }
            '-' | '0'..='9' if is_long_integer(token) => {
                return Err(format!("the number {}… has too many digits", &token[..16]));
            }
            _ => {}
        }
        restated += if token == "-0" { "0" } else { token };
        rest = after;
    }
    if restated == text { Ok(value) } else { read(&restated) }
}

/// The length of the string or the number that starts a part of valid JSON, or else that of its `first` character.
fn token_length(text: &str, first: char) -> usize {
    let mut is_escaped = false;
    let ends_string = |byte: u8| {
        let ends = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        ends
    };
    match first {
        '"' => text.bytes().skip(1).position(ends_string).map_or(text.len(), |inner| inner + 2),
        '-' | '0'..='9' => text.find(|it: char| !it.is_ascii_digit() && !"+-.eE".contains(it)).unwrap_or(text.len()),
        _ => first.len_utf8(),
    }
}

fn is_long_integer(number: &str) -> bool {
    !number.contains(['.', 'e', 'E']) && number.parse::<i64>().is_err() && number.parse::<u64>().is_err()
}
