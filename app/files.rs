//! Reading and writing whole files.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sconce_protocol::{Code, Diagnostic};
use sconce_session::format;

/// The most that is read from a pipe or from a text file.
pub const TEXT_LIMIT: usize = 32_000_000;

pub fn read_text(source: impl Read) -> io::Result<String> {
    read_text_within(source, TEXT_LIMIT)
}

pub fn read_text_file(path: &Path) -> io::Result<String> {
    read_text(File::open(path)?)
}

/// Reads a file that the user did not name, such as a settings file. It refuses a pipe, which would hold the program
/// up.
pub fn read_settings_file(path: &Path) -> io::Result<String> {
    read_text(open_regular(path)?)
}

/// Reads text of at most `limit` bytes, and turns CRLF into LF.
pub fn read_text_within(source: impl Read, limit: usize) -> io::Result<String> {
    Ok(read_exact_text(source, limit)?.replace("\r\n", "\n"))
}

/// Reads text for a model, and keeps its line endings. It refuses NUL, which is valid UTF-8 but occurs only in binary
/// data and in wider encodings.
pub fn read_input(source: impl Read) -> io::Result<String> {
    let text = read_exact_text(source, TEXT_LIMIT)?;
    if text.contains('\0') {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it holds NUL bytes, so it is not UTF-8 text"));
    }
    Ok(text)
}

fn read_exact_text(source: impl Read, limit: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(format!("it is over the limit of {}", format::bytes(limit as u64))));
    }
    decode(&bytes)
}

/// Decodes UTF-8, or the encoding that a byte order mark names. The mark is dropped.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (.., true) => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text")),
    }
}

/// Opens a regular file. A pipe or a device is refused, because it might never end.
pub fn open_regular(path: &Path) -> io::Result<File> {
    require_regular(&fs::metadata(path)?)?;
    File::open(path)
}

pub fn require_regular(metadata: &Metadata) -> io::Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(io::Error::other("it is a folder, not a file")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// Reads a small JSON file of another program's. Returns `None` if it is absent or not valid.
pub fn read_json(path: &Path) -> Option<serde_json::Value> {
    serde_json::from_str(&read_settings_file(path).ok()?).ok()
}

/// The JSON parser's error, after its cause if that is a common one which the parser does not name.
pub fn json_fault(text: &str, error: &serde_json::Error) -> String {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    match rest.chars().next().filter(|_| error.is_syntax()) {
        _ if text.trim().is_empty() => "it is empty".to_owned(),
        Some('`') => format!("JSON takes no Markdown fence around it ({error})"),
        Some('/' | '#') => format!("JSON has no comments ({error})"),
        Some('\'' | '“' | '”') => format!("JSON needs straight double quotes ({error})"),
        _ => error.to_string(),
    }
}

/// Replaces a file atomically. A link is followed, and permissions are kept.
pub fn replace(path: &Path, contents: &(impl AsRef<[u8]> + ?Sized)) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let existing = fs::metadata(&path).ok();
    existing.as_ref().map_or(Ok(()), require_regular)?;
    let mut builder = tempfile::Builder::new();
    // A new file gets the usual permissions, less the user's mask.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let folder = path.parent().unwrap_or(Path::new(""));
    // The error of a missing folder must not name the temporary file.
    fs::metadata(Path::new(".").join(folder))?;
    let mut file = builder.tempfile_in(folder)?;
    if let Some(metadata) = existing {
        file.as_file().set_permissions(metadata.permissions())?;
    }
    file.as_file_mut().write_all(contents.as_ref())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

/// Removes a file. One that is not there counts as removed.
pub fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })
}

/// Removes a file that belongs to a deleted conversation.
pub fn remove_deleted(path: &Path) -> Result<(), Diagnostic> {
    remove(path).map_err(|error| {
        let message = format!("It belongs to the deleted conversation, and could not be removed: {error}.");
        Diagnostic::new(Code::WriteFailed, path.display().to_string(), message, "Check its permissions, and remove it.")
    })
}

/// Makes a folder that only its owner can read.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Opens a file for appending. A new file can be read only by its owner.
pub fn open_private(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.append(true).create(true).open(path)
}

pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(not(unix))]
    Err(io::Error::other(format!("cannot link {} to {}", link.display(), target.display())))
}

pub fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

pub fn write_failed(path: &Path, error: impl std::fmt::Display) -> Diagnostic {
    let hint = "Check the path, its permissions and the free space on its disk.";
    Diagnostic::new(Code::WriteFailed, path.display().to_string(), format!("It could not be written: {error}."), hint)
}

/// The entries of a folder, sorted. A folder that cannot be read has none.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The files and links under a folder, as relative names with `/`. Links to folders are not followed.
pub fn names_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for path in children(folder) {
        let name = file_name(&path);
        if path.is_dir() && !path.is_symlink() {
            names.extend(names_under(&path).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.push(name.to_owned());
        }
    }
    names
}

/// The last part of a path. It is empty if the path has none, or if that part is not Unicode.
pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The size of a file in bytes. Links are followed.
pub fn size(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}

pub fn read_failed(path: &Path, error: io::Error) -> Diagnostic {
    let hint = match error.raw_os_error() {
        Some(_) => "Check the path and its permissions.",
        None if error.kind() == io::ErrorKind::InvalidData => {
            "Give plain text. Convert another encoding first, as with `iconv -f WINDOWS-1252 -t UTF-8`."
        }
        None => "Give plain text in UTF-8, within the limit.",
    };
    Diagnostic::new(Code::InputInvalid, path.display().to_string(), format!("It could not be read: {error}."), hint)
}
