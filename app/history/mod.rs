//! Conversations, saved in SQLite as they happen.
//!
//! The chat speaks to [`Storage`], which has two threads. The first writes drafts and changes to the journal, a folder
//! of plain files that no other program locks. The second takes the changes into the database when it can. A
//! command uses [`Archive`], which has no thread.

mod archive;
mod caches;
mod change;
pub mod code;
mod database;
mod database_thread;
mod erase;
pub mod export;
mod journal;
mod pictures;
mod rescue;
mod salvage;
mod schema;
mod search;
mod storage;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior};
use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Id, SavedConversation, Summary, Turn};

pub use self::archive::{Archive, LAST, NotSaved};
pub use self::caches::cache_file;
pub use self::change::Change;
use self::database::Database;
pub use self::database_thread::{HistoryAtStart, Job, Resume};
use self::erase::Traces;
pub use self::storage::{Storage, Unsent};
use crate::paths;

type DatabaseError = Box<dyn std::error::Error>;

/// The model that a chat loaded last.
pub fn last_model() -> Option<String> {
    History::at(paths::history_file()).last_model()
}

/// An id from which a run can count up without meeting another run's.
pub fn random_id() -> Id {
    (RandomState::new().hash_one(std::process::id()) >> 2) as Id
}

/// The database, and over it the changes that it has not taken yet. Reading sees both.
struct History {
    database: Database,
    /// The changes that the database has not taken yet, by their numbers in the journal.
    unsaved: BTreeMap<u64, Arc<Change>>,
    unsaved_model: Option<String>,
    /// The conversations that are known to be deleted.
    deleted: HashSet<Id>,
    /// The conversation that was read or changed last.
    current: Option<Id>,
    /// Conversations from a file that has moved away. One is written to the new file when it is next changed.
    carried: HashMap<Id, SavedConversation>,
}

impl History {
    fn at(path: PathBuf) -> Self {
        let (unsaved, deleted, carried) = Default::default();
        Self { database: Database::at(path), unsaved, unsaved_model: None, deleted, current: None, carried }
    }

    fn add(&mut self, number: u64, change: Arc<Change>) {
        if let Some(last) = self.unsaved.last_entry().filter(|last| change.supersedes(last.get())) {
            last.remove();
        }
        self.current = Some(change.conversation());
        self.unsaved.insert(number, change);
    }

    /// Writes the unsaved changes in one transaction. Changes to deleted conversations are left for
    /// [`Self::deletions`].
    fn save(&mut self, timeout: Duration) -> Result<(), DatabaseError> {
        if self.unsaved.is_empty() && self.unsaved_model.is_none() {
            return Ok(());
        }
        let (deleted, arrived) = self.database.write(timeout, |database| {
            let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let (deleted, mut arrived) = (erase::deleted(&transaction)?, HashSet::new());
            for change in self.unsaved.values().filter(|change| !deleted.contains(&change.conversation())) {
                let id = change.conversation();
                if let Some(saved) = self.carried.get(&id).filter(|_| arrived.insert(id)) {
                    saved.turns.iter().try_for_each(|turn| change::write_turn(&transaction, &saved.header, turn))?;
                }
                change.write(&transaction)?;
            }
            if let Some(name) = &self.unsaved_model {
                transaction.execute("INSERT OR REPLACE INTO state VALUES ('model', ?1)", [name])?;
            }
            transaction.commit()?;
            Ok((deleted, arrived))
        })?;
        self.unsaved.retain(|_, change| deleted.contains(&change.conversation()));
        self.unsaved_model = None;
        self.carried.retain(|id, _| !arrived.contains(id));
        Ok(())
    }

    /// The conversations that other chats have deleted since the last call, or that this one has changed since their
    /// deletion. Each comes with the messages that were sent to it too late.
    fn deletions(&mut self) -> HashMap<Id, Vec<Turn>> {
        // A file that cannot be read is reported when it is needed.
        let deleted = self.database.read(erase::deleted).unwrap_or_default();
        let mut news: HashMap<_, _> = deleted.difference(&self.deleted).map(|id| (*id, Vec::new())).collect();
        self.deleted.extend(deleted);
        for (_, change) in self.unsaved.extract_if(.., |_, change| self.deleted.contains(&change.conversation())) {
            news.entry(change.conversation()).or_default().extend(change.turn().filter(|turn| turn.is_user()).cloned());
        }
        news
    }

    /// Removes the conversation's rows, and returns whether that has left [`erase::Traces`].
    fn delete(&mut self, conversation: Id, timeout: Duration) -> Result<bool, DatabaseError> {
        let removed = self.database.write(timeout, |database| erase::remove_rows(database, conversation));
        let has_left_traces = removed.is_ok();
        if removed.is_err() && !self.is_only_in_journal(conversation) {
            removed?;
        }
        self.unsaved.retain(|_, change| change.conversation() != conversation);
        self.carried.remove(&conversation);
        self.deleted.insert(conversation);
        Ok(has_left_traces)
    }

    /// Erases the traces of deleted conversations. `are_known` says that there are some.
    fn erase(&mut self, places: &[Traces], timeout: Duration, are_known: bool) -> Result<(), Diagnostic> {
        let erased = places.iter().try_for_each(|traces| {
            // A file that cannot be read is reported elsewhere, unless it is known to hold traces.
            if self.database.read(|database| traces.remain(database)).unwrap_or(are_known) {
                self.database.write(timeout, |database| traces.erase(database))?;
            }
            Ok(())
        });
        erased.map_err(|error: DatabaseError| {
            let message = format!("Text of a deleted conversation is still in this file or its log: {error}.");
            let hint =
                format!("{} sconce tries again when a chat exits and when one starts.", database::hint_for(&error));
            Diagnostic::new(Code::WriteFailed, self.subject(), message, hint)
        })
    }

    /// Whether a conversation has never reached the database. Its first change may also be waiting because a kill came
    /// just after the database took it, so the database is asked.
    fn is_only_in_journal(&mut self, id: Id) -> bool {
        self.unsaved.values().any(|change| change.conversation() == id && change.starts_conversation())
            && !matches!(self.database.read(|database| read_conversation(database, id)), Ok(Some(_)))
    }

    /// Lets go of the file if it has moved, and returns whether it had. The next save makes a new file.
    fn follow_move(&mut self) -> Result<bool, DatabaseError> {
        if !self.database.has_moved() {
            return Ok(false);
        }
        let in_use: HashSet<Id> =
            self.unsaved.values().map(|change| change.conversation()).chain(self.current).collect();
        for id in in_use {
            // What cannot be read, as in a damaged file, stays in that file.
            if let Ok(Some(mut saved)) = self.database.read(|database| read_conversation(database, id)) {
                let _ = self.database.read(|database| pictures::read(database, &mut saved.turns));
                self.carried.insert(id, saved);
            }
        }
        self.database.leave_moved_file()?;
        Ok(true)
    }

    fn open(&mut self, conversation: Id) -> Result<SavedConversation, Diagnostic> {
        let mut saved = self.load(conversation).map_err(|error| self.unreadable(&error))?;
        if saved.turns.is_empty() {
            let (message, hint) = ("That conversation has been deleted.", "Open another one.");
            return Err(Diagnostic::new(Code::HistoryUnreadable, self.subject(), message, hint));
        }
        if saved.turns.iter().flat_map(Turn::pictures).any(|picture| picture.file().is_none()) {
            self.read(|database| pictures::read(database, &mut saved.turns))?;
        }
        self.current = Some(conversation);
        Ok(saved)
    }

    /// Reads a conversation without the files of its stored pictures.
    fn load(&mut self, id: Id) -> Result<SavedConversation, DatabaseError> {
        let changes: Vec<_> = self.unsaved.values().filter(|change| change.conversation() == id).collect();
        let stored = match self.database.read(|database| read_conversation(database, id)) {
            Err(_) if changes.iter().any(|change| change.starts_conversation()) => None,
            stored => stored?,
        };
        let mut saved = stored.or_else(|| self.carried.get(&id).cloned()).unwrap_or_default();
        changes.iter().try_for_each(|change| change.apply(&mut saved))?;
        Ok(saved)
    }

    /// The conversations with unsaved turns, most recently extended first.
    fn unsaved_conversations(&self) -> Vec<Id> {
        let added = self.unsaved.values().rev().filter(|change| change.turn().is_some());
        let mut seen = HashSet::new();
        added.map(|change| change.conversation()).filter(|id| seen.insert(*id)).collect()
    }

    /// The conversation that was added to last.
    fn latest(&mut self) -> Result<Option<Id>, Diagnostic> {
        for id in self.unsaved_conversations() {
            if self.load(id).is_ok_and(|saved| !saved.turns.is_empty()) {
                return Ok(Some(id));
            }
        }
        let query = "SELECT id FROM conversations ORDER BY updated_at DESC, id DESC LIMIT 1";
        self.read(|database| Ok(database.query_row(query, [], |row| row.get(0)).optional()?))
    }

    /// The latest conversation in which a chat has sent a message, so that a script's `ask` does not displace it. If
    /// there is none, it is the latest of all.
    fn latest_chat(&mut self) -> Result<Option<Id>, Diagnostic> {
        for id in self.unsaved_conversations() {
            if self.load(id).is_ok_and(|saved| saved.turns.iter().any(|turn| turn.prompt().is_some())) {
                return Ok(Some(id));
            }
        }
        let query = "SELECT id FROM conversations
            WHERE EXISTS (SELECT 1 FROM turns WHERE conversation = conversations.id AND prompt IS NOT NULL)
            ORDER BY updated_at DESC, id DESC LIMIT 1";
        match self.read(|database| Ok(database.query_row(query, [], |row| row.get(0)).optional()?))? {
            None => self.latest(),
            found => Ok(found),
        }
    }

    fn ids(&mut self) -> Result<BTreeSet<Id>, Diagnostic> {
        let mut ids: BTreeSet<Id> = self.read(|database| {
            let mut rows = database.prepare("SELECT id FROM conversations")?;
            Ok(rows.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
        })?;
        ids.extend(self.unsaved_conversations());
        Ok(ids)
    }

    /// The conversations that hold every word of `words`, in their title or their text, newest first. If the file
    /// cannot be read, they are only those that wait to be saved.
    fn search(&mut self, words: &str) -> (Vec<Summary>, Option<Diagnostic>) {
        let unsaved = self.unsaved_conversations();
        let mut found: Vec<_> = unsaved.iter().filter_map(|id| search::summary(&self.load(*id).ok()?, words)).collect();
        match self.read(|database| search::search(database, words)) {
            Ok(stored) => found.extend(stored.into_iter().filter(|summary| !unsaved.contains(&summary.id))),
            Err(problem) => return (found, Some(problem)),
        }
        (found, None)
    }

    /// The last messages that the user sent in a chat, oldest first, each with its conversation.
    fn prompts(&mut self, limit: u32) -> Result<Vec<(Id, String)>, Diagnostic> {
        let mut prompts: Vec<(Id, String)> = self.read(|database| {
            let query = "SELECT conversation, prompt FROM turns WHERE prompt != '' ORDER BY position DESC LIMIT ?1";
            Ok(database.prepare(query)?.query_map([limit], |row| row.try_into())?.collect::<Result<_, _>>()?)
        })?;
        prompts.reverse();
        for change in self.unsaved.values() {
            prompts.extend(change.turn().and_then(Turn::prompt).map(|text| (change.conversation(), text.to_owned())));
        }
        Ok(prompts)
    }

    fn last_model(&mut self) -> Option<String> {
        let query = "SELECT value FROM state WHERE key = 'model'";
        self.database.read(|database| Ok(database.query_row(query, [], text).optional()?)).ok()?
    }

    fn read<T: Default>(
        &mut self,
        query: impl FnOnce(&Connection) -> Result<T, DatabaseError>,
    ) -> Result<T, Diagnostic> {
        self.database.read(query).map_err(|error| self.unreadable(&error))
    }

    fn unreadable(&self, error: &DatabaseError) -> Diagnostic {
        let message = format!("It could not be read: {error}.");
        Diagnostic::new(Code::HistoryUnreadable, self.subject(), message, database::hint_for(error))
    }

    fn subject(&self) -> String {
        self.database.path.display().to_string()
    }
}

fn read_conversation(database: &Connection, id: Id) -> Result<Option<SavedConversation>, DatabaseError> {
    let header = database.query_row("SELECT header FROM conversations WHERE id = ?1", [id], text);
    let Some(header) = header.optional()? else { return Ok(None) };
    let mut rows = database.prepare("SELECT turn FROM turns WHERE conversation = ?1 ORDER BY position")?;
    let turns = rows.query_map([id], text)?.map(|json| Ok(serde_json::from_str(&json?)?));
    Ok(Some(SavedConversation {
        header: serde_json::from_str(&header)?,
        turns: turns.collect::<Result<_, DatabaseError>>()?,
    }))
}

fn text(row: &rusqlite::Row) -> rusqlite::Result<String> {
    row.get(0)
}
