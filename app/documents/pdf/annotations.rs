//! Finds the text that belongs to a page without being drawn on it: comments, and the values of some form fields.

use hayro_interpret::hayro_syntax::object::{self, Array, Dict, Name};
use hayro_interpret::hayro_syntax::page::Page;

use super::characters::text_string;

pub fn texts(page: &Page) -> Vec<String> {
    let Some(annotations) = page.raw().get::<Array>("Annots") else { return Vec::new() };
    annotations.filter_iter::<Dict>().filter_map(|annotation| text(&annotation)).collect()
}

fn text(annotation: &Dict) -> Option<String> {
    const HIDDEN: u32 = 2;
    if annotation.get::<u32>("F").is_some_and(|flags| flags & HIDDEN != 0) {
        return None;
    }
    let string = |key: &str| {
        let value = annotation.get::<object::String>(key).or_else(|| annotation.get::<Dict>("Parent")?.get(key))?;
        Some(text_string(value.as_bytes()).trim().to_owned()).filter(|text| !text.is_empty())
    };
    let is_drawn = annotation.contains_key("AP");
    match annotation.get::<Name>("Subtype")?.as_str() {
        "Link" | "Popup" => None,
        "Widget" | "FreeText" if is_drawn => None,
        "Widget" => Some(format!("[field {}: {}]", string("T").unwrap_or_default(), string("V")?)),
        _ => Some(format!("[comment: {}]", string("Contents")?)),
    }
}
