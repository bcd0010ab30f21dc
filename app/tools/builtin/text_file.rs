//! A text file as it is stored, so that a change keeps its encoding and its line ends.

use std::ops::Range;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

pub struct TextFile {
    /// The text with its own line ends.
    text: String,
    /// The encoding that the file's byte order mark names, if it has one.
    mark: Option<&'static Encoding>,
}

/// Text as a model sees it, in which every line ends in LF.
pub fn with_lf(text: &str) -> String {
    text.replace("\r\n", "\n")
}

impl TextFile {
    /// The error is a clause.
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let text = crate::files::decode(bytes).map_err(|error| error.to_string())?;
        if text.contains('\0') {
            return Err("it is binary, not text".to_owned());
        }
        Ok(Self { text, mark: Encoding::for_bom(bytes).map(|(encoding, _)| encoding) })
    }

    pub fn plain(&self) -> String {
        with_lf(&self.text)
    }

    /// The file's bytes after a range of [`Self::plain`] is replaced. All other bytes stay as they are.
    pub fn replaced(&self, range: Range<usize>, new: &str) -> Vec<u8> {
        let (start, end) = (self.stored_offset(range.start), self.stored_offset(range.end));
        // New lines end as the passage's own do, or else as those of the file.
        let sample = Some(&self.text[start..end]).filter(|passage| passage.contains('\n')).unwrap_or(&self.text);
        let new = match sample.matches('\n').count() {
            0 => new.to_owned(),
            ends if sample.matches("\r\n").count() * 2 > ends => with_lf(new).replace('\n', "\r\n"),
            _ => with_lf(new),
        };
        let mark = if self.mark.is_some() { "\u{feff}" } else { "" };
        let text = [mark, &self.text[..start], &new, &self.text[end..]].concat();
        match self.mark.unwrap_or(UTF_8) {
            encoding if encoding == UTF_16LE => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            encoding if encoding == UTF_16BE => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => text.into_bytes(),
        }
    }

    fn stored_offset(&self, plain_offset: usize) -> usize {
        let returns = self.text.match_indices("\r\n").enumerate();
        plain_offset + returns.take_while(|(earlier, (at, _))| at - earlier < plain_offset).count()
    }
}
