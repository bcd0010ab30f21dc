//! Properties that hold for any reply in any format. The tests try seeded replies, and the fuzzer its own.

use sconce_protocol::{CallEvent, Tool, ToolCall};
use serde_json::{Value, json};

use super::{CallFormat, CallParser, CallRules, FORMATS, Output, Parsed, Place, ReplyParser, TokenKind};
use crate::text::reasoning::{Format, Splitter};

pub fn tools() -> [Tool; 2] {
    let properties = json!({"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["object", "array"]}});
    [Tool::new("f", "", json!({ "properties": properties })), Tool::new("g", "", json!({}))]
}

/// A parser whose vocabulary has the format's delimiters as tokens, if it `has_tokens`.
pub fn parser<'a>(format: &'static CallFormat, rules: CallRules<'a>, has_tokens: bool) -> ReplyParser<'a> {
    let harmony = ["<|start|>assistant", "<|channel|>final<|message|>"];
    let shown: &[&str] = if format.place == Place::Header { &harmony } else { &["<think>"] };
    let reasoning = Format::detect(|marker| shown.contains(&marker)).expect("both are known");
    let is_token = |_: &&str| has_tokens && format.place == Place::Answer;
    let calls = CallParser::new(format, format.delimiters().filter(is_token).map(str::to_owned).collect(), rules);
    ReplyParser::new(Splitter::new(reasoning, ""), Some(calls), has_tokens)
}

/// Parses a reply that has `~` between its ordinary tokens, and each added token between two `^`.
pub fn parse(mut parser: ReplyParser<'_>, reply: &str) -> Vec<Parsed> {
    let mut out = Output::default();
    for (index, part) in reply.split('^').enumerate().filter(|(_, part)| !part.is_empty()) {
        match index % 2 {
            0 => part.split('~').for_each(|token| parser.push(token, TokenKind::Ordinary, &mut out)),
            _ => parser.push(part, if part.contains('|') { TokenKind::Control } else { TokenKind::Added }, &mut out),
        }
    }
    parser.finish("It is cut.", &mut out);
    let _ = parser.call_in_reasoning();
    out.0
}

pub fn complete_calls(parsed: &[Parsed]) -> Vec<ToolCall> {
    let complete = |parsed: &Parsed| match parsed {
        Parsed::Call(CallEvent::Complete(call)) => Some(call.clone()),
        _ => None,
    };
    parsed.iter().filter_map(complete).collect()
}

/// The first byte of `input` chooses the format and the vocabulary. The rest is a reply, as [`parse`] takes it.
pub fn check(input: &[u8]) {
    let Some((&choice, reply)) = input.split_first() else { return };
    let (format, has_tokens) = (&FORMATS[usize::from(choice & 0x3F) % FORMATS.len()], choice & 0x40 != 0);
    let tools = tools();
    let rules = CallRules { tools: &tools, single: choice & 0x80 != 0, ..CallRules::default() };
    let start = parser(format, rules, has_tokens);
    let reply = String::from_utf8_lossy(reply);
    let parsed = parse(start.clone(), &reply);

    let joined = |(index, part): (usize, &str)| if index % 2 == 0 { part.replace('~', "") } else { part.to_owned() };
    let parts: Vec<_> = reply.split('^').enumerate().map(joined).collect();
    assert_eq!(parsed, parse(start.clone(), &parts.join("^")), "the cuts between tokens matter");
    let whole = parts.concat();
    // An alias is reported as the marker that it stands for.
    let has_alias = format.alias.is_some_and(|alias| whole.contains(alias));
    check_events(
        &parsed,
        &format.alias.map_or(whole.clone(), |alias| whole.replace(alias, &[format.marker, alias].concat())),
    );

    let calls = complete_calls(&parsed);
    assert!(calls.iter().all(|call| call.arguments.is_object() && tools.iter().any(|tool| tool.name == call.name)));
    if has_tokens && format.place == Place::Answer && !reply.contains('^') && !has_alias {
        assert!(!parsed.iter().any(|it| matches!(it, Parsed::Call(_))), "ordinary tokens have begun a call");
    }
    check_cut_calls(&parser(format, CallRules { tools: &tools, ..CallRules::default() }, false), format, &reply);
}

/// Each call is its text and then one ending, and no text is made up.
fn check_events(parsed: &[Parsed], reply: &str) {
    let (mut unread, mut open_call) = (reply.chars(), None);
    for next in parsed {
        match (next, open_call.take()) {
            (Parsed::Reasoning(text) | Parsed::Answer(text) | Parsed::Call(CallEvent::Text(text)), None) => {
                assert!(!text.is_empty() && text.chars().all(|sent| unread.any(|it| it == sent)), "text was made up");
                open_call = matches!(next, Parsed::Call(_)).then_some(text);
            }
            (Parsed::Call(CallEvent::Complete(_)), Some(_)) => {}
            (Parsed::Call(CallEvent::Broken(broken)), Some(text)) => assert_eq!(broken.text, *text),
            _ => panic!("{next:?} is out of order in {parsed:?}"),
        }
    }
    assert_eq!(open_call, None, "a call has no ending");
}

/// A call with `text` as a string reads back as itself, and none of its beginnings is complete.
fn check_cut_calls(start: &ReplyParser<'_>, format: &CallFormat, text: &str) {
    let text = text.replace(['~', '^'], "");
    // A bare string has no escapes for the tags that end it.
    if format.delimiters().any(|end| end != format.marker && text.contains(end)) || text.contains("]]>") {
        return;
    }
    let arguments: Value = json!({"n": 7, "o": [{"k": true}], "s": text});
    let written = format.write(&[ToolCall::new("123456789", "f", arguments.clone())]);
    let read = complete_calls(&parse(start.clone(), &written));
    assert!(matches!(&read[..], [call] if call.arguments == arguments), "{written:?} gives {read:?}");
    let call = written.strip_suffix(format.close).expect("the format has written it");
    let cut = call.floor_char_boundary(call.len() - 1 - text.len() % 16);
    assert_eq!(complete_calls(&parse(start.clone(), &call[..cut])), [], "{:?} is cut", &call[..cut]);
}
