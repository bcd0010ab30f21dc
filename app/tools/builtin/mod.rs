//! The tools that sconce has itself. Errors are whole sentences for the model.

mod command;
mod edit;
mod folder;
mod read;
mod search;
mod text_file;

use sconce_engine::Control;
use sconce_protocol::Tool;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::command::run_command;
use self::edit::Change;
pub use self::edit::Edit;
pub use self::folder::Folder;
use super::output::Output;

/// Each group's name, what it lets a model do, and its tools.
pub const GROUPS: [(&str, &str, &[BuiltIn]); 3] = [
    ("files", "reads, lists and searches the working folder", &[BuiltIn::Read, BuiltIn::List, BuiltIn::Search]),
    ("edit", "changes and creates files in the working folder", &[BuiltIn::Edit, BuiltIn::Write]),
    ("shell", "runs commands, with all your rights", &[BuiltIn::Command]),
];

#[derive(Clone, Copy)]
pub enum BuiltIn {
    Read,
    List,
    Search,
    Edit,
    Write,
    Command,
}

/// A call whose arguments have been read.
pub enum Task {
    Look(Look),
    Change(Change),
    Command(String),
}

/// A call that only reads.
pub enum Look {
    Read(read::Arguments),
    List(search::ListArguments),
    Search(search::SearchArguments),
}

impl BuiltIn {
    pub fn tool(self) -> Tool {
        let text = |about: &str| json!({"type": "string", "description": about});
        let line = |about: &str| json!({"type": "integer", "minimum": 1, "description": about});
        let file = text("The file's path in the working folder.");
        let glob = text("Only files that match, such as *.py.");
        let (name, about, properties, required): (_, String, _, &[&str]) = match self {
            Self::Read => (
                "read_file",
                "Read a text file, a PDF or a Word document.".into(),
                json!({"path": file, "first_line": line("Default: 1."), "last_line": line("Default: the last.")}),
                &["path"],
            ),
            Self::List => (
                "list_files",
                "List the files in a folder and its subfolders.".into(),
                json!({"path": text("The folder. Default: the working folder."), "glob": glob}),
                &[],
            ),
            Self::Search => (
                "search_files",
                "Find the lines of files that match a pattern.".into(),
                json!({
                    "pattern": text("A regular expression. In lower case, it matches either case."),
                    "path": text("A folder or a file. Default: the working folder."),
                    "glob": glob,
                }),
                &["pattern"],
            ),
            Self::Edit => (
                "edit_file",
                "Replace one passage of a text file.".into(),
                json!({
                    "path": file,
                    "old_text": text("The exact text to replace. It must occur once in the file."),
                    "new_text": text("The text to put in its place."),
                }),
                &["path", "old_text", "new_text"],
            ),
            Self::Write => (
                "write_file",
                "Create a text file, or replace all of its text.".into(),
                json!({"path": file, "text": text("The file's whole text.")}),
                &["path", "text"],
            ),
            Self::Command => (
                "run_command",
                format!(
                    "Run a command with {} in the working folder, without input. Returns its output.",
                    command::shell_name()
                ),
                json!({"command": text("The command line.")}),
                &["command"],
            ),
        };
        let schema =
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        Tool::new(name, about, schema)
    }

    pub fn task(self, arguments: &Value) -> Result<Task, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct CommandArguments {
            command: String,
        }
        Ok(match self {
            Self::Read => Task::Look(Look::Read(parse(arguments)?)),
            Self::List => Task::Look(Look::List(parse(arguments)?)),
            Self::Search => Task::Look(Look::Search(parse(arguments)?)),
            Self::Edit => Task::Change(Change::Passage(parse(arguments)?)),
            Self::Write => Task::Change(Change::Whole(parse(arguments)?)),
            Self::Command => Task::Command(parse::<CommandArguments>(arguments)?.command),
        })
    }
}

fn parse<T: DeserializeOwned>(arguments: &Value) -> Result<T, String> {
    match arguments {
        Value::Object(_) => T::deserialize(arguments).map_err(|error| format!("The arguments are wrong: {error}.")),
        _ => Err("The arguments must be a JSON object.".to_owned()),
    }
}

impl Look {
    pub fn path(&self) -> &str {
        match self {
            Self::Read(arguments) => &arguments.path,
            Self::List(arguments) => arguments.path.as_deref().unwrap_or_default(),
            Self::Search(arguments) => arguments.path.as_deref().unwrap_or_default(),
        }
    }

    /// `limit` is the most bytes of text.
    pub fn run(&self, folder: &Folder, limit: usize, control: &Control) -> Result<Output, String> {
        let place = folder.resolve(self.path())?;
        match self {
            Self::Read(arguments) => read::read(folder, &place, arguments, limit, control),
            Self::List(arguments) => search::list(folder, &place, arguments, limit, control),
            Self::Search(arguments) => search::search(folder, &place, arguments, limit, control),
        }
    }
}
