//! The keyword `pattern`, whose regular expressions are JavaScript's, in the syntax of llguidance, which is Rust's.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

const SPACES: &str = r"\t-\r \xA0\u1680\u2000-\u200A\u2028\u2029\u202F\u205F\u3000\uFEFF";
const ANY_TEXT: &str = "(?s:.*)";

/// Restates what the two syntaxes read differently. It is `None` if llguidance cannot follow the pattern.
pub fn translate(pattern: &str) -> Option<String> {
    let mut out = String::new();
    for Atom { text, in_class, .. } in atoms(pattern) {
        match (text, in_class) {
            (r"\s", _) => out += &format!("[{SPACES}]"),
            (r"\S", _) => out += &format!("[^{SPACES}]"),
            (".", false) => out += r"[^\n\r\u2028\u2029]",
            // Rust has nested classes, and operators on them.
            ("[" | "&" | "~", true) => out.extend(["\\", text]),
            _ => out += text,
        }
    }
    RegexBuilder::new().mk(&RegexAst::SearchRegex(regex_to_lark(&out, "dw"))).is_ok().then_some(out)
}

/// A schema's `pattern` as a regular expression of Rust's with the same meaning. It is `None` if `translate` refuses it.
pub fn pattern_as_regex(pattern: &str) -> Option<String> {
    Some(regex_to_lark(&translate(pattern)?, "dw"))
}

/// The Lark terminal for the texts in which a translated `pattern` is found.
pub fn terminal(pattern: &str) -> String {
    let atoms: Vec<_> = atoms(pattern).collect();
    let branch = |atoms: &[Atom]| {
        let mut texts: Vec<_> = atoms.iter().map(|atom| atom.text).collect();
        if texts.last() != Some(&"$") {
            texts.push(ANY_TEXT);
        }
        if texts.first() != Some(&"^") {
            texts.insert(0, ANY_TEXT);
        }
        texts.concat()
    };
    let branches: Vec<_> = atoms.split(|it| it.text == "|" && !it.in_class && it.depth == 0).map(branch).collect();
    format!("/{}/", regex_to_lark(&branches.join("|"), "dw"))
}

/// A character of a pattern, or a backslash and a character.
struct Atom<'a> {
    text: &'a str,
    in_class: bool,
    /// How many groups are open before it.
    depth: usize,
}

fn atoms(mut rest: &str) -> impl Iterator<Item = Atom<'_>> {
    let (mut in_class, mut depth) = (false, 0usize);
    std::iter::from_fn(move || {
        let characters = rest.chars().take(1 + usize::from(rest.starts_with('\\')));
        let (text, after) = rest.split_at(characters.map(char::len_utf8).sum());
        rest = after;
        let atom = Atom { text, in_class, depth };
        match (text, in_class) {
            ("", _) => return None,
            ("[", false) | ("]", true) => in_class = !in_class,
            ("(", false) => depth += 1,
            (")", false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        Some(atom)
    })
}
