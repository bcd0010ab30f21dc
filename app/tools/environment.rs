//! Which of the user's environment variables a child process gets.

use std::env;
use std::ffi::OsString;

/// What a server needs to find programs, its caches, a proxy and certificates. The names are in upper case, and one that
/// ends in `_` stands for all that start so.
const FOR_SERVERS: &str = "HOME LANG LANGUAGE LC_ LOGNAME PATH SHELL TMPDIR TZ USER XDG_ DISPLAY WAYLAND_DISPLAY \
    ALL_PROXY HTTP_PROXY HTTPS_PROXY NO_PROXY NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE \
    APPDATA COMSPEC HOMEDRIVE HOMEPATH LOCALAPPDATA PATHEXT PROCESSOR_ARCHITECTURE PROGRAMFILES SYSTEMDRIVE SYSTEMROOT \
    TEMP TMP USERNAME USERPROFILE";
/// The variables by which a program finds the user's terminal, and would draw on it.
const TERMINAL: [&str; 5] = ["GPG_TTY", "SSH_TTY", "TTY", "TMUX", "STY"];

pub fn for_server() -> impl Iterator<Item = (OsString, OsString)> {
    filtered(|name| FOR_SERVERS.split(' ').any(|safe| name == safe || (safe.ends_with('_') && name.starts_with(safe))))
}

/// A command needs the user's toolchains, so it gets all but secrets.
pub fn for_command() -> impl Iterator<Item = (OsString, OsString)> {
    let plain_terminal = ("TERM".into(), "dumb".into());
    filtered(|name| name == "SSH_AUTH_SOCK" || !(names_secret(name) || TERMINAL.contains(&name)))
        .filter(|(_, value)| !crate::attach::holds_secret(&value.to_string_lossy()))
        .filter(|(name, value)| {
            name.to_string_lossy().to_uppercase().ends_with("_PROXY") || !has_password(&value.to_string_lossy())
        })
        .chain([plain_terminal])
}

/// Whether a text has an address of the form `scheme://user:password@host`.
fn has_password(text: &str) -> bool {
    let mut authorities = text.split("://").skip(1).filter_map(|rest| rest.split(['/', ' ']).next());
    authorities.any(|authority| authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':')))
}

fn filtered(keeps: impl Fn(&str) -> bool) -> impl Iterator<Item = (OsString, OsString)> {
    env::vars_os().filter(move |(name, _)| keeps(&name.to_string_lossy().to_uppercase()))
}

/// Whether the name of a variable, a header or a flag says that its value is a secret.
pub fn names_secret(name: &str) -> bool {
    const ENDINGS: [&str; 9] =
        ["KEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "COOKIE"];
    const WORDS: [&str; 4] = ["AUTH", "AUTHORIZATION", "PASS", "PAT"];
    let name = name.to_uppercase();
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    // Git refuses to start if its GIT_CONFIG_COUNT counts a GIT_CONFIG_KEY_0 that is missing.
    let is_secret = |word: &str| WORDS.contains(&word) || ENDINGS.iter().any(|ending| word.ends_with(ending));
    !name.starts_with("GIT_CONFIG_") && (name.ends_with("_PWD") || words.any(is_secret))
}
