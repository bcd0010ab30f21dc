//! `edit_file` and `write_file`. A change is planned for the user to see, and is then written exactly as planned.

use std::fs::Metadata;
use std::io::{self, Read};
use std::time::Duration;

use sconce_session::{MESSAGE_LIMIT, format};
use serde::Deserialize;
use similar::TextDiff;

use super::folder::{Folder, Place};
use super::text_file::{TextFile, with_lf};
use crate::tools::output::Output;

/// After this time the diff settles for more changed lines than there need be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Change {
    Passage(Passage),
    Whole(Whole),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Passage {
    path: String,
    old_text: String,
    new_text: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Whole {
    path: String,
    text: String,
}

pub struct Edit {
    typed: String,
    place: Place,
    /// The file's bytes when the edit was planned, if it existed.
    before: Option<Vec<u8>>,
    after: Vec<u8>,
    pub diff: String,
}

impl Change {
    pub fn path(&self) -> &str {
        let (Self::Passage(Passage { path, .. }) | Self::Whole(Whole { path, .. })) = self;
        path
    }
}

impl Edit {
    pub fn plan(folder: &Folder, change: Change) -> Result<Self, String> {
        let path = change.path();
        let place = folder.resolve(path)?;
        let refuse = |reason: String| format!("{place} was not changed: {reason}.");
        if path.ends_with(std::path::is_separator) {
            return Err(refuse("the path ends as a folder's does".to_owned()));
        }
        let before = load(folder, &place).map_err(|error| refuse(error.to_string()))?.map(|(bytes, _)| bytes);
        let file = TextFile::decode(before.as_deref().unwrap_or_default()).map_err(refuse)?;
        let old = file.plain();
        let after = match &change {
            Change::Whole(whole) => file.replaced(0..old.len(), &whole.text),
            Change::Passage(_) if before.is_none() => return Err(refuse("there is no such file".to_owned())),
            Change::Passage(passage) => {
                file.replaced(find_once(&old, &with_lf(&passage.old_text)).map_err(refuse)?, &passage.new_text)
            }
        };
        if before.as_ref() == Some(&after) {
            return Err(refuse("it has that text already".to_owned()));
        }
        let new = TextFile::decode(&after).map_err(|_| refuse("the new text has a NUL character".to_owned()))?.plain();
        let old_name = if before.is_some() { format!("a/{place}") } else { "/dev/null".to_owned() };
        let lines = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
        let diff = format!("--- {old_name}\n+++ b/{place}\n{}", lines.unified_diff());
        Ok(Self { typed: path.to_owned(), place, before, after, diff })
    }

    /// The path of the file that changes, which a link may have led to.
    pub fn path(&self) -> String {
        self.place.to_string()
    }

    pub fn apply(self, folder: &Folder) -> Result<Output, String> {
        let place = &self.place;
        let refuse = |error: io::Error| format!("{place} was not changed: {error}.");
        let (now, metadata) = load(folder, place).map_err(refuse)?.unzip();
        if now != self.before || folder.resolve(&self.typed)? != *place {
            return Err(refuse(io::Error::other(
                "it is no longer as it was when the user saw the edit. Read it again",
            )));
        }
        folder.write(place, &self.after, metadata.as_ref()).map_err(refuse)?;
        let count = |sign| self.diff.lines().skip(2).filter(|line| line.starts_with(sign)).count();
        let added = format::plural(count('+'), "line");
        Ok(Output::text(match self.before {
            Some(_) => format!("Changed {place}: {added} added, {} removed.", count('-')),
            None => format!("Created {place} with {added}."),
        }))
    }
}

/// Reads a file that may be changed, if it exists.
fn load(folder: &Folder, place: &Place) -> io::Result<Option<(Vec<u8>, Metadata)>> {
    let file = match folder.read(place) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let metadata = file.metadata()?;
    if metadata.permissions().readonly() {
        return Err(io::Error::other("it is read-only"));
    }
    let mut bytes = Vec::new();
    if file.take(MESSAGE_LIMIT as u64 + 1).read_to_end(&mut bytes)? > MESSAGE_LIMIT {
        return Err(io::Error::other(format!("it is over the limit of {}", format::bytes(MESSAGE_LIMIT as u64))));
    }
    Ok(Some((bytes, metadata)))
}

/// The error is a clause.
fn find_once(text: &str, passage: &str) -> Result<std::ops::Range<usize>, String> {
    match (text.find(passage), text.rfind(passage)) {
        (Some(first), Some(last)) if first == last => Ok(first..first + passage.len()),
        _ if passage.is_empty() => Err("old_text is empty".to_owned()),
        (Some(_), _) => Err("old_text occurs more than once. Give more of the text around it".to_owned()),
        (None, _) => Err("old_text does not occur in it. Read the file, and copy the text exactly".to_owned()),
    }
}
