//! The files of pictures in the database. Each is written once, and read only when its conversation is opened.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rusqlite::{Connection, ErrorCode, OptionalExtension, ffi, params};
use sconce_protocol::Picture;
use sconce_session::{Attachment, Digest, Id, Turn};

use super::database::failure;
use super::{DatabaseError, schema};

/// The first format with the table `pictures`.
const HOLDS_PICTURES: usize = 3;

/// Stores the pictures of a turn. The schema's triggers remove each with the last turn that has it.
pub fn write(database: &Connection, conversation: Id, turn: &Turn) -> Result<(), DatabaseError> {
    for picture in turn.pictures() {
        let digest = picture.digest().0;
        let is_new_use = database.execute(
            "INSERT OR IGNORE INTO picture_uses VALUES (?1, ?2, ?3)",
            params![conversation, turn.id, digest],
        )? > 0;
        if let Some(file) = picture.file().filter(|_| is_new_use)
            && !is_stored(database, picture.digest())?
        {
            database.execute("INSERT INTO pictures VALUES (?1, ?2)", params![digest, file.bytes()])?;
        }
    }
    Ok(())
}

/// Fails if a picture of the conversation, or of this one turn of it, is damaged. Its removal would follow the damaged
/// links between its pages, and erase whatever they lead to.
pub fn check_removable(database: &Connection, conversation: Id, turn: Option<Id>) -> Result<(), DatabaseError> {
    let query = "SELECT DISTINCT sha256 FROM picture_uses WHERE conversation = ?1 AND turn = coalesce(?2, turn)";
    for digest in database.prepare(query)?.query_map(params![conversation, turn], |row| row.get(0))? {
        is_stored(database, Digest(digest?))?;
    }
    Ok(())
}

/// Whether the database has a picture's file. A damaged copy is an error, on which the table is salvaged.
fn is_stored(database: &Connection, digest: Digest) -> Result<bool, DatabaseError> {
    match unless_damaged(stored_file(database, digest))? {
        Some(None) => Ok(false),
        Some(Some(file)) if Picture::new(file.as_slice()).digest() == digest.0 => Ok(true),
        _ => Err(failure(ffi::SQLITE_CORRUPT, "a picture in it is damaged")),
    }
}

fn stored_file(database: &Connection, digest: Digest) -> rusqlite::Result<Option<Vec<u8>>> {
    database.query_row("SELECT file FROM pictures WHERE sha256 = ?1", [digest.0], |row| row.get(0)).optional()
}

/// Turns the errors that a damaged row gives into `None`.
pub fn unless_damaged<T>(result: rusqlite::Result<T>) -> rusqlite::Result<Option<T>> {
    use rusqlite::Error::{InvalidColumnType, QueryReturnedNoRows};
    match result {
        Err(InvalidColumnType(..) | QueryReturnedNoRows) => Ok(None),
        Err(error) if matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::TooBig)) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Gives the turns the files of their pictures. One that is missing or damaged stays lost, and costs nothing else.
pub fn read(database: &Connection, turns: &mut [Turn]) -> Result<(), DatabaseError> {
    if schema::format(database)? < HOLDS_PICTURES {
        return Ok(());
    }
    let attachments = turns.iter_mut().flat_map(|turn| &mut turn.attachments);
    restore(attachments, |digest| Ok(unless_damaged(stored_file(database, digest))?.flatten()))
}

/// Gives the attachments the files that their pictures lack. `read` is asked once for each file.
pub fn restore<'a, E>(
    attachments: impl Iterator<Item = &'a mut Attachment>,
    mut read: impl FnMut(Digest) -> Result<Option<Vec<u8>>, E>,
) -> Result<(), E> {
    let mut files = HashMap::new();
    for picture in attachments.filter_map(|it| it.picture.as_mut()).filter(|picture| picture.file().is_none()) {
        let file = match files.entry(picture.digest()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(read(picture.digest())?.map(Picture::new)),
        };
        if let Some(file) = file {
            picture.restore(file.clone());
        }
    }
    Ok(())
}
