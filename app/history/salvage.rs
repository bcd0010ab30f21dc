//! Replaces a damaged table of pictures with one that holds its sound pictures.
//!
//! SQLite cannot update, delete or vacuum a row whose pages are damaged, and it commits no transaction that has met
//! one. Freeing such a row could even free another table's pages, so the old table is abandoned and never changed.

use std::collections::BTreeSet;

use rusqlite::{Connection, TransactionBehavior, ffi};
use sconce_protocol::Picture;

use super::database::failure;
use super::pictures::unless_damaged;
use super::{DatabaseError, text};

/// Gives the table `pictures` and its index the pages of `salvaged`.
const SWAP: &str = "PRAGMA writable_schema = ON;
    UPDATE sqlite_schema AS old
    SET rootpage = (SELECT rootpage FROM sqlite_schema WHERE tbl_name = 'salvaged' AND type = old.type)
    WHERE tbl_name = 'pictures';
    DELETE FROM sqlite_schema WHERE tbl_name = 'salvaged'";

/// Returns whether the table was damaged. If it was not, nothing is written.
pub fn salvage_pictures(database: &mut Connection) -> Result<bool, DatabaseError> {
    let version = data_version(database)?;
    let rows = reachable_rows(database)?;
    let mut sound = Vec::new();
    for &row in &rows {
        if is_sound(database, row)? {
            sound.push(row);
        }
    }
    let check = || unless_damaged(database.query_row("PRAGMA integrity_check(pictures)", [], text));
    if sound.len() == rows.len() && check()?.is_some_and(|verdict| verdict == "ok") {
        return Ok(false);
    }

    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // The rows had to be read outside the transaction, and another chat may have added one since.
    if data_version(&transaction)? != version {
        return Err(failure(ffi::SQLITE_BUSY, "another program is writing to it"));
    }
    let definition = transaction.query_row("SELECT sql FROM sqlite_schema WHERE name = 'pictures'", [], text)?;
    transaction.execute_batch(&definition.replacen("pictures", "salvaged", 1))?;
    for row in sound {
        transaction.execute("INSERT OR IGNORE INTO salvaged SELECT * FROM pictures WHERE rowid = ?1", [row])?;
    }
    let swapped = transaction.execute_batch(SWAP);
    transaction.execute_batch("PRAGMA writable_schema = RESET").and(swapped)?;
    transaction.commit()?;
    // This only drops the abandoned pages. If it fails, the next deletion drops them.
    let _ = database.execute_batch("VACUUM");
    Ok(true)
}

/// A number that changes when another connection commits.
fn data_version(database: &Connection) -> rusqlite::Result<i64> {
    database.query_row("PRAGMA data_version", [], |row| row.get(0))
}

/// The rows that the table or its index still leads to. Either may be the damaged one, and a scan ends at the damage.
fn reachable_rows(database: &Connection) -> rusqlite::Result<BTreeSet<i64>> {
    let mut rows = BTreeSet::new();
    for order in ["rowid", "rowid DESC", "sha256", "sha256 DESC"] {
        let mut query = database.prepare(&format!("SELECT rowid FROM pictures ORDER BY {order}"))?;
        for row in query.query_map([], |row| row.get::<_, i64>(0))? {
            let Some(row) = unless_damaged(row)? else { break };
            rows.insert(row);
        }
    }
    Ok(rows)
}

fn is_sound(database: &Connection, row: i64) -> rusqlite::Result<bool> {
    let query = "SELECT sha256, file FROM pictures WHERE rowid = ?1";
    let stored = unless_damaged(database.query_row(query, [row], |row| <(Vec<u8>, Vec<u8>)>::try_from(row)))?;
    Ok(stored.is_some_and(|(digest, file)| digest == Picture::new(file).digest()))
}
