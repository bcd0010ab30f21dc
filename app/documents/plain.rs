//! Reads plain text, whole or as a range of lines.

use std::io::{BufRead, BufReader, Read};

use encoding_rs::{Encoding, UTF_8};
use sconce_session::{Range, format};

use super::{Document, FILE_LIMIT, Failure, check_range, formats, read_within};
use crate::files;

pub fn read(source: impl Read, limit: usize) -> Result<Document, Failure> {
    let text = decode(&read_within(source, limit)?)?;
    if text.is_empty() {
        return Err(Failure::Empty("it is empty".to_owned()));
    }
    Ok(Document { text, ..Document::default() })
}

/// Reads only as far as the range goes, so the file may be of any size. `limit` applies to the lines in the range.
pub fn read_lines(source: impl Read, range: Range, limit: usize) -> Result<Document, Failure> {
    let mut source = BufReader::new(source);
    // In UTF-16 a line does not end at the byte of a line feed.
    if Encoding::for_bom(source.fill_buf()?).is_some_and(|(encoding, _)| encoding != UTF_8) {
        return select_lines(decode(&read_within(source, FILE_LIMIT)?)?.as_bytes(), range, limit);
    }
    select_lines(source, range, limit)
}

pub fn select_lines(mut source: impl BufRead, range: Range, limit: usize) -> Result<Document, Failure> {
    let mut lines = 0;
    while lines + 1 < range.first && source.skip_until(b'\n')? > 0 {
        lines += 1;
    }
    let mut source = source.take(limit as u64 + 1);
    let mut bytes = Vec::new();
    while range.last.is_none_or(|last| lines < last) && source.read_until(b'\n', &mut bytes)? > 0 {
        lines += 1;
    }
    if bytes.len() > limit {
        return Err(Failure::TooLarge(format!("those lines are over the limit of {}", format::bytes(limit as u64))));
    }
    let warnings = check_range(range, lines, "line")?.into_iter().collect();
    Ok(Document { text: decode(&bytes)?, extracted_from: None, warnings })
}

pub fn decode(bytes: &[u8]) -> Result<String, Failure> {
    let advice = "convert it first, as with `iconv -f WINDOWS-1252 -t UTF-8`";
    let text = files::decode(bytes).map_err(|error| Failure::NotUtf8(format!("{error}; {advice}")))?;
    if text.contains('\0') {
        return Err(formats::unknown_binary());
    }
    Ok(text.replace("\r\n", "\n"))
}
