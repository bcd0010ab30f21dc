//! The history as a command uses it: on one thread, and for one job.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Id, SavedConversation, Summary};

use super::database::{hint_for, is_locked};
use super::erase::Traces;
use super::journal::{self, Journal};
use super::{Change, History, caches, code};
use crate::paths;

/// The word that stands for the id of the conversation that was added to last.
pub const LAST: &str = "last";
/// How long a command waits for another writer's lock.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The database, with the changes that ended chats have left in the journal. Reading writes nothing.
pub struct Archive {
    history: History,
    journal: Journal,
}

/// Why changes are not in the database.
pub struct NotSaved {
    /// Whole sentences on what has become of them.
    pub reason: String,
    /// Whether the journal holds them, so that a later run adds them.
    pub is_in_journal: bool,
}

impl Archive {
    /// A journal that cannot be read stays where it is, and the next chat reports it.
    pub fn open() -> Self {
        let (journal, _) = Journal::recover();
        let mut history = History::at(paths::history_file());
        journal.changes.iter().for_each(|(number, change)| history.add(*number, change.clone()));
        history.deletions();
        Self { history, journal }
    }

    pub fn search(&mut self, words: &str) -> (Vec<Summary>, Option<Diagnostic>) {
        self.history.search(words)
    }

    /// Finds the conversation that the user names by [`LAST`], or by the start of its id.
    pub fn find(&mut self, typed: &str) -> Result<Id, Diagnostic> {
        let refusal = |message: &str, hint: &str| Diagnostic::new(Code::InputInvalid, typed, message, hint);
        if typed == LAST {
            let none = || refusal("There is no saved conversation.", "Start one with `sconce` or `sconce ask`.");
            return self.history.latest()?.ok_or_else(none);
        }
        let start = typed.to_ascii_lowercase();
        let mut ids = self.history.ids()?;
        ids.retain(|id| start.len() >= code::SHORT && code::whole(*id).starts_with(&start));
        match Vec::from_iter(ids).as_slice() {
            [id] => Ok(*id),
            [] => Err(refusal("No saved conversation has this id.", "`sconce history` lists the ids.")),
            several => {
                let codes: Vec<String> = several.iter().map(|id| code::whole(*id)).collect();
                Err(refusal("Several ids start like this.", &format!("Give one of {}.", codes.join(", "))))
            }
        }
    }

    pub fn read(&mut self, typed: &str) -> Result<SavedConversation, Diagnostic> {
        let id = self.find(typed)?;
        self.history.open(id)
    }

    /// Saves changes to one conversation, so that they outlast a kill.
    pub fn save(mut self, changes: Vec<Change>) -> Result<(), NotSaved> {
        let Some(id) = changes.first().map(Change::conversation) else { return Ok(()) };
        for change in changes {
            let (number, change) = self.journal.add(change);
            self.history.add(number, change);
        }
        let started = Instant::now();
        let mut saved = self.history.save(TIMEOUT);
        // Two connections that both switch a new file to the write-ahead log do not wait for each other.
        while saved.as_ref().is_err_and(is_locked) && started.elapsed() < TIMEOUT {
            saved = self.history.save(TIMEOUT);
        }
        let is_deleted = self.history.deletions().contains_key(&id);
        let is_in_journal = self.close_journal();
        match saved {
            _ if is_deleted => Err(NotSaved {
                reason: "Its conversation has been deleted meanwhile.".to_owned(),
                is_in_journal: false,
            }),
            Ok(()) => Ok(()),
            Err(error) => {
                let folder = self.journal.folder.path.display();
                let waits = format!(" It waits in {folder}, and a later run adds it to the history.");
                let waits = if is_in_journal { waits.as_str() } else { "" };
                let reason = format!("{} could not be written: {error}.{waits}", self.history.subject());
                Err(NotSaved { reason, is_in_journal })
            }
        }
    }

    /// Deletes conversations and erases their text from the disk. Returns those that are deleted, and what went wrong.
    pub fn delete(mut self, ids: &[Id]) -> (Vec<Id>, Vec<Diagnostic>) {
        let (mut deleted, mut problems, mut has_traces) = (Vec::new(), Vec::new(), false);
        for &id in ids {
            match self.history.delete(id, TIMEOUT) {
                Ok(has_left_traces) => has_traces |= has_left_traces,
                Err(error) => {
                    let message = format!("The conversation {} was not deleted: {error}.", code::short(id));
                    problems.push(Diagnostic::new(
                        Code::WriteFailed,
                        self.history.subject(),
                        message,
                        hint_for(&error),
                    ));
                    break;
                }
            }
            deleted.push(id);
            problems.extend(caches::remove(id).and(journal::remove_changes(id)).err());
        }
        problems.extend(self.history.erase(&[Traces::Pages, Traces::Log], TIMEOUT, has_traces).err());
        (deleted, problems)
    }

    /// Leaves in the journal only what the database lacks, and the drafts. Returns whether that could be written.
    fn close_journal(&mut self) -> bool {
        self.journal.release(u64::MAX, &BTreeSet::from_iter(self.history.unsaved.keys().copied()));
        let is_written = self.journal.flush().is_ok();
        self.journal.folder.sync();
        self.journal.close();
        is_written
    }
}
