//! Adds up the text that would be attached, and says where it is if there is too much.

use std::cmp::Reverse;
use std::collections::HashMap;

use sconce_session::{MESSAGE_LIMIT, format};

const LARGEST_NAMED: usize = 3;

#[derive(Default)]
pub struct Tally {
    total: u64,
    by_part: HashMap<String, u64>,
}

impl Tally {
    /// Counts bytes towards `part`, which is a file or a folder that the user could leave out.
    pub fn add(&mut self, part: &str, bytes: u64) {
        self.total += bytes;
        *self.by_part.entry(part.to_owned()).or_default() += bytes;
    }

    pub fn is_over_limit(&self) -> bool {
        self.total > MESSAGE_LIMIT as u64
    }

    /// The sentences that refuse `subject`. `is_whole` says that everything in it has been counted.
    pub fn refusal(&self, subject: &str, is_whole: bool) -> String {
        let mut parts: Vec<(&String, &u64)> = self.by_part.iter().collect();
        parts.sort_unstable_by_key(|&(name, bytes)| (Reverse(bytes), name));
        let largest: Vec<String> = parts
            .iter()
            .take(LARGEST_NAMED)
            .map(|(name, bytes)| format!("{name} ({})", format::bytes(**bytes)))
            .collect();
        let so_far = if is_whole { "" } else { " so far" };
        let limit = format::bytes(MESSAGE_LIMIT as u64);
        let largest = largest.join(", ");
        format!("{subject} cannot be attached: the text is over the limit of {limit}. Largest{so_far}: {largest}.")
    }
}
