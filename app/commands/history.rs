//! `sconce history`.

use std::path::Path;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use sconce_protocol::{Code, Diagnostic};
use sconce_session::{Conversation, Export, HistoryEvent, Settings, Summary, format};
use serde_json::json;

use super::console::escape_for_terminal;
use super::runner::Runner;
use super::{CommandError, internal, usage};
use crate::cli::{History, HistoryAction};
use crate::history::{Archive, code, export};

pub fn run(runner: &mut Runner, arguments: History) -> Result<(), CommandError> {
    match arguments.action.unwrap_or(HistoryAction::List) {
        HistoryAction::List => list(runner, "", arguments.limit),
        HistoryAction::Search { words } => list(runner, &words.join(" "), arguments.limit),
        _ if arguments.limit.is_some() => Err(usage("--limit applies only to a list or a search.")),
        HistoryAction::Export { id, file, force } => export(runner, &id, file, force, arguments.json),
        HistoryAction::Delete { ids } => delete(runner, &ids),
    }
}

fn list(runner: &mut Runner, words: &str, limit: Option<usize>) -> Result<(), CommandError> {
    let (mut found, problem) = Archive::open().search(words);
    found.truncate(limit.unwrap_or(usize::MAX));
    let describe = |summary: &Summary| {
        json!({
            "id": code::whole(summary.id), "title": summary.title, "model": summary.model,
            "updated_at": time(summary.updated_at).to_string(), "messages": summary.turns, "excerpt": summary.excerpt,
        })
    };
    runner.console.record(json!({"conversations": found.iter().map(describe).collect::<Vec<_>>()}));
    if !found.is_empty() {
        // A list is for people even in a pipe, as in `sconce history | head`.
        runner.console.print(&escape_for_terminal(&table(&found)))?;
    } else if problem.is_none() {
        let none = if words.is_empty() { "No conversation is saved yet." } else { "No conversation has these words." };
        runner.console.tell(none);
    }
    problem.map_or(Ok(()), |problem| Err(problem.into()))
}

fn time(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap_or_default()
}

/// A line for each conversation, and below it the text around a search's match.
fn table(found: &[Summary]) -> String {
    let zone = TimeZone::system();
    let model = |summary: &Summary| match summary.model.as_deref().map(Path::new) {
        Some(path) if path.is_absolute() => crate::files::file_name(path).to_owned(),
        _ => summary.model.clone().unwrap_or_default(),
    };
    let width = found.iter().map(|summary| model(summary).chars().count()).max().unwrap_or(0).max("MODEL".len());
    let mut text = format!("{:8}  {:16}  MESSAGES  {:width$}  TITLE\n", "ID", "UPDATED", "MODEL");
    for summary in found {
        let updated = time(summary.updated_at).to_zoned_datetime(zone.clone()).strftime("%Y-%m-%d %H:%M").to_string();
        let title = summary.title.replace(['\n', '\r'], " ");
        text += &format!(
            "{}  {updated}  {:8}  {:width$}  {title}\n",
            code::short(summary.id),
            summary.turns,
            model(summary)
        );
        if !summary.excerpt.is_empty() {
            text += &format!("{:10}{}\n", "", summary.excerpt);
        }
    }
    text
}

fn export(
    runner: &mut Runner,
    typed: &str,
    file: Option<String>,
    overwrite: bool,
    is_json: bool,
) -> Result<(), CommandError> {
    let conversation = Conversation::from(Archive::open().read(typed)?);
    let header = &conversation.header;
    let is_printed = file.as_deref().is_none_or(|file| file == "-");
    let contents = Export {
        path: file.unwrap_or_default(),
        title: header.title.clone(),
        persona: header.persona.as_ref().map(|persona| persona.name.clone()),
        system: conversation.settings(&Settings::default()).system.filter(|text| !text.is_empty()),
        turns: conversation.path().into_iter().cloned().collect(),
        overwrite,
    };
    let id = code::whole(header.id);
    runner.console.record(json!({"id": id, "title": header.title, "model": header.model, "persona": contents.persona}));
    if is_printed {
        runner.console.record(json!({"messages": export::messages(&contents)}));
        if !is_json && contents.turns.iter().any(|turn| turn.pictures().count() > 0) {
            runner.console.tell("The pictures are only named here. To export them too, give a file's name.");
        }
        return runner.console.print(&export::markdown(&contents, None));
    }
    match export::export(contents)? {
        HistoryEvent::Exported(path) => {
            runner.console.record(json!({"path": path}));
            runner.console.print(&format!("Exported to {path}.\n"))
        }
        HistoryEvent::FileExists(path) => {
            let (message, hint) = ("Nothing was written: the file exists.", "Add --force to overwrite it.");
            Err(Diagnostic::new(Code::WriteFailed, path, message, hint).into())
        }
        other => Err(internal(format!("the export answered {other:?}"))),
    }
}

/// Deletes nothing unless every id names a conversation.
fn delete(runner: &mut Runner, typed: &[String]) -> Result<(), CommandError> {
    runner.console.record(json!({"deleted": []}));
    let mut archive = Archive::open();
    let mut ids = Vec::new();
    for typed in typed {
        ids.extend(Some(archive.find(typed)?).filter(|id| !ids.contains(id)));
    }
    let (deleted, problems) = archive.delete(&ids);
    runner.console.record(json!({"deleted": deleted.iter().map(|id| code::whole(*id)).collect::<Vec<_>>()}));
    let result = if problems.is_empty() { Ok(()) } else { Err(CommandError::Failed) };
    problems.into_iter().for_each(|problem| runner.console.report(problem));
    result.and(runner.console.print(&format!("Deleted {}.\n", format::plural(deleted.len(), "conversation"))))
}
