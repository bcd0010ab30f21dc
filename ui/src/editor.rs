//! The line editor for the composer and for search fields, with readline's keys.

use std::ops::Range;

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::style::Style;
use unicode_segmentation::UnicodeSegmentation;

use crate::command::{SIGILS, escape, message_in};
use crate::format;
use crate::text::{Row, Span, wrap};

/// A paste with more lines or characters than these shows as a chip: a short label in place of its text.
const CHIP_LINES: usize = 10;
const CHIP_CHARACTERS: usize = 1000;
/// Any text with more bytes than this shows as a chip, since it would slow every frame.
const LONGEST_SHOWN: usize = 20_000;
/// The most bytes of a paste that a search or filter field takes.
const LONGEST_FIELD: usize = 1000;
const MAX_UNDO_STEPS: usize = 100;
/// The most bytes in the undo history. Each step holds a copy of the draft, so a huge draft gets few.
const MAX_UNDO_BYTES: usize = 16_000_000;

#[derive(Clone, Debug, Default)]
struct Draft {
    /// The whole text, including that of the chips.
    text: String,
    cursor: usize,
    /// The chips, in order. A chip is moved over and deleted as one character.
    chips: Vec<Chip>,
    /// Whether the leading `/` or `!` came from elsewhere than the keyboard, and so starts no command.
    literal: bool,
}

#[derive(Clone, Debug)]
struct Chip {
    bytes: Range<usize>,
    label: String,
}

#[derive(Debug, Default)]
pub(crate) struct Editor {
    draft: Draft,
    undo: Vec<Draft>,
    killed: String,
    /// Whether the last edit typed a letter, so that the next letter shares its undo step.
    in_word: bool,
}

/// An editor's rows, and the cursor's place in them.
pub(crate) struct EditorLayout {
    pub rows: Vec<Row>,
    pub line: usize,
    pub column: usize,
}

impl Editor {
    pub fn text(&self) -> &str {
        &self.draft.text
    }

    pub fn is_empty(&self) -> bool {
        self.draft.text.is_empty()
    }

    /// The text as one would have to type it: a pasted leading `/` or `!` is doubled.
    pub fn typed(&self) -> String {
        if self.draft.literal { escape(&self.draft.text) } else { self.draft.text.clone() }
    }

    /// The message that the text would send, unless it is a command.
    pub fn message(&self) -> Option<&str> {
        if self.draft.literal { Some(self.draft.text.trim_end()) } else { message_in(&self.draft.text) }
    }

    pub fn is_shell_command(&self) -> bool {
        self.message().is_none() && self.draft.text.starts_with('!')
    }

    /// Makes a shell command a message, because not all of it was typed as one.
    pub fn disarm(&mut self) {
        self.draft.literal |= self.is_shell_command();
    }

    /// Shows the text of every chip, and returns whether there was any.
    pub fn expand_chips(&mut self) -> bool {
        !std::mem::take(&mut self.draft.chips).is_empty()
    }

    /// The word that ends at the cursor and where it starts, unless it has over `longest` bytes or lies in a chip.
    pub fn word_at_cursor(&self, longest: usize) -> Option<(usize, &str)> {
        let Draft { text, cursor, chips, .. } = &self.draft;
        let from = text.ceil_char_boundary(cursor.saturating_sub(longest));
        let word = text[from..*cursor].rsplit(char::is_whitespace).next()?;
        let start = cursor - word.len();
        let is_whole = (start > from || from == 0) && text[*cursor..].chars().next().is_none_or(char::is_whitespace);
        let is_in_chip = chips.iter().any(|chip| chip.bytes.end > start && chip.bytes.start < *cursor);
        (is_whole && !is_in_chip).then_some((start, word))
    }

    pub fn replace_to_cursor(&mut self, start: usize, text: &str) {
        self.replace(start..self.draft.cursor, text);
    }

    /// The text after the last long paste, or all of it if there is none.
    pub fn after_last_chip(&self) -> &str {
        &self.draft.text[self.draft.chips.last().map_or(0, |chip| chip.bytes.end)..]
    }

    /// Replaces the whole text, as one step that can be undone.
    pub fn set(&mut self, text: &str) {
        self.replace(0..self.draft.text.len(), &plain_newlines(text));
        self.draft.literal = false;
        if text.len() > LONGEST_SHOWN {
            self.add_chip(0..self.draft.text.len());
        }
    }

    /// Replaces the text by another form of the same draft, which does not make a message a shell command, nor a paste a
    /// command of any kind.
    pub fn revise(&mut self, text: &str) {
        let (was_literal, was_shell_command) = (self.draft.literal, self.is_shell_command());
        self.set(text);
        self.draft.literal = was_literal && text.starts_with(SIGILS);
        if !was_shell_command {
            self.disarm();
        }
    }

    pub fn insert(&mut self, text: &str) {
        self.replace(self.draft.cursor..self.draft.cursor, text);
    }

    pub fn paste(&mut self, text: &str) {
        let (text, start) = (plain_newlines(text), self.draft.cursor);
        self.insert(&text);
        let long = text.lines().count() > CHIP_LINES || text.chars().count() > CHIP_CHARACTERS;
        if long {
            self.add_chip(start..self.draft.cursor);
        }
        let one_command = !long && !text.trim_end().contains('\n') && !text.starts_with("//");
        self.draft.literal |= start == 0 && text.starts_with('/') && !one_command;
    }

    /// Removes `text` if it has just been pasted.
    pub fn remove_paste(&mut self, text: &str) {
        if let Some(before) = self.draft.text[..self.draft.cursor].strip_suffix(&*plain_newlines(text)) {
            self.replace_to_cursor(before.len(), "");
        }
    }

    /// Pastes into a field of one line.
    pub fn paste_words(&mut self, text: &str) {
        let start = &text[..text.floor_char_boundary(LONGEST_FIELD)];
        self.insert(&start.split_whitespace().collect::<Vec<_>>().join(" "));
    }

    fn add_chip(&mut self, bytes: Range<usize>) {
        let text = &self.draft.text[bytes.clone()];
        let size = match text.lines().count() {
            0 | 1 => format::plural(text.chars().count(), "character"),
            lines => format::plural(lines, "line"),
        };
        let index = self.draft.chips.partition_point(|chip| chip.bytes.start < bytes.start);
        self.draft.chips.insert(index, Chip { bytes, label: format!("[pasted {size}]") });
    }

    /// Applies a key that types, deletes or moves within a line. Others do nothing.
    pub fn key(&mut self, key: KeyEvent) {
        use KeyCode::{Backspace, Char, Delete, End, Home, Left, Right};
        let cursor = self.draft.cursor;
        let control = key.modifiers.contains(KeyModifiers::CONTROL);
        let alt = key.modifiers.contains(KeyModifiers::ALT);
        if let Some(c) = typed_char(key) {
            return self.type_char(c);
        }
        match (key.code, control, alt) {
            (Left, false, false) | (Char('b'), true, _) => self.draft.cursor = self.before(cursor),
            (Right, false, false) | (Char('f'), true, _) => self.draft.cursor = self.after(cursor),
            (Left, ..) | (Char('b'), _, true) => self.draft.cursor = self.word_start(char::is_alphanumeric),
            (Right, ..) | (Char('f'), _, true) => self.draft.cursor = self.word_end(),
            (Home, ..) | (Char('a'), true, _) => self.draft.cursor = self.line_start(),
            (End, ..) | (Char('e'), true, _) => self.draft.cursor = self.line_end(),
            (Backspace, false, false) | (Char('h'), true, _) => self.replace(self.before(cursor)..cursor, ""),
            (Delete, false, false) | (Char('d'), true, _) => self.replace(cursor..self.after(cursor), ""),
            (Backspace, ..) => self.kill(self.word_start(char::is_alphanumeric)..cursor),
            (Delete, ..) | (Char('d'), _, true) => self.kill(cursor..self.word_end()),
            (Char('w'), true, _) => self.kill(self.word_start(|c| !c.is_whitespace())..cursor),
            (Char('u'), true, _) => self.kill(self.line_start().min(self.before(cursor))..cursor),
            (Char('k'), true, _) => self.kill(cursor..self.line_end().max(self.after(cursor))),
            (Char('y'), true, _) => self.paste(&self.killed.clone()),
            // Terminals report Ctrl+_ as any of these.
            (Char('_' | '7' | '/' | '-'), true, _) => self.undo(),
            _ => {}
        }
        self.in_word = false;
    }

    fn type_char(&mut self, c: char) {
        if self.in_word {
            self.splice(self.draft.cursor..self.draft.cursor, c.encode_utf8(&mut [0; 4]));
        } else {
            self.insert(c.encode_utf8(&mut [0; 4]));
        }
        self.draft.literal &= c != '!' || self.draft.cursor > 1;
        self.in_word = !c.is_whitespace();
    }

    fn undo(&mut self) {
        if let Some(draft) = self.undo.pop() {
            self.draft = draft;
        }
    }

    /// Drops the text that Ctrl+_ and Ctrl+Y could bring back.
    pub fn forget_past(&mut self) {
        (self.undo, self.killed, self.in_word) = (Vec::new(), String::new(), false);
    }

    fn kill(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.killed = self.draft.text[range.clone()].to_owned();
            self.replace(range, "");
        }
    }

    fn replace(&mut self, range: Range<usize>, text: &str) {
        if range.is_empty() && text.is_empty() {
            return;
        }
        let kept = MAX_UNDO_STEPS.min(MAX_UNDO_BYTES / self.draft.text.len().max(1));
        self.undo.drain(..self.undo.len().saturating_sub(kept));
        self.undo.push(self.draft.clone());
        self.in_word = false;
        self.splice(range, text);
    }

    fn splice(&mut self, range: Range<usize>, text: &str) {
        let draft = &mut self.draft;
        draft.chips.retain(|chip| chip.bytes.end <= range.start || chip.bytes.start >= range.end);
        for chip in draft.chips.iter_mut().filter(|chip| chip.bytes.start >= range.end) {
            let start = chip.bytes.start - range.len() + text.len();
            chip.bytes = start..start + chip.bytes.len();
        }
        draft.cursor = range.start + text.len();
        // Unlike `replace_range`, `drain` and `insert_str` never go byte by byte.
        draft.text.drain(range.clone());
        draft.text.insert_str(range.start, text);
        // Only typing it there makes a leading `!` run a command.
        if range.start == 0 {
            draft.literal = draft.text.starts_with('!');
        }
    }

    /// The start of the grapheme or chip that ends at `at`.
    fn before(&self, at: usize) -> usize {
        match self.draft.chips.iter().rfind(|chip| chip.bytes.end <= at) {
            Some(chip) if chip.bytes.end == at => chip.bytes.start,
            chip => {
                let text = &self.draft.text[chip.map_or(0, |chip| chip.bytes.end)..at];
                at - text.graphemes(true).next_back().map_or(0, str::len)
            }
        }
    }

    /// The end of the grapheme or chip that starts at `at`.
    fn after(&self, at: usize) -> usize {
        match self.draft.chips.iter().find(|chip| chip.bytes.start >= at) {
            Some(chip) if chip.bytes.start == at => chip.bytes.end,
            chip => {
                let text = &self.draft.text[at..chip.map_or(self.draft.text.len(), |chip| chip.bytes.start)];
                at + text.graphemes(true).next().map_or(0, str::len)
            }
        }
    }

    fn back_while(&self, mut at: usize, holds: impl Fn(&str) -> bool) -> usize {
        while at > 0 && holds(&self.draft.text[self.before(at)..at]) {
            at = self.before(at);
        }
        at
    }

    fn forward_while(&self, mut at: usize, holds: impl Fn(&str) -> bool) -> usize {
        while at < self.draft.text.len() && holds(&self.draft.text[at..self.after(at)]) {
            at = self.after(at);
        }
        at
    }

    fn word_start(&self, in_word: fn(char) -> bool) -> usize {
        let end = self.back_while(self.draft.cursor, |unit| !unit.contains(in_word));
        self.back_while(end, |unit| unit.contains(in_word))
    }

    fn word_end(&self) -> usize {
        let start = self.forward_while(self.draft.cursor, |unit| !unit.contains(char::is_alphanumeric));
        self.forward_while(start, |unit| unit.contains(char::is_alphanumeric))
    }

    fn line_start(&self) -> usize {
        self.back_while(self.draft.cursor, |unit| unit != "\n")
    }

    fn line_end(&self) -> usize {
        self.forward_while(self.draft.cursor, |unit| unit != "\n")
    }

    /// Moves the cursor a row up or down, and returns whether there was such a row.
    pub fn move_rows(&mut self, step: isize, width: usize) -> bool {
        let layout = self.lay_out(width, Style::new());
        let Some(row) = layout.line.checked_add_signed(step).and_then(|line| layout.rows.get(line)) else {
            return false;
        };
        let under = row.cells().take_while(|cell| cell.columns.start <= layout.column).last();
        let Some(target) = under.and_then(|cell| cell.source) else { return false };
        // A chip that wraps is on both rows.
        let cursor = self.draft.cursor;
        self.draft.cursor = if step > 0 && target.start == cursor { self.after(cursor) } else { target.start };
        true
    }

    pub fn lay_out(&self, width: usize, chip_style: Style) -> EditorLayout {
        let Draft { text, cursor, chips, .. } = &self.draft;
        let (mut rows, mut line) = (Vec::new(), Vec::new());
        // Each line ends in a cell for the cursor to stand on.
        let mut end_line = |line: &mut Vec<Span>, at: usize| {
            line.push(Span::symbol(" ", Style::new(), at..at + 1));
            rows.extend(wrap(&std::mem::take(line), width));
        };
        let mut at = 0;
        for chip in chips.iter().map(Some).chain([None]) {
            for piece in text[at..chip.map_or(text.len(), |chip| chip.bytes.start)].split_inclusive('\n') {
                line.push(Span::verbatim(piece.trim_end_matches('\n'), Style::new(), at));
                at += piece.len();
                if piece.ends_with('\n') {
                    end_line(&mut line, at - 1);
                }
            }
            if let Some(chip) = chip {
                line.push(Span::symbol(&chip.label, chip_style, chip.bytes.clone()));
                at = chip.bytes.end;
            }
        }
        end_line(&mut line, at);

        let line = rows.iter().position(|row| row.sources().any(|source| source.contains(cursor))).unwrap_or(0);
        let cell = rows[line].cells().find(|cell| cell.source.as_ref().is_some_and(|source| source.contains(cursor)));
        EditorLayout { line, column: cell.map_or(0, |cell| cell.columns.start), rows }
    }
}

/// The character that a key types, if it does. Windows reports AltGr as Ctrl and Alt together.
pub(crate) fn typed_char(key: KeyEvent) -> Option<char> {
    let plain = key.modifiers.contains(KeyModifiers::CONTROL) == key.modifiers.contains(KeyModifiers::ALT);
    key.code.as_char().filter(|_| plain && !key.modifiers.contains(KeyModifiers::SUPER))
}

fn plain_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
