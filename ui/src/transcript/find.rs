//! Searches the transcript, for `/find`.

use sconce_session::{ReplyMetadata, Turn};

use super::Transcript;
use super::block::source_of;

pub(crate) struct Matches {
    pub query: String,
    /// The block and source offset of each match, in order. The list is never empty.
    pub places: Vec<(usize, usize)>,
    pub current: usize,
}

impl Matches {
    /// Whether the match that covers this byte is the current one. Returns `None` if no match covers it.
    pub(super) fn covering(&self, block: usize, offset: usize) -> Option<bool> {
        let index = self.places.partition_point(|place| *place <= (block, offset)).checked_sub(1)?;
        let (found_in, start) = self.places[index];
        (found_in == block && offset < start + self.query.len()).then_some(index == self.current)
    }
}

impl Transcript {
    /// Finds `query` in any case, and shows the last match.
    pub fn find(&mut self, query: &str) -> Option<Matches> {
        let wanted = fold_case(query);
        // The source of a turn that is only a message is known without laying it out.
        let is_plain = |turn: &&Turn| {
            let has_remarks = |reply: &ReplyMetadata| !reply.diagnostics.is_empty() || !reply.broken_calls.is_empty();
            turn.rounds.is_empty()
                && turn.message.tool_calls.is_empty()
                && !turn.reply.as_ref().is_some_and(has_remarks)
        };
        let mut places = Vec::new();
        for block in 0..self.blocks.len() {
            let text = match self.turn_at(block).filter(is_plain) {
                Some(turn) => fold_case(&source_of(&turn.message).0),
                None => fold_case(&self.sheet(block).source),
            };
            places.extend(text.match_indices(&wanted).map(|(offset, _)| (block, offset)));
        }
        let mut matches = Matches { query: query.to_owned(), current: places.len().checked_sub(1)?, places };
        self.step_match(&mut matches, 0);
        Some(matches)
    }

    /// Shows the match `step` further on, going round at the ends.
    pub fn step_match(&mut self, matches: &mut Matches, step: isize) {
        matches.current = (matches.current as isize + step).rem_euclid(matches.places.len() as isize) as usize;
        let (block, offset) = matches.places[matches.current];
        if block < self.blocks.len() && !self.reveal_text(block, offset) {
            self.blocks[block].unfolded = Some(true);
            self.reveal_text(block, offset);
        }
    }
}

/// Turns text into lower case, wherever that keeps the byte offsets.
fn fold_case(text: &str) -> String {
    text.chars()
        .map(|c| c.to_lowercase().next().filter(|lower| lower.len_utf8() == c.len_utf8()).unwrap_or(c))
        .collect()
}
