//! Takes the user's folders, the user's name and the host's name out of a text that will be published.

use std::env;
use std::path::PathBuf;

use fancy_regex::{Captures, Regex, escape};
use sconce_protocol::Diagnostic;

use crate::paths;

/// A folder's or a file's name. It ends where the sentence around the path seems to go on.
const NAME: &str = r#"[^\s/\\"'`,;:()]+"#;
/// A name that a separator follows is surely inside the path, so it may have a few spaces and parentheses.
const INNER_NAME: &str = r#"[^\s/\\"`,;:]+(?: [^\s/\\"`,;:]+){0,4}(?=[/\\])"#;
/// A backslash is doubled where a path is quoted, as in a panic's message.
const SEPARATOR: &str = r"(?:/|\\{1,2})";
/// Names of users and hosts that name nobody, and that a report needs as words.
const COMMON_NAMES: [&str; 7] = ["cpu", "cuda", "gpu", "metal", "nvidia", "root", "sconce"];
/// The starts of paths that name nobody, and that say where a library came from.
const PUBLIC: [&str; 5] = ["/usr/", "/lib/", "/lib64/", "/opt/cuda", "/System/Library/"];

/// After a space or a parenthesis, a second path may have begun.
fn is_public(path: &str) -> bool {
    PUBLIC.iter().any(|start| path.starts_with(start)) && !path.contains("/home/") && !path.contains([' ', '('])
}

pub struct Redactor {
    paths: Regex,
    /// Each name, with what stands for it.
    names: Vec<(Regex, &'static str)>,
}

impl Redactor {
    pub fn for_this_machine() -> Self {
        let named = ["SCONCE_HOME", "SCONCE_KERNEL_CACHE", "CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"];
        let folders = named.into_iter().filter_map(paths::from_env).chain([paths::home(), env::temp_dir()]);
        let users = ["USER", "LOGNAME", "USERNAME"].into_iter().filter_map(|name| env::var(name).ok());
        let host = sysinfo::System::host_name().unwrap_or_default();
        let hosts = [host.clone(), host.split('.').next().unwrap_or_default().to_owned()];
        Self::new(folders.collect(), users.map(|it| (it, "USER")).chain(hosts.map(|it| (it, "HOST"))).collect())
    }

    /// Any absolute path is found by its form. `folders` are also found if they are relative or have spaces.
    pub fn new(folders: Vec<PathBuf>, names: Vec<(String, &'static str)>) -> Self {
        let folders = folders.iter().map(|it| it.to_string_lossy().trim_end_matches(['/', '\\']).to_owned());
        let mut folders: Vec<_> = folders.filter(|it| it.contains(['/', '\\'])).collect();
        folders.sort_by_key(|folder| std::cmp::Reverse(folder.len()));
        let known: String = folders.iter().map(|folder| format!(r"{}(?![\w-])|", escape(folder))).collect();
        // A path of one name is more likely a slash command, and one after a colon and a slash is part of a URL.
        let any = format!(r"(?<![\w./])(?:~|(?:[A-Za-z]:)?{SEPARATOR}{NAME}(?={SEPARATOR}{INNER_NAME}))");
        let short = format!(r"(?<![\w./])[/\\]{NAME}[/\\]{NAME}(?![^\s\x22'`,;:()])");
        let paths = Regex::new(&format!(r"(?:{known}{any}|{short})(?:{SEPARATOR}({INNER_NAME}|{NAME}))*"))
            .expect("it is escaped");
        let word = |name: &str| Regex::new(&format!(r"(?<![^\W_]){}(?![^\W_])", escape(name))).expect("it is escaped");
        let names = names
            .iter()
            .filter(|(name, _)| !name.is_empty() && !COMMON_NAMES.contains(&name.as_str()))
            .map(|(name, label)| (word(name), *label));
        Self { paths, names: names.collect() }
    }

    /// Cuts each path down to its last name, and replaces the user's and the host's names.
    pub fn text(&self, text: &str) -> String {
        let shorten = |found: &Captures| match found.get(1) {
            _ if is_public(&found[0]) => found[0].to_owned(),
            Some(last) => format!("…/{}", last.as_str()),
            None => "…".to_owned(),
        };
        let text = self.paths.replace_all(text, shorten).into_owned();
        self.names.iter().fold(text, |text, (name, label)| name.replace_all(&text, *label).into_owned())
    }

    pub fn diagnostic(&self, mut diagnostic: Diagnostic) -> Diagnostic {
        for text in [&mut diagnostic.subject, &mut diagnostic.message, &mut diagnostic.hint] {
            *text = self.text(text);
        }
        diagnostic
    }
}
