//! The journal: plain files that hold the draft, its attachments, and the changes that are not in the database yet.
//! A picture of theirs is a file of its own, which is written once.
//!
//! Each chat has a folder under `unsent`, whose lock shows that the chat is running. The next start takes over the
//! folders of chats that have ended, however they ended.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Attachment, Digest, Id, Turn};
use tempfile::NamedTempFile;

use super::{Change, pictures};
use crate::{files, paths};

const LOCK: &str = "lock";
const DRAFT: &str = "draft.txt";
const ATTACHMENTS: &str = "attachments.json";
/// The start of the name of a picture's file. Its digest follows.
const PICTURE: &str = "picture.";
/// The ending of the file that the user's editor works on.
const EDITED: &str = ".md";
/// An empty folder of this age is abandoned. A newer one may be in use, since a chat makes its folder before it can
/// lock it.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

fn root() -> PathBuf {
    paths::history_file().with_file_name("unsent")
}

/// One chat's folder, which is made when it is first needed.
pub struct Folder {
    pub path: PathBuf,
    lock: Mutex<Option<File>>,
    needs_sync: AtomicBool,
}

impl Folder {
    /// Picks a name for the folder. Names sort by age, so that older drafts and changes come back first.
    fn new() -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let name = format!("{time}-{:08x}", RandomState::new().hash_one(std::process::id()) as u32);
        Self { path: root().join(name), lock: Mutex::default(), needs_sync: AtomicBool::new(false) }
    }

    fn file(&self, name: &str) -> io::Result<PathBuf> {
        let mut lock = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        if lock.is_none() || !self.path.is_dir() {
            files::create_private_folder(&self.path)?;
            // Without locks the worst is that another chat offers this draft too.
            let _ = lock.insert(files::open_private(&self.path.join(LOCK))?).lock();
        }
        Ok(self.path.join(name))
    }

    /// Makes a file for the user's editor, which the next start recovers after a kill. If this folder cannot be
    /// written, the file is among the system's temporary files.
    pub fn file_to_edit(&self) -> io::Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("sconce-").suffix(EDITED);
        self.file(LOCK).and_then(|_| builder.tempfile_in(&self.path)).or_else(|_| builder.tempfile())
    }

    /// Replaces a file atomically, so that a kill leaves the old contents or the new. A frame may be waiting, so
    /// [`Self::sync`] comes later.
    fn write(&self, name: &str, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let path = self.file(name)?;
        // The prefix lets a deletion find what a kill has left unfinished.
        let file = tempfile::Builder::new().prefix(&format!("{name}.")).suffix(".partial").tempfile_in(&self.path)?;
        let mut writer = BufWriter::new(file.as_file());
        contents(&mut writer).and_then(|()| writer.flush())?;
        drop(writer);
        file.persist(path)?;
        self.needs_sync.store(true, Ordering::SeqCst);
        Ok(())
    }

    /// Waits until what has been written would outlast a power cut.
    pub fn sync(&self) {
        if self.needs_sync.swap(false, Ordering::SeqCst) {
            for path in files::children(&self.path).into_iter().chain([self.path.clone(), root()]) {
                // A file may have been released meanwhile. Windows syncs no folder, and no file that is only read.
                let _ = File::options().read(true).write(cfg!(windows)).open(path).and_then(|file| file.sync_all());
            }
        }
    }
}

pub struct Journal {
    pub folder: Arc<Folder>,
    pub draft: String,
    pub attachments: Vec<Attachment>,
    pub changes: BTreeMap<u64, Arc<Change>>,
    last_change: u64,
    /// Whether the folder lacks the latest draft. The next two fields say the same of the attachments and the changes.
    draft_is_stale: bool,
    attachments_are_stale: bool,
    unwritten: BTreeSet<u64>,
    /// The pictures that have been written to the folder.
    pictures: BTreeSet<Digest>,
    /// The folders and files that ended chats left, each with its lock. They are removed once this folder holds their
    /// contents.
    inherited: Vec<(PathBuf, File)>,
}

impl Journal {
    /// Takes over what ended chats have left. What cannot be read is named and left where it is.
    pub fn recover() -> (Self, Vec<Diagnostic>) {
        let mut journal = Self {
            folder: Arc::new(Folder::new()),
            draft: String::new(),
            attachments: Vec::new(),
            changes: BTreeMap::new(),
            last_change: 0,
            draft_is_stale: true,
            attachments_are_stale: true,
            unwritten: BTreeSet::new(),
            pictures: BTreeSet::new(),
            inherited: Vec::new(),
        };
        let (mut drafts, mut problems) = (Vec::new(), Vec::new());
        // Release 0.1.0 left plain texts: queues beside these folders, and the draft beside the database.
        for path in files::children(&root()).into_iter().chain([root().with_file_name(DRAFT)]) {
            let Some(lock) = lock_if_ended(&path) else { continue };
            match Leftovers::read(&path) {
                Ok(left) => {
                    // A kill during an earlier recovery leaves the same things in two folders.
                    for draft in left.drafts {
                        drafts.retain(|old: &String| !holds_lines(&draft, old));
                        if !drafts.iter().any(|old| holds_lines(old, &draft)) {
                            drafts.push(draft);
                        }
                    }
                    let new: Vec<_> =
                        left.attachments.into_iter().filter(|it| !journal.attachments.contains(it)).collect();
                    journal.attachments.extend(new);
                    left.changes.into_iter().for_each(|change| drop(journal.add(change)));
                    journal.inherited.push((path, lock));
                }
                Err(error) => {
                    let message = format!("What an earlier chat left here could not be read: {error}.");
                    let hint = "Copy from it what you need, and remove it.";
                    problems.push(Diagnostic::new(Code::HistoryUnreadable, path.display().to_string(), message, hint));
                }
            }
        }
        journal.draft = drafts.join("\n");
        (journal, problems)
    }

    pub fn set_draft(&mut self, draft: String) {
        (self.draft, self.draft_is_stale) = (draft, true);
    }

    pub fn set_attachments(&mut self, attachments: Vec<Attachment>) {
        (self.attachments, self.attachments_are_stale) = (attachments, true);
    }

    pub fn add_to_draft(&mut self, turns: Vec<Turn>) {
        for turn in turns.into_iter().rev() {
            self.set_draft(format!("{}\n{}", turn.message.content, self.draft));
            self.attachments_are_stale = true;
            self.attachments.extend(turn.attachments);
        }
    }

    pub fn add(&mut self, change: Change) -> (u64, Arc<Change>) {
        let change = Arc::new(change);
        self.last_change += 1;
        self.changes.insert(self.last_change, change.clone());
        self.unwritten.insert(self.last_change);
        (self.last_change, change)
    }

    /// Drops the changes up to `last`, except those that are still `unsaved`.
    pub fn release(&mut self, last: u64, unsaved: &BTreeSet<u64>) {
        for (number, change) in self.changes.extract_if(..=last, |number, _| !unsaved.contains(number)) {
            self.unwritten.remove(&number);
            // If the file cannot be removed, the next start only applies its change again.
            let _ = fs::remove_file(self.folder.path.join(change_name(number, &change)));
        }
    }

    /// Writes what has changed. Text that moves between the draft and a turn reaches its new place before it leaves
    /// the old one.
    pub fn flush(&mut self) -> io::Result<()> {
        // A disk that has no room for a picture may still have room for the text.
        let pictures = self.write_pictures();
        self.write_changes(|change| matches!(change, Change::Save { .. }))?;
        if self.attachments_are_stale {
            match self.attachments.as_slice() {
                [] => files::remove(&self.folder.path.join(ATTACHMENTS))?,
                all => self.folder.write(ATTACHMENTS, |file| Ok(serde_json::to_writer(file, all)?))?,
            }
            self.attachments_are_stale = false;
        }
        if self.draft_is_stale {
            match self.draft.as_str() {
                draft if draft.trim().is_empty() => files::remove(&self.folder.path.join(DRAFT))?,
                draft => self.folder.write(DRAFT, |file| file.write_all(draft.as_bytes()))?,
            }
            self.draft_is_stale = false;
        }
        self.write_changes(|change| matches!(change, Change::RemoveTurn { .. }))?;
        let wanted = pictures?;
        for digest in self.pictures.extract_if(.., |digest| !wanted.contains(digest)) {
            // A file that cannot be removed goes with the folder.
            let _ = fs::remove_file(self.folder.path.join(picture_name(digest)));
        }
        for (path, _lock) in self.inherited.drain(..) {
            self.folder.sync();
            // If the old draft cannot be removed, it is only offered again.
            let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        }
        Ok(())
    }

    /// Writes the pictures that the folder lacks, and returns all that the draft and the changes have.
    fn write_pictures(&mut self) -> io::Result<BTreeSet<Digest>> {
        let of_changes = self.changes.values().filter_map(|change| change.turn()).flat_map(Turn::pictures);
        let mut wanted = BTreeSet::new();
        for picture in self.attachments.iter().filter_map(|it| it.picture.as_ref()).chain(of_changes) {
            let name = picture_name(picture.digest());
            wanted.insert(picture.digest());
            // Another process's deletion may have taken the file just before anything named it.
            if let Some(file) = picture.file().filter(|_| !self.folder.path.join(&name).exists()) {
                self.folder.write(&name, |writer| writer.write_all(file.bytes()))?;
                self.pictures.insert(picture.digest());
            }
        }
        Ok(wanted)
    }

    fn write_changes(&mut self, is_wanted: fn(&Change) -> bool) -> io::Result<()> {
        while let Some(&number) = self.unwritten.iter().find(|number| is_wanted(&self.changes[number])) {
            let change = &*self.changes[&number];
            self.folder.write(&change_name(number, change), |file| Ok(serde_json::to_writer(file, change)?))?;
            self.unwritten.remove(&number);
        }
        Ok(())
    }

    pub fn has_written_all_turns(&self) -> bool {
        !self.unwritten.iter().any(|number| matches!(*self.changes[number], Change::Save { .. }))
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.attachments.is_empty() && self.draft.trim().is_empty()
    }

    /// Removes the folder if there is nothing to keep.
    pub fn close(&self) {
        if self.is_empty() {
            let _ = fs::remove_dir_all(&self.folder.path);
        }
    }
}

/// Whether `part` is whole lines of `text`.
fn holds_lines(text: &str, part: &str) -> bool {
    format!("\n{text}\n").contains(&format!("\n{part}\n"))
}

fn change_name(number: u64, change: &Change) -> String {
    format!("change.{number:012}.{}.json", change.conversation())
}

fn picture_name(digest: Digest) -> String {
    format!("{PICTURE}{digest}")
}

/// Removes a deleted conversation's changes and their pictures from the folders of all chats.
pub fn remove_changes(conversation: Id) -> Result<(), Diagnostic> {
    let mark = format!(".{conversation}.json");
    for folder in files::children(&root()) {
        let (changes, others): (Vec<_>, Vec<_>) =
            files::children(&folder).into_iter().partition(|path| files::file_name(path).contains(&mark));
        changes.iter().try_for_each(|path| files::remove_deleted(path))?;
        remove_unused_pictures(&others)?;
    }
    Ok(())
}

/// Removes the pictures among the files of one folder that none of its JSON files names.
fn remove_unused_pictures(paths: &[PathBuf]) -> Result<(), Diagnostic> {
    // The name of an unfinished file goes on after the digest.
    let digest = |path: &PathBuf| Some(files::file_name(path).strip_prefix(PICTURE)?.split('.').next()?.to_owned());
    let mut unused: Vec<_> = paths.iter().filter_map(|path| Some((path, digest(path)?))).collect();
    for path in paths.iter().filter(|path| files::file_name(path).ends_with(".json")) {
        if unused.is_empty() {
            break;
        }
        // A running chat may have released the file meanwhile.
        let json = fs::read_to_string(path).unwrap_or_default();
        unused.retain(|(_, digest)| !json.contains(digest));
    }
    unused.into_iter().try_for_each(|(path, _)| files::remove_deleted(path))
}

/// Locks what a chat has left at `path`, unless that chat is running or another has taken it over.
fn lock_if_ended(path: &Path) -> Option<File> {
    let file = if path.is_dir() {
        let is_old = fs::metadata(path).ok()?.modified().ok()?.elapsed().is_ok_and(|age| age > ABANDONED_AFTER);
        if !is_old && files::children(path).iter().all(|child| child.ends_with(LOCK)) {
            return None;
        }
        // A removal that was cut short may have taken the lock's file first.
        files::open_regular(&path.join(LOCK)).or_else(|_| File::create(path.join(LOCK))).ok()?
    } else {
        files::open_regular(path).ok().filter(|_| path.extension().is_some_and(|extension| extension == "txt"))?
    };
    let is_in_use = matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
    (!is_in_use && path.exists()).then_some(file)
}

/// What one ended chat has left in the journal.
#[derive(Default)]
struct Leftovers {
    drafts: Vec<String>,
    attachments: Vec<Attachment>,
    changes: Vec<Change>,
}

impl Leftovers {
    fn read(path: &Path) -> io::Result<Self> {
        let mut left = Self::default();
        if !path.is_dir() {
            left.add_draft(path)?;
        }
        // A power cut can leave the newest file empty.
        for file in files::children(path).into_iter().filter(|file| files::size(file) != Some(0)) {
            match files::file_name(&file) {
                name if name == DRAFT || name.ends_with(EDITED) => left.add_draft(&file)?,
                ATTACHMENTS => left.attachments = serde_json::from_slice(&fs::read(&file)?)?,
                name if name.starts_with("change.") && name.ends_with(".json") => {
                    left.changes.push(serde_json::from_slice(&fs::read(&file)?)?);
                }
                _ => {}
            }
        }
        let of_changes = left.changes.iter_mut().filter_map(Change::turn_mut).flat_map(|turn| &mut turn.attachments);
        pictures::restore(left.attachments.iter_mut().chain(of_changes), |digest| {
            match fs::read(path.join(picture_name(digest))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                read => read.map(Some),
            }
        })?;
        Ok(left)
    }

    fn add_draft(&mut self, path: &Path) -> io::Result<()> {
        let text = files::decode(&fs::read(path)?)?;
        if !text.trim().is_empty() {
            self.drafts.push(text.trim_end_matches(['\r', '\n']).to_owned());
        }
        Ok(())
    }
}
