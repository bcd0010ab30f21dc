//! Splits a line into paths, which may have been typed, completed or dropped on the terminal.

use super::target::{existing, locate};
use super::{glob, read};
use crate::documents::Kind;

/// The most words in an unquoted path that stands among other paths.
const WORDS_IN_A_PATH: usize = 12;

/// Splits at spaces, and removes quotes and backslash escapes. A path that exists as it stands is kept whole.
pub fn split(line: &str) -> Vec<String> {
    let line = line.trim();
    if existing(line).is_some() {
        return vec![line.to_owned()];
    }
    let mut paths = Vec::new();
    let mut rest = line;
    while !rest.is_empty() {
        let (path, length) = match existing_start(rest) {
            Some(path) => (path.to_owned(), path.len()),
            None => shell_word(rest),
        };
        paths.extend((!path.is_empty()).then_some(path));
        rest = rest[length..].trim_start();
    }
    // Plain words of which none names anything are more likely one path with spaces: a mistyped one, or a glob.
    let is_plain = paths.iter().map(String::as_str).eq(line.split_ascii_whitespace());
    if is_plain && paths.len() > 1 && !glob::is_glob(&paths[0]) && paths.iter().all(|path| existing(path).is_none()) {
        return vec![line.to_owned()];
    }
    paths
}

/// Splits at spaces, and removes quotes and backslash escapes, whatever files there are.
pub fn shell_words(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut rest = line.trim();
    while !rest.is_empty() {
        let (word, length) = shell_word(rest);
        words.push(word);
        rest = rest[length..].trim_start();
    }
    words
}

/// Whether the line holds nothing but the paths of files, as it does when files are dropped on the terminal.
pub fn names_files(line: &str) -> bool {
    let paths = split(line);
    !paths.is_empty() && paths.iter().all(|path| locate(path).is_file())
}

/// Whether the line holds nothing but the paths of pictures, including those in a format that cannot be read.
pub fn names_pictures(line: &str) -> bool {
    let paths = split(line);
    !paths.is_empty() && paths.iter().all(|path| read::sniff(&locate(path)).is_ok_and(|kind| kind == Kind::Picture))
}

/// The longest run of whole words that starts `text` and is the path of something.
fn existing_start(text: &str) -> Option<&str> {
    let spaces = text.match_indices(|c: char| c.is_ascii_whitespace()).map(|(at, _)| at);
    let ends: Vec<usize> = spaces.chain([text.len()]).take(WORDS_IN_A_PATH).collect();
    ends.into_iter().rev().map(|end| &text[..end]).find(|start| existing(start).is_some())
}

/// The first word as a shell reads it, and its length in `text`. On Windows, a backslash separates the parts of a path.
fn shell_word(text: &str) -> (String, usize) {
    let mut word = String::new();
    let mut quote = None;
    let mut chars = text.char_indices().peekable();
    while let Some((at, c)) = chars.next() {
        // The apostrophe in `Bob's` opens no quote.
        let is_apostrophe = || c == '\'' && text[..at].ends_with(char::is_alphanumeric);
        match (quote, c) {
            (None, _) if c.is_ascii_whitespace() => return (word, at),
            (None, '\'' | '"') if !is_apostrophe() && text[at + 1..].contains(c) => quote = Some(c),
            (Some(open), _) if c == open => quote = None,
            (None | Some('"'), '\\') if !cfg!(windows) => {
                let escaped = chars.next_if(|(_, next)| quote.is_none() || "\"\\$`".contains(*next));
                word.push(escaped.map_or(c, |(_, next)| next));
            }
            _ => word.push(c),
        }
    }
    (word, text.len())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    /// Each expected list is what `printf '[%s]' LINE` prints in bash, with `set -f`.
    #[test]
    fn quotes_and_escapes_are_read_as_a_shell_reads_them() {
        for (line, expected) in [
            (r#"'a b' "c d" e\ f"#, &["a b", "c d", "e f"][..]),
            (r"'it'\''s' a\~b", &["it's", "a~b"]),
            (r#""say \"hi\" \n" 'x\y'"#, &[r#"say "hi" \n"#, r"x\y"]),
            ("docs/'a b'/c.txt:1-2  *.rs", &["docs/a b/c.txt:1-2", "*.rs"]),
            ("*.nothing\t*.either", &["*.nothing", "*.either"]),
            ("  ", &[]),
        ] {
            assert_eq!(split(line), expected, "{line}");
        }
    }

    #[test]
    fn an_existing_path_needs_no_quotes() {
        let folder = tempfile::tempdir().unwrap();
        let [spaced, owned, slashed] = ["my  notes (1).txt", "Bob's and Ann's", r"back\slash"].map(|name| {
            std::fs::write(folder.path().join(name), "text").unwrap();
            folder.path().join(name).display().to_string()
        });
        let ranged = format!("{spaced}:1-2");
        assert_eq!(split(&spaced), [&*spaced]);
        assert_eq!(split(&format!("{ranged} {owned} absent {slashed}")), [&*ranged, &owned, "absent", &slashed]);
        assert!(names_files(&format!("'{spaced}' {owned} ")));
        assert!(!names_files(&format!("{spaced} is what?")));
    }

    #[test]
    fn plain_words_that_name_nothing_stay_one_path() {
        assert_eq!(split("my absent notes.txt"), ["my absent notes.txt"]);
        assert_eq!(split("My Documents/*.md"), ["My Documents/*.md"]);
    }
}
