//! Finds the damage that the PDF library passes over in silence, as a viewer would.

use std::io;

use flate2::bufread::ZlibDecoder;
use hayro_interpret::hayro_syntax::Filter;
use hayro_interpret::hayro_syntax::object::{Array, Dict, Object, Stream};
use hayro_interpret::hayro_syntax::page::Page;

use crate::documents::formats::contains;

pub fn is_cut_short(bytes: &[u8]) -> bool {
    const TAIL_BYTES: usize = 2048;
    let end = bytes.iter().rposition(|&byte| byte != 0 && !byte.is_ascii_whitespace()).map_or(0, |last| last + 1);
    !contains(&bytes[end.saturating_sub(TAIL_BYTES)..end], b"%%EOF")
}

/// A warning about the file as a whole, in which `found` pages were found.
pub fn warning(catalog: &Dict, found: usize, is_cut_short: bool) -> Option<String> {
    match catalog.get::<Dict>("Pages").and_then(|tree| tree.get::<usize>("Count")) {
        Some(stated) if stated > found => {
            Some(format!("It is damaged: only {found} of its {stated} pages were found, so page numbers may be off."))
        }
        _ if is_cut_short => Some("It is damaged: its end is missing, and text may be missing with it.".to_owned()),
        Some(_) => None,
        None => Some("It is damaged: its list of pages is lost, so pages may be missing or out of order.".to_owned()),
    }
}

pub fn has_broken_content(page: &Page) -> bool {
    match page.raw().get::<Object>("Contents") {
        Some(Object::Stream(stream)) => is_broken(&stream),
        Some(Object::Array(parts)) => has_broken_part(&parts),
        _ => page.raw().get_ref("Contents").is_some(),
    }
}

fn has_broken_part(parts: &Array) -> bool {
    parts.filter_iter::<Stream>().filter(|part| !is_broken(part)).count() < parts.raw_iter().count()
}

/// The library keeps what it could inflate of a broken stream, and does not verify the checksum.
fn is_broken(stream: &Stream) -> bool {
    if stream.filters().as_slice() != [Filter::FlateDecode] {
        return stream.decoded_data().is_err();
    }
    let data = stream.raw_data();
    !data.trim_ascii().is_empty() && io::copy(&mut ZlibDecoder::new(&data[..]), &mut io::sink()).is_err()
}
