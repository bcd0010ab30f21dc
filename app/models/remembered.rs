//! The paths that the chat has loaded models from, which the picker lists until the user forgets them.

use std::path::PathBuf;

use sconce_protocol::Diagnostic;
use toml_edit::{Array, Item, Value};

use super::lock::while_locked;
use crate::{config, paths};

/// The name of this store in lists of models.
pub const STORE: &str = "remembered";
const KEY: &str = "paths";

fn file() -> PathBuf {
    paths::history_file().with_file_name("model-paths.toml")
}

/// The remembered paths, oldest first, and the mistakes in their file.
pub fn all() -> (Vec<String>, Vec<Diagnostic>) {
    let mut names = Vec::new();
    let mistakes = config::read(&file(), |table| names = table.get(KEY).unwrap_or_default());
    (names, mistakes)
}

pub fn remember(path: &str) -> Result<(), Diagnostic> {
    if all().0.iter().any(|known| known == path) {
        return Ok(());
    }
    edit(|paths| {
        paths.retain(|known| known.as_str() != Some(path));
        paths.push_formatted(Value::from(path).decorated("\n    ", ""));
        paths.set_trailing_comma(true);
        if paths.trailing().as_str().is_some_and(str::is_empty) {
            paths.set_trailing("\n");
        }
    })
}

pub fn forget(path: &str) -> Result<(), Diagnostic> {
    edit(|paths| paths.retain(|known| known.as_str() != Some(path)))
}

fn edit(change: impl FnOnce(&mut Array)) -> Result<(), Diagnostic> {
    let file = file();
    while_locked(&file, || {
        config::edit(&file, |root| {
            let paths = root.entry(KEY).or_insert(Item::Value(Array::new().into()));
            paths.as_array_mut().map(change).ok_or_else(|| format!("{KEY} is not a list"))
        })
    })
}
