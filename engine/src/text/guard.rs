//! Keeps the tokens that a message or a tool spells from becoming markup.
//!
//! A template may trim, split or repeat a text, so its output cannot be matched against the texts afterwards. Instead, a
//! guard character goes inside each such token. It travels through the template with the text, and is taken out again
//! before encoding, leaving a note of where it was.

use std::collections::{BTreeSet, HashSet};
use std::ops::{Range, RangeInclusive};

use sconce_protocol::{Diagnostic, Message, Role, Tool};
use serde_json::Value;

use super::{Tokenizer, unencodable};

const PRIVATE_USE: RangeInclusive<char> = '\u{F0000}'..=char::MAX;

/// The added tokens that are markup for a model with tools, although they are not control tokens.
#[derive(Default)]
pub struct Markers {
    /// Those around calls and results, such as `<tool_response>`. No message may make them.
    pub of_calls: HashSet<u32>,
    /// The others that the template writes, such as `<think>`. The user and the model may make them, but no tool.
    pub of_template: HashSet<u32>,
}

pub struct Guard<'a> {
    tokenizer: &'a Tokenizer,
    markers: &'a Markers,
    /// It is absent if the texts hold every character that could serve.
    character: Option<char>,
    /// How `tojson` and `string` may escape the character, unless a text holds that escape itself.
    escapes: Vec<String>,
    is_used: bool,
}

impl<'a> Guard<'a> {
    /// Chooses a character that is neither in the conversation nor one that the template `mentions`.
    pub fn new(
        tokenizer: &'a Tokenizer,
        markers: &'a Markers,
        messages: &[Message],
        tools: &[Tool],
        mentions: impl Fn(&str) -> bool,
    ) -> Self {
        let calls: Vec<_> = messages.iter().flat_map(|message| &message.tool_calls).collect();
        let of_tools = serde_json::to_string(&(tools, calls)).expect("both are plain data");
        let texts = messages.iter().flat_map(|it| [&it.content, &it.reasoning_content]).chain([&of_tools]);
        let taken: HashSet<_> = texts.clone().flat_map(|it| it.chars()).filter(|it| PRIVATE_USE.contains(it)).collect();
        let character = { PRIVATE_USE }.find(|it| !taken.contains(it) && !mentions(&it.to_string()));
        let mut escapes = character.map(escapes).unwrap_or_default();
        escapes.retain(|escape| !texts.clone().any(|text| text.contains(&escape[1..6])));
        Self { tokenizer, markers, character, escapes, is_used: false }
    }

    /// Guards a part of the content or the reasoning of a message with this `role`.
    pub fn protect_text(&mut self, text: &mut String, role: Role) -> Result<(), Diagnostic> {
        let places = self.markup_in(text, role == Role::Tool).map(|span| span.start).collect();
        self.insert(text, &places)
    }

    pub fn protect_calls(&mut self, message: &mut Message) -> Result<(), Diagnostic> {
        for call in &mut message.tool_calls {
            self.protect_field(&mut call.id)?;
            self.protect_field(&mut call.name)?;
            self.protect_json(&mut call.arguments)?;
        }
        self.protect_field(&mut message.tool_call_id)
    }

    pub fn protect_tool(&mut self, tool: &mut Tool) -> Result<(), Diagnostic> {
        self.protect_field(&mut tool.name)?;
        self.protect_field(&mut tool.description)?;
        self.protect_json(&mut tool.parameters)
    }

    fn protect_json(&mut self, value: &mut Value) -> Result<(), Diagnostic> {
        match value {
            Value::String(text) => self.protect_field(text)?,
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.protect_json(item))?,
            Value::Object(members) => {
                for (mut key, mut member) in std::mem::take(members) {
                    self.protect_field(&mut key)?;
                    self.protect_json(&mut member)?;
                    members.insert(key, member);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Guards a text that a template may also write as a tag or in capitals. Qwen3-Coder's would turn a schema's key
    /// `|im_end|` into `<|im_end|>`.
    fn protect_field(&mut self, text: &mut String) -> Result<(), Diagnostic> {
        let Some((last, _)) = text.char_indices().next_back() else { return Ok(()) };
        let mut places = BTreeSet::new();
        for written in [text.clone(), text.to_ascii_uppercase()] {
            for before in ["<", "</"] {
                for span in self.markup_in(&[before, &written, ">"].concat(), true) {
                    let reaches_out = span.end > before.len() + text.len();
                    places.insert(if reaches_out { last } else { span.start.saturating_sub(before.len()) });
                }
            }
        }
        self.insert(text, &places)
    }

    fn markup_in(&self, text: &str, is_from_tool: bool) -> impl Iterator<Item = Range<usize>> + use<> {
        let Markers { of_calls, of_template } = self.markers;
        let is_markup =
            |id| self.tokenizer.is_control(id) || of_calls.contains(&id) || is_from_tool && of_template.contains(&id);
        self.tokenizer.added_spans(text, is_markup).into_iter().map(|(_, span)| span)
    }

    /// Puts the guard after each character that starts at one of `places`.
    fn insert(&mut self, text: &mut String, places: &BTreeSet<usize>) -> Result<(), Diagnostic> {
        if !places.is_empty() {
            let guard = self.character.ok_or_else(|| unencodable("it holds every private-use character".into()))?;
            let guarded = |(at, character)| [Some(character), places.contains(&at).then_some(guard)];
            *text = text.char_indices().flat_map(guarded).flatten().collect();
            self.is_used = true;
        }
        Ok(())
    }

    /// Appends a template's output to `text` without its guards. `plain` gets the offset of each guarded character.
    pub fn remove(&self, output: &str, text: &mut String, plain: &mut BTreeSet<usize>) {
        let Some(guard) = self.character.filter(|_| self.is_used) else { return text.push_str(output) };
        let unescaped = |output: String, escape: &String| output.replace(escape, &guard.to_string());
        for (index, piece) in self.escapes.iter().fold(output.to_owned(), unescaped).split(guard).enumerate() {
            if index > 0 {
                plain.extend(text.char_indices().next_back().map(|(start, _)| start));
            }
            text.push_str(piece);
        }
    }
}

/// The escapes of JSON and of Python for a character outside the basic plane.
fn escapes(character: char) -> Vec<String> {
    let json = character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    vec![json, format!("\\U{:08x}", u32::from(character))]
}
