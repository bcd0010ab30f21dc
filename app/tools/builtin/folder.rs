//! The working folder, which the tools for files cannot leave.
//!
//! A path is first resolved, with its links and `..`, and the place that it leads to is checked. That place is then
//! opened one name at a time without following any link, so a link that appears after the check is an error.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use crate::attach;
use crate::tools::Places;

pub struct Folder {
    root: PathBuf,
    /// sconce's own settings and drafts. They hold secrets, and say which programs it starts and what models are told.
    settings: Vec<PathBuf>,
}

/// A checked path from the working folder, without links or `..`. It need not exist.
#[derive(Clone, PartialEq)]
pub struct Place(PathBuf);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.as_os_str().is_empty() { f.write_str(".") } else { self.0.display().fmt(f) }
    }
}

impl Place {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Folder {
    pub fn open(places: &Places) -> Result<Self, String> {
        let root = fs::canonicalize(&places.working_folder);
        let root = root.map_err(|error| format!("The working folder cannot be opened: {error}."))?;
        let beside = |name| places.config_file.with_file_name(name);
        let unsent = crate::paths::history_file().with_file_name("unsent");
        let settings =
            [places.mcp_file.clone(), places.config_file.clone(), beside("models.toml"), beside("personas"), unsent];
        Ok(Self { root, settings: settings.iter().filter_map(|file| real_path(file).ok()).collect() })
    }

    pub fn full_path(&self, place: &Place) -> PathBuf {
        self.root.join(&place.0)
    }

    pub fn resolve(&self, typed: &str) -> Result<Place, String> {
        self.check(&crate::paths::expand(typed)).map_err(|reason| format!("{typed} cannot be used: {reason}."))
    }

    /// The error is a clause.
    pub fn check(&self, path: &Path) -> Result<Place, &'static str> {
        const OUTSIDE: &str = "it leads outside the working folder";
        // An error tells nothing of what exists outside.
        let real = real_path(&self.root.join(path))
            .map_err(|(known, reason)| if known.starts_with(&self.root) { reason } else { OUTSIDE })?;
        let inside = real.strip_prefix(&self.root).map_err(|_| OUTSIDE)?;
        if inside.iter().any(|name| name.eq_ignore_ascii_case(".git")) {
            return Err("it is part of git's own data");
        }
        if self.settings.iter().any(|own| real.ancestors().any(|path| own.as_os_str().eq_ignore_ascii_case(path))) {
            return Err("it holds sconce's own settings");
        }
        if inside.file_name().is_some_and(|name| attach::is_secret_name(&name.to_string_lossy())) && !real.is_dir() {
            return Err("its name says that it holds credentials, which only the user may attach");
        }
        Ok(Place(inside.to_owned()))
    }

    /// Opens a regular file for reading.
    pub fn read(&self, place: &Place) -> io::Result<File> {
        let file = system::open(&self.root, &place.0)?;
        crate::files::require_regular(&file.metadata()?)?;
        Ok(file)
    }

    /// Replaces a file atomically, or creates it with its folders. It gets the mode and the owner of `old`.
    pub fn write(&self, place: &Place, bytes: &[u8], old: Option<&fs::Metadata>) -> io::Result<()> {
        system::write(&self.root, &place.0, bytes, old)
    }
}

/// The canonical form of a path whose last names may not exist yet. An error has the part that could be resolved.
fn real_path(path: &Path) -> Result<PathBuf, (PathBuf, &'static str)> {
    let path = std::path::absolute(path).unwrap_or_default();
    let existing =
        path.ancestors().find_map(|start| Some((fs::canonicalize(start).ok()?, path.strip_prefix(start).ok()?)));
    let (mut real, missing) = existing.ok_or((PathBuf::new(), "it is not a path"))?;
    for part in missing.components() {
        let Component::Normal(name) = part else { return Err((real, "a folder in it does not exist")) };
        match fs::symlink_metadata(real.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => real.push(name),
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Err((real, "a file in it is no folder")),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err((real, "permission is denied")),
            Err(_) => return Err((real, "it is not a valid path")),
            Ok(_) => return Err((real, "it is a link that leads outside the working folder, or nowhere")),
        }
    }
    Ok(real)
}

#[cfg(unix)]
mod system {
    use std::ffi::OsStr;
    use std::fs::{File, Metadata};
    use std::io::{self, Write};
    use std::os::fd::OwnedFd;
    use std::os::unix::fs::{MetadataExt, fchown};
    use std::path::Path;
    use std::time::UNIX_EPOCH;

    use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, unlinkat};

    const SAFELY: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NOCTTY);

    /// Opens the folder that holds `inside`, and returns it with the last name.
    fn descend<'a>(root: &Path, inside: &'a Path, creates: bool) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut folder = OwnedFd::from(File::open(root)?);
        for name in inside.parent().into_iter().flatten() {
            if creates {
                // If the folder cannot be made, opening it fails too.
                let _ = mkdirat(&folder, name, Mode::from_raw_mode(0o777));
            }
            folder = openat(&folder, name, SAFELY | OFlags::DIRECTORY, Mode::empty())?;
        }
        Ok((folder, inside.file_name().unwrap_or(OsStr::new("."))))
    }

    pub fn open(root: &Path, inside: &Path) -> io::Result<File> {
        let (folder, name) = descend(root, inside, false)?;
        // Without `NONBLOCK`, opening a named pipe would wait for a writer.
        Ok(openat(&folder, name, SAFELY | OFlags::NONBLOCK, Mode::empty())?.into())
    }

    pub fn write(root: &Path, inside: &Path, bytes: &[u8], old: Option<&Metadata>) -> io::Result<()> {
        let (folder, name) = descend(root, inside, true)?;
        let draft = format!(".sconce-{}-{}", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let mode = Mode::from_raw_mode(if old.is_some() { 0o600 } else { 0o666 });
        let mut file =
            File::from(openat(&folder, &draft, SAFELY | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode)?);
        let mut fill = || {
            file.write_all(bytes)?;
            if let Some(old) = old {
                // Only root may give a file away, and anyone may keep a group that they are in.
                let _ =
                    fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
                file.set_permissions(old.permissions())?;
            }
            file.sync_all()?;
            Ok(renameat(&folder, &draft, &folder, name)?)
        };
        fill().inspect_err(|_| _ = unlinkat(&folder, &draft, AtFlags::empty()))
    }
}

/// On Windows, where making a link takes a privilege, the checked path is opened as it is.
#[cfg(not(unix))]
mod system {
    use std::fs::{File, Metadata};
    use std::io;
    use std::path::Path;

    use crate::files;

    pub fn open(root: &Path, inside: &Path) -> io::Result<File> {
        files::open_regular(&root.join(inside))
    }

    pub fn write(root: &Path, inside: &Path, bytes: &[u8], _old: Option<&Metadata>) -> io::Result<()> {
        files::create_parent(&root.join(inside))?;
        files::replace(&root.join(inside), bytes)
    }
}
