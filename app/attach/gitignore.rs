//! Git's ignore rules for a folder.
//!
//! The `ignore` crate matches the patterns. Its walker is not used: it does not tell what it skips, and it cannot both
//! follow `.gitignore` outside a repository and stop at a repository's top.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path};

use crate::files;

const FILE_LIMIT: u64 = 1_000_000;

/// The rules that hold in one folder, from the weakest to the strongest.
#[derive(Clone, Default)]
pub struct Rules {
    files: Vec<Rc<Gitignore>>,
    pub is_in_repository: bool,
}

impl Rules {
    /// The rules that a folder inherits. They come from its parents, up to the top of its repository if it has one.
    pub fn above(folder: &Path) -> io::Result<Self> {
        let chain: Vec<&Path> = folder.ancestors().collect();
        let top = chain.iter().position(|folder| is_repository(folder)).unwrap_or(chain.len() - 1);
        let mut rules = Self::default();
        rules.add(chain[top], gitconfig_excludes_path())?;
        chain[1..=top].iter().rev().try_fold(rules, |rules, parent| rules.enter(parent))
    }

    /// Adds a folder's own rules. As in git, a repository inherits none.
    pub fn enter(&self, folder: &Path) -> io::Result<Self> {
        let mut rules = self.clone();
        if is_repository(folder) {
            rules = Self { files: Vec::new(), is_in_repository: true };
            rules.add(folder, gitconfig_excludes_path())?;
            rules.add(folder, Some(common_git_folder(folder).join("info/exclude")))?;
        }
        rules.add(folder, Some(folder.join(".gitignore")))?;
        Ok(rules)
    }

    pub fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let mut verdicts = self.files.iter().rev().map(|file| file.matched(path, is_folder));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }

    /// Fails on rules that are there but cannot be read, since to go on without them could give away what they hide.
    fn add(&mut self, folder: &Path, file: Option<PathBuf>) -> io::Result<()> {
        let Some(file) = file.filter(|file| file.is_file()) else { return Ok(()) };
        let unreadable = |error| io::Error::other(format!("the rules in {} cannot be read: {error}", file.display()));
        self.files.push(Rc::new(compile(folder, &file).map_err(unreadable)?));
        Ok(())
    }
}

fn compile(folder: &Path, file: &Path) -> io::Result<Gitignore> {
    let mut bytes = Vec::new();
    if files::open_regular(file)?.take(FILE_LIMIT + 1).read_to_end(&mut bytes)? as u64 > FILE_LIMIT {
        return Err(io::Error::other("the file is over the limit of 1 MB"));
    }
    let mut builder = GitignoreBuilder::new(folder);
    // Git sets `core.ignoreCase` on these systems' usual disks.
    builder.case_insensitive(cfg!(any(windows, target_os = "macos"))).map_err(io::Error::other)?;
    for line in encoding_rs::UTF_8.decode(&bytes).0.lines() {
        // Git has no `{a,b}`, and in git too a malformed pattern matches nothing.
        let _ = builder.add_line(None, &escape_braces(line));
    }
    builder.build().map_err(io::Error::other)
}

fn escape_braces(line: &str) -> String {
    let mut escaped = String::with_capacity(line.len());
    for c in line.chars() {
        if matches!(c, '{' | '}') && !escaped.ends_with('\\') {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

/// In a worktree or a submodule, `.git` is a file that names the real folder.
fn common_git_folder(repository: &Path) -> PathBuf {
    let pointer = |file: PathBuf| files::read_settings_file(&file).ok();
    let own = match pointer(repository.join(".git")) {
        Some(text) => repository.join(text.trim_start_matches("gitdir:").trim()),
        None => repository.join(".git"),
    };
    own.join(pointer(own.join("commondir")).unwrap_or_default().trim())
}
