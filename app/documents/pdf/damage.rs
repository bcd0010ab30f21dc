//! Finds the damage that the PDF library passes over in silence, as a viewer would.

use std::collections::HashMap;
use std::io;

use flate2::bufread::ZlibDecoder;
use hayro_interpret::hayro_syntax::Filter;
use hayro_interpret::hayro_syntax::object::{Array, Dict, Name, Object, ObjectIdentifier, Stream};
use hayro_interpret::hayro_syntax::page::{Page, Resources};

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

/// Checks the streams that a page's text comes from. Pages share fonts and forms, so each of those is checked once.
#[derive(Default)]
pub struct Checker(HashMap<ObjectIdentifier, bool>);

impl Checker {
    pub fn is_damaged(&mut self, page: &Page) -> bool {
        has_broken_content(page) || self.has_broken_resource(page.resources())
    }

    fn has_broken_resource(&mut self, resources: &Resources) -> bool {
        [&resources.fonts, &resources.x_objects]
            .into_iter()
            .any(|list| list.keys().any(|name| self.is_broken_entry(list, &name)))
    }

    fn is_broken_entry(&mut self, list: &Dict, name: &Name) -> bool {
        let id = list.get_ref(name).map(ObjectIdentifier::from);
        if let Some(id) = id {
            if let Some(&known) = self.0.get(&id) {
                return known;
            }
            // A form may list itself.
            self.0.insert(id, false);
        }
        let verdict = match list.get::<Object>(name) {
            Some(Object::Dict(font)) => has_broken_font_stream(&font),
            Some(Object::Stream(form))
                if form.dict().get::<Name>("Subtype").is_some_and(|it| it.as_str() == "Form") =>
            {
                is_broken(&form)
                    || self.has_broken_resource(&Resources::new(form.dict().get("Resources").unwrap_or_default()))
            }
            _ => false,
        };
        self.0.extend(id.map(|id| (id, verdict)));
        verdict
    }
}

/// The library puts a standard font in place of a broken one, and that has other characters at some codes.
fn has_broken_font_stream(font: &Dict) -> bool {
    let descriptor: Dict = font.get("FontDescriptor").unwrap_or_default();
    let program = ["FontFile", "FontFile2", "FontFile3"].into_iter().find_map(|key| descriptor.get::<Stream>(key));
    [font.get::<Stream>("ToUnicode"), program].iter().flatten().any(is_broken)
}

fn has_broken_content(page: &Page) -> bool {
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
