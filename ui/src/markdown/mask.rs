//! Keeps from the parser what only looks like markup, since models do not write strict CommonMark.
//!
//! Such characters become letters, byte for byte. So the parser's ranges hold for the reply as it was written, and all
//! that is shown is taken from there.

use std::ops::Range;

use super::footnotes;
use super::maths::{self, Display};

const LETTER: u8 = b'x';
/// How many bytes before a footnote's mark are looked at, so that a line of marks does not take quadratic time.
const LOOKED_AT: usize = 200;

/// A stretch of the text that is shown in another form, as a whole.
#[derive(Clone)]
pub struct Atom {
    pub kind: AtomKind,
    pub bytes: Range<usize>,
}

#[derive(Clone, Copy)]
pub enum AtomKind {
    FootnoteReference,
    /// What has a formula's delimiters. It may take several lines.
    Formula {
        is_quoted: bool,
    },
}

pub struct Masked {
    pub text: String,
    /// The atoms of `text`, in order. Those that the parser then finds to be in code do not count.
    pub atoms: Vec<Atom>,
}

/// Returns `text[from..]`, masked. A line's mask follows from the lines up to it, so it holds while the text grows.
pub fn masked(text: &str, from: usize) -> Masked {
    let start = text[..from].rfind("\n\n").map_or(0, |at| at + 2);
    let mut bytes = text.as_bytes()[start..].to_vec();
    let (mut rest, mut above, mut display) = (bytes.as_mut_slice(), "", None);
    let (mut atoms, mut offset) = (Vec::new(), start);
    // The number of bars in the rule under the head of the table that is open.
    let mut table_bars = None;
    for text in text[start..].split_inclusive('\n') {
        let mask;
        (mask, rest) = rest.split_at_mut(text.len());
        let mut line = Line { text: text.trim_end(), mask, offset, atoms: &mut atoms };
        // A carriage return ends a line only with a line feed.
        line.hide_all(0..text.strip_suffix('\n').unwrap_or(text).len().saturating_sub(1), |&byte| byte == b'\r');
        line.false_block_marker(above);
        line.drawing(above);
        line.punctuation_beside_bold();
        let bars = text.matches('|').count();
        display = line.inline(display, table_bars == Some(bars));
        if bars == 0 || text.contains('-') && text.chars().all(|c| "|-:".contains(c) || c.is_whitespace()) {
            table_bars = Some(bars).filter(|bars| *bars > 0);
        }
        above = text;
        offset += text.len();
    }
    atoms.retain(|atom| atom.bytes.start >= from);
    for atom in &mut atoms {
        atom.bytes = atom.bytes.start - from..atom.bytes.end - from;
    }
    Masked { text: String::from_utf8(bytes.split_off(from - start)).expect("only whole characters are masked"), atoms }
}

/// Whether the line could be part of a sum that is written in columns.
pub fn is_arithmetic(line: &str) -> bool {
    line.contains(|c: char| c.is_ascii_digit()) && !line.contains(char::is_alphabetic)
}

/// Whether `c` is a letter of a script that puts no space around a bold word: those from Thai on.
pub fn joins_words(c: char) -> bool {
    c >= '\u{e00}' && c.is_alphabetic() && !('\u{1d00}'..'\u{2e80}').contains(&c)
}

struct Line<'a> {
    text: &'a str,
    mask: &'a mut [u8],
    /// Where the line starts in the whole text.
    offset: usize,
    atoms: &'a mut Vec<Atom>,
}

impl Line<'_> {
    fn hide(&mut self, bytes: Range<usize>) {
        self.mask[bytes].fill(LETTER);
    }

    fn hide_all(&mut self, bytes: Range<usize>, is_markup: impl Fn(&u8) -> bool) {
        self.mask[bytes].iter_mut().filter(|byte| is_markup(byte)).for_each(|byte| *byte = LETTER);
    }

    /// Masks a false block marker. Comparisons and Python's prompt are no quotes, and a lone sign or the line under a
    /// sum makes no heading.
    fn false_block_marker(&mut self, above: &str) {
        let body = self.text.trim_start();
        let compares = |rest: &str| rest.starts_with(|c: char| c == '=' || c.is_ascii_digit());
        let bare = body.trim_start_matches(['>', ' ']);
        let is_underline = ['=', '-'].iter().any(|&sign| !bare.is_empty() && bare.chars().all(|c| c == sign));
        let marker = match body.strip_prefix('>') {
            Some(rest) if compares(rest) || rest.starts_with(">>") => body,
            _ if is_underline && (bare.len() < 3 || is_arithmetic(above)) => bare,
            _ => return,
        };
        let at = self.text.len() - marker.len();
        self.hide(at..at + 1);
    }

    /// Masks a line of only `*` or only `#`, which is part of a drawing unless it is a rule of three asterisks that
    /// stands alone.
    fn drawing(&mut self, above: &str) {
        let signs = |line: &str, sign| {
            if line.chars().all(|c| c == sign || c.is_whitespace()) { line.matches(sign).count() } else { 0 }
        };
        let asterisks = signs(self.text, '*');
        if signs(self.text, '#') > 0 || asterisks > 0 && (asterisks != 3 || signs(above, '*') > 0) {
            self.hide_all(0..self.text.len(), u8::is_ascii_punctuation);
        }
    }

    /// Masks punctuation beside `**`. CommonMark wants a space outside `**` if there is punctuation inside, and many
    /// scripts have no spaces.
    fn punctuation_beside_bold(&mut self) {
        let (text, has_link) = (self.text, self.text.contains("]("));
        let is_mark = |c: char| match c {
            '(' | ')' => !has_link,
            _ => ".,:;!?%\"'".contains(c) || !(c.is_ascii() || c.is_alphanumeric() || c.is_whitespace()),
        };
        for (at, _) in text.match_indices("**") {
            let (Some(before), Some(after)) = (text[..at].chars().next_back(), text[at + 2..].chars().next()) else {
                continue;
            };
            if is_mark(before) && (joins_words(after) || !before.is_ascii() && after.is_alphanumeric()) {
                self.hide(at - before.len_utf8()..at);
            } else if joins_words(before) && is_mark(after) {
                self.hide(at + 2..at + 2 + after.len_utf8());
            }
        }
    }

    /// Masks false inline markup. It takes the formula that is open before the line, and returns the one that is open
    /// after it. `needs_bars` is set for a table's row that has no more bars than its columns call for.
    fn inline(&mut self, open: Option<Display>, needs_bars: bool) -> Option<Display> {
        let (text, mut formulas) = (self.text, maths::Finder::new(self.text, self.offset, open, needs_bars));
        let mut at = 0;
        if let (Some(display), Some(bytes)) = (open, formulas.continued()) {
            at = self.formula(bytes, display.start, display.is_quoted, formulas.open);
        }
        let mut openers = Vec::new();
        while let Some(&byte) = text.as_bytes().get(at) {
            let next = text.as_bytes().get(at + 1).copied().unwrap_or_default();
            at = match (formulas.at(at), byte) {
                (Some(bytes), _) => self.formula(bytes, self.offset + at, false, formulas.open),
                (_, b'`') => self.code_span(at),
                (_, b'\\') if self.is_escaped_bar(at + 1) => at + 2,
                // All other escapes keep their backslash, for paths, patterns and TeX.
                (_, b'\\') => self.hidden(at..at + 1 + usize::from(next.is_ascii_punctuation() && next != b'`')),
                // Entities stay as written, and so do the definitions of links, which are often a reply's sources.
                (_, b'&') => self.hidden(at..at + 1),
                (_, b']') if next == b':' => self.hidden(at + 1..at + 2),
                (_, b'[') if next == b'^' => self.footnote(at),
                (_, b'*' | b'_') if self.is_enclosed(at) => self.hidden(at..at + 1),
                (_, b'*') => self.asterisks(at, &mut openers),
                _ => at + 1,
            };
        }
        formulas.open
    }

    /// Masks what starts with `[^`, unless it begins a footnote's definition. Returns its end.
    fn footnote(&mut self, start: usize) -> usize {
        let Some(length) = footnotes::mark_length(&self.text[start..]) else {
            return self.hidden(start + 1..start + 2);
        };
        let (before, after) = (&self.text[..start], &self.text[start + length..]);
        if start == 0 && after.starts_with(':') {
            return length + 1;
        }
        if !footnotes::is_reference(&before[before.floor_char_boundary(start.saturating_sub(LOOKED_AT))..], after) {
            return self.hidden(start + 1..start + 2);
        }
        self.hide(start..start + length);
        // Emphasis that ends in punctuation closes only before a space or more punctuation.
        self.mask[start] = b'%';
        let bytes = self.offset + start..self.offset + start + length;
        self.atoms.push(Atom { kind: AtomKind::FootnoteReference, bytes });
        start + length
    }

    /// Masks a star that is text inside emphasis, as in `**int *p**` or `**A* search**`. CommonMark would move it, as it
    /// splits runs of asterisks to pair them. `openers` holds the runs of this line that are still open. Returns the end
    /// of the run at `start`.
    fn asterisks(&mut self, start: usize, openers: &mut Vec<Range<usize>>) -> usize {
        let run = start..self.text.len() - self.text[start..].trim_start_matches('*').len();
        let before = self.text[..run.start].chars().next_back().unwrap_or(' ');
        let after = self.text[run.end..].chars().next().unwrap_or(' ');
        if before.is_whitespace() || "([".contains(before) {
            if !after.is_whitespace() {
                openers.push(run.clone());
            }
            return run.end;
        }
        let Some(inner) = openers.pop() else { return run.end };
        match (openers.last().map(Range::len), inner.len(), run.len()) {
            (_, 2, 1) => {
                self.hide(run.clone());
                openers.push(inner);
            }
            (Some(2), 1, 2) => {
                self.hide(inner);
                openers.pop();
            }
            (Some(2), 1, 3) => drop(openers.pop()),
            // Either opener could be the sign, as in `*int *p*`.
            (Some(outer), inner, closing) if outer == inner && inner == closing => {
                self.hide(run.clone());
                openers.clear();
            }
            _ => {}
        }
        run.end
    }

    /// Whether the byte at `at` is an escaped bar, as in `a \| b`, which a table's cell shows without the backslash.
    fn is_escaped_bar(&self, at: usize) -> bool {
        self.text[..at].ends_with(" \\") && self.text[at..].starts_with("| ")
    }

    /// Whether the sign at `at` stands alone in brackets or quotes, as in `COUNT(*)`, `f(*, a)` and `"_"`.
    fn is_enclosed(&self, at: usize) -> bool {
        let around = at.checked_sub(1).and_then(|before| self.text.as_bytes().get(before..at + 2));
        matches!(around, Some([b'(' | b'[' | b'{', _, b')' | b']' | b'}' | b','] | [b'"', _, b'"'] | [b'\'', _, b'\'']))
    }

    fn hidden(&mut self, bytes: Range<usize>) -> usize {
        self.hide(bytes.clone());
        bytes.end
    }

    /// Masks this line's `bytes` of the formula that begins at `start` of the whole text. Unless the formula is still
    /// `open`, it becomes an atom. Returns the end of the bytes.
    fn formula(&mut self, bytes: Range<usize>, start: usize, is_quoted: bool, open: Option<Display>) -> usize {
        self.hide_all(bytes.clone(), u8::is_ascii_punctuation);
        if open.is_none() {
            self.atoms.push(Atom { kind: AtomKind::Formula { is_quoted }, bytes: start..self.offset + bytes.end });
        }
        bytes.end
    }

    /// Masks the bars in a code span, which end no cell of a table. Returns the end of the span, or of backticks that
    /// open none.
    fn code_span(&mut self, start: usize) -> usize {
        let text = self.text;
        let run_end = |at: usize| text.len() - text[at..].trim_start_matches('`').len();
        let (inside, mut at) = (run_end(start), run_end(start));
        while let Some(found) = text[at..].find('`').map(|found| at + found) {
            at = run_end(found);
            if at - found == inside - start {
                for (bar, _) in text[inside..found].match_indices('|') {
                    if !self.is_escaped_bar(inside + bar) {
                        self.hide(inside + bar..inside + bar + 1);
                    }
                }
                // This may be no code span after all, as in a link's definition.
                for (pair, _) in text[inside..found].match_indices("]:").chain(text[inside..found].match_indices("[^"))
                {
                    self.hide(inside + pair + 1..inside + pair + 2);
                }
                return at;
            }
        }
        inside
    }
}
