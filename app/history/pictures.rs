//! The files of pictures in the database. Each is written once, and read only when its conversation is opened.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rusqlite::{Connection, OptionalExtension, params};
use sconce_protocol::Picture;
use sconce_session::{Attachment, Digest, Id, Turn};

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
        // The comparison lets a picture that is attached again repair a damaged copy.
        if let Some(file) = picture.file().filter(|_| is_new_use) {
            let statement = "INSERT INTO pictures VALUES (?1, ?2) ON CONFLICT DO UPDATE SET file = ?2 WHERE file != ?2";
            database.execute(statement, params![digest, file.bytes()])?;
        }
    }
    Ok(())
}

/// Gives the turns the files of their pictures. One that is missing or damaged stays lost, and costs nothing else.
pub fn read(database: &Connection, turns: &mut [Turn]) -> Result<(), DatabaseError> {
    if schema::format(database)? < HOLDS_PICTURES {
        return Ok(());
    }
    let mut query = database.prepare("SELECT CAST(file AS BLOB) FROM pictures WHERE sha256 = ?1")?;
    let attachments = turns.iter_mut().flat_map(|turn| &mut turn.attachments);
    restore(attachments, |digest| match query.query_row([digest.0], |row| row.get(0)).optional() {
        Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DatabaseCorrupt) => Ok(None),
        result => Ok(result?),
    })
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
