//! Follows which values of a JSON answer are open, so that one in which the model loops can be closed.

use llguidance::toktrie::TokTrie;

use crate::backend::sampling::TokenMask;

/// So many digits in a row have run away, in a number and in a string. They need not repeat exactly.
const NUMBER_DIGITS: usize = 100;
const STRING_DIGITS: usize = 1000;

#[derive(Default)]
pub struct Nesting {
    /// The offset at which each open object, list or string began, outermost first.
    open: Vec<usize>,
    length: usize,
    quoting: Quoting,
    /// How many digits have come in a row.
    digits: usize,
    closing: Option<Closing>,
    /// How many values have been closed. From the second on, every list and object ends as soon as it may.
    closed: usize,
    /// Whether every string does so too.
    closes_all: bool,
}

/// Where the text is, with regard to strings.
#[derive(Clone, Copy, Default, PartialEq)]
enum Quoting {
    #[default]
    Outside,
    Inside,
    AfterBackslash,
}

impl Quoting {
    fn after(self, byte: u8) -> Self {
        match (self, byte) {
            (Self::Outside, b'"') | (Self::AfterBackslash, _) => Self::Inside,
            (Self::Inside, b'"') => Self::Outside,
            (Self::Inside, b'\\') => Self::AfterBackslash,
            _ => self,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Closing {
    Number,
    /// The value at this index of the open ones, and all inside it.
    Value(usize),
}

impl Nesting {
    pub fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let after = self.quoting.after(byte);
            match (self.quoting, byte) {
                (Quoting::Inside, b'"') | (Quoting::Outside, b']' | b'}') => _ = self.open.pop(),
                (Quoting::Outside, b'"' | b'[' | b'{') => self.open.push(self.length),
                _ => {}
            }
            self.quoting = after;
            self.digits = if byte.is_ascii_digit() { self.digits + 1 } else { 0 };
            self.length += 1;
            self.closing = self.closing.filter(|&closing| match closing {
                Closing::Number => self.digits > 0,
                Closing::Value(index) => index < self.open.len(),
            });
        }
    }

    /// The length of the run of digits that the text ends in, if it has just become too long.
    pub fn runaway_digits(&self) -> Option<usize> {
        let (limit, is_closing) = match self.quoting {
            Quoting::Outside => (NUMBER_DIGITS, self.closing == Some(Closing::Number)),
            _ => (STRING_DIGITS, self.closing == Some(Closing::Value(self.open.len() - 1))),
        };
        (self.digits >= limit && !is_closing).then_some(self.digits)
    }

    /// Starts to close the innermost value that holds the last so many `bytes`. Returns false if none is open, or if
    /// closing that value has been tried already.
    pub fn close(&mut self, bytes: usize) -> bool {
        let holding = self.open.iter().rposition(|start| self.length - start >= bytes);
        let closing = match holding {
            _ if self.quoting == Quoting::Outside && self.digits >= NUMBER_DIGITS => Closing::Number,
            _ if self.open.is_empty() => return false,
            index => Closing::Value(index.unwrap_or(0)),
        };
        self.closed += 1;
        self.closing.replace(closing) != Some(closing)
    }

    /// From now on, ends every value as soon as it may end. Returns false if none is open, or if that is so already.
    pub fn close_all(&mut self) -> bool {
        !self.open.is_empty() && !std::mem::replace(&mut self.closes_all, true)
    }

    /// The tokens of `mask` that do not prolong the value that is being closed, if one is. What the schema requires is
    /// still written, and by the model. `fits` says whether the grammar allows some bytes next.
    pub fn narrow(&self, mask: &TokenMask, trie: &TokTrie, mut fits: impl FnMut(&[u8]) -> bool) -> Option<TokenMask> {
        let closes_containers = (self.closed > 1 || self.closes_all) && !self.open.is_empty();
        let closing = self.closing.or(closes_containers.then_some(Closing::Value(0)))?;
        let closes_string = self.quoting == Quoting::Inside
            && (self.closes_all || closing == Closing::Value(self.open.len() - 1))
            && fits(b"\"");
        let mut may_close_after = |bytes: &[u8]| [b"]", b"}"].iter().any(|close| fits(&[bytes, *close].concat()));
        // One token may end an item and begin the next, so each of its bytes is looked at.
        let mut prolongs = |bytes: &[u8]| {
            let mut quoting = self.quoting;
            bytes.iter().enumerate().any(|(index, byte)| {
                let before = quoting;
                quoting = quoting.after(*byte);
                before == Quoting::Outside && b",[{\"".contains(byte) && may_close_after(&bytes[..index])
            })
        };
        let is_kept = |token: &u32| match trie.token(*token) {
            [b'0'..=b'9', ..] if closing == Closing::Number => false,
            bytes if closes_string && !bytes.starts_with(b"\"") => false,
            _ if !closes_containers && (closes_string || closing == Closing::Number) => true,
            bytes => !prolongs(bytes),
        };
        Some((0..trie.vocab_size() as u32).filter(|&token| mask.allows(token)).filter(is_kept).collect())
    }
}
