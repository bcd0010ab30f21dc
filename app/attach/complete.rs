//! Completes paths: by their start for `/attach`, and fuzzily over the working folder for `@`.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use frizbee::{Config, Matcher};
use sconce_engine::Control;

use super::glob::Pattern;
use super::walk::{Kind, Walk};
use super::{read, secrets};
use crate::{documents, files, paths};

const MAX_PATHS: usize = 200;
const MAX_MATCHES: usize = 50;
/// The most files that one completion opens, to see whether they are binary.
const MAX_OPENED: usize = 500;
const INDEX_ENTRIES: usize = 100_000;
const INDEX_TIME: Duration = Duration::from_secs(1);

/// The paths that complete `typed`, and keep its spelling. A folder ends in a slash.
pub fn paths_starting(typed: &str) -> Vec<String> {
    paths_starting_in(Path::new("."), typed)
}

fn paths_starting_in(root: &Path, typed: &str) -> Vec<String> {
    let (folder, start) = split_name(typed);
    let children = files::children(&root.join(paths::expand(folder)));
    let is_wanted = |name: &str| name.starts_with(start) && (start.starts_with('.') || !name.starts_with('.'));
    let wanted = children.iter().filter(|path| is_wanted(files::file_name(path))).take(MAX_PATHS);
    wanted.map(|path| format!("{folder}{}{}", files::file_name(path), if path.is_dir() { "/" } else { "" })).collect()
}

fn split_name(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

/// The files and folders under the working folder, which are listed when first needed. Clones share the list.
#[derive(Clone, Default)]
pub struct FileIndex {
    /// The lock is never held while the folder is listed, so that [`Self::forget`] does not wait.
    listing: Arc<Mutex<Arc<OnceLock<Listing>>>>,
}

impl FileIndex {
    /// The paths that match `typed`, best first. A folder ends in a slash. The first call may take a second.
    pub fn matching(&self, typed: &str) -> Vec<String> {
        let root = Path::new(".");
        if typed == "~" || typed == ".." {
            return vec![format!("{typed}/")];
        }
        if typed.starts_with(['/', '~']) || typed.starts_with("..") || Path::new(typed).is_absolute() {
            return offered(root, typed, paths_starting(typed));
        }
        let listing = self.lock().clone();
        listing.get_or_init(|| Listing::of(root, INDEX_ENTRIES)).matching(typed)
    }

    /// Makes the next completion list the folder again.
    pub fn forget(&self) {
        *self.lock() = Arc::default();
    }

    fn lock(&self) -> MutexGuard<'_, Arc<OnceLock<Listing>>> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Listing {
    root: PathBuf,
    /// The paths from the root, the shallowest first.
    paths: Vec<String>,
    is_whole: bool,
}

impl Listing {
    fn of(root: &Path, limit: usize) -> Self {
        let mut listing = Self { root: root.to_owned(), paths: Vec::new(), is_whole: false };
        let pattern = Pattern::everything_in(root.to_owned());
        let control = Control::default();
        let Ok(mut walk) = Walk::new(&pattern, limit, &control) else { return listing };
        let started = Instant::now();
        for entry in walk.by_ref() {
            if matches!(entry.kind, Kind::File | Kind::Link(_) | Kind::Folder) {
                let path = entry.relative.to_string_lossy().replace(MAIN_SEPARATOR, "/");
                listing.paths.push(if entry.is_folder { path + "/" } else { path });
            }
            if started.elapsed() > INDEX_TIME {
                return listing;
            }
        }
        listing.is_whole = !walk.is_cut_short();
        listing
    }

    fn matching(&self, typed: &str) -> Vec<String> {
        let needle = typed.trim_start_matches("./");
        let (folder, start) = split_name(needle);
        // A user who spells out a hidden or ignored name means it, and a huge tree has paths that were never listed.
        let is_listed = folder.is_empty() || self.paths.iter().any(|path| path == folder);
        let needs_disk = !self.is_whole || !is_listed || start.starts_with('.');
        let on_disk = if needs_disk { paths_starting_in(&self.root, needle) } else { Vec::new() };
        let spelling = &typed[..typed.len() - needle.len()];
        let paths = on_disk.iter().map(String::as_str).chain(self.ranked(needle));
        offered(&self.root, typed, paths.map(|path| format!("{spelling}{path}")))
    }

    /// A match in a file's own name counts twice. After a folder's path, what is directly in that folder comes first.
    fn ranked(&self, needle: &str) -> Vec<&str> {
        if needle.is_empty() {
            return self.paths.iter().map(String::as_str).collect();
        }
        let mut matcher = Matcher::new(needle, &Config::default());
        let matches = matcher.match_list(&self.paths);
        let paths: Vec<&str> = matches.iter().map(|found| self.paths[found.index as usize].as_str()).collect();
        let (folders, names): (Vec<&str>, Vec<&str>) =
            paths.iter().map(|path| split_name(path.trim_end_matches('/'))).unzip();
        let mut scores: Vec<u32> = matches.iter().map(|found| u32::from(found.score)).collect();
        for found in matcher.match_list(&names) {
            scores[found.index as usize] += u32::from(found.score);
        }
        let mut order: Vec<usize> = (0..paths.len()).collect();
        order.sort_by_key(|&at| match folders[at] == needle {
            true => (None, paths[at]),
            false => (Some((Reverse(scores[at]), paths[at].len())), paths[at]),
        });
        order.into_iter().map(|at| paths[at]).collect()
    }
}

/// The first of `paths` that can be attached and hold no credentials by their name. If `typed` is itself the path of a
/// file, or of a folder with its slash, it comes before them, so that accepting the first never changes a whole path.
fn offered(root: &Path, typed: &str, paths: impl IntoIterator<Item = String>) -> Vec<String> {
    let locate = |path: &str| root.join(paths::expand(path));
    let is_whole = if typed.ends_with('/') { locate(typed).is_dir() } else { locate(typed).is_file() };
    let mut seen = HashSet::from([typed.to_owned()]);
    let is_useful = |path: &String| {
        path.ends_with('/')
            || (!secrets::is_secret_name(split_name(path).1)
                && files::size(&locate(path)).is_some_and(|size| size > 0)
                && read::sniff(&locate(path)).is_ok_and(|kind| kind != documents::Kind::Binary))
    };
    let others = paths.into_iter().filter(|path| seen.insert(path.clone())).take(MAX_OPENED).filter(is_useful);
    is_whole.then(|| typed.to_owned()).into_iter().chain(others).take(MAX_MATCHES).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::attach::tests::Tree;

    fn project() -> Tree {
        let tree = Tree::of(
            "README.md src/main.rs src/domain/names.rs src/chat/mod.rs src/chat/view.rs docs/maintenance.md docs/café.md \
             .env .github/ci.yml target/main.d server.key",
        );
        tree.write(".gitignore", "target/");
        tree.write("main.gz", b"\x1f\x8b\x08\0\0");
        tree.write("logo.png", b"\x89PNG\r\n\x1a\n\0\0");
        tree
    }

    #[test]
    fn the_best_match_comes_first() {
        let tree = project();
        let listing = Listing::of(tree.root(), INDEX_ENTRIES);
        for (typed, best) in [
            ("main", "src/main.rs"),
            ("readme", "README.md"),
            ("chatview", "src/chat/view.rs"),
            ("chat", "src/chat/"),
            ("./s/names", "./src/domain/names.rs"),
            ("logo", "logo.png"),
            ("fé", "docs/café.md"),
        ] {
            assert_eq!(listing.matching(typed)[0], best, "{typed}");
        }
        assert_eq!(listing.matching("src/")[..4], ["src/", "src/chat/", "src/domain/", "src/main.rs"]);
        assert_eq!(listing.matching("")[..3], ["README.md", "docs/", "logo.png"]);
        assert!(listing.matching("src/main.rs:1-2").is_empty());
    }

    #[test]
    fn what_a_folder_leaves_out_is_offered_only_once_it_is_spelled_out() {
        let tree = project();
        let listing = Listing::of(tree.root(), INDEX_ENTRIES);
        for typed in ["env", ".en", "ciyml", "target", "serverkey", "gz"] {
            assert_eq!(listing.matching(typed), [""; 0], "{typed}");
        }
        assert_eq!(listing.matching(".gith"), [".github/"]);
        assert_eq!(listing.matching("target/m"), ["target/main.d"]);
        assert_eq!(listing.matching(".env"), [".env"]);
    }

    #[test]
    fn a_tree_past_the_limit_still_completes_by_prefix() {
        let tree = project();
        (0..80).for_each(|number| tree.write(&format!("docs/{number}.md"), "text"));
        assert_eq!(Listing::of(tree.root(), INDEX_ENTRIES).matching("md").len(), MAX_MATCHES);
        let listing = Listing::of(tree.root(), 20);
        assert!(listing.matching("view").is_empty());
        assert_eq!(listing.matching("src/chat/v"), ["src/chat/view.rs"]);
    }

    #[test]
    fn an_absolute_path_completes_by_prefix() {
        let tree = project();
        assert_eq!(FileIndex::default().matching(&tree.path("s")), [tree.path("src/")]);
        assert_eq!(paths_starting(&tree.path("s")), [tree.path("server.key"), tree.path("src/")]);
    }
}
