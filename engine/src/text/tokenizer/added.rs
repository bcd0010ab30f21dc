//! Added tokens, which are matched by their spelling before the text is pre-tokenized.

use std::collections::BTreeMap;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use serde::Deserialize;

use super::is_call_marker;

/// The limit on the size of all added tokens together. Some speech models add 130,000 tokens.
const BYTE_LIMIT: usize = 4 << 20;

/// An added token, with the keys of `tokenizer.json`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct AddedToken {
    pub id: u32,
    pub content: String,
    /// Whether only a template or the model may make this token. In a message its spelling is then plain text.
    #[serde(rename = "special")]
    pub control: bool,
    /// Whether the token swallows the white space before it.
    pub lstrip: bool,
    /// Whether the token swallows the white space after it.
    pub rstrip: bool,
    /// Whether the token is not matched inside a word.
    pub single_word: bool,
}

impl AddedToken {
    pub fn new(id: u32, content: &str, control: bool) -> Self {
        Self { id, content: content.to_owned(), control, ..Self::default() }
    }

    /// Whether the token is spelled like a marker of a turn. Some publishers do not mark `<｜User｜>` and the like as
    /// special, and GGUF converters go by the spelling too.
    fn looks_like_control(&self) -> bool {
        [("<|", "|>"), ("<｜", "｜>")].iter().any(|(a, b)| self.content.starts_with(a) && self.content.ends_with(b))
    }
}

pub struct AddedTokens {
    /// The tokens, in order of id.
    tokens: Vec<AddedToken>,
    matcher: AhoCorasick,
}

impl AddedTokens {
    pub fn new(tokens: Vec<AddedToken>) -> Result<Self, String> {
        let by_id: BTreeMap<_, _> = tokens.into_iter().map(|token| (token.id, token)).collect();
        let mut tokens: Vec<_> = by_id.into_values().filter(|token| !token.content.is_empty()).collect();
        for token in &mut tokens {
            token.control |= token.looks_like_control();
        }
        let spellings = tokens.iter().map(|token| &token.content);
        if spellings.clone().map(String::len).sum::<usize>() > BYTE_LIMIT {
            return Err(format!("its added tokens take more than the limit of {} MB", BYTE_LIMIT >> 20));
        }
        // The automaton that would be chosen for few tokens takes a kilobyte for each of their bytes.
        let compact = Some(AhoCorasickKind::ContiguousNFA);
        let matcher = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).kind(compact).build(spellings);
        Ok(Self { matcher: matcher.map_err(|error| error.to_string())?, tokens })
    }

    pub fn iter(&self) -> impl Iterator<Item = &AddedToken> {
        self.tokens.iter()
    }

    /// Makes control tokens of those that pass `is_markup`, and returns whether any was none before.
    pub fn make_control(&mut self, is_markup: impl Fn(&str) -> bool) -> bool {
        let changed = self.tokens.iter_mut().filter(|token| !token.control && is_markup(&token.content));
        changed.map(|token| token.control = true).count() > 0
    }

    /// Whether ordinary text may become the token `id` by merging. If markup could, it would be reached by its plain
    /// spelling.
    pub fn is_ordinary(&self, id: u32) -> bool {
        !self.get(id).is_some_and(|token| token.control || is_call_marker(&token.content))
    }

    pub fn get(&self, id: u32) -> Option<&AddedToken> {
        self.tokens.binary_search_by_key(&id, |token| token.id).ok().map(|index| &self.tokens[index])
    }

    /// Finds the first token at or after byte `from` that `accept` takes, and the range of the text that it covers.
    pub fn find(
        &self,
        text: &str,
        from: usize,
        mut accept: impl FnMut(&AddedToken, usize) -> bool,
    ) -> Option<(&AddedToken, Range<usize>)> {
        let is_word = |character: char| character.is_alphanumeric() || character == '_';
        let mut at = from;
        loop {
            let found = self.matcher.find(Input::new(text).range(at..))?;
            let token = &self.tokens[found.pattern()];
            let (before, after) = (&text[..found.start()], &text[found.end()..]);
            let inside_word = token.single_word && (before.ends_with(is_word) || after.starts_with(is_word));
            if accept(token, found.start()) && !inside_word {
                let start = if token.lstrip { from + before[from..].trim_end().len() } else { found.start() };
                let end = if token.rstrip { text.len() - after.trim_start().len() } else { found.end() };
                return Some((token, start..end));
            }
            at = text.ceil_char_boundary(found.start() + 1);
        }
    }
}
