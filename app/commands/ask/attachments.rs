//! The files of `ask --file`: what is taken, what is left out, and whether it fits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::{self, Path};

use sconce_protocol::{Code, Diagnostic, LoadReport, Outcome, Request};
use sconce_session::format::{count, listed, plural};
use sconce_session::{AttachedPicture, Attachment, BYTES_PER_TOKEN, Gathered, context_for};
use serde_json::json;

use super::pictures;
use crate::attach::{self, Pipe};
use crate::cli::Ask;
use crate::commands::CommandError;
use crate::commands::runner::Runner;

/// Few texts have larger tokens, so a server is not sent what would be too long even at this size.
const MOST_BYTES_PER_TOKEN: usize = 6;

/// Reads the files, and says what is left out.
pub async fn gather(runner: &mut Runner<'_>, arguments: &Ask) -> Result<Vec<Attachment>, CommandError> {
    if arguments.files.is_empty() {
        return Ok(Vec::new());
    }
    let typed = arguments.files.clone();
    let has_pipe = typed.iter().any(|typed| Pipe::parse(typed).is_some());
    let reminder = has_pipe.then(|| "Waiting for the end of the pipe that --file names.".to_owned());
    let gathered = runner
        .blocking_with_reminder(move |control, _| Ok(attach::gather_with_pipes(&typed, control)), reminder)
        .await?;
    let hint = "--file takes a file, a picture, a folder, a glob in quotes, or a range such as FILE:1-20.";
    let Gathered { files, left_out, warnings } =
        gathered.map_err(|message| Diagnostic::new(Code::InputInvalid, "--file", message, hint))?;
    runner.console.record(json!({"left_out": left_out}));
    let mut by_reason = BTreeMap::<&str, Vec<String>>::new();
    for entry in &left_out {
        by_reason.entry(&entry.reason).or_default().push(entry.name.clone());
    }
    for (reason, names) in by_reason {
        runner.console.tell(&format!("Left out ({reason}): {}", listed(&names)));
    }
    if left_out.iter().any(|entry| entry.reason == attach::PICTURE) {
        runner.console.tell("To attach those pictures, name them, or give a glob such as '*.png'.");
    }
    for warning in
        warnings.into_iter().map(|warning| incomplete("--file", warning)).chain(stray_paths(arguments, &files))
    {
        runner.console.report(warning);
    }
    Ok(files)
}

pub fn incomplete(subject: &str, warning: String) -> Diagnostic {
    Diagnostic::new(Code::TextDropped, subject, warning, "--dry-run shows the text that the model gets.")
}

/// Warns of files among the words of the prompt, where a shell puts them when it expands `--file *.rs`.
fn stray_paths(arguments: &Ask, files: &[Attachment]) -> Option<Diagnostic> {
    let attached: HashSet<&Path> = files.iter().flat_map(|file| &file.path).map(Path::new).collect();
    let is_stray = |word: &&String| path::absolute(word).is_ok_and(|path| path.is_file() && !attached.contains(&*path));
    let strays: Vec<String> = arguments.prompt.iter().filter(is_stray).cloned().collect();
    let message = format!("These are words of the prompt, and only their names are sent: {}.", listed(&strays));
    let hint = "Give --file before each path, and put a glob in quotes.";
    (!strays.is_empty()).then(|| Diagnostic::new(Code::TextDropped, "--file", message, hint))
}

/// Has the loaded model count the texts' tokens. A server counts none.
pub async fn count_tokens(runner: &mut Runner<'_>, files: &mut [Attachment]) -> Result<(), CommandError> {
    let files: Vec<_> = files.iter_mut().filter(|file| file.picture.is_none()).collect();
    if files.is_empty() {
        return Ok(());
    }
    let handle = runner.worker.send(Request::CountEach { texts: files.iter().map(|file| file.for_model()).collect() });
    match runner.outcome(&handle).await? {
        Outcome::CountedEach { tokens } => files.into_iter().zip(tokens).for_each(|(file, n)| file.tokens = Some(n)),
        Outcome::Cancelled => {}
        other => return Err(other.into()),
    }
    Ok(())
}

pub fn report(runner: &mut Runner<'_>, files: &[Attachment]) {
    if files.is_empty() {
        return;
    }
    let describe = |file: &Attachment| {
        let picture = file.picture.as_ref().and_then(AttachedPicture::file);
        let bytes = picture.map_or(file.text.len(), |picture| picture.bytes().len());
        json!({"name": file.label(), "document": file.document, "bytes": bytes, "tokens": file.counted_tokens()})
    };
    runner.console.record(json!({"files": files.iter().map(describe).collect::<Vec<_>>()}));
    for group in files.chunk_by(Attachment::is_grouped_with) {
        runner.console.tell(&match group {
            [file] if file.picture.is_some() => format!("Attached {} ({})", file.label(), pictures::describe(file)),
            [file] => {
                let document = file.document.as_ref().map(|format| format!("{format}, ")).unwrap_or_default();
                format!("Attached {} ({document}{})", file.label(), size(group))
            }
            _ => {
                let (typed, names) =
                    (group[0].group.as_deref().unwrap_or_default(), group.iter().map(Attachment::label));
                let names = listed(&names.collect::<Vec<_>>());
                format!("Attached {typed} ({}, {}): {names}", plural(group.len(), "file"), size(group))
            }
        });
    }
}

fn counted(files: &[Attachment]) -> Option<usize> {
    files.iter().map(Attachment::counted_tokens).sum()
}

fn bytes(files: &[Attachment]) -> usize {
    files.iter().map(|file| file.text.len()).sum()
}

fn size(files: &[Attachment]) -> String {
    match counted(files) {
        Some(tokens) => plural(tokens, "token"),
        None => format!("about {}", plural(bytes(files).div_ceil(BYTES_PER_TOKEN), "token")),
    }
}

/// Refuses files that alone fill the context. The engine checks the whole prompt before it reads any of it.
pub fn require_room(files: &[Attachment], report: &LoadReport) -> Result<(), Diagnostic> {
    let tokens = counted(files).unwrap_or(bytes(files) / MOST_BYTES_PER_TOKEN);
    if report.context == 0 || tokens < report.context {
        return Ok(());
    }
    let mut largest: Vec<&Attachment> = files.iter().collect();
    largest.sort_by_key(|file| Reverse((file.counted_tokens(), file.text.len())));
    let sized = |file: &&Attachment| format!("{} ({})", file.label(), size(std::slice::from_ref(file)));
    let message = format!(
        "Nothing was sent: the files take {}, and the context holds {}. Largest: {}.",
        size(files),
        count(report.context),
        largest.iter().take(3).map(sized).collect::<Vec<_>>().join(", "),
    );
    let needed = context_for(tokens, report.context_limit);
    let larger = if needed > tokens { format!(", or use --context {needed}") } else { String::new() };
    let has_pictures = files.iter().any(|file| file.picture.is_some());
    let smaller = if has_pictures { ", give --picture-detail low" } else { " or a range such as FILE:1-20" };
    let hint = format!("Attach fewer files{smaller}{larger}.");
    Err(Diagnostic::new(Code::ContextExceeded, "--file", message, hint))
}
