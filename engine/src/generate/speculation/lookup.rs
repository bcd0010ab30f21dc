//! The n-gram drafter: it finds where the end of a text occurred before, and drafts what followed there.

use foldhash::fast::RandomState;
use hashbrown::HashMap;

use super::drafter::{Draft, Drafter, Guess};
use crate::job::{Abort, Job};
use crate::model::Sequence;

/// The longest match that is looked for. A longer one would predict no better.
const LONGEST: usize = 32;
/// How many of the latest occurrences of the last two tokens are compared.
const CANDIDATES: usize = 64;
/// For matches of at least each length, how often the next token is assumed to be right.
const CONFIDENCE: [(usize, f64); 7] = [(2, 0.3), (3, 0.45), (4, 0.55), (6, 0.65), (9, 0.8), (16, 0.9), (LONGEST, 0.95)];

/// An earlier occurrence of the text's end: the `length` tokens before `place` equal the last `length` of the text.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Match {
    place: usize,
    length: usize,
}

#[derive(Default)]
pub struct Lookup {
    tokens: Vec<u32>,
    /// For each pair of tokens, the place after its latest occurrence.
    latest: HashMap<[u32; 2], usize, RandomState>,
    /// For each token, the place after the previous occurrence of the pair that it ends.
    previous: Vec<Option<usize>>,
    /// The longest match. Among equals it is the one that was being followed, or else the latest.
    best: Option<Match>,
}

impl Lookup {
    pub fn new(tokens: &[u32]) -> Self {
        let mut lookup = Self::default();
        tokens.iter().for_each(|&token| lookup.index(token));
        lookup.best = lookup.search(None);
        lookup
    }

    pub fn push(&mut self, token: u32) {
        let followed = self.best.map(|best| best.place + 1);
        self.index(token);
        self.best = self.search(followed);
    }

    /// Drafts the `count` tokens that followed the best match. Where they run into the end of the text, the text is
    /// repeating itself, so the draft cycles.
    fn draft(&self, count: usize) -> impl Iterator<Item = u32> {
        self.best.into_iter().flat_map(|best| self.tokens[best.place..].iter().copied().cycle()).take(count)
    }

    fn index(&mut self, token: u32) {
        self.tokens.push(token);
        self.previous.push(self.tokens.last_chunk().and_then(|&pair| self.latest.insert(pair, self.tokens.len())));
    }

    fn search(&self, followed: Option<usize>) -> Option<Match> {
        let earlier = std::iter::successors(*self.previous.last()?, |&place| self.previous[place - 1]);
        let matches = followed.into_iter().chain(earlier.take(CANDIDATES)).map(|place| {
            let pairs = self.tokens[..place].iter().rev().zip(self.tokens.iter().rev());
            Match { place, length: pairs.take(LONGEST).take_while(|(a, b)| a == b).count() }
        });
        matches.filter(|found| found.length >= 2).min_by_key(|found| LONGEST - found.length)
    }
}

impl Drafter for Lookup {
    fn name(&self) -> String {
        "prompt lookup".into()
    }

    fn cost(&self) -> f64 {
        0.0
    }

    fn guess(&mut self, _: &mut Sequence, draft: &Draft<'_>, _: &Job<'_>) -> Result<Option<Guess>, Abort> {
        let guessed = draft.guesses.len();
        let Some((best, token)) = self.best.zip(self.draft(guessed + 1).last()) else { return Ok(None) };
        // If the earlier guesses are right, the match is longer by as many tokens.
        let class = CONFIDENCE.partition_point(|&(shortest, _)| shortest <= best.length + guessed) - 1;
        Ok(Some(Guess { token, confidence: CONFIDENCE[class].1 }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str, count: usize) -> String {
        let lookup = Lookup::new(&text.chars().map(u32::from).collect::<Vec<_>>());
        lookup.draft(count).filter_map(char::from_u32).collect()
    }

    #[test]
    fn the_longest_match_drafts_and_then_the_latest() {
        assert_eq!(draft("abc12 xbc34 abc", 2), "12");
        assert_eq!(draft("abc12 xbc34 ybc", 2), "34");
        assert_eq!(draft("xyzxy", 7), "zxyzxyz");
        assert_eq!(["", "a", "ab", "abcb"].map(|text| draft(text, 3)), [""; 4]);
    }

    #[test]
    fn a_match_is_as_long_as_a_search_of_every_place_finds() {
        let (mut random, mut lookup, mut text) = (fastrand::Rng::with_seed(1), Lookup::default(), Vec::new());
        for _ in 0..300 {
            let token = random.u32(..3);
            lookup.push(token);
            text.push(token);
            let occurred = |&length: &usize| text[..text.len() - 1].windows(length).any(|run| text.ends_with(run));
            assert_eq!(lookup.best.map(|best| best.length), (2..=LONGEST).rfind(occurred));
        }
    }

    #[test]
    fn a_copy_keeps_its_place_among_runs_that_look_alike() {
        let original: Vec<u32> = (1..5).flat_map(|mark| [mark].into_iter().chain([0; 3 * LONGEST])).collect();
        let mut lookup = Lookup::new(&[&original[..], &original[..2]].concat());
        for &token in &original[2..] {
            assert_eq!(lookup.draft(1).next(), Some(token));
            lookup.push(token);
        }
    }
}
