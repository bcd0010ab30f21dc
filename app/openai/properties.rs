//! Properties that hold for any stream from a server. The tests try seeded streams, and the fuzzer its own.

use std::io::BufReader;

use sconce_protocol::{CallEvent, Tool, Usage};
use serde_json::json;

use super::calls::Calls;
use super::chunk::ChunkParser;
use super::reasoning::{ChunkSplitter, Piece};
use super::sse::{Payload, SseReader};

/// Reads `input` as a stream of events, and then as a reply's own text with `~` between its tokens.
pub fn check(input: &[u8]) {
    let found = payloads(input, 1);
    let text = String::from_utf8_lossy(input);
    let with_line_feeds = text.replace("\r\n", "\n").replace('\r', "\n");
    assert_eq!(found, payloads(with_line_feeds.replace('\n', "\r\n").as_bytes(), 64), "{text:?}");
    if let Some(expected) = payloads_by_splitting(&with_line_feeds) {
        assert_eq!(found, expected, "{text:?}");
    }
    reasoning_and_answer(&found);

    let whole = text.replace('~', "");
    let (reasoning, answer) = streamed(text.split('~'));
    assert_eq!((reasoning.clone(), answer.clone()), streamed([&*whole]), "{text:?}");
    if let Some(expected) = split_by_searching(&whole) {
        assert_eq!((&*reasoning, &*answer), expected, "{text:?}");
    }
}

fn payloads(stream: &[u8], bytes_at_once: usize) -> Vec<Payload> {
    let mut events = SseReader::new(BufReader::with_capacity(bytes_at_once, stream));
    std::iter::from_fn(|| events.next_payload().unwrap()).collect()
}

/// The payloads of a stream of plain `data` events. Returns `None` if it may hold named events, errors or bare JSON.
fn payloads_by_splitting(stream: &str) -> Option<Vec<Payload>> {
    let lines: Vec<_> = stream.split('\n').map(|line| line.strip_prefix('\u{feff}').unwrap_or(line)).collect();
    if lines.iter().any(|line| ["event:", "error:", "{", "["].iter().any(|it| line.trim_start().starts_with(it))) {
        return None;
    }
    let data = |event: &[&str]| {
        let values = event.iter().filter_map(|line| line.strip_prefix("data:"));
        values.map(|value| value.strip_prefix(' ').unwrap_or(value)).collect::<Vec<_>>().join("\n").trim().to_owned()
    };
    Some(lines.split(|line| line.is_empty()).map(data).filter(|data| !data.is_empty()).map(Payload::Data).collect())
}

/// The reasoning and the answer of a reply that a server sends in these tokens.
fn streamed<'a>(tokens: impl IntoIterator<Item = &'a str>) -> (String, String) {
    let event = |token| format!("data: {}\n\n", json!({"choices": [{"delta": {"content": token}}]}));
    reasoning_and_answer(&payloads(tokens.into_iter().map(event).collect::<String>().as_bytes(), 7))
}

/// The reasoning and the answer, up to the first payload that is an error or cannot be read.
fn reasoning_and_answer(payloads: &[Payload]) -> (String, String) {
    let mut chunks = ChunkParser::default();
    let mut splitter = ChunkSplitter::default();
    let mut calls = Calls::default();
    let mut pieces = Vec::new();
    for payload in payloads {
        let Payload::Data(data) = payload else { break };
        let Ok(chunk) = chunks.parse(data) else { break };
        chunk.update_usage(&mut Usage::default(), 1);
        pieces.extend(splitter.push(&chunk));
        chunk.calls.iter().for_each(|piece| drop(calls.push(piece)));
    }
    for event in calls.finish(&[Tool::new("f", "", json!({}))], &[], false) {
        if let CallEvent::Complete(call) = event {
            assert!(call.name == "f" && call.arguments.is_object() && !call.id.is_empty(), "{call:?}");
        }
    }
    let (mut reasoning, mut answer) = (String::new(), String::new());
    for piece in pieces.into_iter().chain(splitter.finish()) {
        match piece {
            Piece::Reasoning(text) => reasoning += &text,
            Piece::Answer(text) => answer += &text,
        }
    }
    (reasoning, answer)
}

/// The reasoning and the answer of a whole reply. Returns `None` if it may open with another tag than `<think>`.
fn split_by_searching(reply: &str) -> Option<(&str, &str)> {
    let Some(opened) = reply.trim_start().strip_prefix("<think>") else {
        return (!reply.trim_start().starts_with(['<', '[', '◁'])).then_some(("", reply));
    };
    let (reasoning, answer) = opened.split_once("</think>").unwrap_or((opened, ""));
    Some((reasoning.trim(), answer.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_split_does_not_depend_on_the_tokens() {
        for (reply, reasoning, answer) in [
            ("\n<think>\na < b 🦀\n</think>\n\nYes. </think>", "a < b 🦀", "Yes. </think>"),
            ("<think>\n\n</think>\n\nHi", "", "Hi"),
            ("<think>never closed </th", "never closed </th", ""),
            (" Write <think> there", "", " Write <think> there"),
            ("<thi", "", "<thi"),
            ("[THINK]Hm[/THINK]Yes", "Hm", "Yes"),
        ] {
            let characters: Vec<_> = reply.chars().collect();
            for size in 1..=characters.len() {
                let tokens: Vec<_> = characters.chunks(size).map(String::from_iter).collect();
                let found = streamed(tokens.iter().map(String::as_str));
                assert_eq!(found, (reasoning.to_owned(), answer.to_owned()), "in tokens of {size}");
            }
        }
    }

    #[test]
    fn any_mix_of_fields_and_tags_is_read_alike_in_any_pieces() {
        let parts = "<think>,</think>,</th,data:,data: ,event: ping,error:,{},\u{feff},a, ,\n,\n\n,\r,~,~";
        let parts: Vec<_> = parts.split(',').collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            check((0..10).map(|_| *random.choice(&parts).unwrap()).collect::<String>().as_bytes());
        }
    }
}
