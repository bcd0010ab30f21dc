//! The last resort for text and pictures that neither the database nor the journal could take.

use std::io::{self, Write};
use std::path::PathBuf;

use sconce_session::{AttachedPicture, Turn};

use super::export;
use super::journal::Journal;
use crate::files;

/// Writes the journal's text to a temporary file, and its pictures beside that. Returns a message that names the file
/// or, if that fails too, holds the text.
pub fn rescue(journal: &Journal) -> String {
    match write_temporary(journal) {
        Ok((path, Ok(()))) => format!("The unsaved text is in {}.", path.display()),
        Ok((path, Err(error))) => {
            format!("The unsaved text is in {}. Its pictures could not be written: {error}.", path.display())
        }
        Err(_) => format!("This text is saved nowhere:\n{}", markdown(journal, None)),
    }
}

fn turns(journal: &Journal) -> Vec<&Turn> {
    let mut turns: Vec<_> = journal.changes.values().rev().filter_map(|change| change.turn()).collect();
    // The last state of a reply holds all of its earlier ones.
    turns.dedup_by_key(|turn| turn.id);
    turns.reverse();
    turns
}

fn markdown(journal: &Journal, pictures: Option<&str>) -> String {
    let mut text: String = turns(journal).into_iter().map(|turn| export::section(turn, pictures)).collect();
    if !journal.draft.is_empty() || !journal.attachments.is_empty() {
        let attachments: String = journal.attachments.iter().map(|file| export::attachment(file, pictures)).collect();
        text += &format!("\n## Draft\n\n{attachments}{}\n", journal.draft);
    }
    text
}

/// Returns the path of the text, and whether the pictures were written too.
fn write_temporary(journal: &Journal) -> io::Result<(PathBuf, io::Result<()>)> {
    let mut file = tempfile::Builder::new().prefix("sconce-unsaved-").suffix(".md").tempfile()?;
    let folder = export::pictures_folder(file.path());
    file.write_all(markdown(journal, Some(&folder)).as_bytes())?;
    file.as_file().sync_all()?;
    let path = file.keep()?.1;

    let attachments = turns(journal).into_iter().flat_map(|turn| &turn.attachments).chain(&journal.attachments);
    let pictures: Vec<&AttachedPicture> = attachments.filter_map(|file| file.picture.as_ref()).collect();
    if pictures.is_empty() {
        return Ok((path, Ok(())));
    }
    let folder = path.with_file_name(folder);
    let written =
        files::create_private_folder(&folder).and_then(|()| export::write_pictures(&folder, pictures.into_iter()));
    Ok((path, written))
}
