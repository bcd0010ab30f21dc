//! Reads one call, piece by piece. It stops where the text ends, and goes on from there when more has come.

use sconce_protocol::Tool;
use serde_json::{Map, Value};

use super::buffer::{Buffer, Miss};
use super::format::{Body, CDATA, CallFormat, GEMMA_QUOTE, Piece, Tags};
use super::literal::{self, ENDS_PYTHON_STRING};
use super::{MAX_DEPTH, MAX_NAME_BYTES, bare, exact_json, is_deeper_than, is_name_character};

const MAX_KEY_BYTES: usize = 256;

/// Why a call has not been read to its end.
pub enum Stop {
    Wait,
    /// The reason, as a sentence.
    Malformed(String),
}

impl Miss {
    fn expecting(self, what: &str) -> Stop {
        match self {
            Self::Wait => Stop::Wait,
            Self::Wrong => Stop::Malformed(format!("The call is malformed: {what} is missing.")),
        }
    }
}

fn malformed(what: impl std::fmt::Display) -> Stop {
    Stop::Malformed(format!("The call is malformed: {what}."))
}

#[derive(Clone, Default)]
pub struct CallReader {
    pub name: String,
    /// The id that the model wrote, if any.
    pub id: String,
    pub arguments: Map<String, Value>,
    /// The index of the piece that is being read.
    piece: usize,
    at: usize,
    brackets: Option<Brackets>,
    value: Option<OpenValue>,
}

/// A tagged argument whose end has not come yet.
#[derive(Clone)]
struct OpenValue {
    key: String,
    /// Whether its tag is that of a string.
    is_string: bool,
    start: usize,
    searched: usize,
}

impl CallReader {
    pub fn new(at: usize) -> Self {
        Self { at, ..Self::default() }
    }

    /// Reads on, and returns the end of the call.
    pub fn read(&mut self, buffer: &Buffer, format: &CallFormat, tools: &[Tool]) -> Result<usize, Stop> {
        while let Some(piece) = format.call.get(self.piece) {
            match piece {
                Piece::Text(text) => self.expect(buffer, &[text])?,
                Piece::OneOf(texts) => self.expect(buffer, texts)?,
                Piece::Name => self.name = self.word(buffer, "the tool's name")?,
                Piece::Id(_) => self.id = self.word(buffer, "its id")?,
                Piece::Object { .. } => {
                    let object = self.bracketed(buffer, &Body::Json)?;
                    self.take_object(object)?;
                }
                Piece::Arguments(Body::Tagged(tags)) => {
                    let Some(Piece::Text(closing)) = format.call.get(self.piece + 1) else {
                        unreachable!("in every format, a text follows tagged arguments")
                    };
                    self.tagged(buffer, tags, closing, tools)?;
                }
                Piece::Arguments(body) => self.arguments = self.bracketed(buffer, body)?,
            }
            self.piece += 1;
        }
        if self.arguments.values().any(|value| is_deeper_than(value, MAX_DEPTH - 1)) {
            return Err(malformed(format_args!("its arguments are nested more than {MAX_DEPTH} deep")));
        }
        Ok(self.at)
    }

    fn expect(&mut self, buffer: &Buffer, texts: &[&str]) -> Result<(), Stop> {
        let expected = || format!("`{}`", texts[0].trim().replace('\n', ""));
        self.at = buffer.one_of(self.at, texts).map_err(|miss| miss.expecting(&expected()))?;
        Ok(())
    }

    fn word(&mut self, buffer: &Buffer, what: &str) -> Result<String, Stop> {
        let word = buffer.word(self.at, MAX_NAME_BYTES, is_name_character).map_err(|miss| miss.expecting(what))?;
        self.at = word.end;
        Ok(buffer.text[word].to_owned())
    }

    /// Reads arguments that stand between brackets.
    fn bracketed(&mut self, buffer: &Buffer, body: &Body) -> Result<Map<String, Value>, Stop> {
        let brackets = match &mut self.brackets {
            Some(brackets) => brackets,
            unopened => {
                let opening = if *body == Body::Python { "(" } else { "{" };
                let at = buffer.text(self.at, opening).map_err(|miss| miss.expecting(&format!("`{opening}`")))?;
                unopened.insert(Brackets { start: at - 1, at, depth: 1, quote: None })
            }
        };
        brackets.close(buffer, body).ok_or(Stop::Wait)?;
        let range = brackets.start..brackets.at;
        (self.at, self.brackets) = (range.end, None);
        match body {
            Body::Json => match exact_json(&buffer.text[range]).map_err(malformed)? {
                Value::Object(object) => Ok(object),
                _ => Err(malformed("its arguments are not a JSON object")),
            },
            _ => literal::arguments(buffer, range, body).ok_or_else(|| malformed("its arguments cannot be read")),
        }
    }

    /// Takes the name and the arguments out of a JSON object. Models confuse the two keys for the arguments.
    fn take_object(&mut self, object: Map<String, Value>) -> Result<(), Stop> {
        let mut arguments = None;
        for (key, value) in object {
            match (key.as_str(), value) {
                ("name", Value::String(name)) => self.name = name,
                ("id", Value::String(id)) => self.id = id,
                ("type", value) if value == "function" => {}
                ("arguments" | "parameters", value) if arguments.is_none() => arguments = Some(value),
                _ => return Err(malformed(format_args!("it has the stray key {:?}", shortened(&key)))),
            }
        }
        if self.name.is_empty() {
            return Err(Miss::Wrong.expecting("the tool's name"));
        }
        let arguments = match arguments {
            None => Some(Map::new()),
            Some(Value::Object(arguments)) => Some(arguments),
            // Models that were trained on OpenAI's form write the object as a string.
            Some(Value::String(text)) => exact_json(&text).map_err(malformed)?.as_object().cloned(),
            Some(_) => None,
        };
        self.arguments = arguments.ok_or_else(|| malformed("its arguments are not a JSON object"))?;
        Ok(())
    }

    /// Reads tagged arguments, up to the text that closes the call.
    fn tagged(&mut self, buffer: &Buffer, tags: &Tags, closing: &str, tools: &[Tool]) -> Result<(), Stop> {
        loop {
            let open = match &mut self.value {
                Some(open) => open,
                unopened => match buffer.text(self.at, tags.before_key) {
                    Ok(key) => unopened.insert(open_value(buffer, key, tags).map_err(|it| it.expecting("a value"))?),
                    Err(Miss::Wait) => return Err(Stop::Wait),
                    Err(Miss::Wrong) => return Ok(()),
                },
            };
            self.at = open.close(buffer, tags, closing).ok_or(Stop::Wait)?;
            let tool = tools.iter().find(|tool| tool.name == self.name);
            let value = open.value(buffer, tags, tool);
            let key = std::mem::take(&mut open.key);
            self.value = None;
            let fault = |what| malformed(format_args!("its argument {:?} {what}", shortened(&key)));
            let value = value.ok_or_else(|| fault("is not of the type that the tool takes"))?;
            if self.arguments.insert(key.clone(), value).is_some() {
                return Err(fault("is given twice"));
            }
        }
    }
}

/// The start of a text of the model's, for a message.
pub fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_NAME_BYTES)]
}

/// Reads the key that starts at `at`, and the tag after it.
fn open_value(buffer: &Buffer, at: usize, tags: &Tags) -> Result<OpenValue, Miss> {
    let key = buffer.word(at, MAX_KEY_BYTES, |character| !tags.before_string.starts_with(character))?;
    let start = buffer.one_of(key.end, &[tags.before_string, tags.before_json])?;
    let is_string = buffer.text(key.end, tags.before_string).is_ok();
    Ok(OpenValue { key: buffer.text[key].trim_end().to_owned(), is_string, start, searched: start })
}

impl OpenValue {
    /// Finds the value's end tag, and returns the end of that. A bare string has no escapes, so the tag is a part of the
    /// value unless another argument or the end of the call follows it.
    fn close(&mut self, buffer: &Buffer, tags: &Tags, closing: &str) -> Option<usize> {
        let tag = tags.after_value.trim();
        while buffer.seek(&mut self.searched, tag) {
            let (text, end) = (&buffer.text[self.start..self.searched], self.searched + tag.len());
            let is_in_cdata = tags.cdata && text.starts_with(CDATA[0]) && !text.ends_with(CDATA[1]);
            match buffer.one_of(end, &[tags.before_key, closing]) {
                Ok(_) if !is_in_cdata => return Some(end),
                Err(Miss::Wait) => return None,
                _ => self.searched = end,
            }
        }
        None
    }

    fn value(&self, buffer: &Buffer, tags: &Tags, tool: Option<&Tool>) -> Option<Value> {
        let text = &buffer.text[self.start..self.searched];
        let leading = &tags.before_string[tags.before_string.trim_end().len()..];
        let trailing = &tags.after_value[..tags.after_value.len() - tags.after_value.trim_start().len()];
        let text = text.strip_prefix(leading).unwrap_or(text);
        let text = text.strip_suffix(trailing).unwrap_or(text);
        let in_cdata = text.strip_prefix(CDATA[0]).and_then(|text| text.strip_suffix(CDATA[1]));
        if let Some(string) = in_cdata.filter(|_| tags.cdata) {
            return Some(string.into());
        }
        let literal = || literal::value(buffer, self.start..self.searched);
        match (tags.before_string == tags.before_json, self.is_string) {
            (true, _) => bare::value(text, literal, tool.map(|tool| &tool.parameters), &self.key),
            (false, true) => Some(text.into()),
            (false, false) => literal(),
        }
    }
}

/// The search for the bracket that closes a call's arguments.
#[derive(Clone)]
struct Brackets {
    start: usize,
    at: usize,
    depth: usize,
    /// The character that opened the string that `at` is in.
    quote: Option<char>,
}

impl Brackets {
    /// Advances past the closing bracket, or else as far as the text allows.
    fn close(&mut self, buffer: &Buffer, body: &Body) -> Option<()> {
        let character_at = |at: usize| buffer.text[at..].chars().next();
        while self.depth > 0 {
            let character = character_at(self.at)?;
            let mut next = self.at + character.len_utf8();
            match (body, self.quote, character) {
                (Body::Gemma, _, '<') => match buffer.delimiter(self.at, GEMMA_QUOTE) {
                    Ok(end) => (self.quote, next) = (self.quote.xor(Some('<')), end),
                    Err(Miss::Wait) => return None,
                    Err(Miss::Wrong) => {}
                },
                (Body::Gemma, Some(_), _) => {}
                (_, Some(_), '\\') => next += character_at(next)?.len_utf8(),
                (Body::Python, Some(quote), _) if character == quote => match buffer.next_visible(next) {
                    Ok((_, following)) if ENDS_PYTHON_STRING.contains(&following) => self.quote = None,
                    Err(Miss::Wait) => return None,
                    _ => {}
                },
                (_, Some(quote), _) if character == quote => self.quote = None,
                (Body::Json | Body::Python, None, '"') | (Body::Python, None, '\'') => self.quote = Some(character),
                (_, None, '{' | '[' | '(') => self.depth += 1,
                (_, None, '}' | ']' | ')') => self.depth -= 1,
                _ => {}
            }
            self.at = next;
        }
        Some(())
    }
}
