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

pub(crate) const COMMANDS: [CommandSpec; 35] = [
    spec("model", "[MODEL]", "Choose a model; the conversation carries over"),
    spec("new", "", "Start a conversation; this one stays saved"),
    spec("resume", "[TEXT]", "Open a saved conversation"),
    spec("retry", "[MODEL]", "Answer again, and keep the old reply"),
    spec("edit", "", "Rewrite the last message"),
    spec("continue", "", "Extend a reply that was cut"),
    spec("copy", "[code [N]|reasoning|all]", "Copy the last answer, or part of it"),
    spec("code", "", "Copy or save any code block"),
    spec("save", "[N] FILE", "Save a code block of the last answer"),
    spec("attach", "PATHS", "Add files, pictures, folders or globs"),
    spec("attachments", "", "See attachments as the model does"),
    spec("undo", "", "Take back the last message and its reply"),
    spec("redo", "", "Bring back what was undone"),
    spec("fork", "[NAME]", "Go on in a copy of this conversation"),
    spec("compare", "", "Show two versions side by side"),
    spec("compact", "[show|edit|undo]", "Summarize the older turns to make room"),
    spec("pin", "", "Keep the last exchange in the model's view"),
    spec("unpin", "", "Release the last exchange that is pinned"),
    spec("persona", "[NAME|off]", "List or choose personas"),
    spec("tools", "", "List and switch tools and MCP servers"),
    spec("schema", "[FILE|off]", "Make answers obey a JSON Schema"),
    spec("think", "[on|off|LEVEL|N]", "Reasoning: low, medium, high, or N tokens"),
    spec("system", "[TEXT|off]", "Show, set or remove the system prompt"),
    spec("set", "[KEY VALUE|save]", "List, change or keep settings"),
    spec("serve", "[PORT|off]", "Share the model with other programs"),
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
pub(crate) const AUTO_COMPACT: &str = "auto-compact";
/// The keys of `/set` that are the chat's own, and not settings of a model.
pub(crate) const CHAT_KEYS: [&str; 3] = [AUTO_COMPACT, READ_AHEAD, MOUSE];

/// The keys of `/set`, each with its description.
pub(crate) fn set_keys() -> impl Iterator<Item = (&'static str, &'static str)> {
    settings::listed().chain([
        (AUTO_COMPACT, "off drops old turns without a summary"),
        (READ_AHEAD, "off reads nothing until you press Enter"),
        (MOUSE, "off leaves selection to the terminal"),
    ])
}

const ALIASES: [(&str, &str); 4] = [("clear", "new"), ("regen", "retry"), ("quit", "exit"), ("bye", "exit")];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    Send(String),
    /// Runs a command in the user's shell, and attaches its output.
    Shell(String),
    Picker,
    Model(String),
    New,
    Resume(String),
    Retry,
    RetryWith(String),
    Edit,
    Continue,
    Undo,
    Redo,
    Fork(String),
    Compare,
    Compact(CompactAction),
    Pin,
    Unpin,
    /// Chooses a persona, or lists them if the name is empty.
    Persona(String),
    Tools,
    Serve(Option<u16>),
    StopServing,
    ShowSchema,
    /// Reads the schema in this file, or removes the schema.
    Schema(Option<String>),
    Copy(CopyTarget),
    Code,
    /// Saves a code block of the last answer. It is the last one if the number is unset.
    SaveCode(Option<usize>, String),
    Attach(String),
    Attachments,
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
    AutoCompact(bool),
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

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CompactAction {
    Summarize,
    Show,
    /// Puts the summary in the composer.
    Edit,
    Replace(String),
    Undo,
}

/// The signs that start a command. Doubled, each starts a message.
pub(crate) const SIGILS: [char; 2] = ['/', '!'];

pub(crate) fn find(name: &str) -> Option<&'static CommandSpec> {
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, name)| name);
    COMMANDS.iter().find(|spec| spec.name == name)
}

/// Returns what the user would type to send `message` as it is.
pub(crate) fn escape(message: &str) -> String {
    format!("{}{message}", if message.starts_with(SIGILS) { &message[..1] } else { "" })
}

/// The message that a line would send, unless it is a command.
pub(crate) fn message_in(typed: &str) -> Option<&str> {
    let is_doubled = typed.starts_with("//") || typed.starts_with("!!");
    (is_doubled || !typed.starts_with(SIGILS)).then(|| typed[usize::from(is_doubled)..].trim_end())
}

impl Command {
    /// Parses a line. The error is the reason, in words for the user.
    pub fn parse(typed: &str) -> Result<Self, String> {
        if let Some(message) = message_in(typed) {
            return Ok(Self::Send(message.to_owned()));
        }
        let line = &typed[1..];
        if typed.starts_with('!') {
            return match line.trim() {
                "" => Err("Usage: !COMMAND attaches its output. Start with !! to send a !.".to_owned()),
                command => Ok(Self::Shell(command.to_owned())),
            };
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
            ("retry", _) => Self::RetryWith(unquoted(rest)),
            ("edit", []) => Self::Edit,
            ("undo", []) => Self::Undo,
            ("redo", []) => Self::Redo,
            ("fork", _) => Self::Fork(words.join(" ")),
            ("compare", []) => Self::Compare,
            ("compact", []) => Self::Compact(CompactAction::Summarize),
            ("compact", ["show"]) => Self::Compact(CompactAction::Show),
            ("compact", ["undo"]) => Self::Compact(CompactAction::Undo),
            ("compact", ["edit"]) => Self::Compact(CompactAction::Edit),
            ("compact", [word @ "edit", ..]) => {
                Self::Compact(CompactAction::Replace(rest[word.len()..].trim_start().to_owned()))
            }
            ("pin", []) => Self::Pin,
            ("unpin", []) => Self::Unpin,
            ("persona", _) => Self::Persona(unquoted(rest)),
            ("tools", []) => Self::Tools,
            ("schema", []) => Self::ShowSchema,
            ("schema", ["off"]) => Self::Schema(None),
            ("schema", _) => Self::Schema(Some(unquoted(rest))),
            ("serve", []) => Self::Serve(None),
            ("serve", ["off"]) => Self::StopServing,
            ("serve", [port]) => Self::Serve(Some(port.parse().map_err(|_| usage())?)),
            ("code", []) => Self::Code,
            ("save", [index]) if number(index).is_ok() => return Err(usage()),
            ("save", [index, _, ..]) if index.bytes().all(|byte| byte.is_ascii_digit()) => {
                Self::SaveCode(Some(number(index)?), unquoted(rest[index.len()..].trim_start()))
            }
            ("save", [_, ..]) => Self::SaveCode(None, unquoted(rest)),
            ("attachments", []) => Self::Attachments,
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
            (AUTO_COMPACT, "on" | "off") => Ok(Self::AutoCompact(value == "on")),
            (MOUSE | READ_AHEAD | AUTO_COMPACT, _) => Err(format!("{key} must be on or off, not {value}")),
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
                | Self::Shell(_)
                | Self::Retry
                | Self::RetryWith(_)
                | Self::Undo
                | Self::Redo
                | Self::Fork(_)
                | Self::Compare
                | Self::Compact(_)
                | Self::Pin
                | Self::Unpin
                | Self::Persona(_)
                | Self::Schema(_)
                | Self::SaveCode(..)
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
