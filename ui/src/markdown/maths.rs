//! Finds formulas in a line: `$…$`, `$$…$$`, `\(…\)`, `\[…\]` and bare environments. None holds a backtick or a blank
//! line.

use std::ops::Range;

macro_rules! pairs {
    ($($name:literal)*) => {
        &[("$$", "$$"), (r"\[", r"\]"), (r"\(", r"\)"), $((concat!(r"\begin{", $name, "}"), concat!(r"\end{", $name, "}"))),*]
    };
}

/// The openers and closers of formulas that may take several lines.
const PAIRS: &[(&str, &str)] = pairs!(
    "equation" "equation*" "align" "align*" "aligned" "gather" "gather*" "gathered" "multline" "multline*" "split"
    "cases" "array" "matrix" "pmatrix" "bmatrix" "Bmatrix" "vmatrix" "Vmatrix"
);
const BEGIN: &str = r"\begin{";

/// A formula that goes on in the next line.
#[derive(Clone, Copy)]
pub struct Display {
    closer: &'static str,
    /// Where the formula starts in the whole text.
    pub start: usize,
    pub is_quoted: bool,
}

pub struct Finder<'a> {
    line: &'a str,
    /// Where the line starts in the whole text.
    offset: usize,
    pub open: Option<Display>,
    /// For each pair, how far its closer is known to be missing. This keeps a line of openers from taking quadratic
    /// time.
    searched: [usize; PAIRS.len()],
    last_environment: Option<usize>,
    first_dollar: Option<usize>,
    /// Whether the line is a table's row that needs all its bars to fill the columns.
    needs_bars: bool,
}

impl<'a> Finder<'a> {
    pub fn new(line: &'a str, offset: usize, open: Option<Display>, needs_bars: bool) -> Self {
        let (last_environment, first_dollar) = (line.rfind(BEGIN), line.find('$'));
        Self { line, offset, open, searched: [0; PAIRS.len()], last_environment, first_dollar, needs_bars }
    }

    /// The line's share of a formula that began above it.
    pub fn continued(&mut self) -> Option<Range<usize>> {
        let display = self.open.take()?;
        let body = self.line.trim_start_matches(|c: char| c.is_whitespace() || display.is_quoted && c == '>');
        if body.is_empty() || body.contains('`') || starts_prose(body) || body.starts_with("~~~") {
            return None;
        }
        let start = self.line.len() - body.len();
        let end = self.until(start, display.closer);
        self.open = end.is_err().then_some(display);
        Some(start..end.unwrap_or(self.line.len()))
    }

    /// The formula that starts at this byte.
    pub fn at(&mut self, start: usize) -> Option<Range<usize>> {
        let rest = self.line.get(start..).filter(|rest| rest.starts_with(['$', '\\']))?;
        let Some(pair) = PAIRS.iter().position(|(opener, _)| rest.starts_with(opener)) else {
            return rest.starts_with('$').then(|| self.between_dollars(start))?;
        };
        // An environment after a dollar is part of a formula whose end has not come.
        if rest.starts_with(BEGIN) && self.first_dollar.is_some_and(|dollar| dollar < start) {
            return None;
        }
        let (inside, closer) = (start + PAIRS[pair].0.len(), PAIRS[pair].1);
        if inside > self.searched[pair] {
            match self.until(inside, closer) {
                Ok(end) if closer == "$$" && self.spans_cells(&self.line[inside..end]) => return None,
                Ok(end) => return Some(start..end),
                Err(stop) => self.searched[pair] = stop,
            }
        }
        // An opener at either end of its line, or before an environment, may have its closer further down.
        let before = &self.line[..start];
        let may_go_on = inside == self.line.len()
            || before.chars().rev().all(|c| " \t>-".contains(c))
            || self.last_environment.is_some_and(|at| at >= start);
        (may_go_on && self.searched[pair] == self.line.len()).then(|| {
            let is_quoted = before.trim_start().starts_with('>');
            self.open = Some(Display { closer, start: self.offset + start, is_quoted });
            start..self.line.len()
        })
    }

    /// The end of the next `closer` that is not escaped, or else where the search had to stop.
    fn until(&self, mut at: usize, closer: &str) -> Result<usize, usize> {
        loop {
            match &self.line.as_bytes()[at..] {
                [] | [b'`', ..] => return Err(at),
                rest if rest.starts_with(closer.as_bytes()) => return Ok(at + closer.len()),
                [b'\\', b'\\' | b'$', ..] => at += 2,
                _ => at += 1,
            }
        }
    }

    /// Whether the dollars around `inside` stand in different cells of a table, as those of prices do.
    fn spans_cells(&self, inside: &str) -> bool {
        if inside.contains('\\') {
            return false;
        }
        let mut depth = 0;
        let has_bare_divider = inside.char_indices().any(|(at, c)| {
            depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
            depth <= 0 && inside[at..].starts_with(" | ")
        });
        self.needs_bars && inside.contains('|') || has_bare_divider && self.line.trim_start().starts_with('|')
    }

    /// The formula between single dollars that starts here. Prices have dollars too, so a formula's must stand outside
    /// words, with a space inside both or neither.
    fn between_dollars(&self, start: usize) -> Option<Range<usize>> {
        let end = self.until(start + 1, "$").ok()?;
        let (before, inside, after) = (&self.line[..start], &self.line[start + 1..end - 1], &self.line[end..]);
        let in_a_word = before.ends_with(|c: char| c.is_ascii_alphanumeric())
            || after.starts_with(|c: char| c.is_ascii_alphanumeric())
            || inside.starts_with([')', '/']);
        // These are parts of words: `H$_2$O`, `5 $\mu$m` and `$n$th`.
        let is_affix =
            matches!(inside.as_bytes(), [b'_' | b'^', b'0'..=b'9' | b'{' | b'\\', ..] | [b'\\', b'a'..=b'z', ..])
                || inside.len() == 1 && after.starts_with("th");
        let spans_cells = self.spans_cells(inside) || inside.contains(" | ") && !inside.contains(['\\', '(']);
        let is_padded_evenly = inside.starts_with(' ') == inside.ends_with(' ');
        (!spans_cells && (is_affix && is_padded_evenly || !in_a_word && (is_padded_evenly || inside.starts_with('\\'))))
            .then_some(start..end)
    }
}

/// Whether `line` starts in bold, or is a list item that starts with a word. A `$$` above it was then a price range.
fn starts_prose(line: &str) -> bool {
    let unnumbered = line.trim_start_matches(|c: char| c.is_ascii_digit());
    let item = ["- ", "* "].iter().find_map(|bullet| line.strip_prefix(bullet)).or(unnumbered.strip_prefix(". "));
    item.unwrap_or(line).starts_with("**")
        || item.is_some_and(|text| matches!(text.as_bytes(), [b'A'..=b'Z', b'a'..=b'z', b'a'..=b'z', ..]))
}
