//! The names under which the model and the screen see files.

use std::env;
use std::path::{Path, PathBuf};

use crate::paths;

pub struct Names {
    working_folder: PathBuf,
    home: PathBuf,
}

impl Names {
    pub fn new() -> Self {
        Self { working_folder: env::current_dir().unwrap_or_default(), home: paths::home() }
    }

    /// Shortens an absolute path to one from the working folder or from `~`, which tells files apart without telling a
    /// server who the user is.
    pub fn short(&self, path: &Path) -> String {
        let below = |folder: &Path| path.strip_prefix(folder).ok().filter(|_| folder.parent().is_some());
        let short = match (below(&self.working_folder), below(&self.home)) {
            (Some(near), Some(at_home)) if near.as_os_str().len() > at_home.as_os_str().len() => {
                Path::new("~").join(at_home)
            }
            (Some(near), _) => near.to_owned(),
            (None, Some(at_home)) => Path::new("~").join(at_home),
            (None, None) => path.to_owned(),
        };
        short.display().to_string()
    }
}
