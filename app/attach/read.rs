//! Reads one file.

use std::io::{self, Read};
use std::path::Path;

use sconce_engine::Control;
use sconce_session::{AttachedPicture, Attachment, MESSAGE_LIMIT, Range, format};

use super::walk::{CREDENTIALS, UNREADABLE};
use super::{picture, secrets};
use crate::documents::{self, Document, Refusal};
use crate::files;

/// With a range, a web page is read as its source.
pub const ALL_LINES: Range = Range { first: 1, last: None };

/// What a file or a pipe has given. A picture comes with a document that is empty.
#[derive(Default)]
pub struct Reading {
    pub document: Document,
    pub picture: Option<AttachedPicture>,
}

/// Reads an attached file again, in the way that it was first read. The error is a clause, such as `it is empty`.
pub fn reread(old: &Attachment, control: &Control) -> Result<Attachment, String> {
    let path = Path::new(old.path.as_deref().ok_or("it has no path")?);
    if path.as_os_str().is_empty() {
        return Err("it came from a pipe".to_owned());
    }
    let was_source = old.document.is_none() && is_html(path);
    let range = old.range.or(was_source.then_some(ALL_LINES));
    let read = if old.group.is_some() { read_unless_secret } else { read };
    let Reading { document, mut picture } = read(path, range, control).map_err(|refusal| match refusal {
        Refusal::Cancelled => "reading was cancelled".to_owned(),
        Refusal::Refused { reason, .. } => reason,
    })?;
    let Document { text, extracted_from, .. } = document;
    if let Some((new, old)) =
        picture.as_mut().zip(old.picture.as_ref()).filter(|(new, old)| new.digest() == old.digest())
    {
        new.seen = old.seen;
    }
    if text.len() > MESSAGE_LIMIT {
        return Err(format!("its text is over the limit of {}", format::bytes(MESSAGE_LIMIT as u64)));
    }
    let tokens = old.tokens.filter(|_| text == old.text);
    Ok(Attachment { text, picture, tokens, document: extracted_from, is_fresh: true, ..old.clone() })
}

pub fn read(path: &Path, range: Option<Range>, control: &Control) -> Result<Reading, Refusal> {
    read_source(files::open_regular(path).map_err(unreadable)?, Some(path), range, control)
}

/// Reads a picture or a text, whichever the first bytes show it to be. Piped input has no `name`.
pub fn read_source(
    mut source: impl Read,
    name: Option<&Path>,
    range: Option<Range>,
    control: &Control,
) -> Result<Reading, Refusal> {
    let mut start = Vec::with_capacity(documents::SNIFF_BYTES);
    source.by_ref().take(documents::SNIFF_BYTES as u64).read_to_end(&mut start).map_err(unreadable)?;
    let source = start.as_slice().chain(source);
    match (documents::sniff(&start, name), range) {
        _ if control.is_cancelled() => Err(Refusal::Cancelled),
        (documents::Kind::Picture, Some(_)) => {
            Err(Refusal::Refused { kind: "out of range", reason: "it is a picture, which has no lines".to_owned() })
        }
        (documents::Kind::Picture, None) => Ok(Reading { picture: Some(picture::read(source)?), ..Reading::default() }),
        _ => Ok(Reading { document: documents::read(source, name, range, control)?, picture: None }),
    }
}

pub fn unreadable(error: io::Error) -> Refusal {
    Refusal::Refused { kind: UNREADABLE, reason: error.to_string() }
}

/// Reads a file that the user did not name.
pub fn read_unless_secret(path: &Path, range: Option<Range>, control: &Control) -> Result<Reading, Refusal> {
    let reading = read(path, range, control)?;
    refuse_secret(&reading.document.text)?;
    Ok(reading)
}

pub fn refuse_secret(text: &str) -> Result<(), Refusal> {
    if secrets::holds_secret(text) {
        return Err(Refusal::Refused { kind: CREDENTIALS, reason: "it holds a private key or a token".to_owned() });
    }
    Ok(())
}

pub fn sniff(path: &Path) -> io::Result<documents::Kind> {
    let mut start = Vec::with_capacity(documents::SNIFF_BYTES);
    files::open_regular(path)?.take(documents::SNIFF_BYTES as u64).read_to_end(&mut start)?;
    Ok(documents::sniff(&start, Some(path)))
}

pub fn is_html(path: &Path) -> bool {
    has_extension(path, &["html", "htm", "xhtml"])
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}
