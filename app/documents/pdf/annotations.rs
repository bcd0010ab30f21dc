//! Finds the text that belongs to a page without being drawn on it: comments, and the values of some form fields.

use hayro_interpret::hayro_syntax::object::{self, Array, Dict, Name};
use hayro_interpret::hayro_syntax::page::Page;

use super::characters::text_string;

/// `drawn` is the text that was found on the page.
pub fn texts(page: &Page, drawn: &str) -> Vec<String> {
    let Some(annotations) = page.raw().get::<Array>("Annots") else { return Vec::new() };
    let drawn = squeeze(drawn);
    annotations.filter_iter::<Dict>().filter_map(|annotation| text(&annotation, &drawn)).collect()
}

fn squeeze(text: &str) -> String {
    text.split_whitespace().collect()
}

fn text(annotation: &Dict, drawn: &str) -> Option<String> {
    const HIDDEN: u32 = 2;
    if annotation.get::<u32>("F").is_some_and(|flags| flags & HIDDEN != 0) {
        return None;
    }
    let string = |key: &str| {
        let value = annotation.get::<object::String>(key).or_else(|| annotation.get::<Dict>("Parent")?.get(key))?;
        Some(text_string(value.as_bytes()).trim().to_owned()).filter(|text| !text.is_empty())
    };
    let is_missing = |text: &String| !annotation.contains_key("AP") || !drawn.contains(&squeeze(text));
    // A tick is often a drawing, or a sign that does not say what it ticks.
    let state = annotation.get::<Name>("AS").filter(|state| state.as_str() != "Off");
    match annotation.get::<Name>("Subtype")?.as_str() {
        "Link" | "Popup" => None,
        "Widget" => {
            let value = match state {
                Some(state) => format!("checked ({})", state.as_str()),
                None => string("V").filter(is_missing)?,
            };
            Some(format!("[field {}: {value}]", string("TU").or_else(|| string("T")).unwrap_or_default()))
        }
        "FreeText" => Some(format!("[comment: {}]", string("Contents").filter(is_missing)?)),
        _ => Some(format!("[comment: {}]", string("Contents")?)),
    }
}
