//! Moves about in the conversation's tree: undoing, forking, pinning, and choosing and comparing versions.

use sconce_session::{Conversation, Header, Id, SavedConversation, Turn};

use super::Chat;
use super::focus::Focus;
use super::replying::gist;
use crate::pages::Comparison;

const QUOTED_CHARACTERS: usize = 40;

impl Chat {
    /// Takes back the last exchange, which stays in the history as a version.
    pub(super) fn undo_exchange(&mut self) -> Result<(), String> {
        let question = self.last_message().and_then(|id| self.transcript.conversation().get(id));
        let question = question.ok_or("There is nothing to undo.")?;
        let (id, parent, quote) = (question.id, question.parent, quote(question));
        self.transcript.change_turn(id, |turn| turn.undone = true);
        self.transcript.show_up_to(parent);
        self.editing = None;
        self.save(Some(id));
        self.note(format!("Took back {quote} and its reply. /redo brings them back."));
        Ok(())
    }

    pub(super) fn redo_exchange(&mut self) -> Result<(), String> {
        let conversation = self.transcript.conversation();
        let undone =
            conversation.versions_after(conversation.header.head).iter().filter_map(|id| conversation.get(*id));
        let id = undone.rev().find(|turn| turn.undone).ok_or("There is nothing to redo.")?.id;
        self.transcript.change_turn(id, |turn| turn.undone = false);
        self.transcript.show_version(id);
        self.save(Some(id));
        Ok(())
    }

    /// Goes on in a copy of the conversation, which ends with the exchange of `last`.
    pub(super) fn fork(&mut self, last: Option<Id>, title: String) -> Result<(), String> {
        let conversation = self.transcript.conversation();
        let path = conversation.path();
        let at = path.iter().position(|turn| Some(turn.id) == last).ok_or("There is nothing to fork yet.")?;
        let end = at + 1 + path[at + 1..].iter().take_while(|turn| !turn.is_user()).count();
        let turns: Vec<Turn> = path[..end].iter().map(|turn| Turn { undone: false, ..Turn::clone(turn) }).collect();
        let (old, ids) = (conversation.header.clone(), turns.iter().map(|turn| turn.id).collect::<Vec<_>>());
        let title = if title.is_empty() { format!("{} (fork)", old.title) } else { title };
        let note = format!("This is now “{title}”, a copy. /resume finds “{}” as it was.", old.title);
        let header = Header { id: self.new_id(), title, head: ids.last().copied(), ..old };
        self.show_conversation(Conversation::from(SavedConversation { header, turns }));
        self.saved_header = Header::default();
        ids.into_iter().for_each(|id| self.save(Some(id)));
        self.note(note);
        Ok(())
    }

    /// Pins or unpins the exchange that the turn belongs to, and returns a sentence that says so.
    pub(super) fn pin(&mut self, turn: Option<Id>, pinned: bool) -> Result<String, String> {
        let question = self.question_of(turn).ok_or("There is no message to pin.")?;
        let (id, quote) = (question.id, quote(question));
        self.transcript.change_turn(id, |turn| turn.pinned = pinned);
        self.save(Some(id));
        self.stop_reading_ahead();
        Ok(if pinned {
            format!("Pinned {quote} and its reply, so the model always sees them.")
        } else {
            format!("Unpinned {quote}.")
        })
    }

    /// The user's message in the exchange of this turn.
    pub(super) fn question_of(&self, turn: Option<Id>) -> Option<&Turn> {
        let conversation = self.transcript.conversation();
        std::iter::successors(conversation.get(turn?), |turn| conversation.get(turn.parent?)).find(|it| it.is_user())
    }

    /// Shows the next or the previous version in the last exchange.
    pub(super) fn switch_last_version(&mut self, step: isize) {
        let block = self.transcript.last_with_versions().and_then(|id| self.transcript.block_of(id));
        if block.and_then(|block| self.transcript.switch_version(block, step)).is_some() {
            self.save(None);
            // A version that is only looked at must not cost the KV cache of the one that the user comes back to.
            self.read_ahead.hold();
        }
    }

    /// Opens the nearest turn at or above `from` that has several versions, beside another of them.
    pub(super) fn compare(&mut self, from: Option<Id>) -> Result<(), String> {
        let conversation = self.transcript.conversation();
        let mut upwards = conversation.backwards().skip_while(|turn| Some(turn.id) != from);
        let turn = upwards.find(|turn| conversation.versions(turn).len() > 1);
        let turn =
            turn.ok_or("No turn has two versions yet. /retry makes one, and /retry MODEL with another model.")?;
        self.focus = Focus::Compare(Comparison::new(conversation.versions(turn), turn.id));
        Ok(())
    }
}

fn quote(turn: &Turn) -> String {
    let mut words = gist(turn).split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let start: String = words.by_ref().take(QUOTED_CHARACTERS).collect();
    format!("“{}{}”", start.trim_end(), if words.next().is_some() { "…" } else { "" })
}
