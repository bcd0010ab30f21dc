//! Guesses whether emphasis or a link that the parser found was meant as one. In doubt, it is shown as written.

use std::ops::Range;

use pulldown_cmark::LinkType;

use super::mask::joins_words;

const DELIMITERS: [char; 3] = ['*', '_', '~'];
/// The most characters of a construct that are looked at, so that nested ones do not take quadratic time.
const LOOKED_AT: usize = 80;

/// Whether `whole`, which has a delimiter of `length` bytes at each end, is emphasis. Products, powers, globs and
/// Python's names have such delimiters too.
pub fn is_emphasis(text: &str, whole: &Range<usize>, length: usize) -> bool {
    let is_text = |c: &char| !DELIMITERS.contains(c);
    let before = text[..whole.start].chars().rev().take(LOOKED_AT).find(is_text).unwrap_or(' ');
    let mut following = text[whole.end..].chars().take(LOOKED_AT).skip_while(|c| !is_text(c));
    let [after, then] = [(); 2].map(|()| following.next().unwrap_or(' '));
    let mut inside = text[whole.start + length..whole.end - length].chars().take(LOOKED_AT);

    let opens = before.is_whitespace() || "([{\"'|".contains(before) || !before.is_ascii() && !before.is_alphanumeric();
    let is_file_name = after == '.' && then.is_ascii_lowercase();
    let has_words = inside.clone().any(|c| !c.is_ascii_punctuation());
    has_words
        && match &text[whole.start..whole.start + length] {
            "~" => false,
            "*" | "_" => opens && !is_file_name && !after.is_alphanumeric() && (!"([/".contains(after) || then == '^'),
            "__" => opens && inside.any(|c| !c.is_alphanumeric() && c != '_'),
            _ if joins_words(before) => true,
            _ => {
                (opens || "-:>,/".contains(before))
                    && inside.next() != Some('/')
                    && !(is_file_name || is_power(text, whole))
            }
        }
}

/// Whether `whole` ends in the operator of a power, as in `(a)**2 + b**2`.
fn is_power(text: &str, whole: &Range<usize>) -> bool {
    text[whole.end..].starts_with(|c: char| c.is_ascii_digit())
        && text[..whole.end - 2].ends_with(|c: char| c.is_ascii_alphanumeric() || c == ')')
}

/// Whether `whole` is a link. `table[0](x)` and `<std::vector>` are code.
pub fn is_link(text: &str, whole: &Range<usize>, kind: LinkType, address: &str) -> bool {
    match kind {
        LinkType::Inline => {
            let is_index = text[..whole.start].ends_with(|c: char| c.is_ascii_alphanumeric() || "])_".contains(c));
            !is_index && address.contains(['/', '.', '#', ':'])
        }
        LinkType::Autolink => address.contains("://"),
        _ => false,
    }
}
