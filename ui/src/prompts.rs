//! Earlier prompts, for Up, Down and Ctrl+R.

#[derive(Debug, Default)]
pub(crate) struct Prompts {
    /// Oldest first, as they would be typed.
    entries: Vec<String>,
    /// The entry in the composer, and the draft that it displaced.
    recalled: Option<(usize, String)>,
}

impl Prompts {
    pub fn add(&mut self, typed: &str) {
        if let Some((_, draft)) = self.recalled.take() {
            self.add(&draft);
        }
        if !typed.trim().is_empty() && self.entries.last().is_none_or(|last| last != typed) {
            self.entries.push(typed.to_owned());
        }
    }

    pub fn older(&mut self, shown: String) -> Option<String> {
        let index = self.recalled.as_ref().map_or(self.entries.len(), |(index, _)| *index).checked_sub(1)?;
        let draft = self.leave(shown);
        self.recalled = Some((index, draft));
        Some(self.entries[index].clone())
    }

    pub fn newer(&mut self, shown: String) -> Option<String> {
        let index = self.recalled.as_ref()?.0 + 1;
        let draft = self.leave(shown);
        let Some(entry) = self.entries.get(index) else { return Some(draft) };
        self.recalled = Some((index, draft));
        Some(entry.clone())
    }

    /// Keeps the changes made to a recalled entry, and gives the displaced draft.
    fn leave(&mut self, shown: String) -> String {
        let Some((index, draft)) = self.recalled.take() else { return shown };
        if !shown.is_empty() {
            self.entries[index] = shown;
        }
        draft
    }

    /// The entries that hold `query`, newest first.
    pub fn matching(&self, query: &str) -> impl Iterator<Item = &str> {
        let query = query.to_lowercase();
        self.entries.iter().rev().map(String::as_str).filter(move |entry| entry.to_lowercase().contains(&query))
    }
}
