//! Turns a file or a pipe into text for a model: plain text as it is, and the text of a PDF, a Word document or a web
//! page. Anything else is refused as what it is.

mod child;
mod docx;
mod formats;
mod html;
mod notation;
mod pdf;
mod plain;
mod table;

use std::io::{self, Read};
use std::path::Path;

use sconce_engine::Control;
use sconce_session::{MESSAGE_LIMIT, Range, format};
use serde::{Deserialize, Serialize};

pub use self::child::isolate;
pub use self::formats::PICTURE_EXTENSIONS;
use self::formats::{Content, Format};

/// The most bytes of a PDF, a Word document or a web page.
pub const FILE_LIMIT: usize = 200_000_000;
/// How many of a file's first bytes [`sniff`] needs.
pub const SNIFF_BYTES: usize = 8192;
/// The most bytes of text that come from a pipe or out of a document.
const TEXT_LIMIT: usize = 32_000_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Document {
    pub text: String,
    /// Such as `PDF, 12 pages`, `Word` or `HTML`. It is unset for plain text.
    pub extracted_from: Option<String>,
    /// Whole sentences on what the text lacks. They do not name the file.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    Cancelled,
    Refused {
        /// A word or two that many files may share, such as `binary` or `scanned`.
        kind: &'static str,
        /// A clause such as `it is a PNG image, not text`.
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    Document,
    /// A picture of any format. It has no text, so [`read`] refuses it.
    Picture,
    Binary,
}

/// Why there is no text. Unlike a [`Refusal`], it can be sent from the child process.
#[derive(Debug, Serialize, Deserialize)]
enum Failure {
    Cancelled,
    Binary(String),
    Damaged(String),
    Empty(String),
    Encrypted(String),
    NeedsScripts(String),
    NotUtf8(String),
    OutOfRange(String),
    Scanned(String),
    TooLarge(String),
    Unreadable(String),
}

impl Failure {
    fn over_limit(limit: usize) -> Self {
        Self::TooLarge(format!("it is over the limit of {}", format::bytes(limit as u64)))
    }

    fn too_much_text() -> Self {
        Self::TooLarge(format!("its text is over the limit of {}", format::bytes(TEXT_LIMIT as u64)))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        let (kind, reason) = match failure {
            Failure::Cancelled => return Self::Cancelled,
            Failure::Binary(reason) => ("binary", reason),
            Failure::Damaged(reason) => ("damaged", reason),
            Failure::Empty(reason) => ("empty", reason),
            Failure::Encrypted(reason) => ("encrypted", reason),
            Failure::NeedsScripts(reason) => ("needs scripts", reason),
            Failure::NotUtf8(reason) => ("not UTF-8", reason),
            Failure::OutOfRange(reason) => ("out of range", reason),
            Failure::Scanned(reason) => ("scanned", reason),
            Failure::TooLarge(reason) => ("too large", reason),
            Failure::Unreadable(reason) => ("unreadable", reason),
        };
        Self::Refused { kind, reason }
    }
}

/// Tells what a file is from its first [`SNIFF_BYTES`] bytes.
pub fn sniff(start: &[u8], name: Option<&Path>) -> Kind {
    match formats::identify(start, name) {
        Content::Text => Kind::Text,
        Content::Document(_) => Kind::Document,
        Content::Binary(_) if sconce_engine::picture::sniff(start) => Kind::Picture,
        Content::CompoundFile | Content::Binary(_) => Kind::Binary,
    }
}

/// Whether piped input is a whole web page.
pub fn is_page(bytes: &[u8]) -> bool {
    matches!(formats::identify(&bytes[..bytes.len().min(SNIFF_BYTES)], None), Content::Document(Format::Html))
}

/// Reads the text of a file, or of a pipe if there is no `name`. `range` counts pages in a PDF, and lines otherwise.
pub fn read(
    source: impl Read,
    name: Option<&Path>,
    range: Option<Range>,
    control: &Control,
) -> Result<Document, Refusal> {
    let result = read_any(Cancellable { source, control }, name, range, control);
    if control.is_cancelled() { Err(Refusal::Cancelled) } else { Ok(result?) }
}

fn read_any(
    mut source: impl Read,
    name: Option<&Path>,
    range: Option<Range>,
    control: &Control,
) -> Result<Document, Failure> {
    let mut start = Vec::with_capacity(SNIFF_BYTES);
    source.by_ref().take(SNIFF_BYTES as u64).read_to_end(&mut start)?;
    if start.is_empty() {
        return plain::read(source, 0);
    }
    let source = start.as_slice().chain(source);
    let limit = if name.is_some() { MESSAGE_LIMIT } else { TEXT_LIMIT };
    match (formats::identify(&start, name), range) {
        (Content::Binary(failure), _) => Err(failure),
        (Content::CompoundFile, _) => Err(formats::name_compound_file(&read_within(source, FILE_LIMIT)?)),
        (Content::Text | Content::Document(Format::Html), Some(range)) => plain::read_lines(source, range, limit),
        (Content::Text, None) => plain::read(source, limit),
        (Content::Document(format), _) => child::extract(format, read_within(source, FILE_LIMIT)?, range, control),
    }
}

/// Parses a document in this process.
fn extract(format: Format, bytes: Vec<u8>, range: Option<Range>) -> Result<Document, Failure> {
    let document = match format {
        Format::Pdf => pdf::extract(bytes, range)?,
        Format::Word => docx::extract(&bytes, range)?,
        Format::Html => html::extract(&bytes)?,
    };
    if document.text.len() > TEXT_LIMIT { Err(Failure::too_much_text()) } else { Ok(document) }
}

fn read_within(source: impl Read, limit: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    if source.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(Failure::over_limit(limit));
    }
    Ok(bytes)
}

/// Checks a range against the `length` of a file in lines or pages. A range that only ends too late gets a warning.
fn check_range(range: Range, length: usize, unit: &str) -> Result<Option<String>, Failure> {
    let length_in_words = format::plural(length, unit);
    if range.first > length {
        return Err(Failure::OutOfRange(format!("it has only {length_in_words}")));
    }
    let ends_late = range.last.is_some_and(|last| last > length);
    Ok(ends_late.then(|| format!("It has only {length_in_words}, so the range ends there.")))
}

/// A warning for a document that is mainly pictures, where the user would not expect so little text.
fn pictures_warning(pictures: usize, text: &str) -> Option<String> {
    const BYTES_PER_PICTURE: usize = 300;
    let pictures_in_words = format::plural(pictures, "picture");
    (text.len() < pictures * BYTES_PER_PICTURE)
        .then(|| format!("It has {pictures_in_words} and little text. What a picture shows is left out."))
}

/// A reader that fails once its job is cancelled.
struct Cancellable<'a, R> {
    source: R,
    control: &'a Control,
}

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.control.is_cancelled() { Err(io::Error::other("cancelled")) } else { self.source.read(buffer) }
    }
}
