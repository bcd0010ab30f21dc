//! A conversation as a tree: retrying or editing adds a sibling, so no version is ever lost.

use std::collections::{HashMap, HashSet};

use sconce_protocol::Usage;

use crate::{Header, Id, ReplyMetadata, SavedConversation, Settings, Turn};

#[derive(Debug, Default)]
pub struct Conversation {
    pub header: Header,
    turns: HashMap<Id, Turn>,
    /// The versions that follow each turn, oldest first. The first turns are under `None`.
    children: HashMap<Option<Id>, Vec<Id>>,
    /// The models that have written in the conversation, and the one that is loaded.
    models: HashSet<String>,
}

impl From<SavedConversation> for Conversation {
    fn from(saved: SavedConversation) -> Self {
        let head = saved.header.head;
        let mut conversation = Self::new(saved.header);
        conversation.header.head = None;
        for mut turn in saved.turns {
            // Parents come first, so no stored file can make a cycle.
            if turn.parent.is_some_and(|parent| conversation.get(parent).is_none()) {
                turn.parent = conversation.header.head;
            }
            // A kill may have come between a call and the end of its request.
            turn.end_round(&Usage::default());
            if conversation.get(turn.id).is_none() {
                conversation.add(turn);
            }
        }
        match head {
            Some(head) if conversation.get(head).is_some() => conversation.select(head),
            None if conversation.newest_after(None).is_none() => conversation.header.head = None,
            _ => {}
        }
        conversation
    }
}

impl Conversation {
    pub fn new(header: Header) -> Self {
        Self { header, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn get(&self, id: Id) -> Option<&Turn> {
        self.turns.get(&id)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut Turn> {
        self.turns.get_mut(&id)
    }

    /// Adds the turn and makes it the head.
    pub fn add(&mut self, turn: Turn) {
        self.models.extend(turn.reply.iter().flat_map(ReplyMetadata::models).map(str::to_owned));
        self.children.entry(turn.parent).or_default().push(turn.id);
        self.header.head = Some(turn.id);
        self.turns.insert(turn.id, turn);
    }

    pub fn add_model(&mut self, name: &str) {
        if !self.models.contains(name) && !self.is_empty() {
            self.models.insert(name.to_owned());
        }
    }

    /// Whether the status line alone would not tell which model wrote a reply.
    pub fn has_several_models(&self) -> bool {
        self.models.len() > 1
    }

    /// Removes a turn that nothing follows.
    pub fn remove(&mut self, id: Id) -> Option<Turn> {
        let turn = self.turns.remove(&id)?;
        self.children.entry(turn.parent).or_default().retain(|child| *child != id);
        Some(turn)
    }

    /// Selects this version, and the newest of all that follows it.
    pub fn select(&mut self, mut id: Id) {
        while let Some(child) = self.newest_after(Some(id)) {
            id = child;
        }
        self.header.head = Some(id);
    }

    /// The newest version that follows `parent`, unless it has been undone.
    fn newest_after(&self, parent: Option<Id>) -> Option<Id> {
        let newest = self.get(*self.versions_after(parent).last()?)?;
        (!newest.undone).then_some(newest.id)
    }

    /// Selects the versions that hold the most of these words, and returns whether that changed the selection.
    pub fn show_words(&mut self, words: &str) -> bool {
        let words: Vec<String> = words.split_whitespace().take(u64::BITS as usize).map(str::to_lowercase).collect();
        let (shown, mut best) = (self.header.head, None);
        // The stack holds each turn to visit, with a bit for every word that the turns before it hold.
        let mut open = vec![(None, 0_u64)];
        while let Some((parent, before)) = open.pop() {
            for turn in self.children.get(&parent).into_iter().flatten().filter_map(|id| self.get(*id)) {
                let text = turn.to_text().to_lowercase();
                let held =
                    (0..).zip(&words).fold(before, |held, (bit, word)| held | u64::from(text.contains(word)) << bit);
                best = best.max(Some((held.count_ones(), Some(turn.id) == shown, turn.id)));
                open.push((Some(turn.id), held));
            }
        }
        if let Some((.., id)) = best {
            self.select(id);
        }
        self.header.head != shown
    }

    /// The turn and its siblings, oldest first.
    pub fn versions(&self, turn: &Turn) -> &[Id] {
        self.versions_after(turn.parent)
    }

    /// The turns that follow `parent`, oldest first.
    pub fn versions_after(&self, parent: Option<Id>) -> &[Id] {
        self.children.get(&parent).map_or(&[], Vec::as_slice)
    }

    /// The turns of the selected versions, newest first.
    pub fn backwards(&self) -> impl Iterator<Item = &Turn> {
        std::iter::successors(self.header.head.and_then(|head| self.get(head)), |turn| self.get(turn.parent?))
    }

    /// The turns of the selected versions, oldest first.
    pub fn path(&self) -> Vec<&Turn> {
        let mut path: Vec<_> = self.backwards().collect();
        path.reverse();
        path
    }

    pub fn last_reply(&self) -> Option<&Turn> {
        self.backwards().find(|turn| turn.is_reply())
    }

    /// The settings in force: the conversation's own, then its persona's, then the system prompt that it has taken
    /// from its model, then the model's defaults.
    pub fn settings(&self, model_defaults: &Settings) -> Settings {
        let adopted = Settings { system: self.header.model_system.clone(), ..Settings::default() };
        let persona = self.header.persona.as_ref().map(|persona| persona.settings.clone()).unwrap_or_default();
        self.header.settings.or(&persona).or(&adopted).or(model_defaults)
    }
}
