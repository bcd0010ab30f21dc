//! `list_files` and `search_files`. They leave out what attaching a folder leaves out, and count it.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use regex::{Regex, RegexBuilder};
use sconce_engine::Control;
use sconce_protocol::Code;
use sconce_session::format;
use serde::Deserialize;

use super::folder::{Folder, Place};
use super::read;
use crate::attach::{self, Kind, Pattern, Walk};
use crate::documents::{self, Refusal};
use crate::tools::output::Output;

/// The most files and folders that one call looks at.
const ENTRIES_LIMIT: usize = 200_000;
/// The most bytes that are shown of a matching line.
const LINE_BYTES: usize = 300;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListArguments {
    pub path: Option<String>,
    glob: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SearchArguments {
    pattern: String,
    pub path: Option<String>,
    glob: Option<String>,
}

/// The lines of a result, as many as fit.
struct Findings {
    lines: Vec<String>,
    room: usize,
    is_full: bool,
    is_cut_short: bool,
    left_out: BTreeMap<&'static str, usize>,
}

impl Findings {
    fn new(room: usize) -> Self {
        Self { lines: Vec::new(), room, is_full: false, is_cut_short: false, left_out: BTreeMap::new() }
    }

    fn add(&mut self, line: String) -> ControlFlow<()> {
        let Some(room) = self.room.checked_sub(line.len() + 1) else {
            self.is_full = true;
            return ControlFlow::Break(());
        };
        self.room = room;
        self.lines.push(line);
        ControlFlow::Continue(())
    }

    fn leave_out(&mut self, reason: &'static str) -> ControlFlow<()> {
        *self.left_out.entry(reason).or_default() += 1;
        ControlFlow::Continue(())
    }

    /// Visits the files and folders under `start`, the upper ones first. The flag of `visit` is set for a folder.
    fn walk(
        &mut self,
        (folder, start): (&Folder, &Place),
        glob: Option<&str>,
        control: &Control,
        mut visit: impl FnMut(&mut Self, Place, bool) -> ControlFlow<()>,
    ) -> Result<(), String> {
        let root = folder.full_path(start);
        if root.is_file() {
            let _ = visit(self, start.clone(), false);
            return Ok(());
        }
        let glob = glob.filter(|glob| !glob.is_empty());
        let pattern = match glob {
            Some(glob) if glob.starts_with(['/', '~']) || glob.split(['/', '\\']).any(|part| part == "..") => {
                return Err(format!("{glob} cannot be used: a glob starts at `path`, and stays under it."));
            }
            Some(glob) => Pattern::under(root, glob).map_err(|reason| format!("{glob} cannot be used: {reason}."))?,
            None => Pattern::everything_in(root),
        };
        let mut walk =
            Walk::new(&pattern, ENTRIES_LIMIT, control).map_err(|error| format!("{start} cannot be read: {error}."))?;
        let _ = walk.try_for_each(|entry| match entry.kind {
            Kind::LeftOut(reason) | Kind::NotSearched(reason) => self.leave_out(reason),
            Kind::Folder if glob.is_some() => ControlFlow::Continue(()),
            // The file that such a link leads to is visited under its own name.
            Kind::Link(_) => self.leave_out("link to a file"),
            Kind::File | Kind::Folder => match folder.check(&start.path().join(&entry.relative)) {
                Ok(place) => visit(self, place, entry.is_folder),
                Err(_) => self.leave_out(attach::CREDENTIALS),
            },
        });
        self.is_cut_short = walk.is_cut_short();
        Ok(())
    }

    fn output(self, if_none: &str, if_full: &str) -> Output {
        let mut output = Output::text(self.lines.join("\n"));
        if self.is_full {
            output.cut = Some(format!("{if_full} A narrower call gets the rest."));
        } else if self.lines.is_empty() {
            output.notes.push(if_none.to_owned());
        }
        if self.is_cut_short {
            let message = format!("Only the first {} files and folders were looked at.", format::count(ENTRIES_LIMIT));
            output.tell(Code::ToolResultCut, message, "Name a smaller folder.");
        }
        if !self.left_out.is_empty() {
            let counts: Vec<_> = self.left_out.iter().map(|(reason, count)| format!("{reason}: {count}")).collect();
            output.notes.push(format!("Left out: {}.", counts.join(", ")));
        }
        output
    }
}

pub fn list(
    folder: &Folder,
    start: &Place,
    arguments: &ListArguments,
    limit: usize,
    control: &Control,
) -> Result<Output, String> {
    let mut findings = Findings::new(limit);
    findings.walk((folder, start), arguments.glob.as_deref(), control, |findings, place, is_folder| {
        findings.add(format!("{place}{}", if is_folder { "/" } else { "" }))
    })?;
    findings.lines.sort();
    Ok(findings.output("There are no such files.", "The deepest files are left out."))
}

pub fn search(
    folder: &Folder,
    start: &Place,
    arguments: &SearchArguments,
    limit: usize,
    control: &Control,
) -> Result<Output, String> {
    let pattern = &arguments.pattern;
    let regex = RegexBuilder::new(pattern).case_insensitive(!pattern.contains(char::is_uppercase)).build();
    let regex = regex.map_err(|error| format!("The pattern is not a valid regular expression. {error}"))?;
    let mut findings = Findings::new(limit);
    findings.walk((folder, start), arguments.glob.as_deref(), control, |findings, place, is_folder| {
        if is_folder {
            return ControlFlow::Continue(());
        }
        // Parsing every PDF in a folder would take minutes, so a document is searched only when it is named.
        let is_document = || attach::sniff(&folder.full_path(&place)).is_ok_and(|it| it == documents::Kind::Document);
        if place != *start && !attach::is_html(place.path()) && is_document() {
            return findings.leave_out("document that is searched only by its path");
        }
        match read::document(folder, &place, control) {
            Ok(document) => (1..).zip(document.text.lines()).try_for_each(|(number, line)| {
                around_match(&regex, line)
                    .map_or(ControlFlow::Continue(()), |it| findings.add(format!("{place}:{number}: {it}")))
            }),
            Err(Refusal::Refused { kind, .. }) => findings.leave_out(kind),
            Err(Refusal::Cancelled) => ControlFlow::Break(()),
        }
    })?;
    Ok(findings.output("No line matches.", "There are more matches."))
}

/// The line if it matches. Of a long one, it is the part around the first match.
fn around_match(regex: &Regex, line: &str) -> Option<String> {
    let found = regex.find(line)?.start();
    let start =
        if line.len() > LINE_BYTES { line.floor_char_boundary(found.saturating_sub(LINE_BYTES / 3)) } else { 0 };
    let rest = crate::tools::output::shortened(&line[start..], LINE_BYTES);
    Some(if start > 0 { format!("…{rest}") } else { rest })
}
