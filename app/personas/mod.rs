//! Personas: Markdown files in the config folder, each a system prompt with optional settings for replies.

mod front_matter;
mod yaml;

use std::path::{Path, PathBuf};

use sconce_protocol::{Code, Diagnostic};
use sconce_session::settings::{self, Phase};
use sconce_session::toml_file::{self, Table};
use sconce_session::{Persona, Settings, did_you_mean};
use serde::de::IgnoredAny;

use self::front_matter::Syntax;
use crate::{files, paths};

/// The name that stands for no persona. No file can take it.
pub const OFF: &str = "off";
const DESCRIPTION: &str = "description";
const LONGEST_DESCRIPTION: usize = 120;

/// The name of each persona, with a line that describes it.
pub fn names() -> Vec<(String, String)> {
    let describe = |path: &Path| match read(path) {
        Ok(file) => one_line(&file.description.or(file.settings.system).unwrap_or_default()),
        Err(problem) => problem.message,
    };
    named_files().into_iter().map(|(name, path)| (name, describe(&path))).collect()
}

/// Reads a persona, and returns it with a warning for each mistake in its file.
pub fn load(name: &str) -> Result<(Persona, Vec<Diagnostic>), Diagnostic> {
    // The name is looked up among the folder's files and never joined to a path, so it cannot lead elsewhere.
    let all = named_files();
    let Some((_, path)) = all.iter().find(|(known, _)| known == name) else {
        let folder = paths::personas_dir();
        let message = format!("There is no persona of this name in {}.", folder.display());
        let known: Vec<&str> = all.iter().map(|(known, _)| known.as_str()).collect();
        let close = match did_you_mean(name, known.iter().copied(), "") {
            none if none.is_empty() && !known.is_empty() => format!("The personas are {}.", known.join(", ")),
            close => close,
        };
        let hint = format!("{close} A persona is a file NAME.md in that folder, which holds a system prompt.");
        return Err(Diagnostic::new(Code::InputInvalid, name, message, hint.trim_start()));
    };
    let file = read(path)?;
    Ok((Persona { name: name.to_owned(), settings: file.settings }, file.mistakes))
}

fn named_files() -> Vec<(String, PathBuf)> {
    let named = |path: PathBuf| {
        let (name, extension) = files::file_name(&path).rsplit_once('.')?;
        // Editors and macOS leave hidden files beside the real ones.
        let is_persona = extension.eq_ignore_ascii_case("md") && !name.starts_with('.') && !["", OFF].contains(&name);
        is_persona.then(|| (name.to_owned(), path.clone()))
    };
    files::children(&paths::personas_dir()).into_iter().filter_map(named).collect()
}

fn one_line(text: &str) -> String {
    let words = text.trim_start_matches(['#', '-', ' ', '\n']).split_whitespace();
    let mut characters = words.flat_map(|word| [' '].into_iter().chain(word.chars())).skip(1);
    let line: String = characters.by_ref().take(LONGEST_DESCRIPTION).collect();
    if characters.next().is_some() { line + "…" } else { line }
}

#[derive(Debug, Default)]
struct PersonaFile {
    description: Option<String>,
    settings: Settings,
    mistakes: Vec<Diagnostic>,
}

fn read(path: &Path) -> Result<PersonaFile, Diagnostic> {
    let text =
        files::open_regular(path).and_then(files::read_input).map_err(|error| files::read_failed(path, error))?;
    // Spaces at the end of a line do not show in an editor, but would change the prompt's tokens.
    let lines: Vec<&str> = text.lines().flat_map(|line| line.split('\r')).map(str::trim_end).collect();
    parse(&path.display().to_string(), &lines.join("\n"))
}

fn parse(file_name: &str, text: &str) -> Result<PersonaFile, Diagnostic> {
    let keys = keys();
    let (front_matter, body) = front_matter::split(file_name, text, &keys)?;
    let body = body.trim_start_matches(|c: char| c.is_whitespace() && c != ' ' && c != '\t').trim_end();
    let mut file = PersonaFile::default();
    let toml = match front_matter {
        Some((Syntax::Toml, toml)) => toml,
        Some((Syntax::Yaml, yaml)) => yaml::to_toml(file_name, &yaml, &mut file.mistakes),
        None => String::new(),
    };
    for mut mistake in toml_file::read(file_name, &toml, |table| file.read_settings(table, body)) {
        // The table's own list would offer the settings of a load, which are refused here.
        if mistake.hint.starts_with("The keys here are") {
            mistake.hint = format!("The keys here are {}.", keys.join(", "));
        }
        file.mistakes.push(mistake);
    }
    if file.settings == Settings::default() && file.mistakes.is_empty() {
        let (message, hint) =
            ("It has no prompt and no settings, so it changes nothing.", "Write a system prompt in it.");
        file.mistakes.push(Diagnostic::new(Code::SettingsInvalid, file_name, message, hint));
    }
    Ok(file)
}

impl PersonaFile {
    fn read_settings(&mut self, table: &mut Table, body: &str) {
        let of_a_load = || settings::all().filter(|setting| setting.phase == Phase::Load);
        for setting in of_a_load() {
            let reason = "it says how a model is loaded, and a persona holds for any model. Put it in models.toml";
            refuse(table, setting.name, reason);
        }
        if !body.is_empty() {
            refuse(table, "system", "the text below the front matter is the system prompt");
        }
        self.description = table.get(DESCRIPTION);
        self.settings = Settings::read_toml(table);
        for setting in of_a_load() {
            setting.assign(&mut self.settings, None).expect("unsetting parses no value");
        }
        if !body.is_empty() {
            self.settings.system = Some(body.to_owned());
        }
    }
}

fn refuse(table: &mut Table, key: &str, reason: &str) {
    table.checked(key, |_: IgnoredAny| Err::<(), _>(reason.to_owned()));
}

/// The keys of the front matter.
fn keys() -> Vec<String> {
    let of_a_reply = settings::all().filter(|setting| setting.phase == Phase::Reply && setting.name != "system");
    [DESCRIPTION.to_owned()].into_iter().chain(of_a_reply.map(|setting| setting.name.replace('-', "_"))).collect()
}
