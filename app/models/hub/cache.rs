//! The Hugging Face cache: `models--OWNER--NAME/snapshots/COMMIT/FILE` links to `blobs/ETAG` beside `snapshots`.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use sconce_engine::preflight::is_gguf_adapter;

use super::layout::{self, OLDER_TOKENIZERS, TOKENIZER, Variant};
use super::{HubId, is_offline};
use crate::{files, paths};

/// The name of this store in lists of models.
pub const STORE: &str = "HF cache";

pub(super) fn home() -> PathBuf {
    let caches = || paths::from_env("XDG_CACHE_HOME").unwrap_or_else(|| paths::home().join(".cache"));
    paths::from_env("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn root() -> PathBuf {
    let named = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(paths::from_env);
    let root = named.unwrap_or_else(|| home().join("hub"));
    std::path::absolute(&root).unwrap_or(root)
}

/// The folder or GGUF file to load, if all of the model is here.
pub fn locate(id: &HubId) -> Option<PathBuf> {
    let (repository, id) = (Repository::of(id), as_downloaded(id));
    let snapshots = repository.snapshots();
    snapshots.iter().find_map(|snapshot| Some(repository.complete(snapshot, id.tag())?.path_in(snapshot)))
}

/// Returns `id` with the tag that a download took in place of the preferred one, unless the preferred one is here too.
///
/// Any other quantization in the cache does not count: the user was never told that it stands in.
pub(super) fn as_downloaded(id: &HubId) -> HubId {
    let substitute = |tag: &str| {
        let repository = Repository::of(id);
        let snapshots = repository.snapshots();
        if snapshots.iter().any(|snapshot| repository.complete(snapshot, Some(tag)).is_some()) {
            return None;
        }
        let mut marks = snapshots.iter().map(|snapshot| repository.substitute_mark(files::file_name(snapshot), tag));
        marks.find_map(|mark| files::read_settings_file(&mark).ok())
    };
    id.preferred_tag().and_then(substitute).map_or_else(|| id.clone(), |tag| id.with_tag(&tag))
}

/// Every complete model, with the snapshot that holds it.
pub fn models() -> Vec<(HubId, Variant, PathBuf)> {
    let mut found: Vec<(HubId, Variant, PathBuf)> = Vec::new();
    for id in files::children(&root()).iter().filter_map(|folder| HubId::from_folder_name(files::file_name(folder))) {
        let repository = Repository::of(&id);
        let first = found.len();
        for snapshot in repository.snapshots() {
            let folder = repository.complete(&snapshot, None).filter(|variant| variant.entry.is_none());
            let ggufs = layout::quantizations(&present(&snapshot)).into_iter();
            let tagged = ggufs.filter(|it| !is_adapter(&it.path_in(&snapshot))).map(|it| (id.with_tag(&it.format), it));
            for (id, variant) in folder.map(|variant| (id.clone(), variant)).into_iter().chain(tagged) {
                if found[first..].iter().all(|(known, ..)| *known != id) {
                    found.push((id, variant, snapshot.clone()));
                }
            }
        }
    }
    found
}

impl Variant {
    pub fn path_in(&self, folder: &Path) -> PathBuf {
        self.entry.as_ref().map_or_else(|| folder.to_owned(), |entry| folder.join(entry))
    }
}

/// Whether the file is a GGUF whose header says that it is an adapter.
pub(super) fn is_adapter(path: &Path) -> bool {
    files::open_regular(path).and_then(is_gguf_adapter).unwrap_or(false)
}

/// The files of a snapshot, without links whose blob is gone.
pub(super) fn present(snapshot: &Path) -> Vec<String> {
    files::names_under(snapshot).into_iter().filter(|name| snapshot.join(name).is_file()).collect()
}

/// One repository's folder in the cache.
#[derive(Clone, Debug)]
pub(super) struct Repository {
    pub folder: PathBuf,
    pub locks: PathBuf,
}

impl Repository {
    /// Finds the folder of `id`. Ids ignore case, so a folder that exists is taken however it is spelled.
    pub fn of(id: &HubId) -> Self {
        let (root, name) = (root(), id.folder_name());
        let mut folder = root.join(&name);
        if !folder.exists() {
            let is_same = |other: &PathBuf| files::file_name(other).eq_ignore_ascii_case(&name);
            folder = files::children(&root).into_iter().find(is_same).unwrap_or(folder);
        }
        Self { locks: root.join(".locks").join(files::file_name(&folder)), folder }
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn main_ref(&self) -> PathBuf {
        self.folder.join("refs").join("main")
    }

    /// The path of an empty file that records that the commit has no tokenizer to download.
    pub fn no_tokenizer_mark(&self, commit: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(TOKENIZER)
    }

    /// The path of a file that records that the commit has no GGUF of `tag`, and holds the tag that was taken instead.
    pub fn substitute_mark(&self, commit: &str, tag: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(tag)
    }

    /// The snapshots, with that of `main` first and then the newest. A model stays usable when `main` moves on without
    /// it.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main = fs::read_to_string(self.main_ref()).unwrap_or_default();
        let mut snapshots = files::children(&self.folder.join("snapshots"));
        snapshots.sort_by_cached_key(|snapshot| {
            let changed = fs::metadata(snapshot).and_then(|metadata| metadata.modified()).ok();
            (files::file_name(snapshot) != main.trim(), Reverse(changed))
        });
        snapshots
    }

    /// The model in a snapshot, if all of it is there. Other clients fetch single files, so a snapshot may hold weights
    /// and no tokenizer.
    fn complete(&self, snapshot: &Path, tag: Option<&str>) -> Option<Variant> {
        let variant = layout::choose(&present(snapshot), tag, |name| files::read_json(&snapshot.join(name))).ok()?;
        if variant.supposed_adapter().is_some_and(|name| !is_adapter(&snapshot.join(name))) {
            return None;
        }
        let has_tokenizer = variant.entry.is_some()
            || variant.files.iter().any(|name| name == TOKENIZER || OLDER_TOKENIZERS.contains(&name.as_str()));
        let can_get_one = || !is_offline() && !self.no_tokenizer_mark(files::file_name(snapshot)).exists();
        (has_tokenizer || !can_get_one()).then_some(variant)
    }
}
