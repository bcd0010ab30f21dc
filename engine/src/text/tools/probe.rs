//! Finds out how a template takes tools, by rendering small conversations and reading the calls back.

use sconce_protocol::{Message, Role, Tool, ToolCall};
use serde_json::json;

use super::input::{CallsAs, Conventions, Listing};
use crate::text::Tokenizer;
use crate::text::calls::{CallFormat, CallParser, DEEPSEEK_V3, DEEPSEEK_V3_1, FORMATS, HERMES, IdShape, Place};
use crate::text::fallback::declare_for_deepseek;
use crate::text::template::Template;

const DESCRIPTION: &str = "Probe of a description";
const QUESTION: &str = "Probe of a question";
const TEXT: &str = "Probe of a text";
const RESULTS: [&str; 2] = ["Probe of a result", "Probe of another result"];
const VALUES: [&str; 2] = ["Probe of a value", "Probe of another value"];

struct Probe<'a> {
    template: &'a Template,
    tools: [Tool; 1],
    calls: [ToolCall; 2],
}

/// Returns how `template` takes tools, or else why it cannot, as the rest of a sentence about it.
pub fn probe(template: &Template, tokenizer: &Tokenizer) -> Result<Conventions, &'static str> {
    const NO_TOOLS: &str = "has no place for tools";
    if !template.mentions("tool") {
        return Err(NO_TOOLS);
    }
    let probe = Probe::new(template);
    let listing = probe.listing();
    let mut found = Conventions { listing: listing.unwrap_or(Listing::Tools), ..Conventions::usual(&HERMES) };
    found.has_tool_role = probe.writes_results(found);
    match probe.calls_as_objects(found) {
        Some((calls, text)) => {
            found.calls = calls;
            found.format = probe.format_in(&text).ok_or("writes calls in a format that sconce does not know")?;
            if listing.is_none() {
                // Some templates of R1's distilled models leave a call open.
                let is_deepseek =
                    [&DEEPSEEK_V3, &DEEPSEEK_V3_1].contains(&found.format) && text.contains(found.format.close);
                found.listing = is_deepseek.then_some(Listing::SystemPrompt(declare_for_deepseek)).ok_or(NO_TOOLS)?;
            }
        }
        None => {
            listing.ok_or(NO_TOOLS)?;
            found.calls = CallsAs::Content;
            let format = named_format(|text| template.mentions(text), |text| tokenizer.id(text).is_some());
            found.format = format.ok_or("lists tools, but does not show how the model calls one")?;
        }
    }
    if !probe.exchange(found, 1, "", false).is_some_and(|text| text.contains(RESULTS[0])) {
        return Err("cannot write a tool's result");
    }
    found.numbers_calls = found.format.id_shape() == Some(IdShape::Number) && !probe.numbers_on(found);
    let several = probe.exchange(found, 2, "", false).filter(|_| found.format.separator.is_some());
    found.takes_several = several.is_some_and(|text| VALUES.iter().chain(&RESULTS).all(|it| text.contains(it)));
    // Gemma 4's template writes the text after the result, and then ends the turn that the model is to go on with.
    let with_text = probe.exchange(found, 1, TEXT, false).filter(|text| text.contains(VALUES[0]));
    found.takes_text = with_text.is_some_and(|text| text.find(TEXT) < text.find(RESULTS[0]));
    found.needs_reply = probe.exchange(found, 1, "", true).is_none();
    Ok(found)
}

/// The format whose markers a template `mentions`, or else the one whose markers the vocabulary `has`.
fn named_format(mentions: impl Fn(&str) -> bool, has: impl Fn(&str) -> bool) -> Option<&'static CallFormat> {
    let is_possible = |format: &&CallFormat| {
        let close = format.close.trim_start_matches([']', '\n']);
        format.place == Place::Answer && (close.is_empty() || mentions(close) || has(close))
    };
    let mut formats = FORMATS.iter().filter(is_possible);
    formats.clone().find(|format| mentions(format.marker)).or_else(|| formats.find(|format| has(format.marker)))
}

impl<'a> Probe<'a> {
    fn new(template: &'a Template) -> Self {
        let properties = json!({"key": {"type": "string", "description": "Probe"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["key"]});
        let call = |index: usize| ToolCall::new(format!("probeId0{index}"), "probe", json!({"key": VALUES[index]}));
        Self { template, tools: [Tool::new("probe", DESCRIPTION, parameters)], calls: [0, 1].map(call) }
    }

    fn render(&self, conventions: Conventions, messages: Vec<Message>) -> Option<String> {
        self.template.probe_input(&conventions.input(messages, &self.tools))
    }

    /// Renders a question, a reply with `text` and so many `calls`, their results, and perhaps another question. Returns
    /// what follows the first question.
    fn exchange(&self, conventions: Conventions, calls: usize, text: &str, goes_on: bool) -> Option<String> {
        let mut reply = Message::new(Role::Assistant, text);
        reply.tool_calls = self.calls[..calls].to_vec();
        reply.reasoning_content = "Probe of a thought".to_owned();
        let mut messages = vec![Message::new(Role::User, QUESTION), reply];
        messages.extend((0..calls).map(|index| Message::tool_result(&self.calls[index], RESULTS[index])));
        messages.extend(goes_on.then(|| Message::new(Role::User, "Probe")));
        Some(self.render(conventions, messages)?.split_once(QUESTION)?.1.to_owned())
    }

    fn listing(&self) -> Option<Listing> {
        let lists = |&listing: &Listing| {
            let conventions = Conventions { listing, ..Conventions::usual(&HERMES) };
            let text = self.render(conventions, vec![Message::new(Role::User, QUESTION)]);
            text.is_some_and(|text| text.contains(DESCRIPTION))
        };
        [Listing::Tools, Listing::XmlTools, Listing::Functions, Listing::SystemKey("tools")].into_iter().find(lists)
    }

    fn writes_results(&self, conventions: Conventions) -> bool {
        [CallsAs::Objects, CallsAs::ObjectsWithText, CallsAs::Content].into_iter().any(|calls| {
            self.exchange(Conventions { calls, ..conventions }, 1, "", false).is_some_and(|it| it.contains(RESULTS[0]))
        })
    }

    /// The first form in which the template writes a call that can be read back, or else any call, and what it writes.
    fn calls_as_objects(&self, conventions: Conventions) -> Option<(CallsAs, String)> {
        let mut unreadable = None;
        for calls in [CallsAs::Objects, CallsAs::ObjectsWithText] {
            let text = self.exchange(Conventions { calls, ..conventions }, 1, "", false);
            let Some(text) = text.filter(|text| text.contains(VALUES[0])) else { continue };
            if self.format_in(&text).is_some() {
                return Some((calls, text));
            }
            unreadable = Some((calls, text));
        }
        unreadable
    }

    /// The format that reads the first call back from `text`. Several may, since the parser ignores white space, and then
    /// the one that would write the most of `text` exactly is chosen.
    fn format_in(&self, text: &str) -> Option<&'static CallFormat> {
        let call = &self.calls[0];
        let exact_bytes = |format: &CallFormat| {
            let written = format.write(std::slice::from_ref(call));
            if text.contains(&written) { written.len() } else { 0 }
        };
        let reads_back = |format: &&'static CallFormat| {
            // A hostile template could write any number of markers, and each costs a pass over the text.
            let mut starts = text.match_indices(format.marker).take(16);
            let is_same = |(read, _): (ToolCall, _)| read.arguments == call.arguments;
            starts.any(|(start, _)| CallParser::first_call(format, &self.tools, &text[start..]).is_some_and(is_same))
                // A format without a marker of its own would find its call inside any unknown one.
                && (format.place != Place::AnswerStart || exact_bytes(format) > 0)
        };
        FORMATS.iter().rev().filter(reads_back).max_by_key(|format| exact_bytes(format))
    }

    /// Whether the call of a second round has the same number as its result.
    fn numbers_on(&self, conventions: Conventions) -> bool {
        let round = |call: &ToolCall| {
            let mut reply = Message::new(Role::Assistant, "");
            reply.tool_calls.push(call.clone());
            [reply, Message::tool_result(call, RESULTS[0])]
        };
        let messages = [Message::new(Role::User, QUESTION)].into_iter().chain(self.calls.iter().flat_map(round));
        self.render(conventions, messages.collect()).is_some_and(|text| text.matches("probe:1").count() > 1)
    }
}
