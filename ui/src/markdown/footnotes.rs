//! Footnote marks. A reference is known by its own form, since its definition comes long after it in a stream.

use crate::text::superscript;

const LONGEST_LABEL: usize = 40;

/// The length of the mark, such as `[^1]`, with which `text` starts.
pub fn mark_length(text: &str) -> Option<usize> {
    let rest = text.strip_prefix("[^")?;
    let (length, end) =
        rest.char_indices().take(LONGEST_LABEL).find(|(_, c)| !c.is_alphanumeric() && !"-_".contains(*c))?;
    (length > 0 && end == ']').then_some(length + 3)
}

/// Whether a mark between `before` and `after` is a reference. A regular expression has such marks too.
pub fn is_reference(before: &str, after: &str) -> bool {
    let is_repeated =
        after.starts_with(['+', '{', '$', '/', '(', '\\']) || after.starts_with('*') && !before.contains('*');
    !before.is_empty() && !before.ends_with(['/', '^', '(', '=', '|']) && !is_repeated
}

/// How a mark is shown. A number is raised and keeps its brackets, so that it is not read as a power. A name keeps its
/// caret, as it may be a set of characters.
pub fn shown(mark: &str) -> String {
    let label = &mark[2..mark.len() - 1];
    let is_number = !label.starts_with('0') && label.bytes().all(|byte| byte.is_ascii_digit());
    match label.chars().map(superscript).collect::<Option<String>>() {
        Some(raised) if is_number => format!("[{raised}]"),
        _ => mark.to_owned(),
    }
}
