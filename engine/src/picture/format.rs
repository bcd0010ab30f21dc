//! Tells the kinds of picture files apart by their first bytes.

use std::fmt;

/// A format of picture files that sconce reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Png,
    Jpeg,
    WebP,
    Gif,
}

impl Format {
    /// The media type, such as `image/png`.
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Jpeg => "image/jpeg",
            Self::WebP => "image/webp",
            Self::Gif => "image/gif",
        }
    }

    /// The usual extension of a file's name, without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpeg => "jpg",
            Self::WebP => "webp",
            Self::Gif => "gif",
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Png => "PNG",
            Self::Jpeg => "JPEG",
            Self::WebP => "WebP",
            Self::Gif => "GIF",
        })
    }
}

/// Whether a file that starts with `bytes` is some kind of picture, readable or not. Its first 64 bytes are enough.
pub fn sniff(bytes: &[u8]) -> bool {
    kind(bytes).is_some()
}

pub enum Kind {
    Readable(Format),
    /// A format that is refused by this name.
    Unreadable(&'static str),
}

pub fn kind(bytes: &[u8]) -> Option<Kind> {
    Some(match bytes {
        [0x89, b'P', b'N', b'G', ..] => Kind::Readable(Format::Png),
        [0xff, 0xd8, 0xff, ..] => Kind::Readable(Format::Jpeg),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Kind::Readable(Format::WebP),
        // A text may start with these letters too, but it does not go on with binary fields.
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', rest @ ..] if !is_text(rest) => Kind::Readable(Format::Gif),
        [0, 0, _, size, b'f', b't', b'y', b'p', brands @ ..] => {
            Kind::Unreadable(heif_name(&brands[..usize::from(*size).saturating_sub(8).min(brands.len())])?)
        }
        [b'I', b'I', 42, 0, ..] | [b'M', b'M', 0, 42, ..] => Kind::Unreadable("TIFF"),
        [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..] => Kind::Unreadable("BMP"),
        [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', b' ', ..] => Kind::Unreadable("JPEG XL"),
        _ => return None,
    })
}

fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().take(58).all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
        && std::str::from_utf8(&bytes[..bytes.len().min(58)]).err().is_none_or(|error| error.error_len().is_none())
}

/// Names an ISO media file by the brands in its `ftyp` box, unless it is no picture, as a video is not.
fn heif_name(brands: &[u8]) -> Option<&'static str> {
    let has = |names: &[&[u8; 4]]| brands.as_chunks::<4>().0.iter().any(|brand| names.contains(&brand));
    if has(&[b"avif", b"avis"]) {
        Some("AVIF")
    } else if has(&[b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"]) {
        Some("HEIC")
    } else {
        None
    }
}
