//! The slash commands, and the parsing of a line from the composer.

use sconce_protocol::ReasoningEffort;
use sconce_session::settings::{self, think_mode};
use sconce_session::{Settings, did_you_mean};

pub(crate) struct CommandSpec {
    pub name: &'static str,
    pub arguments: &'static str,
    pub about: &'static str,
}

const fn spec(name: &'static str, arguments: &'static str, about: &'static str) -> CommandSpec {
    CommandSpec { name, arguments, about }
}

pub(crate) const COMMANDS: [CommandSpec; 21] = [
    spec("model", "[MODEL]", "Choose a model; the conversation carries over"),
    spec("new", "", "Start a conversation; this one stays saved"),
    spec("resume", "[TEXT]", "Open a saved conversation"),
    spec("retry", "", "Answer again, and keep the old reply"),
    spec("edit", "", "Rewrite the last message"),
    spec("continue", "", "Extend a reply that was cut"),
    spec("copy", "[code [N]|reasoning|all]", "Copy the last answer, or part of it"),
    spec("attach", "PATH", "Add a text file to the next message"),
    spec("think", "[on|off|LEVEL|N]", "Reasoning: low, medium, high, or N tokens"),
    spec("system", "[TEXT|off]", "Show, set or remove the system prompt"),
    spec("set", "[KEY VALUE|save]", "List, change or keep settings"),
    spec("find", "TEXT", "Search this transcript"),
    spec("why", "", "Where the last reply's time went"),
    spec("tokens", "", "The last reply's tokens and alternatives"),
    spec("diagnostics", "", "The load report, and all since"),
    spec("theme", "[NAME]", "Preview and choose a theme"),
    spec("export", "[FILE]", "Write Markdown, or JSON for a .json file"),
    spec("rename", "NAME", "Name this conversation"),
    spec("delete", "", "Delete this conversation"),
    spec("help", "", "List keys and commands"),
    spec("exit", "", "Leave"),
];

pub(crate) const MOUSE: &str = "mouse";
pub(crate) const READ_AHEAD: &str = "read-ahead";
/// The keys of `/set` that are the chat's own, and not settings of a model.
pub(crate) const CHAT_KEYS: [&str; 2] = [READ_AHEAD, MOUSE];

/// The keys of `/set`, each with its description.
pub(crate) fn set_keys() -> impl Iterator<Item = (&'static str, &'static str)> {
    settings::listed().chain([
        (READ_AHEAD, "off reads nothing until you press Enter"),
        (MOUSE, "off leaves selection to the terminal"),
    ])
}

const ALIASES: [(&str, &str); 4] = [("clear", "new"), ("regen", "retry"), ("quit", "exit"), ("bye", "exit")];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    Send(String),
    Picker,
    Model(String),
    New,
    Resume(String),
    Retry,
    Edit,
    Continue,
    Copy(CopyTarget),
    Attach(String),
    ShowThink,
    Think {
        on: bool,
        effort: Option<ReasoningEffort>,
    },
    ThinkBudget(usize),
    ShowSystem,
    /// Sets the system prompt. An empty one removes it.
    System(String),
    ShowSettings,
    Set {
        key: String,
        value: String,
    },
    Mouse(bool),
    ReadAhead(bool),
    SaveSettings,
    Find(String),
    Why,
    Tokens,
    Diagnostics,
    Themes,
    Theme(String),
    Export(String),
    Rename(String),
    Delete,
    Help,
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CopyTarget {
    Answer,
    /// A code block, counted from 1. It is the last one if the number is unset.
    Code(Option<usize>),
    Reasoning,
    All,
}

pub(crate) fn find(name: &str) -> Option<&'static CommandSpec> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
    COMMANDS.iter().find(|spec| spec.name == name)
}

/// Returns what the user would type to send `message` as it is.
pub(crate) fn escape(message: &str) -> String {
    format!("{}{message}", if message.starts_with('/') { "/" } else { "" })
}

impl Command {
    /// Parses a line. The error is the reason, in words for the user.
    pub fn parse(typed: &str) -> Result<Self, String> {
        let Some(line) = typed.strip_prefix('/') else { return Ok(Self::Send(typed.trim_end().to_owned())) };
        if line.starts_with('/') {
            return Ok(Self::Send(line.trim_end().to_owned()));
        }
        let (name, rest) = line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
        let Some(spec) = find(&name.to_lowercase()) else {
            let suggestion = did_you_mean(name, COMMANDS.iter().map(|spec| spec.name), "/");
            return Err(format!("Unknown command /{name}.{suggestion} Start with // to send a slash."));
        };
        let words: Vec<&str> = rest.split_whitespace().collect();
        let usage = || format!("Usage: /{} {}", spec.name, spec.arguments);
        let number = |word: &str| word.parse().ok().filter(|number| *number > 0).ok_or_else(usage);
        Ok(match (spec.name, words.as_slice()) {
            ("model", []) => Self::Picker,
            ("model", _) => Self::Model(unquoted(rest)),
            ("new", []) => Self::New,
            ("resume", _) => Self::Resume(rest.to_owned()),
            ("retry", []) => Self::Retry,
            ("edit", []) => Self::Edit,
            ("continue", []) => Self::Continue,
            ("copy", []) => Self::Copy(CopyTarget::Answer),
            ("copy", ["code"]) => Self::Copy(CopyTarget::Code(None)),
            ("copy", ["code", index]) => Self::Copy(CopyTarget::Code(Some(number(index)?))),
            ("copy", ["reasoning"]) => Self::Copy(CopyTarget::Reasoning),
            ("copy", ["all"]) => Self::Copy(CopyTarget::All),
            ("attach", [_, ..]) => Self::Attach(rest.to_owned()),
            ("think", []) => Self::ShowThink,
            ("think", ["0"]) => Self::Think { on: false, effort: None },
            ("think", [word]) => match think_mode(word) {
                Some((on, effort)) => Self::Think { on, effort },
                None => Self::ThinkBudget(number(word).map_err(|_| "Usage: /think [on|off|low|medium|high|N]")?),
            },
            ("system", []) => Self::ShowSystem,
            ("system", ["off"]) => Self::System(String::new()),
            ("system", _) => Self::System(rest.to_owned()),
            ("set", []) => Self::ShowSettings,
            ("set", ["save"]) => Self::SaveSettings,
            ("set", [key @ "stop", _, ..]) => Self::set(key, rest[key.len()..].trim_start())?,
            ("set", [key @ "draft", _, ..]) => Self::set(key, &unquoted(rest[key.len()..].trim_start()))?,
            ("set", [key, value]) => Self::set(key, value)?,
            ("set", [key]) if set_keys().any(|(known, _)| known == *key) => {
                return Err(format!("{key} needs a value."));
            }
            ("find", [_, ..]) => Self::Find(rest.to_owned()),
            ("why", []) => Self::Why,
            ("tokens", []) => Self::Tokens,
            ("diagnostics", []) => Self::Diagnostics,
            ("theme", []) => Self::Themes,
            ("theme", _) => Self::Theme(rest.to_owned()),
            ("export", _) => Self::Export(unquoted(rest)),
            ("rename", [_, ..]) => Self::Rename(words.join(" ")),
            ("delete", []) => Self::Delete,
            ("help", _) => Self::Help,
            ("exit", []) => Self::Exit,
            _ if spec.arguments.is_empty() => return Err(format!("/{} takes nothing after it.", spec.name)),
            _ => return Err(usage()),
        })
    }

    fn set(key: &str, value: &str) -> Result<Self, String> {
        let key = key.replace('_', "-");
        match (key.as_str(), value) {
            (MOUSE, "on" | "off") => Ok(Self::Mouse(value == "on")),
            (READ_AHEAD, "on" | "off") => Ok(Self::ReadAhead(value == "on")),
            (MOUSE | READ_AHEAD, _) => Err(format!("{key} must be on or off, not {value}")),
            _ => Settings::default().with(&key, value, &CHAT_KEYS).map(|_| Self::Set { key, value: value.to_owned() }),
        }
    }

    /// Whether the command must wait for the work before it, because it needs the model or would change what that work
    /// means.
    pub fn must_be_queued(&self) -> bool {
        matches!(
            self,
            Self::Send(_)
                | Self::Model(_)
                | Self::New
                | Self::Resume(_)
                | Self::Retry
                | Self::Edit
                | Self::Continue
                | Self::Attach(_)
                | Self::Think { .. }
                | Self::ThinkBudget(_)
                | Self::System(_)
                | Self::Set { .. }
                | Self::SaveSettings
                | Self::Export(_)
                | Self::Delete
        )
    }
}

/// Returns a path without the quotes or escapes that terminals add when a file is dropped on them.
pub fn unquoted(path: &str) -> String {
    // A backslash separates the parts of a path on Windows. An apostrophe inside a plain name, as in `Bob's`, is no
    // quote.
    if cfg!(windows) {
        return path.trim_matches('"').to_owned();
    }
    let is_quoted = path.starts_with(['\'', '"']) || path.contains('\\');
    match shell_words::split(path).as_deref() {
        Ok([word]) if is_quoted => word.clone(),
        _ => path.to_owned(),
    }
}
