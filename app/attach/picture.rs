//! Checks a picture when it is attached, so that a file which no model could read is refused by its name at once.

use std::io::Read;

use sconce_engine::picture::{self, Header, MAX_BYTES, MAX_PICTURES};
use sconce_protocol::{Code, Diagnostic, Picture};
use sconce_session::{AttachedPicture, Attachment, PICTURES_PER_MESSAGE, format};

use super::read::unreadable;
use crate::documents::Refusal;

// The chat screen cannot import the engine, so the session repeats its limit.
const _: () = assert!(PICTURES_PER_MESSAGE == MAX_PICTURES);

/// Attaches a picture that comes from no file, such as the clipboard's.
pub fn picture_from(name: String, bytes: Vec<u8>) -> Result<Attachment, String> {
    match check_picture(bytes).map(attached) {
        Ok(picture) => Ok(Attachment { name, picture: Some(picture), is_fresh: true, ..Attachment::default() }),
        Err(cause) => Err(super::refused(&name, &clause(&cause))),
    }
}

/// Decodes the whole picture once, since its header would not show that it is cut short.
pub fn check_picture(bytes: Vec<u8>) -> Result<(Picture, Header), Diagnostic> {
    let header = picture::probe(&bytes)?;
    picture::decode(&bytes)?;
    Ok((Picture::new(bytes), header))
}

pub fn attached((file, header): (Picture, Header)) -> AttachedPicture {
    AttachedPicture::new(file, header.format.to_string(), header.width, header.height)
}

pub(super) fn read(source: impl Read) -> Result<AttachedPicture, Refusal> {
    let mut bytes = Vec::new();
    if source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)? > MAX_BYTES {
        let reason = format!("it is over the limit of {} for a picture", format::bytes(MAX_BYTES as u64));
        return Err(Refusal::Refused { kind: "too large", reason });
    }
    check_picture(bytes).map(attached).map_err(|cause| {
        let kind = match cause.code {
            Code::PictureTooLarge => "too large",
            Code::PictureUnsupported => "unsupported picture",
            _ => "damaged",
        };
        Refusal::Refused { kind, reason: clause(&cause) }
    })
}

/// A diagnostic's message and hint, worded to follow a colon.
fn clause(cause: &Diagnostic) -> String {
    let sentences = format!("{} {}", cause.message, cause.hint);
    let (first, rest) = sentences.split_at(sentences.ceil_char_boundary(1));
    first.to_lowercase() + rest.trim_end_matches('.')
}
