//! Turns paths, folders and globs into attachments. All files are found and weighed before any is read, so that too
//! much is refused quickly.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use sconce_engine::Control;
use sconce_session::format::count;
use sconce_session::{Attachment, Gathered, LeftOut, MESSAGE_LIMIT, PICTURES_PER_MESSAGE, Range};

use super::glob::Pattern;
use super::names::Names;
use super::pipe::Pipe;
use super::read::{self, ALL_LINES, Reading};
use super::size::Tally;
use super::target::Target;
use super::walk::{Entry, Kind, UNREADABLE, Walk};
use super::{CANCELLED, refused};
use crate::documents::{self, Refusal};

/// The most files and folders that one folder or glob may come to, with those that are left out.
const MATCH_LIMIT: usize = 50_000;
/// The most entries that a glob is compared with.
const SEARCH_LIMIT: usize = 500_000;
/// How many more entries are weighed once the text is over the limit, to tell what is largest.
const ENTRIES_PAST_LIMIT: usize = 5_000;
/// Beside such files, HTML is a program's source.
const CODE_EXTENSIONS: [&str; 14] =
    ["cs", "css", "go", "java", "js", "jsx", "mjs", "php", "py", "rb", "rs", "scss", "ts", "tsx"];
/// The reason for leaving out a picture that a folder holds beside its text.
pub const PICTURE: &str = "picture";

/// Reads what `typed` names, in that order and each file once. A file that is named outright is taken, or else the whole
/// request fails. What a folder or a glob leaves out is listed.
pub fn gather(typed: &[String], control: &Control) -> Result<Gathered, String> {
    gather_targets(typed, Target::parse, control)
}

/// Like [`gather`], but also reads the pipes that are named outright.
pub fn gather_with_pipes(typed: &[String], control: &Control) -> Result<Gathered, String> {
    let parse = |typed: &str| Pipe::parse(typed).map_or_else(|| Target::parse(typed), |pipe| Ok(Target::Pipe(pipe)));
    gather_targets(typed, parse, control)
}

fn gather_targets(
    typed: &[String],
    parse: fn(&str) -> Result<Target, String>,
    control: &Control,
) -> Result<Gathered, String> {
    let mut targets = Vec::new();
    for typed in typed {
        targets.push((typed.as_str(), parse(typed).map_err(|reason| refused(typed, &reason))?));
    }
    let subject = if let [one] = typed { one } else { "These files" };
    let mut survey = Survey::new(subject, &targets, control);
    for (typed, target) in targets {
        match target {
            Target::File(path, range) => survey.add_file(typed, path, range),
            Target::Pipe(pipe) => survey.add_pipe(typed, pipe)?,
            Target::Folder(root) if fs::canonicalize(&root).is_ok_and(|root| root.parent().is_none()) => {
                return Err(refused(typed, "it is the whole file system"));
            }
            Target::Folder(root) => {
                survey.add_group(typed, &[Pattern::everything_in(root)], "it is an empty folder")?
            }
            Target::Glob(patterns) => survey.add_group(typed, &patterns, "no file matches it")?,
        }
    }
    if survey.tally.is_over_limit() {
        return Err(survey.tally.refusal(subject, !survey.has_unweighed));
    }
    survey.choose_pictures()?;
    survey.read()
}

/// A file that is to be read.
struct Candidate<'a> {
    typed: &'a str,
    path: PathBuf,
    range: Option<Range>,
    /// The index of the folder or glob that found the file.
    group: Option<usize>,
    /// Whether the file is HTML that is wanted as it is written.
    is_source: bool,
    is_picture: bool,
    /// The name under which its size is counted.
    part: String,
    pipe: Option<Pipe>,
}

impl<'a> Candidate<'a> {
    fn new(typed: &'a str, path: PathBuf, part: String) -> Self {
        Self { typed, path, range: None, group: None, is_source: false, is_picture: false, part, pipe: None }
    }
}

/// What has been found so far.
struct Survey<'a> {
    subject: &'a str,
    control: &'a Control,
    names: Names,
    /// The canonical paths of the files and folders that are named outright, and without a range.
    named: HashSet<PathBuf>,
    seen: HashSet<(PathBuf, Option<Range>)>,
    candidates: Vec<Candidate<'a>>,
    /// The reason for each name that is left out.
    left_out: BTreeMap<String, &'static str>,
    groups: Vec<Group<'a>>,
    tally: Tally,
    /// Whether the tally lacks a document or a range, whose size only reading can tell.
    has_unweighed: bool,
}

/// A folder or a glob.
struct Group<'a> {
    typed: &'a str,
    /// The reason for each entry that it left out.
    reasons: Vec<&'static str>,
}

impl<'a> Survey<'a> {
    fn new(subject: &'a str, targets: &[(&str, Target)], control: &'a Control) -> Self {
        let named = targets.iter().filter_map(|(_, target)| match target {
            Target::File(path, None) | Target::Folder(path) => fs::canonicalize(path).ok(),
            _ => None,
        });
        Self {
            subject,
            control,
            names: Names::new(),
            named: named.collect(),
            seen: HashSet::new(),
            candidates: Vec::new(),
            left_out: BTreeMap::new(),
            groups: Vec::new(),
            tally: Tally::default(),
            has_unweighed: false,
        }
    }

    fn add_file(&mut self, typed: &'a str, path: PathBuf, range: Option<Range>) {
        if !self.seen.insert((fs::canonicalize(&path).unwrap_or_else(|_| path.clone()), range)) {
            return;
        }
        let part = self.names.short(&path);
        // The files of `/proc` have no size, and reading one twice may lose its text.
        let size = crate::files::size(&path).filter(|&size| size > 0 && range.is_none());
        let kind = size.and_then(|_| read::sniff(&path).ok());
        match kind.zip(size) {
            Some((documents::Kind::Text, size)) => self.tally.add(&part, size),
            Some((documents::Kind::Picture, _)) => {}
            _ => self.has_unweighed = true,
        }
        let is_picture = kind == Some(documents::Kind::Picture);
        self.candidates.push(Candidate { range, is_picture, ..Candidate::new(typed, path, part) });
    }

    fn add_pipe(&mut self, typed: &'a str, pipe: Pipe) -> Result<(), String> {
        if self.candidates.iter().flat_map(|file| &file.pipe).any(|earlier| earlier.path == pipe.path) {
            return Err(refused(typed, "it is named twice, and a pipe can be read only once"));
        }
        let (path, range) = (pipe.name(), pipe.range);
        let part = self.names.short(&path);
        self.has_unweighed = true;
        self.candidates.push(Candidate { range, pipe: Some(pipe), ..Candidate::new(typed, path, part) });
        Ok(())
    }

    fn add_group(&mut self, typed: &'a str, patterns: &[Pattern], if_empty: &str) -> Result<(), String> {
        let mut group = Group { typed, reasons: Vec::new() };
        let first = self.candidates.len();
        let mut has_match = false;
        let mut entries_past_limit = 0;
        for pattern in patterns {
            let mut walk =
                Walk::new(pattern, SEARCH_LIMIT, self.control).map_err(|error| refused(typed, &error.to_string()))?;
            let root = walk.root.clone();
            let mut links = Vec::new();
            let mut matches = 0;
            while let Some(entry) = walk.next() {
                has_match |= !matches!(entry.kind, Kind::Folder | Kind::NotSearched(_));
                matches += usize::from(!matches!(entry.kind, Kind::Folder));
                entries_past_limit += usize::from(self.tally.is_over_limit());
                if entries_past_limit > ENTRIES_PAST_LIMIT {
                    return Err(self.tally.refusal(self.subject, false));
                }
                if matches > MATCH_LIMIT {
                    return Err(refused(typed, &format!("it comes to more than {} files", count(MATCH_LIMIT))));
                }
                if walk.is_cut_short() {
                    break;
                }
                match entry.kind {
                    // Links go last, so that a file is taken under its own name if it has one here.
                    Kind::Link(_) => links.push(entry),
                    _ => self.add_entry(&mut group, &pattern.root, &root, entry),
                }
            }
            if self.control.is_cancelled() {
                return Err(CANCELLED.to_owned());
            }
            if walk.is_cut_short() {
                return Err(refused(typed, &format!("there are more than {} files to search", count(SEARCH_LIMIT))));
            }
            for link in links {
                self.add_entry(&mut group, &pattern.root, &root, link);
            }
        }
        if !has_match {
            let skipped = if group.reasons.is_empty() { "" } else { ", outside the folders that are left out" };
            return Err(refused(typed, &format!("{if_empty}{skipped}")));
        }
        let found = &mut self.candidates[first..];
        found.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        if found.iter().any(|file| read::has_extension(&file.path, &CODE_EXTENSIONS)) {
            found.iter_mut().for_each(|file| file.is_source = may_be_source(&file.path));
        }
        self.groups.push(group);
        Ok(())
    }

    fn add_entry(&mut self, group: &mut Group<'a>, typed_root: &Path, canonical_root: &Path, entry: Entry) {
        let path = typed_root.join(&entry.relative);
        let canonical = match &entry.kind {
            Kind::Folder => return,
            Kind::Link(target) => target.clone(),
            _ => canonical_root.join(&entry.relative),
        };
        if self.named.contains(&canonical) {
            return;
        }
        let weighed = match entry.kind {
            Kind::LeftOut(reason) | Kind::NotSearched(reason) => Err(reason),
            _ => weigh(&path),
        };
        match weighed {
            Err(reason) => {
                group.reasons.push(reason);
                self.left_out.insert(self.name(&path, entry.is_folder), reason);
            }
            Ok(_) if !self.seen.insert((canonical, None)) => {
                if matches!(entry.kind, Kind::Link(_)) {
                    self.left_out.insert(self.name(&path, false), "link to an attached file");
                }
            }
            Ok((kind, size)) => {
                let top = typed_root.join(entry.relative.iter().next().unwrap_or_default());
                let part = self.name(&top, top != path);
                self.tally.add(&part, if kind == documents::Kind::Text { size } else { 0 });
                self.has_unweighed |= kind == documents::Kind::Document;
                let is_picture = kind == documents::Kind::Picture;
                let is_source = entry.is_in_repository && may_be_source(&path);
                let (typed, group) = (group.typed, Some(self.groups.len()));
                self.candidates.push(Candidate { group, is_source, is_picture, ..Candidate::new(typed, path, part) });
            }
        }
    }

    fn name(&self, path: &Path, is_folder: bool) -> String {
        self.names.short(path) + if is_folder { "/" } else { "" }
    }

    /// Leaves out the pictures that were merely found, unless there is nothing but pictures to attach. A project's icons
    /// would take long to read, and would keep its text from a model that cannot see.
    fn choose_pictures(&mut self) -> Result<(), String> {
        let has_text = self.candidates.iter().any(|file| !file.is_picture);
        let is_unwanted = |file: &mut Candidate| {
            has_text && file.is_picture && file.group.is_some() && !asks_for_pictures(file.typed)
        };
        for file in self.candidates.extract_if(.., is_unwanted) {
            self.left_out.insert(self.names.short(&file.path), PICTURE);
            if let Some(index) = file.group {
                self.groups[index].reasons.push(PICTURE);
            }
        }
        let pictures = self.candidates.iter().filter(|file| file.is_picture).count();
        if pictures > PICTURES_PER_MESSAGE {
            let reason = format!("there are {} pictures, and a message takes {PICTURES_PER_MESSAGE}", count(pictures));
            return Err(refused(self.subject, &reason));
        }
        Ok(())
    }

    fn read(mut self) -> Result<Gathered, String> {
        let mut gathered = Gathered::default();
        let mut tally = Tally::default();
        let mut unread = self.candidates.len();
        for Candidate { typed, path, range, group, is_source, part, pipe, .. } in self.candidates {
            let is_found = group.is_some();
            unread -= 1;
            let name = self.names.short(&path);
            let read = if is_found { read::read_unless_secret } else { read::read };
            let reading = match &pipe {
                Some(pipe) => pipe.read(self.control),
                None => read(&path, range.or(is_source.then_some(ALL_LINES)), self.control),
            };
            let group = group.map(|index| &mut self.groups[index]);
            let Reading { document, picture } = match (reading, group) {
                (Err(Refusal::Cancelled), _) => return Err(CANCELLED.to_owned()),
                (Err(Refusal::Refused { reason, .. }), None) => return Err(refused(typed, &reason)),
                (Err(Refusal::Refused { kind, .. }), Some(group)) => {
                    group.reasons.push(kind);
                    self.left_out.insert(name, kind);
                    continue;
                }
                (Ok(reading), _) => reading,
            };
            tally.add(&part, document.text.len() as u64);
            if tally.is_over_limit() {
                return Err(tally.refusal(self.subject, unread == 0));
            }
            self.left_out.remove(&name);
            gathered.warnings.extend(document.warnings.iter().map(|warning| format!("{name}: {warning}")));
            gathered.files.push(Attachment {
                name,
                // In a later run, a path such as `/dev/fd/63` would lead to something else.
                path: Some(if pipe.is_some() { String::new() } else { path.display().to_string() }),
                range,
                document: document.extracted_from,
                group: is_found.then(|| typed.to_owned()),
                picture,
                text: document.text,
                is_fresh: true,
                ..Attachment::default()
            });
        }
        // A shell's `*` names folders of binary files too, so one that gives nothing is an error only if all do.
        if let Some(group) = self.groups.first().filter(|_| gathered.files.is_empty()) {
            return Err(all_left_out(group));
        }
        let left_out = self.left_out.into_iter().map(|(name, reason)| LeftOut { name, reason: reason.to_owned() });
        gathered.left_out = left_out.collect();
        Ok(gathered)
    }
}

/// Whether `typed` is a glob that ends in a picture's extension, as `*.png` and `*.{md,jpg}` do.
fn asks_for_pictures(typed: &str) -> bool {
    let name = typed.rsplit('/').next().unwrap_or(typed).to_lowercase();
    let mut words = name.split(['.', '{', ',', '}']).skip(1);
    super::glob::is_glob(typed) && words.any(|word| documents::PICTURE_EXTENSIONS.contains(&word))
}

/// The kind of a file and its size. The error is the reason to leave the file out.
fn weigh(path: &Path) -> Result<(documents::Kind, u64), &'static str> {
    let size = fs::metadata(path).map_err(|_| UNREADABLE)?.len();
    if size == 0 {
        return Err("empty");
    }
    match read::sniff(path).map_err(|_| UNREADABLE)? {
        documents::Kind::Binary => Err("binary"),
        documents::Kind::Text if size > MESSAGE_LIMIT as u64 => Err("too large"),
        kind => Ok((kind, size)),
    }
}

/// Whether a file is HTML, and not a page that a browser saved with its folder of scripts and pictures.
fn may_be_source(path: &Path) -> bool {
    read::is_html(path) && !Path::new(&format!("{}_files", path.with_extension("").display())).is_dir()
}

fn all_left_out(group: &Group) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    for reason in &group.reasons {
        *counts.entry(reason).or_default() += 1;
    }
    let counts: Vec<String> =
        counts.into_iter().map(|(reason, number)| format!("{reason}: {}", count(number))).collect();
    let reason = format!("everything in it is left out ({})", counts.join(", "));
    format!("{} Name a file to attach it, or to learn why it cannot be.", refused(group.typed, &reason))
}
