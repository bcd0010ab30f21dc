//! Decides whether a hyphen at the end of a line belongs to its word, by how the document spells the word elsewhere.

use std::collections::HashSet;

/// Stands for a hyphen at the end of a line, until the whole document has been read.
pub const BREAK: char = '\u{AD}';

pub fn resolve(text: &str) -> String {
    if !text.contains(BREAK) {
        return text.to_owned();
    }
    let lower = text.to_lowercase();
    let words = lower.split(|c: char| !c.is_alphabetic() && c != '-' && c != BREAK);
    let words: HashSet<&str> = words.filter(|word| !word.contains(BREAK)).collect();
    let mut resolved = String::with_capacity(text.len());
    let mut before = "";
    for part in text.split(BREAK) {
        let head = before.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase();
        let tail = part.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        let is_word = |half: &str| half.len() > 2 && words.contains(half);
        let is_chain = before.trim_end_matches(char::is_alphabetic).ends_with('-') && is_word(tail);
        let is_compound =
            is_chain || words.contains(format!("{head}-{tail}").as_str()) || (is_word(&head) && is_word(tail));
        if !head.is_empty() && is_compound && !words.contains(format!("{head}{tail}").as_str()) {
            resolved.push('-');
        }
        resolved += part;
        before = part;
    }
    resolved
}
