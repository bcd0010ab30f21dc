//! Globs, which are matched one name at a time, so that a walk enters only the folders that can hold a match.

use std::path::{self, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};

use crate::paths;

/// The most patterns that a glob's braces may expand to.
const ALTERNATIVES_LIMIT: usize = 256;

/// What to look for under one folder.
pub struct Pattern {
    pub root: PathBuf,
    /// The parts of each alternative in turn. Every alternative ends in [`Part::End`].
    parts: Vec<Part>,
    starts: Vec<usize>,
}

enum Part {
    Name {
        matcher: GlobMatcher,
        starts_with_dot: bool,
    },
    /// `**`, which matches any number of folders.
    Folders,
    /// The path has matched, and so does all that is under it.
    End,
}

/// How far a path has come in a pattern.
#[derive(Clone, Default)]
pub struct Progress {
    /// The parts that the next name may match.
    next: Vec<usize>,
    /// Whether the last name matched a part that starts with a dot, which asks for hidden names.
    pub wants_hidden: bool,
}

impl Progress {
    pub fn is_dead_end(&self) -> bool {
        self.next.is_empty()
    }
}

impl Pattern {
    pub fn everything_in(root: PathBuf) -> Self {
        Self { root, parts: vec![Part::End], starts: vec![0] }
    }

    /// A glob that starts at `root` and cannot leave it. As in ripgrep, one without a slash matches at any depth. The
    /// error is a clause.
    pub fn under(root: PathBuf, glob: &str) -> Result<Self, String> {
        let mut pattern = Self { root, parts: Vec::new(), starts: Vec::new() };
        for alternative in expand_braces(glob)? {
            let alternative = if alternative.contains('/') { alternative } else { format!("**/{alternative}") };
            pattern.add(&alternative.split('/').filter(|name| !matches!(*name, "" | ".")).collect::<Vec<_>>())?;
        }
        Ok(pattern)
    }

    pub fn start(&self) -> Progress {
        let mut progress = Progress::default();
        for &start in &self.starts {
            self.reach(start, &mut progress);
        }
        progress
    }

    pub fn advance(&self, from: &Progress, name: &Path) -> Progress {
        let mut progress = Progress::default();
        for &index in &from.next {
            match &self.parts[index] {
                Part::Name { matcher, starts_with_dot } if matcher.is_match(name) => {
                    progress.wants_hidden |= starts_with_dot;
                    self.reach(index + 1, &mut progress);
                }
                Part::Name { .. } => {}
                Part::Folders | Part::End => self.reach(index, &mut progress),
            }
        }
        progress.next.sort_unstable();
        progress.next.dedup();
        progress
    }

    pub fn is_match(&self, progress: &Progress) -> bool {
        progress.next.iter().any(|&index| matches!(self.parts[index], Part::End))
    }

    fn reach(&self, index: usize, progress: &mut Progress) {
        progress.next.push(index);
        if matches!(self.parts[index], Part::Folders) {
            progress.next.push(index + 1);
        }
    }

    fn add(&mut self, names: &[&str]) -> Result<(), String> {
        self.starts.push(self.parts.len());
        for &name in names {
            if name != "**" {
                let glob = GlobBuilder::new(name).allow_unclosed_class(true).build();
                let matcher = glob.map_err(|error| format!("it is no valid glob: {}", error.kind()))?.compile_matcher();
                self.parts.push(Part::Name { matcher, starts_with_dot: name.starts_with('.') });
            } else if !matches!(self.parts.last(), Some(Part::Folders)) {
                self.parts.push(Part::Folders);
            }
        }
        self.parts.push(Part::End);
        Ok(())
    }
}

pub fn is_glob(text: &str) -> bool {
    text.contains(['*', '?', '[', '{'])
}

/// Gives one pattern for each folder that the glob starts from. The error is a clause.
pub fn parse(glob: &str) -> Result<Vec<Pattern>, String> {
    let mut patterns: Vec<Pattern> = Vec::new();
    for alternative in expand_braces(glob)? {
        let (root, rest) = split_root(&alternative);
        let root = path::absolute(root).map_err(|error| error.to_string())?;
        let mut names: Vec<&str> = rest.split(path::is_separator).filter(|name| !matches!(*name, "" | ".")).collect();
        if rest.ends_with(path::is_separator) {
            names.push("*");
        }
        let index = patterns.iter().position(|pattern| pattern.root == root).unwrap_or_else(|| {
            patterns.push(Pattern { root, parts: Vec::new(), starts: Vec::new() });
            patterns.len() - 1
        });
        patterns[index].add(&names)?;
    }
    Ok(patterns)
}

/// Splits off the longest start that is a folder as it stands, which may have a name such as `[slug]`.
fn split_root(glob: &str) -> (PathBuf, &str) {
    let mut splits = glob.rmatch_indices(path::is_separator).map(|(at, _)| glob.split_at(at + 1));
    let found = splits.find(|(folder, _)| paths::expand(folder).is_dir());
    found.map_or((".".into(), glob), |(folder, rest)| (paths::expand(folder), rest))
}

fn expand_braces(glob: &str) -> Result<Vec<String>, String> {
    let mut done = Vec::new();
    let mut pending = vec![glob.to_owned()];
    while let Some(glob) = pending.pop() {
        match innermost_choice(&glob) {
            Some((before, choices, after)) => {
                pending.extend(choices.rsplit(',').map(|choice| format!("{before}{choice}{after}")));
            }
            None => done.push(glob),
        }
        if done.len() + pending.len() > ALTERNATIVES_LIMIT {
            return Err(format!("its braces give more than {ALTERNATIVES_LIMIT} alternatives"));
        }
    }
    Ok(done)
}

/// Finds `{a,b}`. Braces without a comma, as in a template's `{{name}}`, offer no choice.
fn innermost_choice(glob: &str) -> Option<(&str, &str, &str)> {
    let mut open = None;
    for (at, brace) in glob.match_indices(['{', '}']) {
        if brace == "{" {
            open = Some(at);
        } else if let Some(start) = open.take().filter(|&start| glob[start..at].contains(',')) {
            return Some((&glob[..start], &glob[start + 1..at], &glob[at + 1..]));
        }
    }
    None
}
