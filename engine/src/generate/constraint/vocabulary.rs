//! A model's vocabulary as llguidance sees it: a trie of each token's bytes.

use std::collections::HashSet;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::schema::excerpt;
use crate::text::Tokenizer;

/// The trie cannot hold a longer token. A model can still write its text in shorter ones.
const LONGEST_TOKEN: usize = 1000;

pub struct Vocabulary {
    factory: ParserFactory,
    /// How many logits the model has. The trie has one more token, which stands for the end of the reply.
    pub size: usize,
}

/// A part of a marker.
#[derive(Debug, PartialEq)]
pub enum Span<'a> {
    Text(&'a str),
    /// A token that only a grammar's mention of its id allows. The same text in other tokens is not the marker.
    Special(u32),
}

impl Vocabulary {
    /// Control tokens and the `markup` tokens become special, and so can never be a part of a string.
    pub fn new(tokenizer: &Tokenizer, size: usize, markup: &HashSet<u32>) -> Result<Self, String> {
        let bytes = |id: u32| {
            let bytes = tokenizer.bytes(id);
            match bytes.first() {
                _ if bytes.len() > LONGEST_TOKEN => Vec::new(),
                _ if tokenizer.is_control(id) || markup.contains(&id) => special(&bytes),
                // UTF-8 never has this byte.
                Some(&TokTrie::SPECIAL_TOKEN_MARKER) => Vec::new(),
                _ => bytes,
            }
        };
        Self::from_tokens((0..size as u32).map(bytes).collect(), &SlicedBiasComputer::general_slices())
    }

    /// A vocabulary with a token for each byte, to compile a grammar without a model.
    pub fn of_bytes() -> Result<Self, String> {
        Self::from_tokens((0..TokTrie::SPECIAL_TOKEN_MARKER).map(|byte| vec![byte]).collect(), &[])
    }

    /// `slices` are the kinds of token that a mask may allow all at once, without walking the trie.
    fn from_tokens(mut tokens: Vec<Vec<u8>>, slices: &[String]) -> Result<Self, String> {
        let size = tokens.len();
        tokens.push(special(b"end"));
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, size as u32), &tokens);
        // With this environment llguidance forces no tokens, so the model chooses among all that fit.
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new(&environment, InferenceCapabilities::default(), slices).map_err(reason)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // The defaults suit a server's batches. Each tool and each branch of an `anyOf` takes items in a row.
        limits.max_items_in_row *= 10;
        limits.step_max_items *= 10;
        limits.step_lexer_fuel *= 10;
        limits.initial_lexer_fuel *= 4;
        Ok(Self { factory, size })
    }

    pub fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }

    pub fn compile(&self, lark: String) -> Result<Matcher, String> {
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(reason)?;
        let mut matcher = Matcher::new(Ok(parser));
        matcher.compute_mask().map_err(reason)?;
        Ok(matcher)
    }

    /// Splits a marker at its special tokens.
    pub fn spans<'t>(&self, tokenizer: &Tokenizer, marker: &'t str) -> Vec<Span<'t>> {
        spans(tokenizer, marker, |id| self.trie().is_special_token(id))
    }

    /// Some tokens that spell `bytes`, or `None` if the vocabulary lacks one of the bytes.
    pub fn spell(&self, bytes: &[u8]) -> Option<Vec<u32>> {
        let tokens = self.trie().greedy_tokenize(bytes);
        (self.trie().decode_raw(&tokens) == bytes).then_some(tokens)
    }

    /// As [`Self::spell`], for text in which the spelling of a special token stands for that token.
    pub fn spell_markup(&self, tokenizer: &Tokenizer, markup: &str) -> Option<Vec<u32>> {
        let spell = |span| match span {
            Span::Text(text) => self.spell(text.as_bytes()),
            Span::Special(id) => Some(vec![id]),
        };
        Some(self.spans(tokenizer, markup).into_iter().map(spell).collect::<Option<Vec<_>>>()?.concat())
    }
}

pub fn spans<'t>(tokenizer: &Tokenizer, marker: &'t str, is_special: impl Fn(u32) -> bool) -> Vec<Span<'t>> {
    let (mut spans, mut at) = (Vec::new(), 0);
    for (id, range) in tokenizer.added_spans(marker, is_special) {
        if range.start >= at {
            spans.extend([Span::Text(&marker[at..range.start]), Span::Special(id)]);
            at = range.end;
        }
    }
    spans.push(Span::Text(&marker[at..]));
    spans.retain(|span| *span != Span::Text(""));
    spans
}

fn special(spelling: &[u8]) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling].concat()
}

/// The cause in one of llguidance's errors, without the lines of the grammar that it quotes.
pub fn reason(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    let cause = line.split_once("failed to compile JSON schema: ").map_or(line, |(_, cause)| cause);
    excerpt(cause.trim_end_matches('.'))
}
