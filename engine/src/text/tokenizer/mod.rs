//! Turns text into token ids and back, for every form that a vocabulary is published in.

mod added;
mod alphabet;
mod bpe;
mod detokenizer;
mod folder;
mod gguf;
mod json;
mod normalize;
mod patterns;
mod pre_tokenizer;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod sentencepiece;
mod special;
mod tekken;
#[cfg(test)]
mod tests;
mod to_gguf;
mod vocabulary;

use std::ops::Range;

use tokenizers::{Model, ModelWrapper, NormalizerWrapper};

use added::{AddedToken, AddedTokens};
use bpe::{Bpe, Ranking};
pub use detokenizer::Detokenizer;
use detokenizer::Spelling;
use pre_tokenizer::Step;
pub use special::{END_SPELLINGS, is_call_marker, token_spelling};
pub use to_gguf::hard_text;
use vocabulary::Vocabulary;

#[derive(Debug, Default)]
pub struct Encoding {
    pub tokens: Vec<u32>,
    /// How many characters or bytes the vocabulary has no token for.
    pub dropped: usize,
}

enum WordModel {
    Bpe(Bpe),
    /// A kind of model that no supported family uses, which the `tokenizers` library runs.
    Library(Box<ModelWrapper>),
}

/// The parts of a tokenizer, as the reader of one file format gathers them.
struct Parts {
    vocabulary: Vocabulary,
    added: Vec<AddedToken>,
    normalizers: Vec<NormalizerWrapper>,
    steps: Vec<Step>,
    model: WordModel,
    spelling: Spelling,
    start: Vec<u32>,
}

impl Parts {
    fn byte_level(vocabulary: Vocabulary, steps: Vec<Step>, bpe: Bpe) -> Self {
        let model = WordModel::Bpe(bpe);
        Self {
            vocabulary,
            added: vec![],
            normalizers: vec![],
            steps,
            model,
            spelling: Spelling::ByteLevel,
            start: vec![],
        }
    }

    fn finish(self) -> Result<Tokenizer, String> {
        let Self { mut vocabulary, added, normalizers, steps, mut model, spelling, start } = self;
        added.iter().try_for_each(|token| vocabulary::check_length(token.content.len()))?;
        let added = AddedTokens::new(added)?;
        for token in added.iter() {
            vocabulary.insert(token.id, &token.content)?;
        }
        vocabulary.build_index(|id| added.is_ordinary(id));
        if let WordModel::Bpe(Bpe { ranking: Ranking::Listed(merges), .. }) = &mut model {
            merges.build_index();
        }
        let longest = vocabulary.iter().map(|(_, spelling)| spelling.len()).max().ok_or("it has no tokens")?;
        Ok(Tokenizer { vocabulary, added, normalizers, steps, model, spelling, start, longest })
    }
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    added: AddedTokens,
    normalizers: Vec<NormalizerWrapper>,
    steps: Vec<Step>,
    model: WordModel,
    spelling: Spelling,
    start: Vec<u32>,
    /// The most bytes of text that one token stands for.
    longest: usize,
}

impl Tokenizer {
    /// Encodes `text` without adding a BOS token. A control token is made only where `is_markup` is true for the byte
    /// offset at which it starts.
    pub fn encode(&self, text: &str, is_markup: impl Fn(usize) -> bool) -> Result<Encoding, String> {
        let mut out = Encoding::default();
        self.encode_rest(text, 0, |is_control, span| !is_control || is_markup(span.start), &mut out).map(|()| out)
    }

    /// Appends the tokens of `text` from byte `at` on, where an added token has ended. An added token is made only
    /// where `accept` takes it, by whether it is a control token and by the bytes that spell it.
    pub fn encode_rest(
        &self,
        text: &str,
        mut at: usize,
        accept: impl Fn(bool, Range<usize>) -> bool,
        out: &mut Encoding,
    ) -> Result<(), String> {
        let accept = |token: &AddedToken, start| accept(token.control, start..start + token.content.len());
        while let Some((token, taken)) = self.added.find(text, at, accept) {
            self.encode_ordinary(&text[at..taken.start], at == 0, out)?;
            out.tokens.push(token.id);
            at = taken.end;
        }
        self.encode_ordinary(&text[at..], at == 0, out)
    }

    /// Encodes text that makes no control token, whatever it spells.
    pub fn encode_plain(&self, text: &str) -> Result<Encoding, String> {
        self.encode(text, |_| false)
    }

    /// Encodes markup that follows other tokens, without the space that SentencePiece would put in front of it.
    pub fn encode_following(&self, markup: &str) -> Result<Vec<u32>, String> {
        let mut tokens = self.encode(markup, |_| true)?.tokens;
        tokens.retain(|&id| self.spelling(id) != pre_tokenizer::SPACE);
        Ok(tokens)
    }

    fn encode_ordinary(&self, text: &str, first: bool, out: &mut Encoding) -> Result<(), String> {
        let normalized =
            (!self.normalizers.is_empty()).then(|| normalize::apply(&self.normalizers, text)).transpose()?;
        let text = normalized.as_deref().unwrap_or(text);
        pre_tokenizer::pre_tokenize(&self.steps, text, first, &mut |word| {
            match &self.model {
                WordModel::Bpe(bpe) => bpe.encode(&self.vocabulary, word, out),
                WordModel::Library(model) => {
                    let tokens = model.tokenize(word).map_err(|error| error.to_string())?;
                    out.tokens.extend(tokens.iter().map(|token| token.id));
                }
            }
            Ok(())
        })
    }

    /// The `wanted` added tokens that `text` spells, including overlapping ones, each with its bytes.
    pub fn added_spans(&self, text: &str, wanted: impl Fn(u32) -> bool) -> Vec<(u32, Range<usize>)> {
        let mut spans = Vec::new();
        self.added.find(text, 0, |token, start| {
            spans.extend(wanted(token.id).then_some((token.id, start..start + token.content.len())));
            false
        });
        spans
    }

    /// The added tokens that are not control tokens, with their spellings.
    pub fn added_text_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.added.iter().filter(|token| !token.control).map(|token| (token.id, token.content.as_str()))
    }

    /// Makes control tokens of the added tokens whose spellings pass `is_markup`.
    pub fn make_control(&mut self, is_markup: impl Fn(&str) -> bool) {
        if self.added.make_control(is_markup) {
            self.vocabulary.build_index(|id| self.added.is_ordinary(id));
        }
    }

    pub fn is_added(&self, id: u32) -> bool {
        self.added.get(id).is_some()
    }

    /// The BOS tokens that lead a plain text. In a conversation the template writes them.
    pub fn start_tokens(&self) -> &[u32] {
        &self.start
    }

    /// A lower bound on the tokens of a text of so many `bytes`, unless some of it is dropped.
    pub fn fewest_tokens(&self, bytes: usize) -> usize {
        bytes / self.longest
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.added.get(id).is_some_and(|token| token.control)
    }

    /// The id of the token that has exactly this `spelling`.
    pub fn id(&self, spelling: &str) -> Option<u32> {
        let added = self.added.iter().find(|token| token.content == spelling);
        added.map(|token| token.id).or_else(|| self.vocabulary.id(spelling))
    }

    pub fn spelling(&self, id: u32) -> &str {
        self.vocabulary.spelling(id)
    }
}
