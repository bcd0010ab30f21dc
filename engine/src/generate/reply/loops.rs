//! Notices a reply that repeats one passage over and over.
//!
//! Only exact copies count, one straight after another, so a table or code whose lines merely look alike is no loop.

use sconce_protocol::{Code, Diagnostic, HintPhrase, Message, Sampling};

use super::ending::another_reply;
use crate::generate::window::opening_words;

/// The fewest copies of a passage that make a loop.
const COPIES: usize = 4;
/// The fewest bytes that the copies of a passage of prose must take together.
const PROSE_BYTES: usize = 1000;
/// The fewest bytes for code, tables and runs of digits or signs, which may well repeat for longer, as a matrix of
/// zeros does.
const DATA_BYTES: usize = 6000;
/// How much of the reply's end is searched. With [`CHECK_BYTES`], it bounds the work for each byte.
const TAIL_BYTES: usize = 32 << 10;
/// How many bytes arrive between two searches.
const CHECK_BYTES: usize = 256;

#[derive(Default)]
pub struct LoopGuard {
    /// The end of the reply, without the numbers of list items: a looping model often goes on counting.
    tail: Vec<u8>,
    line: Line,
    /// The character of the fence that opened the current code block.
    fence: Option<u8>,
    unchecked: usize,
    /// The passage that repeats, and the bytes that its copies take.
    found: Option<(String, usize)>,
}

/// How the current line starts, after its indentation.
#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Blank,
    Digits(usize),
    /// This many digits, and then a point or a bracket. If another digit follows, they were not the number of a list
    /// item.
    Numbered(usize),
    /// A code fence's character, and how many of it there have been.
    Fence(u8, usize),
    Other,
}

impl LoopGuard {
    /// Creates a guard. A `continued` reply may be inside a code block; its repeats so far were wanted, and do not
    /// count.
    pub fn new(continued: Option<&Message>) -> Self {
        let mut guard = Self::default();
        if let Some(continued) = continued {
            let part = if continued.content.is_empty() { &continued.reasoning_content } else { &continued.content };
            part.bytes().for_each(|byte| guard.add(byte));
        }
        let line = if guard.is_in_number() { Line::Other } else { guard.line };
        Self { line, fence: guard.fence, ..Self::default() }
    }

    pub fn has_found_loop(&self) -> bool {
        self.found.is_some()
    }

    /// The passage that repeats, and the bytes that all its copies but the first take.
    pub(super) fn found_loop(&self) -> Option<(&str, usize)> {
        self.found.as_ref().map(|(passage, run)| (passage.as_str(), run - passage.len()))
    }

    /// The warning for a reply that was cut after so many `tokens`, or `None` if no loop has been found.
    pub fn warning(&self, tokens: usize, sampling: &Sampling) -> Option<Diagnostic> {
        let passage = opening_words(self.found_loop()?.0);
        let message = format!("The reply keeps repeating one passage, {passage}, so it was cut after {tokens} tokens.");
        let penalty = match sampling.presence_penalty.unwrap_or(0.0) {
            ..1.0 => "set presence-penalty to 1",
            _ => "change the question",
        };
        let remedy = another_reply(sampling);
        let hint = format!(
            "{remedy}, or {penalty}. If the repeats are wanted, set loop-guard to off. {} goes on.",
            HintPhrase::Continue
        );
        Some(Diagnostic::new(Code::ReplyRepeats, "loop-guard", message, hint))
    }

    pub fn push(&mut self, text: &str) {
        for byte in text.bytes() {
            self.add(byte);
            self.unchecked += 1;
            if self.unchecked >= CHECK_BYTES && self.found.is_none() && !self.is_in_number() {
                self.unchecked = 0;
                self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
                self.found = self.find_passage();
            }
        }
    }

    /// Whether the tail ends in digits that may yet be taken out.
    fn is_in_number(&self) -> bool {
        matches!(self.line, Line::Digits(_) | Line::Numbered(_))
    }

    fn add(&mut self, byte: u8) {
        const LONGEST_ITEM_NUMBER: usize = 9;
        if let Line::Numbered(digits) = self.line
            && !byte.is_ascii_digit()
        {
            let end = self.tail.len() - 1;
            self.tail.drain(end - digits..end);
        }
        self.tail.push(byte);
        self.line = match (self.line, byte) {
            (_, b'\n') | (Line::Blank, b' ' | b'\t') => Line::Blank,
            (Line::Blank, b'0'..=b'9') => Line::Digits(1),
            (Line::Digits(count), b'0'..=b'9') if count < LONGEST_ITEM_NUMBER => Line::Digits(count + 1),
            (Line::Digits(count), b'.' | b')') if self.fence.is_none() => Line::Numbered(count),
            (Line::Blank, b'`' | b'~') if self.fence.is_none_or(|open| open == byte) => Line::Fence(byte, 1),
            (Line::Fence(mark, 1), _) if byte == mark => Line::Fence(mark, 2),
            (Line::Fence(mark, 2), _) if byte == mark => {
                self.fence = self.fence.xor(Some(mark));
                Line::Other
            }
            _ => Line::Other,
        };
    }

    fn find_passage(&self) -> Option<(String, usize)> {
        let backwards: Vec<u8> = self.tail.iter().rev().copied().collect();
        let matched = z_array(&backwards);
        // The shortest passage whose copies fill a long enough run at the end.
        let mut runs = (1..=backwards.len() / COPIES).map(|period| (period, period + matched[period]));
        let (period, run) = runs.find(|&(period, run)| run >= PROSE_BYTES.max(COPIES * period))?;
        // The run may start inside a character.
        let mut copies = self.tail[self.tail.len() - run..].utf8_chunks().map(|chunk| chunk.valid());
        let passage = copies.find(|text| !text.is_empty())?.get(..period)?;
        let letters: usize = passage.chars().filter(|it| it.is_alphabetic()).map(char::len_utf8).sum();
        let is_prose = self.fence.is_none() && 2 * letters >= period && !passage.contains(['|', '│', '║']);
        (is_prose || run >= DATA_BYTES).then(|| (passage.to_owned(), run))
    }
}

/// The Z array: for each index but the first, how many bytes from there on equal the start of `text`. It takes linear
/// time.
fn z_array(text: &[u8]) -> Vec<usize> {
    let mut lengths = vec![0; text.len()];
    // The match that reaches furthest so far.
    let mut known = 0..0;
    for place in 1..text.len() {
        let mut length = if place < known.end { lengths[place - known.start].min(known.end - place) } else { 0 };
        while text.get(place + length) == Some(&text[length]) {
            length += 1;
        }
        lengths[place] = length;
        if place + length > known.end {
            known = place..place + length;
        }
    }
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many bytes the text is found to loop.
    fn cut_at(text: &str) -> Option<usize> {
        let mut guard = LoopGuard::default();
        let mut loops_after = |character: char| {
            guard.push(character.encode_utf8(&mut [0; 4]));
            guard.has_found_loop()
        };
        text.char_indices().find(|&(_, character)| loops_after(character)).map(|(at, _)| at)
    }

    fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
        (1..=count).map(|number| line(number) + "\n").collect()
    }

    #[test]
    fn a_repeated_passage_is_found_soon_whatever_its_length() {
        let random = &mut fastrand::Rng::with_seed(1);
        for length in [1, 7, 60, 400, 3000, 8000] {
            let mut words = |length| (0..length).map(|_| random.lowercase()).collect::<String>();
            let text = words(500) + " " + &words(length).repeat(2000 / length + 6);
            let due = 500 + 1000.max(4 * length);
            assert!(cut_at(&text).is_some_and(|at| (due..=due + 256).contains(&at)), "{length}");
        }
    }

    #[test]
    fn loops_are_found_in_numbered_lists_other_scripts_and_code() {
        for text in [
            lines(60, |number| format!("{number}. The keeper lights the lamp.")),
            "灯台守はランプを灯す。".repeat(60),
            format!("```python\n{}", "    print(total)\n".repeat(400)),
            format!("😀{}", "哈".repeat(500)),
            "\n".repeat(7000),
        ] {
            assert!(cut_at(&text).is_some(), "{text:.40}");
        }
    }

    #[test]
    fn a_continued_reply_stays_in_its_code_block() {
        for (so_far, is_loop) in [("```\nprint", false), ("```\nprint\n```\n12", true)] {
            let mut guard = LoopGuard::new(Some(&Message::new(sconce_protocol::Role::Assistant, so_far)));
            guard.push(&format!(". {}", "print(total)\n".repeat(200)));
            assert_eq!(guard.has_found_loop(), is_loop, "{so_far}");
        }
    }

    #[test]
    fn tables_lists_and_code_with_regular_lines_are_no_loop() {
        for text in [
            lines(900, |row| format!("| {row} | {} | yes | no | not applicable |", row * row)),
            lines(60, |_| "| to be filled in | to be filled in | to be filled in |".into()),
            lines(900, |number| format!("{number}. Item {number} of the list")),
            lines(900, |number| format!("{number}.")),
            lines(99, |count| format!("{count} bottles of beer on the wall. Take one down and pass it around.")),
            format!("```c\n{}```", lines(900, |index| format!("    table[{index}] = lookup(table, {index});"))),
            format!("```python\n{}```", lines(100, |_| "print('Hello, world')".into())),
            format!("~~~\n```\n{}", lines(100, |_| "print('Hello, world')".into())),
            lines(16, |_| format!("├{}───┤\n{}│", "───┼".repeat(7), "│   ".repeat(8))),
            lines(40, |_| "│ to be filled in │ to be filled in │".into()),
            lines(20, |_| "⬜⬛".repeat(10)),
            lines(48, |hour| format!("{hour}.00 nothing is planned for this hour")),
            lines(32, |_| format!("[{}],", "0, ".repeat(32))),
            "Row, row, row your boat, gently down the stream.\n".repeat(12),
            include_str!("../../../../docs/commands.md").to_owned(),
            include_str!("../../weights/formats/k_quants.rs").to_owned(),
        ] {
            assert_eq!(cut_at(&text), None, "{text:.60}");
        }
    }
}
