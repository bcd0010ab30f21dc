//! Splits a Markdown file into its front matter and its body.

use sconce_protocol::{Code, Diagnostic};

#[derive(Clone, Copy)]
pub enum Syntax {
    Yaml,
    Toml,
}

type FrontMatter = (Syntax, String);

/// Returns the front matter, if there is any, and the body. Blank lines stand in for what comes before the front matter,
/// so that its lines keep their numbers. `keys` are the keys that the caller knows.
pub fn split<'a>(
    file_name: &str,
    text: &'a str,
    keys: &[String],
) -> Result<(Option<FrontMatter>, &'a str), Diagnostic> {
    let (first_line, rest) = text.trim_start().split_once('\n').unwrap_or_default();
    let fence = first_line.trim();
    let closers: &[&str] = match fence {
        "---" => &["---", "..."],
        "+++" => &["+++"],
        _ => return Ok((None, text)),
    };
    let fence_line = text[..text.len() - rest.len()].matches('\n').count();
    let lines: Vec<&str> = rest.split_inclusive('\n').collect();
    // Only an indented rule can be a part of a value.
    let Some(end) = lines.iter().position(|line| closers.contains(&line.trim_end())) else {
        if !first_entry(&lines).is_some_and(|line| is_entry(line, keys)) {
            return Ok((None, text));
        }
        let message = "The front matter that starts here is never closed.";
        let hint = format!("Put a line with only {fence} between the settings and the prompt.");
        return Err(Diagnostic::new(Code::InputInvalid, format!("{file_name}:{fence_line}"), message, hint));
    };
    let block = &lines[..end];
    // In Markdown `---` is also a rule, so what follows it must look like settings.
    let has_known_key = block.iter().filter_map(|line| entry(line)).any(|(key, ..)| keys.contains(&key));
    if fence == "---" && !has_known_key && first_entry(block).is_some_and(|line| !is_entry(line, keys)) {
        return Ok((None, text));
    }
    let syntax = match first_entry(block).and_then(entry) {
        Some((_, ':', _)) => Syntax::Yaml,
        None if fence == "---" => Syntax::Yaml,
        _ => Syntax::Toml,
    };
    let body_start: usize = lines[..=end].iter().map(|line| line.len()).sum();
    Ok((Some((syntax, "\n".repeat(fence_line) + &block.concat())), &rest[body_start..]))
}

/// The first line that is not blank and not a comment, or else the first comment, which may be a heading.
fn first_entry<'a>(lines: &[&'a str]) -> Option<&'a str> {
    let mut written = lines.iter().map(|line| line.trim()).filter(|line| !line.is_empty());
    written.clone().find(|line| !line.starts_with('#')).or(written.next())
}

/// Whether a line reads as a setting. Prose such as `Note: be brief` starts with a capital.
fn is_entry(line: &str, keys: &[String]) -> bool {
    entry(line).is_some_and(|(key, separator, value)| {
        let is_address = separator == ':' && value.starts_with("//");
        keys.contains(&key.to_lowercase()) || key.starts_with(|c: char| c.is_ascii_lowercase()) && !is_address
    })
}

/// Splits `key: value` or `key = value`, even if it is commented out.
fn entry(line: &str) -> Option<(String, char, &str)> {
    let (start, separator) = line.char_indices().find(|(_, c)| matches!(c, ':' | '='))?;
    let key =
        line[..start].trim_matches(|c: char| c.is_whitespace() || matches!(c, '#' | '"' | '\'')).replace('-', "_");
    key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then(|| (key, separator, &line[start + 1..]))
}
