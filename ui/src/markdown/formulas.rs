//! Decides whether what stands between a formula's delimiters was meant as one. Prices, shell variables and regular
//! expressions have such delimiters too, and stay as they were written.

use std::ops::Range;

use super::latex::Formula;

/// Words that stand beside an operand in a formula that has no commands.
const MATHS_WORDS: [&str; 11] = ["log", "ln", "lg", "exp", "sin", "cos", "tan", "mod", "dx", "dy", "dt"];

pub struct Found {
    pub formula: Formula,
    pub is_display: bool,
    /// Whether the formula has its lines to itself, or shares them with another display.
    pub stands_alone: bool,
}

/// The formula at `bytes` of `text`, which include its delimiters. If `is_quoted`, its lines start with a quote's marks.
pub fn read(text: &str, bytes: Range<usize>, is_quoted: bool) -> Option<Found> {
    let (before, source, after) = (&text[..bytes.start], &text[bytes.clone()], &text[bytes.end..]);
    let is_blank = |c: char| matches!(c, ' ' | '\t' | '\r');
    let starts_line =
        before.trim_end_matches(|c| is_blank(c) || c == '>').chars().next_back().is_none_or(|c| c == '\n');
    let ends_line = after.trim_start_matches(is_blank).chars().next().is_none_or(|c| c == '\n');
    let (delimiter, is_display) = match source.as_bytes() {
        [b'$', b'$', ..] | [b'\\', b'[', ..] => (2, true),
        [b'\\', b'(', ..] => (2, source.contains('\n')),
        [b'$', ..] => (1, false),
        _ => (0, starts_line || source.contains('\n')),
    };
    let lines = source[delimiter..source.len() - delimiter].split('\n').enumerate();
    let unquoted = lines
        .map(|(index, line)| if is_quoted && index > 0 { line.trim_start_matches(['>', ' ', '\t']) } else { line });
    let tex = unquoted.collect::<Vec<_>>().join("\n");

    // Two displays on one line would read as one equation.
    let follows_display = [r"\]", "$$"].iter().any(|closer| before.trim_end_matches(is_blank).ends_with(closer));
    let precedes_display = [r"\[", "$$"].iter().any(|opener| after.trim_start_matches(is_blank).starts_with(opener));
    let stands_alone = starts_line && ends_line || follows_display || precedes_display;
    let has_command = tex.as_bytes().windows(2).any(|pair| pair[0] == b'\\' && pair[1].is_ascii_alphabetic());
    let is_meant = match &source[..delimiter] {
        "$" | "$$" if before.ends_with('$') || after.starts_with('$') => false,
        _ if has_command => true,
        _ if is_unfinished(tex.trim()) => false,
        _ if has_prose(&tex) && (source.starts_with('$') || !tex.contains(['=', '^', '+'])) => false,
        // In a sentence, this is the shell's process id, as in `a.$$ or b.$$`.
        "$$" if !starts_line && tex.starts_with(' ') && !tex.ends_with(char::is_whitespace) => false,
        "$" | "$$" => !is_money_or_shell(before, &tex, after),
        // Markdown escapes brackets in the same way, as in `see \[1\]`.
        r"\[" => starts_line && !tex.bytes().all(|byte| byte.is_ascii_digit()) || tex.contains(['=', '^', ' ']),
        _ => !is_pattern(before, &tex, after),
    };
    let formula = is_meant.then(|| Formula::parse(&tex)).flatten()?;
    Some(Found { formula, is_display, stands_alone })
}

/// Whether `tex` has a word and no operator, or has a word beside another operand, as `5 and 10` does.
fn has_prose(tex: &str) -> bool {
    let is_word = |it: &str| it.len() > 1 && it.bytes().all(|c| c.is_ascii_alphabetic()) && !MATHS_WORDS.contains(&it);
    let parts: Vec<&str> = tex.split_whitespace().collect();
    // The corners of a figure, such as ABCD, are in order.
    let is_long_word = |word: &str| word.len() > 3 && is_word(word) && !word.as_bytes().is_sorted();
    let has_operator = tex.contains(['=', '<', '>', '+', '*', '/', '^', '_', '(', '×', '÷']);
    let has_bare_word = !has_operator && tex.split(|c: char| !c.is_alphanumeric()).any(is_long_word);
    let is_phrase = |pair: &[&str]| {
        let left = pair[0].rsplit(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        let right = pair[1].split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        !left.is_empty() && !right.is_empty() && (is_word(left) || is_word(right))
    };
    // Scripts with no spaces between words have no letters in formulas either.
    has_bare_word || parts.windows(2).any(is_phrase) || tex.contains(super::mask::joins_words)
}

/// Whether `tex` ends in an operator that lacks its operand, as between the dollars of `$5-$10` and `$PATH:$(pwd)`.
fn is_unfinished(tex: &str) -> bool {
    match tex.as_bytes() {
        [_] | [.., b'^' | b'_', _] => false,
        _ => tex.ends_with([':', '/', '-', '–', '—', '~', '+', '*', '=', ';', '(', '[', '<', '>', '\\']),
    }
}

fn is_money_or_shell(before: &str, tex: &str, after: &str) -> bool {
    let is_padded = tex.starts_with(' ');
    let follows_amount =
        is_padded && before.strip_suffix(' ').unwrap_or(before).ends_with(|c: char| c.is_ascii_digit());
    let is_short_word = is_padded && matches!(tex.trim(), "or" | "to" | "and" | "vs" | "/" | "," | "-");
    let opens_variable = tex.starts_with(['{', '?', '!', '@', '#', ',', '"', '\'']) || tex.contains('"');
    let variable_follows =
        after.starts_with(['{', '(', '@', '#']) || tex.ends_with([',', '.']) && after.starts_with(['_', '?', '!', '*']);
    // The parenthesis was opened before the dollar, as in `(about $6) or 5$`.
    let closes_aside = tex.find(')').is_some_and(|at| !tex[..at].contains(['(', '[']));
    follows_amount || closes_aside || is_short_word || opens_variable || variable_follows
}

/// Whether `\(` and `\)` are a group of a basic regular expression, as in `s/\(a\|b\)/\1/`.
fn is_pattern(before: &str, tex: &str, after: &str) -> bool {
    before.ends_with(['^', '\''])
        || before.ends_with("s/")
        || after.starts_with('\\')
        || tex.matches(r"\|").count() % 2 == 1
}
