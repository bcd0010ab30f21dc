//! The set of tokens that a grammar allows next.

/// One bit for each token, lowest first. A token past the last word is not allowed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenMask {
    words: Vec<u32>,
}

impl TokenMask {
    pub fn from_words(words: Vec<u32>) -> Self {
        Self { words }
    }

    /// The mask that allows every token of a vocabulary of this size.
    pub fn all(vocabulary: usize) -> Self {
        let mut mask = Self { words: vec![u32::MAX; vocabulary.div_ceil(32)] };
        mask.truncate(vocabulary);
        mask
    }

    pub fn allows(&self, token: u32) -> bool {
        self.word(token as usize / 32) >> (token % 32) & 1 == 1
    }

    pub fn set(&mut self, token: u32, allowed: bool) {
        let (index, bit) = (token as usize / 32, 1 << (token % 32));
        self.words.resize(self.words.len().max(index + 1), 0);
        self.words[index] = if allowed { self.words[index] | bit } else { self.words[index] & !bit };
    }

    /// Forbids the tokens from `vocabulary` on.
    pub fn truncate(&mut self, vocabulary: usize) {
        self.words.truncate(vocabulary.div_ceil(32));
        if let Some(last) = self.words.get_mut(vocabulary / 32) {
            *last &= (1 << (vocabulary % 32)) - 1;
        }
    }

    /// How many tokens are allowed.
    pub fn count(&self) -> usize {
        self.words.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The bits of the 32 tokens from `32 * index` on.
    pub fn word(&self, index: usize) -> u32 {
        self.words.get(index).copied().unwrap_or(0)
    }

    /// Gives each token that is not allowed the lowest logit, as a suppressed token has.
    pub(super) fn apply(&self, logits: &mut [f32]) {
        for (index, run) in logits.chunks_mut(32).enumerate() {
            match self.word(index) {
                u32::MAX => {}
                0 => run.fill(f32::MIN),
                word => {
                    for (bit, logit) in run.iter_mut().enumerate() {
                        *logit = if word >> bit & 1 == 1 { *logit } else { f32::MIN };
                    }
                }
            }
        }
    }
}

impl FromIterator<u32> for TokenMask {
    fn from_iter<T: IntoIterator<Item = u32>>(tokens: T) -> Self {
        let mut mask = Self::default();
        tokens.into_iter().for_each(|token| mask.set(token, true));
        mask
    }
}
