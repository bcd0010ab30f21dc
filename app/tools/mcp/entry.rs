//! One server's entry in `mcp.json`, as other programs and servers' READMEs write it.

use std::path::{Path, PathBuf};

use sconce_protocol::Diagnostic;
use sconce_session::did_you_mean;
use serde_json::{Map, Value};
use ureq::http::{HeaderName, HeaderValue, Uri};

use super::link::Problem;
use super::secrets::Secrets;
use super::variables::Variables;
use crate::tools::environment::names_secret;
use crate::tools::output::shortened;
use crate::tools::{Places, names};
use crate::{attach, net};

pub const OLD_TRANSPORT_HINT: &str = "Use the server's streamable HTTP address, which usually ends in /mcp, with \
    \"type\": \"http\". If it has none, run it through a bridge such as `npx mcp-remote URL`.";
pub const SIGN_IN_HINT: &str = "Give it a valid token, as in \"headers\": {\"Authorization\": \"Bearer ${TOKEN}\"}. \
    For OAuth, run it through a bridge such as `npx mcp-remote URL`.";

const TYPE_KEYS: [&str; 3] = ["type", "transport", "transportType"];
const URL_KEYS: [&str; 3] = ["url", "serverUrl", "httpUrl"];
const DISABLED_TOOLS_KEYS: [&str; 2] = ["disabledTools", "excludeTools"];
const STDIO_KEYS: [&str; 4] = ["command", "args", "env", "cwd"];
const HTTP_KEYS: [&str; 2] = ["headers", "allowHttp"];
/// The last two only describe the entry to its reader.
const OTHER_KEYS: [&str; 4] = ["disabled", "enabled", "name", "description"];

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    /// The command or the host, without secrets.
    pub origin: String,
    pub is_disabled: bool,
    /// The server's own names of the tools that are off at first.
    pub disabled_tools: Vec<String>,
    /// How to reach the server, or why the entry cannot be used.
    pub transport: Result<Transport, Problem>,
    pub secrets: Secrets,
    /// A hash of the entry as it is written.
    pub fingerprint: String,
    /// The keys that are ignored. They are reported when the server starts.
    pub warnings: Vec<Diagnostic>,
}

#[derive(Clone)]
pub enum Transport {
    Stdio(Program),
    Http(Endpoint),
}

#[derive(Clone)]
pub struct Program {
    pub command: String,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    pub folder: PathBuf,
}

#[derive(Clone)]
pub struct Endpoint {
    pub url: String,
    pub headers: Vec<(HeaderName, HeaderValue)>,
}

impl Entry {
    pub fn new(name: &str, written: &Value, places: &Places) -> Self {
        let no_keys = Map::new();
        let keys = Keys(written.as_object().unwrap_or(&no_keys));
        let mut variables =
            Variables { working_folder: &places.working_folder, own: Vec::new(), secrets: Secrets::default() };
        // A server does not start with a switch that cannot be read, since that may have been meant to hold it back.
        let is_disabled =
            keys.flag("disabled").and_then(|off| Ok(off == Some(true) || keys.flag("enabled")? == Some(false)));
        let disabled_tools = DISABLED_TOOLS_KEYS.into_iter().map(|key| keys.list(key)).collect::<Result<Vec<_>, _>>();
        let transport =
            is_disabled.clone().and(disabled_tools.clone()).and_then(|_| keys.transport(&mut variables, places));
        let origin = match &transport {
            Ok(Transport::Stdio(program)) => [program.command.clone(), program.arguments.join(" ")].join(" "),
            Ok(Transport::Http(endpoint)) => endpoint.url.split(['?', '#']).next().unwrap_or_default().to_owned(),
            Err(_) => "an entry that cannot be used".to_owned(),
        };
        let secrets = variables.secrets;
        Self {
            name: name.to_owned(),
            origin: shortened(secrets.hide(&origin).trim_end(), 300),
            is_disabled: is_disabled.unwrap_or(false),
            disabled_tools: disabled_tools.unwrap_or_default().concat(),
            transport,
            secrets,
            fingerprint: names::hash(&written.to_string()),
            warnings: Vec::new(),
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }

    /// Whether a JSON object is an entry, and not a table of entries.
    pub fn is_entry(has_key: impl Fn(&str) -> bool) -> bool {
        has_key("command") || URL_KEYS.into_iter().any(has_key)
    }

    /// The hint for a key that has no effect on this entry, or `None` if it has one or says nothing.
    pub fn hint_if_ignored(&self, key: &str, value: &Value) -> Option<String> {
        let (own, foreign) = match self.transport {
            Ok(Transport::Stdio(_)) => (STDIO_KEYS.to_vec(), HTTP_KEYS.to_vec()),
            Ok(Transport::Http(_)) => (HTTP_KEYS.to_vec(), STDIO_KEYS.to_vec()),
            Err(_) => ([&STDIO_KEYS[..], &HTTP_KEYS].concat(), Vec::new()),
        };
        let known = [&own[..], &TYPE_KEYS, &URL_KEYS, &DISABLED_TOOLS_KEYS, &OTHER_KEYS].concat();
        if known.contains(&key) || is_blank(value) {
            return None;
        }
        let hint = match key {
            _ if foreign.contains(&key) => "args, env and cwd go with a command, and headers with a url.",
            "autoApprove" | "alwaysAllow" | "trust" => "sconce asks before each call, and `ask` takes --allow-tool.",
            "timeout" => "tool_seconds in config.toml sets the time for every call.",
            "envFile" => "Write the variables in env. A value may be ${NAME}.",
            "oauth" | "auth" => SIGN_IN_HINT,
            _ => match did_you_mean(key, known, "").trim_start() {
                "" => "The keys are command, args, env, cwd, url, headers, type, disabled and disabledTools.",
                suggestion => return Some(suggestion.to_owned()),
            },
        };
        Some(hint.to_owned())
    }
}

pub fn is_blank(value: &Value) -> bool {
    value.is_null()
        || value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

fn invalid(problem: impl std::fmt::Display) -> Problem {
    Problem::new(format!("Its entry cannot be used: {problem}."), "Correct it in mcp.json.")
}

struct Keys<'a>(&'a Map<String, Value>);

impl Keys<'_> {
    /// The first of these spellings of a key that has a value.
    fn get(&self, spellings: &[&str]) -> Option<(&String, &Value)> {
        spellings.iter().filter_map(|key| self.0.get_key_value(*key)).find(|(_, value)| !is_blank(value))
    }

    fn text(&self, spellings: &[&str]) -> Result<Option<&str>, Problem> {
        let Some((key, value)) = self.get(spellings) else { return Ok(None) };
        Ok(Some(value.as_str().ok_or_else(|| invalid(format!("{key} must be text in quotes")))?.trim()))
    }

    fn flag(&self, key: &str) -> Result<Option<bool>, Problem> {
        let Some((_, value)) = self.get(&[key]) else { return Ok(None) };
        Ok(Some(value.as_bool().ok_or_else(|| invalid(format!("{key} must be true or false, without quotes")))?))
    }

    fn list(&self, key: &str) -> Result<Vec<String>, Problem> {
        let Some((_, value)) = self.get(&[key]) else { return Ok(Vec::new()) };
        let items = value.as_array().and_then(|items| items.iter().map(scalar).collect());
        items.ok_or_else(|| invalid(format!("{key} must be a list of texts, such as [\"a\", \"b\"]")))
    }

    fn table(&self, key: &str) -> Result<Vec<(String, String)>, Problem> {
        let Some((_, value)) = self.get(&[key]) else { return Ok(Vec::new()) };
        let pair = |(name, value): (&String, &Value)| Some((name.clone(), scalar(value)?));
        let pairs = value.as_object().and_then(|table| table.iter().filter(|it| !it.1.is_null()).map(pair).collect());
        pairs.ok_or_else(|| invalid(format!("{key} must be an object of texts, such as {{\"NAME\": \"value\"}}")))
    }

    fn transport(&self, variables: &mut Variables, places: &Places) -> Result<Transport, Problem> {
        let kind = self.text(&TYPE_KEYS)?.map(|kind| kind.to_lowercase().replace(['-', '_'], ""));
        match (kind.as_deref(), self.text(&["command"])?, self.text(&URL_KEYS)?) {
            (Some("sse"), ..) => {
                let message = "Its type is sse, the old HTTP+SSE transport, which sconce does not speak.";
                Err(Problem::new(message, OLD_TRANSPORT_HINT))
            }
            (_, Some(_), Some(_)) => Err(invalid("it has both a command and a url")),
            (None | Some("stdio" | "local"), Some(command), None) => self.program(command, variables, places),
            (None | Some("http" | "streamablehttp" | "remote"), None, Some(url)) => self.endpoint(url, variables),
            (_, None, None) => Err(invalid("it has neither a command nor a url")),
            _ => Err(invalid("its type must be stdio with a command, or http with a url")),
        }
    }

    fn program(&self, command: &str, variables: &mut Variables, places: &Places) -> Result<Transport, Problem> {
        for (name, value) in self.table("env")? {
            let value = variables.expand_path(&value)?;
            variables.secrets.find_in(&name, &value);
            variables.own.push((name, value));
        }
        // In the working folder, `npx` or `python -m` would run that folder's code without a question.
        let own_folder = std::path::absolute(&places.mcp_file).unwrap_or_default();
        let own_folder = own_folder.parent().unwrap_or(Path::new("/"));
        let cwd = self.text(&["cwd"])?;
        let mut words = vec![command.to_owned()];
        // Cursor takes a whole command line here.
        let whole = variables.expand_path(command)?;
        if command.contains(' ') && !own_folder.join(&whole).exists() && !whole.contains('\\') {
            words = attach::shell_words(command);
        }
        words.extend(self.list("args")?);
        let mut expand = |word: &str| match word {
            "." | "./" if cwd.is_none() => Ok(places.working_folder.display().to_string()),
            word => variables.expand_path(word),
        };
        let mut arguments = words.iter().map(|word| expand(word)).collect::<Result<Vec<_>, _>>()?;
        for pair in arguments.windows(2) {
            let flag =
                Some(&*pair[0]).filter(|it| it.starts_with('-') && !it.contains('=') && !pair[1].starts_with('-'));
            variables.secrets.find_in(flag.unwrap_or_default(), &pair[1]);
        }
        let folder = match cwd {
            Some("." | "./") => places.working_folder.clone(),
            Some(folder) => own_folder.join(variables.expand_path(folder)?),
            None => own_folder.to_owned(),
        };
        if arguments.is_empty() {
            return Err(invalid("its command is empty"));
        }
        let command = arguments.remove(0);
        Ok(Transport::Stdio(Program { command, arguments, variables: variables.own.clone(), folder }))
    }

    fn endpoint(&self, url: &str, variables: &mut Variables) -> Result<Transport, Problem> {
        let url = variables.expand(url)?;
        variables.secrets.find_in("", &url);
        let address = url.parse::<Uri>().ok().filter(|it| matches!(it.scheme_str(), Some("http" | "https")));
        let address =
            address.ok_or_else(|| invalid("its url must be an address that starts with http:// or https://"))?;
        let mut has_secret = address.authority().is_some_and(|authority| authority.as_str().contains('@'));
        let mut headers = Vec::new();
        for (name, value) in self.table("headers")? {
            let value = variables.expand(&value)?;
            variables.secrets.add(&value);
            has_secret |= names_secret(&name) || attach::holds_secret(&value);
            let header = name.parse().ok().zip(value.trim().parse().ok());
            headers.push(header.ok_or_else(|| invalid("one of its headers has a character that HTTP does not allow"))?);
        }
        if has_secret && !net::is_secure(&url) && self.flag("allowHttp")? != Some(true) {
            let hint = "Use https://. If you trust the network, add \"allowHttp\": true to its entry.";
            return Err(Problem::new("Its secret would travel to another machine unencrypted.", hint));
        }
        Ok(Transport::Http(Endpoint { url, headers }))
    }
}

/// People write a port or a flag without quotes.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}
