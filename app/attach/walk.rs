//! Goes through a folder breadth first, and decides from names alone what is left out. Attaching and completion share
//! these rules.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::{self, FileType};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sconce_engine::Control;

use super::gitignore::Rules;
use super::glob::{Pattern, Progress};
use super::secrets;

pub const CREDENTIALS: &str = "credentials";
pub const UNREADABLE: &str = "unreadable";

pub struct Entry {
    /// The path from the pattern's root.
    pub relative: PathBuf,
    pub is_folder: bool,
    pub is_in_repository: bool,
    pub kind: Kind,
}

pub enum Kind {
    File,
    /// A link to a file under the root that the rules allow. It holds that file's canonical path.
    Link(PathBuf),
    Folder,
    /// A match that is left out, with the reason.
    LeftOut(&'static str),
    /// A folder that is left out, and that might have held a match.
    NotSearched(&'static str),
}

/// A folder that has been listed.
struct Folder {
    relative: PathBuf,
    rules: Rules,
    progress: Progress,
}

pub struct Walk<'a> {
    pattern: &'a Pattern,
    control: &'a Control,
    /// The canonical path of the pattern's root.
    pub root: PathBuf,
    root_rules: Rules,
    pending: VecDeque<(Rc<Folder>, OsString, FileType)>,
    entries_left: usize,
    is_cut_short: bool,
}

impl<'a> Walk<'a> {
    /// Starts a walk that looks at no more than `limit` entries. The root itself is never left out.
    pub fn new(pattern: &'a Pattern, limit: usize, control: &'a Control) -> io::Result<Self> {
        let root = fs::canonicalize(&pattern.root)?;
        let root_rules = Rules::above(&root)?.enter(&root)?;
        let top = Folder { relative: PathBuf::new(), rules: root_rules.clone(), progress: pattern.start() };
        let pending = VecDeque::new();
        let mut walk = Self { pattern, control, root, root_rules, pending, entries_left: limit, is_cut_short: false };
        walk.list(top)?;
        Ok(walk)
    }

    /// Whether the limit kept any entry from being looked at.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    fn list(&mut self, folder: Folder) -> io::Result<()> {
        let mut children = Vec::new();
        for child in fs::read_dir(self.root.join(&folder.relative))? {
            if self.entries_left == 0 {
                self.is_cut_short = true;
                break;
            }
            self.entries_left -= 1;
            let child = child?;
            children.push((child.file_name(), child.file_type()?));
        }
        children.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let folder = Rc::new(folder);
        self.pending.extend(children.into_iter().map(|(name, kind)| (folder.clone(), name, kind)));
        Ok(())
    }

    fn visit(&mut self, parent: &Folder, name: &OsStr, file_type: FileType) -> Option<Entry> {
        let progress = self.pattern.advance(&parent.progress, name.as_ref());
        if progress.is_dead_end() {
            return None;
        }
        let relative = parent.relative.join(name);
        let path = self.root.join(&relative);
        let is_folder = file_type.is_dir() || (file_type.is_symlink() && path.is_dir());
        let is_match = self.pattern.is_match(&progress);
        if !is_match && !is_folder {
            return None;
        }
        let found = match reason_to_skip(&path, is_folder, &parent.rules, progress.wants_hidden) {
            Some(reason) => Err(reason),
            None if file_type.is_symlink() => self.follow(&path).map(Kind::Link),
            None if is_folder => parent
                .rules
                .enter(&path)
                .and_then(|rules| self.list(Folder { relative: relative.clone(), rules, progress }))
                .map(|()| Kind::Folder)
                .map_err(|_| UNREADABLE),
            None if file_type.is_file() => Ok(Kind::File),
            None => Err("special file"),
        };
        let kind = found.unwrap_or_else(if is_match { Kind::LeftOut } else { Kind::NotSearched });
        Some(Entry { relative, is_folder, is_in_repository: parent.rules.is_in_repository, kind })
    }

    /// Resolves a link, unless it would bring in what the walk itself leaves out.
    fn follow(&self, link: &Path) -> Result<PathBuf, &'static str> {
        let target = fs::canonicalize(link).map_err(|_| "broken link")?;
        let inside = target.strip_prefix(&self.root).map_err(|_| "link that leads outside")?;
        if !target.is_file() {
            return Err(if target.is_dir() { "link to a folder" } else { "special file" });
        }
        let mut path = self.root.clone();
        let mut rules = self.root_rules.clone();
        for name in inside {
            path.push(name);
            let is_folder = path != target;
            if let Some(reason) = reason_to_skip(&path, is_folder, &rules, false) {
                return Err(reason);
            }
            if is_folder {
                rules = rules.enter(&path).map_err(|_| UNREADABLE)?;
            }
        }
        Ok(target)
    }
}

impl Iterator for Walk<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        while !self.control.is_cancelled() {
            let (parent, name, file_type) = self.pending.pop_front()?;
            if let Some(entry) = self.visit(&parent, &name, file_type) {
                return Some(entry);
            }
        }
        None
    }
}

fn reason_to_skip(path: &Path, is_folder: bool, rules: &Rules, wants_hidden: bool) -> Option<&'static str> {
    let Some(name) = path.file_name().and_then(OsStr::to_str) else { return Some("name is not UTF-8") };
    if name == ".git" || (!wants_hidden && (name.starts_with('.') || has_hidden_attribute(path))) {
        Some("hidden")
    } else if rules.ignores(path, is_folder) {
        Some("ignored by git")
    } else if !is_folder && secrets::is_secret_name(name) {
        Some(CREDENTIALS)
    } else if is_folder && is_part_of_saved_page(path) {
        Some("part of a saved page")
    } else {
        None
    }
}

/// A browser saves a page's scripts and pictures in `NAME_files`, beside `NAME.html`.
fn is_part_of_saved_page(folder: &Path) -> bool {
    let stem = folder.to_str().and_then(|folder| folder.strip_suffix("_files"));
    stem.is_some_and(|stem| ["html", "htm"].iter().any(|extension| Path::new(&format!("{stem}.{extension}")).is_file()))
}

#[cfg(windows)]
fn has_hidden_attribute(path: &Path) -> bool {
    use std::os::windows::fs::MetadataExt;
    const FILE_ATTRIBUTE_HIDDEN: u32 = 2;
    path.symlink_metadata().is_ok_and(|metadata| metadata.file_attributes() & FILE_ATTRIBUTE_HIDDEN != 0)
}

#[cfg(not(windows))]
fn has_hidden_attribute(_: &Path) -> bool {
    false
}
