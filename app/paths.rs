//! Where sconce keeps its own files: in `SCONCE_HOME`, else in the platform's usual places.

use std::path::{Path, PathBuf};
use std::{env, io};

use directories::ProjectDirs;

pub fn config_file() -> PathBuf {
    own(ProjectDirs::config_dir).join("config.toml")
}

pub fn models_file() -> PathBuf {
    own(ProjectDirs::config_dir).join("models.toml")
}

pub fn mcp_file() -> PathBuf {
    own(ProjectDirs::config_dir).join("mcp.json")
}

pub fn themes_dir() -> PathBuf {
    own(ProjectDirs::config_dir).join("themes")
}

pub fn personas_dir() -> PathBuf {
    own(ProjectDirs::config_dir).join("personas")
}

pub fn history_file() -> PathBuf {
    own(ProjectDirs::data_dir).join("history.sqlite")
}

pub fn quantized_dir() -> PathBuf {
    own(ProjectDirs::data_local_dir).join("quantized")
}

/// The folder of the downloaded copies of NVRTC. The engine loads no library by a relative path.
pub fn nvrtc_dir() -> PathBuf {
    let folder = own(ProjectDirs::data_local_dir).join("nvrtc");
    std::path::absolute(&folder).unwrap_or(folder)
}

pub fn caches_dir() -> PathBuf {
    own(ProjectDirs::cache_dir).join("kv")
}

pub fn links_dir() -> PathBuf {
    own(ProjectDirs::cache_dir).join("links")
}

pub fn kernels_dir() -> PathBuf {
    from_env("SCONCE_KERNEL_CACHE").unwrap_or_else(|| own(ProjectDirs::cache_dir).join("kernels"))
}

fn own(place: fn(&ProjectDirs) -> &Path) -> PathBuf {
    let usual = || ProjectDirs::from("", "", "sconce").map(|dirs| place(&dirs).to_owned());
    from_env("SCONCE_HOME").or_else(usual).unwrap_or_else(|| ".sconce".into())
}

/// The running program. On Linux, the path still leads to it after its file is replaced or removed.
pub fn own_program() -> io::Result<PathBuf> {
    let own = Path::new("/proc/self/exe");
    if cfg!(target_os = "linux") && own.exists() { Ok(own.to_owned()) } else { env::current_exe() }
}

pub fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

/// The path in an environment variable that is set and not empty.
pub fn from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(expand)
}

/// Replaces a leading `~`, as a shell would have.
pub fn expand(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| home().join(rest))
}
