//! Conversations, saved in SQLite as they happen.

mod caches;
mod export;
mod schema;
mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use sconce_protocol::{Code, Diagnostic};
use sconce_ui::{Header, Id, SavedConversation, Summary, Turn};

pub use caches::{cache_file, trim_caches};
pub use export::export;

use crate::paths;

type Failure = Box<dyn std::error::Error>;

pub struct History {
    database: Connection,
    path: PathBuf,
    /// What is not on disk yet. After a failed save, as on a full disk, the next one brings it along.
    unsaved: BTreeMap<Id, SavedConversation>,
}

impl History {
    /// A file that cannot be used is named and left as it is, and this run's conversations are kept in memory.
    pub fn open() -> (Self, Option<Diagnostic>) {
        Self::open_at(paths::history_file())
    }

    fn open_at(path: PathBuf) -> (Self, Option<Diagnostic>) {
        let (database, problem) = match schema::open(&path) {
            Ok(database) => (database, None),
            Err(problem) => (schema::in_memory(), Some(problem)),
        };
        (Self { database, path, unsaved: BTreeMap::new() }, problem)
    }

    /// Stores the header, and adds or updates the turn. A conversation is stored from its first turn on.
    pub fn save(&mut self, header: &Header, turn: Option<&Turn>) -> Result<(), Diagnostic> {
        let unsaved = self.unsaved.entry(header.id).or_default();
        unsaved.header = header.clone();
        if let Some(turn) = turn {
            match unsaved.turns.iter_mut().find(|old| old.id == turn.id) {
                Some(old) => *old = turn.clone(),
                None => unsaved.turns.push(turn.clone()),
            }
        }
        self.write_unsaved().map_err(|error| {
            let message = format!("The conversation could not be saved: {error}.");
            let hint = format!("{} The next save tries again, and /export writes elsewhere.", schema::remedy(&error));
            Diagnostic::new(Code::WriteFailed, self.path.display().to_string(), message, hint)
        })?;
        self.unsaved.clear();
        Ok(())
    }

    fn write_unsaved(&mut self) -> Result<(), Failure> {
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for SavedConversation { header, turns } in self.unsaved.values() {
            let row = params![header.id, header.title, serde_json::to_string(header)?];
            if turns.is_empty() {
                transaction.execute("UPDATE conversations SET title = ?2, header = ?3 WHERE id = ?1", row)?;
                continue;
            }
            transaction.execute(
                "INSERT INTO conversations VALUES (?1, ?2, ?3, unixepoch('subsec'))
                 ON CONFLICT DO UPDATE SET title = ?2, header = ?3, updated_at = excluded.updated_at",
                row,
            )?;
            for turn in turns {
                let prompt = turn.is_user().then_some(&turn.message.content);
                transaction.execute(
                    "INSERT INTO turns (conversation, id, turn, text, prompt) VALUES (?1, ?2, ?3, ?4, ?5)
                     ON CONFLICT DO UPDATE SET turn = ?3, text = ?4, prompt = ?5",
                    params![header.id, turn.id, serde_json::to_string(turn)?, turn.to_message().content, prompt],
                )?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// Takes a turn back. A conversation goes with its last turn.
    pub fn remove_turn(&mut self, conversation: Id, turn: Id) -> Result<(), Diagnostic> {
        self.unsaved.entry(conversation).and_modify(|unsaved| unsaved.turns.retain(|old| old.id != turn));
        self.write("DELETE FROM turns WHERE conversation = ?1 AND id = ?2", [conversation, turn])
    }

    /// Also removes its saved cache.
    pub fn delete(&mut self, conversation: Id) -> Result<(), Diagnostic> {
        self.unsaved.remove(&conversation);
        self.write("DELETE FROM turns WHERE conversation = ?1", [conversation])?;
        // The search index only marks what is deleted, until it is merged.
        self.write("INSERT INTO search (search) VALUES ('optimize')", [])?;
        caches::remove(conversation)
    }

    pub fn load(&self, conversation: Id) -> Result<SavedConversation, Diagnostic> {
        self.read(|database| {
            let header = database.query_row("SELECT header FROM conversations WHERE id = ?1", [conversation], text);
            let header = serde_json::from_str(&header.optional()?.ok_or("that conversation has been deleted")?)?;
            let mut rows = database.prepare("SELECT turn FROM turns WHERE conversation = ?1 ORDER BY position")?;
            let turns = rows.query_map([conversation], text)?.map(|json| Ok(serde_json::from_str(&json?)?));
            Ok(SavedConversation { header, turns: turns.collect::<Result<_, Failure>>()? })
        })
    }

    /// The conversation that was added to last.
    pub fn latest(&self) -> Result<Option<Id>, Diagnostic> {
        let query = "SELECT id FROM conversations ORDER BY updated_at DESC, id DESC LIMIT 1";
        self.read(|database| Ok(database.query_row(query, [], |row| row.get(0)).optional()?))
    }

    /// The conversations that hold every word of `words`, in their title or their text, newest first.
    pub fn search(&self, words: &str) -> Result<Vec<Summary>, Diagnostic> {
        self.read(|database| search::search(database, words))
    }

    /// The last messages that the user sent in any conversation, oldest first.
    pub fn prompts(&self, limit: usize) -> Result<Vec<String>, Diagnostic> {
        self.read(|database| {
            let query = "SELECT prompt FROM turns WHERE prompt != '' ORDER BY position DESC LIMIT ?1";
            let limit = i64::try_from(limit).unwrap_or(i64::MAX);
            let mut prompts = database.prepare(query)?.query_map([limit], text)?.collect::<Result<Vec<_>, _>>()?;
            prompts.reverse();
            prompts.dedup();
            Ok(prompts)
        })
    }

    pub fn last_model(&self) -> Option<String> {
        self.database.query_row("SELECT value FROM state WHERE key = 'model'", [], text).ok()
    }

    pub fn set_last_model(&mut self, name: &str) -> Result<(), Diagnostic> {
        self.write("INSERT OR REPLACE INTO state VALUES ('model', ?1)", [name])
    }

    fn write(&self, statement: &str, values: impl rusqlite::Params) -> Result<(), Diagnostic> {
        let written = self.database.execute(statement, values);
        written.map(drop).map_err(|error| crate::files::write_failed(&self.path, error))
    }

    fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T, Failure>) -> Result<T, Diagnostic> {
        query(&self.database).map_err(|error| {
            let hint = "Open another conversation. If the file is damaged, move it away, and sconce starts a new one.";
            let message = format!("It could not be read: {error}.");
            Diagnostic::new(Code::HistoryUnreadable, self.path.display().to_string(), message, hint)
        })
    }
}

fn text(row: &rusqlite::Row) -> rusqlite::Result<String> {
    row.get(0)
}
