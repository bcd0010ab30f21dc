//! `config.toml`, and the reading and editing that it shares with `models.toml`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sconce_protocol::{Code, Diagnostic};
use sconce_session::toml_file::{self, Table};
use sconce_ui::Keymap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use toml_edit::{DocumentMut, Value};

use crate::{files, paths, serve};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub theme: Option<String>,
    pub mouse: bool,
    pub read_ahead: bool,
    /// Whether the chat summarizes old turns before they would be dropped.
    pub auto_compact: bool,
    /// The persona of new conversations.
    pub persona: Option<String>,
    /// Whether `ask` saves its exchanges in the history.
    pub save_ask: bool,
    /// The user's own folders of models.
    pub model_folders: Vec<PathBuf>,
    /// The limit on the saved KV caches of all conversations together.
    pub cache_limit_bytes: u64,
    pub keys: Keymap,
    pub serve: serve::Options,
    pub tools: ToolSettings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolSettings {
    /// The servers and tools that the user has switched, by name.
    pub switches: BTreeMap<String, bool>,
    pub call_time: Duration,
    pub start_time: Duration,
    pub result_bytes: usize,
}

impl Default for ToolSettings {
    fn default() -> Self {
        Self {
            switches: BTreeMap::new(),
            call_time: Duration::from_secs(120),
            start_time: Duration::from_secs(60),
            result_bytes: 20_000,
        }
    }
}

impl ToolSettings {
    pub const MOST_SECONDS: u64 = 3600;
    const MOST_KILOBYTES: u64 = 4000;

    fn read(&mut self, root: &mut Table) {
        let up_to = |most: u64| {
            move |value: f64| match value > 0.0 && value <= most as f64 {
                true => Ok(value),
                false => Err(format!("it must be above 0 and at most {most}, not {value}")),
            }
        };
        let mut time = |key| root.checked(key, up_to(Self::MOST_SECONDS)).map(Duration::from_secs_f64);
        self.call_time = time("tool_seconds").unwrap_or(self.call_time);
        self.start_time = time("tool_start_seconds").unwrap_or(self.start_time);
        let kilobytes = root.checked("tool_result_kb", up_to(Self::MOST_KILOBYTES));
        self.result_bytes = kilobytes.map_or(self.result_bytes, |size| (size * 1000.0) as usize);
        // Each switch is read alone, so that a mistake in one cannot switch the others back on.
        if let Some(names) = root.get::<BTreeMap<String, IgnoredAny>>("tools") {
            root.table("tools", |table| {
                self.switches = names.into_keys().filter_map(|name| table.get(&name).map(|on| (name, on))).collect();
            });
        }
    }
}

impl Config {
    pub fn load() -> (Self, Vec<Diagnostic>) {
        Self::load_from(&paths::config_file())
    }

    pub fn load_from(path: &Path) -> (Self, Vec<Diagnostic>) {
        let mut config = Self {
            theme: None,
            mouse: true,
            read_ahead: true,
            auto_compact: true,
            persona: None,
            save_ask: true,
            model_folders: Vec::new(),
            cache_limit_bytes: 4_000_000_000,
            keys: Keymap::default(),
            serve: serve::Options::default(),
            tools: ToolSettings::default(),
        };
        let warnings = read(path, |table| {
            config.theme = table.get("theme");
            config.mouse = table.get("mouse").unwrap_or(config.mouse);
            config.read_ahead = table.get("read_ahead").unwrap_or(config.read_ahead);
            config.auto_compact = table.get("auto_compact").unwrap_or(config.auto_compact);
            config.persona = table.get("persona");
            config.save_ask = table.get("save_ask").unwrap_or(config.save_ask);
            config.model_folders = table.checked("model_folders", folders).unwrap_or_default();
            config.cache_limit_bytes = table.checked("cache_limit_gb", gigabytes).unwrap_or(config.cache_limit_bytes);
            table.table("keys", |keys| config.keys = Keymap::read(keys));
            table.table("serve", |table| config.serve = serve::Options::read(table));
            config.tools.read(table);
        });
        (config, warnings)
    }
}

pub fn save_theme(name: &str) -> Result<(), Diagnostic> {
    save("theme", name.into())
}

pub fn save_mouse(on: bool) -> Result<(), Diagnostic> {
    save("mouse", on.into())
}

pub fn save_read_ahead(on: bool) -> Result<(), Diagnostic> {
    save("read_ahead", on.into())
}

pub fn save_auto_compact(on: bool) -> Result<(), Diagnostic> {
    save("auto_compact", on.into())
}

/// Sets switches in the table `[tools]` of the file. `None` removes one.
pub fn save_tool_switches(path: &Path, switches: &[(String, Option<bool>)]) -> Result<(), Diagnostic> {
    edit(path, |root| {
        let table = root.entry("tools").or_insert_with(toml_edit::table);
        let table = table.as_table_like_mut().ok_or("its key tools is not a table")?;
        for (name, is_on) in switches {
            match *is_on {
                Some(is_on) => toml_file::set(table, name, is_on.into()),
                None => drop(table.remove(name)),
            }
        }
        Ok(())
    })
}

fn save(key: &str, value: Value) -> Result<(), Diagnostic> {
    edit(&paths::config_file(), |root| {
        toml_file::set(root, key, value);
        Ok(())
    })
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a path in quotes, or a list of paths")]
enum Folders {
    One(String),
    Many(Vec<String>),
}

fn folders(names: Folders) -> Result<Vec<PathBuf>, String> {
    let folders: Vec<PathBuf> = match names {
        Folders::One(name) => vec![paths::expand(name)],
        Folders::Many(names) => names.iter().map(paths::expand).collect(),
    };
    match folders.iter().find(|folder| !folder.is_absolute()) {
        Some(folder) => Err(format!("{} must be a full path, or start with ~", folder.display())),
        None => Ok(folders),
    }
}

pub fn gigabytes(value: f64) -> Result<u64, String> {
    if value >= 0.0 { Ok((value * 1e9).round() as u64) } else { Err(format!("it must be 0 or more, not {value}")) }
}

/// Reads one of the user's TOML files, which need not exist, and returns the mistakes in it.
pub fn read(path: &Path, visit: impl FnOnce(&mut Table)) -> Vec<Diagnostic> {
    read_with(path, |text| toml_file::read(&path.display().to_string(), text, visit))
}

/// Reads one of the user's files with `parse`, and returns the mistakes in it. The file need not exist.
pub fn read_with(path: &Path, parse: impl FnOnce(&str) -> Vec<Diagnostic>) -> Vec<Diagnostic> {
    match files::read_settings_file(path) {
        Ok(text) => parse(&text),
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Vec::new(),
        Err(error) => vec![unreadable(path, &error)],
    }
}

pub fn unreadable(path: &Path, error: &io::Error) -> Diagnostic {
    let hint = "Make it a readable UTF-8 file, within the limit, or remove it.";
    Diagnostic::new(Code::SettingsInvalid, path.display().to_string(), format!("The file is ignored: {error}."), hint)
}

/// Changes one of the user's TOML files and keeps their comments. A file that does not parse is left alone.
pub fn edit(path: &Path, change: impl FnOnce(&mut toml_edit::Table) -> Result<(), String>) -> Result<(), Diagnostic> {
    let text = match files::read_settings_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(files::write_failed(path, error)),
        text => text.unwrap_or_default(),
    };
    let refuse = |problem: &str| {
        let message = format!("It was left as it is: {problem}.");
        Diagnostic::new(Code::WriteFailed, path.display().to_string(), message, "Correct that, and save again.")
    };
    let mut document: DocumentMut = text.parse().map_err(|_| refuse("it is not valid TOML"))?;
    change(&mut document).map_err(|problem| refuse(&problem))?;
    let written = files::create_parent(path).and_then(|()| files::replace(path, &document.to_string()));
    written.map_err(|error| files::write_failed(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_costs_only_its_own_key() {
        let folder = tempfile::TempDir::new().unwrap();
        let path = folder.path().join("config.toml");
        let (defaults, warnings) = Config::load_from(&path);
        assert_eq!(warnings, []);

        std::fs::write(&path, "\u{feff}them = 'moss'\r\nmouse = false\r\ncache_limit_gb = nan\r\n").unwrap();
        let (config, warnings) = Config::load_from(&path);
        assert_eq!(config, Config { mouse: false, ..defaults });
        assert!(warnings[0].subject.ends_with("config.toml:1") && warnings[0].hint == "Did you mean theme?");
        assert!(warnings[1].subject.ends_with("config.toml:3") && warnings[1].message.contains("cache_limit_gb"));

        std::fs::write(&path, "cache_limit_gb = 2").unwrap();
        assert_eq!(Config::load_from(&path).0.cache_limit_bytes, 2_000_000_000);
    }
}
