//! The connection to the history's file. Nothing is written to a file that is not sconce's, or that is damaged
//! outside its pictures.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::salvage::salvage_pictures;
use super::{DatabaseError, schema, text};
use crate::files;

const MAGIC: &[u8] = b"SQLite format 3\0";
/// How long a read waits for a lock. It has to wait only while another program takes the whole file, as when it closes
/// the log.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The history's database. It connects when it is first needed, and again after a failure whose cause may have gone.
pub struct Database {
    pub path: PathBuf,
    open: Option<Open>,
    /// Whether the last read gave up on a lock. The next one then does not wait for it again.
    was_locked: bool,
}

struct Open {
    connection: Connection,
    /// The ids of the database, its log and the log's index, as they were when this connection opened them.
    file_ids: [Option<FileId>; 3],
    is_checked: bool,
    damage: Option<String>,
}

impl Database {
    pub fn at(path: PathBuf) -> Self {
        Self { path, open: None, was_locked: false }
    }

    /// Runs `query`. If the file is absent or blank, the result is the default.
    pub fn read<T: Default>(
        &mut self,
        query: impl FnOnce(&Connection) -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        if self.open.is_none() && !self.path.try_exists()? {
            return Ok(T::default());
        }
        let timeout = if self.was_locked { Duration::ZERO } else { READ_TIMEOUT };
        let run = |connection: &Connection| {
            connection.busy_timeout(timeout)?;
            if schema::format(connection)? == 0 { Ok(T::default()) } else { query(connection) }
        };
        let outcome = match self.connect(timeout) {
            Ok(open) => run(&open.connection).inspect_err(|error| open.note_damage(error)),
            Err(error) if is_unwritable(&error) => run(&open_without_writing(&self.path)?),
            Err(error) => Err(error),
        };
        self.was_locked = outcome.as_ref().is_err_and(is_locked);
        outcome
    }

    /// Runs `change`, after waiting at most `timeout` for another writer's lock. If it fails on a damaged picture, it
    /// runs again once the other pictures are salvaged.
    pub fn write<T>(
        &mut self,
        timeout: Duration,
        change: impl Fn(&mut Connection) -> Result<T, DatabaseError>,
    ) -> Result<T, DatabaseError> {
        if self.open.is_none() && !self.path.try_exists()? {
            // SQLite gives its side files the same permissions.
            files::open_private(&self.path)?;
        }
        let path = self.path.clone();
        let open = self.connect(timeout)?;
        let outcome = open.prepare_to_write(&path, timeout).and_then(|()| {
            let connection = &mut open.connection;
            let outcome = change(connection);
            if outcome.as_ref().is_err_and(is_damage) && has_sound_pages(connection)? && salvage_pictures(connection)? {
                return change(connection);
            }
            outcome
        });
        if let Err(error) = &outcome {
            open.note_damage(error);
            // SQLite opens a write-protected file for reading, and that connection could never write.
            if code(error) == Some(ErrorCode::ReadOnly) && !self.has_moved() {
                self.open = None;
            }
        }
        outcome
    }

    /// Whether the open file was moved, replaced or removed.
    pub fn has_moved(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.file_ids[0] != file_id(&self.path))
    }

    /// Lets go of a file that has moved. Its log stayed behind, so what the log holds is first written into the file.
    pub fn leave_moved_file(&mut self) -> Result<(), DatabaseError> {
        let Some(open) = &self.open else { return Ok(()) };
        if open.damage.is_none() {
            empty_log(&open.connection)?;
        }
        let file_ids = open.file_ids;
        self.open = None;
        // A new database must not share the side files with a chat that still has the old one open.
        for (path, id) in side_files(&self.path).iter().zip(&file_ids[1..]) {
            if id.is_some() && file_id(path) == *id {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn connect(&mut self, timeout: Duration) -> Result<&mut Open, DatabaseError> {
        let open = self.open.take().map_or_else(|| Open::new(&self.path, timeout), Ok)?;
        Ok(self.open.insert(open))
    }
}

impl Open {
    fn new(path: &Path, timeout: Duration) -> Result<Self, DatabaseError> {
        // SQLite would write over a file of one byte, and over any file that has a log beside it.
        let mut start = Vec::new();
        files::open_regular(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
        if !start.is_empty() && start != MAGIC {
            return Err("it is not a database".into());
        }
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(timeout)?;
        schema::format(&connection)?;
        connection.pragma_update(None, "synchronous", "full")?;
        connection.pragma_update(None, "secure_delete", true)?;
        Ok(Self { connection, file_ids: file_ids(path), is_checked: false, damage: None })
    }

    fn prepare_to_write(&mut self, path: &Path, timeout: Duration) -> Result<(), DatabaseError> {
        self.connection.busy_timeout(timeout)?;
        if !self.is_checked && self.damage.is_none() && !has_sound_pages(&self.connection)? {
            self.leave_alone("some of its pages are damaged".to_owned());
        }
        if let Some(damage) = &self.damage {
            return Err(damage.as_str().into());
        }
        schema::migrate(&mut self.connection, &schema::MIGRATIONS)?;
        if !self.is_checked {
            self.connection.pragma_update(None, "journal_mode", "wal")?;
            // The first read in WAL mode makes the side files.
            schema::format(&self.connection)?;
            self.file_ids[1..].copy_from_slice(&file_ids(path)[1..]);
            self.is_checked = true;
        }
        Ok(())
    }

    fn note_damage(&mut self, error: &DatabaseError) {
        if is_damage(error) {
            self.leave_alone(error.to_string());
        }
    }

    fn leave_alone(&mut self, damage: String) {
        self.damage = Some(damage);
        // Setting an option fails only if SQLite does not know it.
        let _ = self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
    }
}

/// Checks the pages table by table, since a check of the whole file would also decode the search index, which is far
/// slower. The table of pictures is left out, as it may hold gigabytes, and each picture is checked when it is read.
fn has_sound_pages(database: &Connection) -> Result<bool, DatabaseError> {
    let query = "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage > 0 AND name != 'pictures'";
    let mut tables = database.prepare(query)?;
    for table in tables.query_map([], text)?.collect::<Result<Vec<_>, _>>()? {
        if database.query_row("SELECT * FROM pragma_quick_check(?1)", [table], text)? != "ok" {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Moves what the write-ahead log holds into the database, and cuts the log to nothing.
pub fn empty_log(database: &Connection) -> Result<(), DatabaseError> {
    let is_busy: bool = database.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
    if is_busy {
        return Err(failure(rusqlite::ffi::SQLITE_BUSY, "another program is reading it"));
    }
    Ok(())
}

/// Opens the database on a full or read-only disk, where SQLite cannot make the log's index. The connection takes no
/// locks, so it is good for one query.
fn open_without_writing(path: &Path) -> Result<Connection, DatabaseError> {
    let has_log = files::size(&side_files(path)[0]).is_some_and(|bytes| bytes > 0);
    let lockless = if cfg!(windows) { "vfs=win32-none" } else { "vfs=unix-none" };
    let name = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
    let uri = format!("file:{name}?{}", if has_log { lockless } else { "immutable=1" });
    let connection = Connection::open_with_flags(uri, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // In this mode the log's index is kept in memory.
    connection.pragma_update(None, "locking_mode", "exclusive")?;
    Ok(connection)
}

/// An error that is handled as SQLite's own with this `code` is.
pub fn failure(code: std::ffi::c_int, reason: &str) -> DatabaseError {
    rusqlite::Error::SqliteFailure(rusqlite::ffi::Error::new(code), Some(reason.to_owned())).into()
}

fn code(error: &DatabaseError) -> Option<ErrorCode> {
    error.downcast_ref::<rusqlite::Error>()?.sqlite_error_code()
}

pub fn is_locked(error: &DatabaseError) -> bool {
    code(error) == Some(ErrorCode::DatabaseBusy)
}

fn is_damage(error: &DatabaseError) -> bool {
    matches!(code(error), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
}

fn is_unwritable(error: &DatabaseError) -> bool {
    use ErrorCode::{CannotOpen, DiskFull, ReadOnly, SystemIoFailure};
    matches!(code(error), Some(CannotOpen | DiskFull | ReadOnly | SystemIoFailure))
}

pub fn hint_for(error: &DatabaseError) -> &'static str {
    if is_locked(error) {
        "Close the other program that has the file open."
    } else if error.is::<io::Error>() || error.is::<rusqlite::Error>() && !is_damage(error) {
        "Check the free space on its disk, and its permissions."
    } else {
        "The file is left as it is. Move it away, and sconce starts a new one."
    }
}

/// A file's device and inode.
type FileId = (u64, u64);

#[cfg(unix)]
fn file_id(path: &Path) -> Option<FileId> {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// No id is needed on Windows, which does not let an open database be moved.
#[cfg(not(unix))]
fn file_id(_: &Path) -> Option<FileId> {
    None
}

fn file_ids(path: &Path) -> [Option<FileId>; 3] {
    let [log, index] = side_files(path);
    [path, &log, &index].map(file_id)
}

/// The paths of the write-ahead log and its index. SQLite puts them beside the file that a link leads to.
fn side_files(path: &Path) -> [PathBuf; 2] {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    ["-wal", "-shm"].map(|ending| {
        let mut name = path.clone().into_os_string();
        name.push(ending);
        name.into()
    })
}
