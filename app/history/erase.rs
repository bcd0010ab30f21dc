//! Deletes a conversation so that no byte of its text or its pictures stays in the database's files.

use std::collections::HashSet;

use rusqlite::{Connection, TransactionBehavior};
use sconce_session::Id;

use super::database::empty_log;
use super::{DatabaseError, pictures, schema};

/// The first format with the table `deleted`.
const REMEMBERS_DELETIONS: usize = 2;

/// Where the text of a deleted conversation may still be.
#[derive(Clone, Copy)]
pub enum Traces {
    Pages,
    Log,
}

impl Traces {
    fn conversations(self, database: &Connection) -> Result<HashSet<Id>, DatabaseError> {
        match self {
            Self::Pages => deleted_where(database, "traces = 'pages'"),
            Self::Log => deleted_where(database, "traces = 'log'"),
        }
    }

    pub fn remain(self, database: &Connection) -> Result<bool, DatabaseError> {
        Ok(!self.conversations(database)?.is_empty())
    }

    /// Erases these traces. Each step is recorded when it is done, so the next start finishes what a kill interrupts.
    pub fn erase(self, database: &Connection) -> Result<(), DatabaseError> {
        let conversations = self.conversations(database)?;
        let left = match self {
            Self::Pages => {
                // The search index only marks what is deleted until it is merged. `secure_delete` misses the copies
                // that rows leave behind when they move between pages, so the file is rebuilt too.
                let rebuilt = database.execute_batch("INSERT INTO search (search) VALUES ('optimize'); VACUUM");
                // A failed attempt must not keep the disk full.
                rebuilt.inspect_err(|_| drop(empty_log(database)))?;
                Some("log")
            }
            Self::Log => empty_log(database).map(|()| None)?,
        };
        for id in conversations {
            database.execute("UPDATE deleted SET traces = ?2 WHERE id = ?1", (id, left))?;
        }
        Ok(())
    }
}

pub fn remove_rows(database: &mut Connection, conversation: Id) -> Result<(), DatabaseError> {
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    pictures::check_removable(&transaction, conversation, None)?;
    transaction.execute("DELETE FROM turns WHERE conversation = ?1", [conversation])?;
    transaction.execute("INSERT OR REPLACE INTO deleted (id) VALUES (?1)", [conversation])?;
    Ok(transaction.commit()?)
}

pub fn deleted(database: &Connection) -> Result<HashSet<Id>, DatabaseError> {
    deleted_where(database, "true")
}

fn deleted_where(database: &Connection, condition: &'static str) -> Result<HashSet<Id>, DatabaseError> {
    if schema::format(database)? < REMEMBERS_DELETIONS {
        return Ok(HashSet::new());
    }
    let mut rows = database.prepare(&format!("SELECT id FROM deleted WHERE {condition}"))?;
    Ok(rows.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}
