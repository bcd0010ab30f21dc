//! The text of a reply so far, with the places of its added tokens, and the ways to match it while more may follow.

use std::ops::Range;

use crate::text::unfinished_start;

/// The limit on a run of white space between the parts of a call. It bounds the text that is matched more than once.
const MAX_SPACE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// Any number of ordinary tokens.
    Ordinary,
    /// One added token that is text.
    Added,
    /// One control token, which an answer never shows.
    Control,
}

/// Why the text does not match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The text ends too early to tell.
    Wait,
    Wrong,
}

#[derive(Clone)]
pub struct Buffer {
    pub text: String,
    /// The added tokens in the text, in order.
    tokens: Vec<(Range<usize>, TokenKind)>,
    /// The spellings of the vocabulary's tokens in the format's delimiters.
    delimiter_tokens: Vec<String>,
}

impl Buffer {
    pub fn new(delimiter_tokens: Vec<String>) -> Self {
        Self { text: String::new(), tokens: Vec::new(), delimiter_tokens }
    }

    pub fn push(&mut self, text: &str, kind: TokenKind) {
        if kind != TokenKind::Ordinary {
            self.tokens.push((self.text.len()..self.text.len() + text.len(), kind));
        }
        self.text.push_str(text);
    }

    /// Puts `token` in place of the text before `end`.
    pub fn replace_start(&mut self, end: usize, token: &str) {
        let rest = self.text.split_off(end);
        self.text.clear();
        self.tokens.clear();
        self.push(token, TokenKind::Control);
        self.push(&rest, TokenKind::Ordinary);
    }

    pub fn is_token_of(&self, delimiter: &str, spelling: &str) -> bool {
        self.delimiter_tokens.iter().any(|token| token == spelling) && delimiter.contains(spelling)
    }

    /// The text in `range` without its control tokens.
    pub fn visible(&self, range: Range<usize>) -> String {
        let first = self.tokens.partition_point(|(token, _)| token.end <= range.start);
        let (mut text, mut at) = (String::new(), range.start);
        for (token, kind) in self.tokens[first..].iter().take_while(|(token, _)| token.start < range.end) {
            if *kind == TokenKind::Control {
                text.push_str(&self.text[at..token.start.max(at)]);
                at = token.end.min(range.end);
            }
        }
        text + &self.text[at..range.end]
    }

    /// Matches `delimiter` exactly, and returns its end. Ordinary tokens that spell one of its tokens do not match: a
    /// model writes those when it quotes a text.
    pub fn delimiter(&self, at: usize, delimiter: &str) -> Result<usize, Miss> {
        let rest = &self.text[at..];
        if !rest.starts_with(delimiter) {
            return Err(if delimiter.starts_with(rest) { Miss::Wait } else { Miss::Wrong });
        }
        let is_token = |offset| self.tokens.binary_search_by_key(&(at + offset), |(token, _)| token.start).is_ok();
        let mut offsets = self.delimiter_tokens.iter().flat_map(|token| delimiter.match_indices(token.as_str()));
        if offsets.all(|(offset, _)| is_token(offset)) { Ok(at + delimiter.len()) } else { Err(Miss::Wrong) }
    }

    /// Advances `at` to the next `delimiter` and returns true, or else to the first place at which one may yet start.
    pub fn seek(&self, at: &mut usize, delimiter: &str) -> bool {
        while let Some(offset) = self.text[*at..].find(delimiter) {
            *at += offset;
            if self.delimiter(*at, delimiter).is_ok() {
                return true;
            }
            *at = self.text.ceil_char_boundary(*at + 1);
        }
        *at += unfinished_start(&self.text[*at..], &[delimiter]);
        false
    }

    /// The first character from `at` on that is not white space, and its offset.
    pub fn next_visible(&self, at: usize) -> Result<(usize, char), Miss> {
        let end = self.run(at, MAX_SPACE_BYTES, char::is_whitespace)?;
        self.text[end..].chars().next().map(|character| (end, character)).ok_or(Miss::Wait)
    }

    /// The end of the characters from `at` on that pass `is_part`, which may take at most `limit` bytes.
    pub fn run(&self, at: usize, limit: usize, is_part: impl Fn(char) -> bool) -> Result<usize, Miss> {
        for (offset, character) in self.text[at..].char_indices() {
            if offset > limit {
                return Err(Miss::Wrong);
            }
            if !is_part(character) {
                return Ok(at + offset);
            }
        }
        Err(Miss::Wait)
    }

    /// Matches one or more characters that pass `is_part`, after any white space.
    pub fn word(&self, at: usize, limit: usize, is_part: impl Fn(char) -> bool) -> Result<Range<usize>, Miss> {
        let (start, _) = self.next_visible(at)?;
        let end = self.run(start, limit, is_part)?;
        if end > start { Ok(start..end) } else { Err(Miss::Wrong) }
    }

    /// Matches `text` whatever white space either side has, and returns the end of its last visible character.
    pub fn text(&self, mut at: usize, text: &str) -> Result<usize, Miss> {
        for expected in text.chars().filter(|character| !character.is_whitespace()) {
            let (start, found) = self.next_visible(at)?;
            if found != expected {
                return Err(Miss::Wrong);
            }
            at = start + found.len_utf8();
        }
        Ok(at)
    }

    /// Matches the first of `texts` that fits.
    pub fn one_of(&self, at: usize, texts: &[&str]) -> Result<usize, Miss> {
        texts.iter().map(|text| self.text(at, text)).find(|found| *found != Err(Miss::Wrong)).ok_or(Miss::Wrong)?
    }
}
