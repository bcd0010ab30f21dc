//! Reads the values that are not JSON: Python's literals, and Gemma's.

use std::ops::Range;

use serde_json::{Map, Value};

use super::buffer::Buffer;
use super::format::{Body, GEMMA_QUOTE};
use super::{MAX_DEPTH, exact_json};

/// A quote ends a string only before one of these. LFM2's templates put a string between quotes without escaping it.
pub const ENDS_PYTHON_STRING: [char; 5] = [',', ':', ')', ']', '}'];

/// Reads all of `range` as one value of JSON or of Python.
pub fn value(buffer: &Buffer, range: Range<usize>) -> Option<Value> {
    let mut reader = Reader { buffer, at: range.start, end: range.end, is_gemma: false };
    exact_json(&buffer.text[range]).ok().or_else(|| reader.value(0).filter(|_| reader.is_done()))
}

/// Reads all of `range` as arguments, with their brackets.
pub fn arguments(buffer: &Buffer, range: Range<usize>, body: &Body) -> Option<Map<String, Value>> {
    let is_gemma = *body == Body::Gemma;
    let mut reader = Reader { buffer, at: range.start + 1, end: range.end, is_gemma };
    let members = if is_gemma { reader.members(':', '}', 0) } else { reader.members('=', ')', 0) };
    members.filter(|_| reader.is_done())
}

struct Reader<'a> {
    buffer: &'a Buffer,
    at: usize,
    end: usize,
    is_gemma: bool,
}

impl<'a> Reader<'a> {
    fn rest(&self) -> &'a str {
        &self.buffer.text[self.at..self.end]
    }

    fn is_done(&self) -> bool {
        self.rest().trim_start().is_empty()
    }

    fn next(&mut self) -> Option<char> {
        self.rest().chars().next().inspect(|character| self.at += character.len_utf8())
    }

    /// Skips white space, and then `expected` if it is there.
    fn skip(&mut self, expected: char) -> bool {
        self.at = self.end - self.rest().trim_start().len();
        self.rest().starts_with(expected) && self.next().is_some()
    }

    /// Reads up to the first of `ends`, or else to the end.
    fn until(&mut self, ends: &[char]) -> &'a str {
        let rest = self.rest();
        let length = rest.find(ends).unwrap_or(rest.len());
        self.at += length;
        rest[..length].trim()
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.skip('{') {
            return self.members(':', '}', depth).map(Value::Object);
        }
        if self.skip('[') {
            let mut items = Vec::new();
            self.list(']', |reader| reader.value(depth + 1).map(|item| items.push(item)))?;
            return Some(items.into());
        }
        if let Some(string) = self.string() {
            return string.map(Value::String);
        }
        match self.until(&[',', ')', ']', '}']) {
            "true" | "True" => Some(true.into()),
            "false" | "False" => Some(false.into()),
            "null" | "None" => Some(Value::Null),
            number => exact_json(number).ok().filter(Value::is_number),
        }
    }

    /// Reads items with commas between them, up to and including `close`.
    fn list(&mut self, close: char, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while !self.skip(close) {
            item(self)?;
            if !self.skip(',') {
                return self.skip(close).then_some(());
            }
        }
        Some(())
    }

    fn members(&mut self, assign: char, close: char, depth: usize) -> Option<Map<String, Value>> {
        let mut members = Map::new();
        self.list(close, |reader| {
            let key = match reader.string() {
                Some(quoted) => quoted?,
                None => Some(reader.until(&[assign, ',', close])).filter(|key| !key.is_empty())?.to_owned(),
            };
            let value = reader.skip(assign).then(|| reader.value(depth + 1))??;
            members.insert(key, value).is_none().then_some(())
        })?;
        Some(members)
    }

    /// Returns `None` if no string starts here, and `Some(None)` for one that is malformed.
    fn string(&mut self) -> Option<Option<String>> {
        if self.is_gemma {
            self.at = self.buffer.delimiter(self.at, GEMMA_QUOTE).ok().filter(|&start| start <= self.end)?;
            return Some(self.gemma_string());
        }
        let quote = ['"', '\''].into_iter().find(|&quote| self.skip(quote))?;
        Some(self.python_string(quote))
    }

    fn gemma_string(&mut self) -> Option<String> {
        let mut end = self.at;
        if !self.buffer.seek(&mut end, GEMMA_QUOTE) || end + GEMMA_QUOTE.len() > self.end {
            return None;
        }
        let start = std::mem::replace(&mut self.at, end + GEMMA_QUOTE.len());
        Some(self.buffer.text[start..end].to_owned())
    }

    fn python_string(&mut self, quote: char) -> Option<String> {
        let mut string = String::new();
        loop {
            match self.next()? {
                '\\' => self.escape(quote, &mut string)?,
                found
                    if found == quote
                        && (self.is_done() || self.rest().trim_start().starts_with(ENDS_PYTHON_STRING)) =>
                {
                    return Some(string);
                }
                character => string.push(character),
            }
        }
    }

    fn escape(&mut self, quote: char, string: &mut String) -> Option<()> {
        let character = match self.next()? {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'b' => '\x08',
            'f' => '\x0c',
            '/' if quote == '"' => '/',
            'x' => char::from_u32(self.hexadecimal(2)?)?,
            'U' => char::from_u32(self.hexadecimal(8)?)?,
            'u' => self.utf16()?,
            same @ ('\\' | '"' | '\'') => same,
            // Python keeps the backslash of an escape that it does not know.
            other => {
                string.push('\\');
                other
            }
        };
        string.push(character);
        Some(())
    }

    /// Reads the digits of a `\u` escape, and a second escape if the first is half of a character.
    fn utf16(&mut self) -> Option<char> {
        let first = self.hexadecimal(4)?;
        char::from_u32(first).or_else(|| {
            self.at = self.end - self.rest().strip_prefix("\\u")?.len();
            char::decode_utf16([first as u16, self.hexadecimal(4)? as u16]).next()?.ok()
        })
    }

    fn hexadecimal(&mut self, digits: usize) -> Option<u32> {
        (0..digits).try_fold(0, |number, _| Some(16 * number + self.next()?.to_digit(16)?))
    }
}
