//! Turns token ids into text, one token at a time.

use std::fmt::Write;

use super::pre_tokenizer::SPACE;
use super::{Tokenizer, alphabet};

/// How ordinary tokens spell their bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// Tokens are spelled in GPT-2's byte-level alphabet.
    ByteLevel,
    /// Tokens are spelled as SentencePiece does: as text, with `▁` for a space and `<0xNN>` for a lone byte.
    Pieces {
        /// Whether encoding puts a space in front of a text, which decoding takes away again.
        prefixed: bool,
    },
}

impl Tokenizer {
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let spelling = self.vocabulary.spelling(id);
        match self.spelling {
            Spelling::ByteLevel if self.added.get(id).is_some() => spelling.into(),
            Spelling::ByteLevel => alphabet::read(spelling).unwrap_or_else(|| spelling.into()),
            Spelling::Pieces { .. } if self.is_control(id) => spelling.into(),
            Spelling::Pieces { .. } => {
                lone_byte(spelling).map_or_else(|| spelling.replace(SPACE, " ").into(), Vec::from)
            }
        }
    }

    /// One token as people can read it. A byte that is only part of a character is spelled as `<0xF0>`.
    pub fn label(&self, id: u32) -> String {
        let mut label = String::new();
        for chunk in self.bytes(id).utf8_chunks() {
            label.push_str(chunk.valid());
            for byte in chunk.invalid() {
                let _ = write!(label, "<0x{byte:02X}>");
            }
        }
        label
    }
}

fn lone_byte(spelling: &str) -> Option<[u8; 1]> {
    let digits = spelling.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok().map(|byte| [byte])
}

/// Decodes a stream of ids into pieces that join to the decoding of them all.
pub struct Detokenizer<'a> {
    tokenizer: &'a Tokenizer,
    /// Holds the start of a character whose other bytes are yet to come.
    utf8: encoding_rs::Decoder,
    strip_space: bool,
}

impl<'a> Detokenizer<'a> {
    /// `starts_text` is false for ids that go on with an earlier text, whose first space is a real one.
    pub fn new(tokenizer: &'a Tokenizer, starts_text: bool) -> Self {
        let strip_space = starts_text && tokenizer.spelling == Spelling::Pieces { prefixed: true };
        Self { tokenizer, utf8: encoding_rs::UTF_8.new_decoder_without_bom_handling(), strip_space }
    }

    pub fn push(&mut self, id: u32) -> String {
        let bytes = self.tokenizer.bytes(id);
        let strip = !bytes.is_empty() && std::mem::take(&mut self.strip_space) && bytes[0] == b' ';
        self.decode(&bytes[usize::from(strip)..], false)
    }

    /// Ends the text. An unfinished character becomes U+FFFD. Nothing may be pushed afterwards.
    pub fn flush(&mut self) -> String {
        self.decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        let longest = self.utf8.max_utf8_buffer_length(bytes.len()).expect("a token is far shorter than memory");
        let mut text = String::with_capacity(longest);
        // With room for the longest output, the decoder reads all of the input.
        let _ = self.utf8.decode_to_string(bytes, &mut text, is_last);
        text
    }
}
