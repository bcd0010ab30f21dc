//! Opens the history's file. Nothing is written to one that is not known to be sconce's, in this format.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, TransactionBehavior};
use sconce_protocol::{Code, Diagnostic};

use super::Failure;
use crate::files;

const VERSION: i32 = 1;
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"scnc");
const SCHEMA: &str = include_str!("schema.sql");
/// How long to wait for another sconce's write.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn open(path: &Path) -> Result<Connection, Diagnostic> {
    try_open(path).map_err(|error| {
        let damaged = [ErrorCode::NotADatabase, ErrorCode::DatabaseCorrupt];
        let hint = match error.downcast_ref::<rusqlite::Error>().map(rusqlite::Error::sqlite_error_code) {
            Some(Some(code)) if damaged.contains(&code) => "Move it away, and sconce starts a new one.",
            None if !error.is::<io::Error>() => "Update sconce, or move the file away, and sconce starts a new one.",
            _ => "Check its permissions and the free space on its disk.",
        };
        let message = format!("It cannot be used: {error}. It is left as it is, and this run is not saved.");
        let hint = format!("{hint} Until then, /export keeps a conversation.");
        Diagnostic::new(Code::HistoryUnreadable, path.display().to_string(), message, hint)
    })
}

pub fn in_memory() -> Connection {
    let database = Connection::open_in_memory().and_then(|database| database.execute_batch(SCHEMA).map(|()| database));
    database.expect("the schema is valid")
}

fn try_open(path: &Path) -> Result<Connection, Failure> {
    match files::size(path) {
        None => create_private(path)?,
        // SQLite takes a file of one byte for an empty one, and would write over it.
        Some(1) => return Err("it is not a database".into()),
        Some(_) => {}
    }
    let mut database = Connection::open(path)?;
    database.busy_timeout(PATIENCE)?;
    if is_blank(&database)? {
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if is_blank(&transaction)? {
            transaction.execute_batch(SCHEMA)?;
            transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
        }
        transaction.commit()?;
    }
    // Two processes that both switch to the write-ahead log do not wait for each other by themselves.
    let deadline = Instant::now() + PATIENCE;
    while let Err(error) = database.pragma_update(None, "journal_mode", "wal") {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || Instant::now() > deadline {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    // A commit survives a killed process without waiting for the disk, which would hold up the keyboard.
    database.pragma_update(None, "synchronous", "normal")?;
    Ok(database)
}

/// Whether the tables are yet to be made. A file that is neither blank nor ours is an error.
fn is_blank(database: &Connection) -> Result<bool, Failure> {
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    match database.query_row(query, [], |row| <(i32, i32, i32)>::try_from(row))? {
        (0, 0, 0) => Ok(true),
        (APPLICATION_ID, VERSION, _) => Ok(false),
        (APPLICATION_ID, version, _) => Err(format!("its format is {version}, and this sconce reads {VERSION}").into()),
        _ => Err("it is another program's database".into()),
    }
}

/// Conversations are for their owner's eyes. SQLite gives its side files the same permissions.
fn create_private(path: &Path) -> io::Result<()> {
    files::create_parent(path)?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.append(true).create(true).open(path).map(drop)
}
