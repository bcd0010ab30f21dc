//! The format of the history's file, and the migrations that lead to it.

use rusqlite::{Connection, TransactionBehavior};

use super::DatabaseError;

const APPLICATION_ID: i32 = i32::from_be_bytes(*b"scnc");
/// The migrations, in order. The first makes format 1 of a blank file, and each of the others the next format. A
/// released one never changes.
pub const MIGRATIONS: [&str; 3] =
    [include_str!("migrations/1.sql"), include_str!("migrations/2.sql"), include_str!("migrations/3.sql")];

/// The file's format, which is 0 while it is blank. Another program's file, or a newer sconce's, is an error.
pub fn format(database: &Connection) -> Result<usize, DatabaseError> {
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    match database.query_row(query, [], |row| <(i32, i32, i32)>::try_from(row))? {
        (0, 0, 0) => Ok(0),
        (APPLICATION_ID, version @ 1.., _) if version as usize <= MIGRATIONS.len() => Ok(version as usize),
        (APPLICATION_ID, version, _) => Err(format!("its format is {version}, which needs a newer sconce").into()),
        _ => Err("it is another program's database".into()),
    }
}

/// Runs the migrations that the file lacks in one transaction, so that a kill leaves it in the old format or the new.
pub fn migrate(database: &mut Connection, migrations: &[&str]) -> Result<(), DatabaseError> {
    if format(database)? == migrations.len() {
        return Ok(());
    }
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Another chat may have migrated the file while this one waited for the lock.
    for migration in &migrations[format(&transaction)?..] {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", migrations.len() as i32)?;
    Ok(transaction.commit()?)
}
