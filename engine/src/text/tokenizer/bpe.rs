//! Byte-pair encoding: keep joining the best adjacent pair. The three published kinds differ only in what "best" is.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Encoding;
use super::vocabulary::{Merges, Vocabulary};

pub enum Ranking {
    /// The earliest pair in a list of merges.
    Listed(Merges),
    /// SentencePiece: the join with the highest score.
    Scored(Vec<f32>),
    /// tiktoken: the join with the lowest id.
    ById,
}

pub struct Bpe {
    pub ranking: Ranking,
    /// A word that is a token as it stands skips merging.
    pub whole_words: bool,
    /// A character outside the vocabulary becomes `<0xNN>` tokens.
    pub byte_fallback: bool,
    pub unknown: Option<u32>,
    /// A run of unknown characters becomes one token.
    pub fuse_unknown: bool,
}

/// A join that was possible when it was queued. The order of the fields puts the best first, and the leftmost of equals.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Join {
    rank: u32,
    start: usize,
    middle: usize,
    end: usize,
}

/// Marks a byte at which no symbol starts.
const INSIDE: usize = usize::MAX;

impl Bpe {
    pub fn new(ranking: Ranking) -> Self {
        Self { ranking, whole_words: false, byte_fallback: false, unknown: None, fuse_unknown: false }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, word: &str, out: &mut Encoding) {
        if let Some(id) = vocabulary.id(word).filter(|_| self.whole_words) {
            return out.tokens.push(id);
        }
        let ends = self.merge(vocabulary, word);
        let (mut start, mut after_unknown) = (0, false);
        while start < word.len() {
            let symbol = &word[start..ends[start]];
            start = ends[start];
            if let Some(id) = vocabulary.id(symbol) {
                out.tokens.push(id);
            } else if let Some(bytes) = self.as_bytes(vocabulary, symbol) {
                out.tokens.extend(bytes);
            } else {
                out.tokens.extend(self.unknown.filter(|_| !(after_unknown && self.fuse_unknown)));
                out.dropped += 1;
                after_unknown = true;
                continue;
            }
            after_unknown = false;
        }
    }

    /// For each byte of `word` at which a symbol starts, where that symbol ends.
    fn merge(&self, vocabulary: &Vocabulary, word: &str) -> Vec<usize> {
        let mut ends = vec![INSIDE; word.len()];
        let mut previous = vec![INSIDE; word.len() + 1];
        for (start, character) in word.char_indices() {
            ends[start] = start + character.len_utf8();
            previous[ends[start]] = start;
        }
        let join_at = |start: usize, ends: &[usize]| {
            let middle = *ends.get(start)?;
            let end = *ends.get(middle)?;
            let rank = self.rank(vocabulary, &word[start..end], middle - start)?;
            Some(Reverse(Join { rank, start, middle, end }))
        };
        let mut queue: BinaryHeap<_> = (0..word.len()).filter_map(|start| join_at(start, &ends)).collect();
        while let Some(Reverse(Join { start, middle, end, .. })) = queue.pop() {
            if ends[start] != middle || ends[middle] != end {
                continue;
            }
            (ends[start], ends[middle], previous[end]) = (end, INSIDE, start);
            queue.extend(join_at(previous[start], &ends));
            queue.extend(join_at(start, &ends));
        }
        ends
    }

    fn rank(&self, vocabulary: &Vocabulary, joined: &str, left_length: usize) -> Option<u32> {
        match &self.ranking {
            Ranking::Listed(merges) => merges.rank(joined, left_length),
            Ranking::Scored(scores) => scores.get(vocabulary.id(joined)? as usize).map(|&score| descending(score)),
            Ranking::ById => vocabulary.id(joined),
        }
    }

    fn as_bytes(&self, vocabulary: &Vocabulary, symbol: &str) -> Option<Vec<u32>> {
        self.byte_fallback.then(|| symbol.bytes().map(|byte| vocabulary.id(&format!("<0x{byte:02X}>"))).collect())?
    }
}

/// An integer that falls as `score` rises. Adding zero makes the two zeros one.
fn descending(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { (u32::MAX >> 1) - bits }
}
