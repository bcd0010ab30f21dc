//! Downloads a model into the cache. Stopped at any point, it leaves nothing that looks complete, and it resumes.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Progress, Stage};

use super::HubId;
use super::api::{Hub, RemoteFile};
use super::cache::Repository;
use super::id::is_name;
use super::layout::{self, TOKENIZER, Variant};
use super::partial::Partial;
use crate::{Stopped, files, net};

/// Attempts in a row that may bring a file no further.
const MOST_FRUITLESS_ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

/// The files of one model at one commit.
#[derive(Clone, Debug)]
pub struct Plan {
    id: HubId,
    repository: Repository,
    commit: String,
    variant: Variant,
    files: Vec<RemoteFile>,
}

/// Asks the Hub what there is to download. Nothing is written.
pub fn plan(id: &HubId, control: &Control) -> Result<Plan, Stopped> {
    let hub = Hub::new(id, control)?;
    let listing = hub.listing()?;
    let mut stopped = None;
    let read = |name: &str| hub.read_json(name).map_err(|error| stopped = Some(error)).ok()?;
    let variant = layout::choose(&listing.names(), id.tag(), read).map_err(|problem| {
        let hint = "Name a safetensors repository as owner/name, or one GGUF of a repository as owner/name:TAG.";
        stopped.unwrap_or_else(|| Diagnostic::new(Code::ModelNotFound, id.to_string(), problem, hint).into())
    })?;
    let files = variant.files.iter().map(|name| hub.describe(name)).collect::<Result<Vec<_>, _>>()?;

    let mut commits = files.iter().filter_map(|file| file.commit.clone());
    let commit = commits.next().or(listing.sha).filter(|commit| is_name(commit));
    let commit = commit.ok_or_else(|| hub.failed(None, "it named no usable commit"))?;
    if commits.any(|other| other != commit) {
        return Err(hub.failed(None, "the repository changed while it was being listed"));
    }
    Ok(Plan { id: id.clone(), repository: Repository::of(id), commit, variant, files })
}

impl Plan {
    pub fn format(&self) -> String {
        self.variant.format.clone()
    }

    pub fn total_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).fold(0, u64::saturating_add)
    }

    pub fn missing_bytes(&self) -> u64 {
        let missing = self.files.iter().filter(|file| !self.is_here(file));
        missing.map(|file| file.size.saturating_sub(self.bytes_so_far(file))).fold(0, u64::saturating_add)
    }

    /// Returns the folder or file to load.
    pub fn download(&self, control: &Control, mut progress: impl FnMut(Progress)) -> Result<PathBuf, Stopped> {
        let hub = Hub::new(&self.id, control)?;
        let (here, missing): (Vec<_>, Vec<_>) = self.files.iter().partition(|file| self.is_here(file));
        let total = self.total_bytes();
        let mut finished: u64 = here.iter().map(|file| file.size).sum();
        let mut next_report = Instant::now();
        for file in missing {
            self.fetch(&hub, file, &mut |length| {
                let done = finished.saturating_add(length).min(total);
                if Instant::now() >= next_report || done == total {
                    next_report = Instant::now() + PROGRESS_INTERVAL;
                    progress(Progress { stage: Stage::Downloading, done, total });
                }
            })?;
            finished += file.size;
        }
        self.publish().map_err(|error| self.unwritable(control, error))?;
        Ok(self.variant.path_in(&self.snapshot()))
    }

    fn snapshot(&self) -> PathBuf {
        self.repository.snapshot(&self.commit)
    }

    fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.repository.blobs().join(&file.etag)
    }

    fn partial_path(&self, file: &RemoteFile) -> PathBuf {
        self.blob(file).with_added_extension("incomplete")
    }

    fn bytes_so_far(&self, file: &RemoteFile) -> u64 {
        files::size(&self.partial_path(file)).unwrap_or(0)
    }

    /// A file of the wrong size was cut short after it came, and is fetched again.
    fn is_here(&self, file: &RemoteFile) -> bool {
        files::size(&self.blob(file)) == Some(file.size) || self.is_linked(file)
    }

    fn is_linked(&self, file: &RemoteFile) -> bool {
        files::size(&self.snapshot().join(&file.name)) == Some(file.size)
    }

    fn fetch(&self, hub: &Hub, file: &RemoteFile, report: &mut dyn FnMut(u64)) -> Result<(), Stopped> {
        let unwritable = |error| self.unwritable(hub.control, error);
        let _lock = self.lock(file, hub.control, report).map_err(unwritable)?;
        if self.is_here(file) {
            return Ok(());
        }
        let path = self.partial_path(file);
        let mut partial = Partial::open(&path, file, hub.control).map_err(unwritable)?;
        let (mut furthest, mut fruitless) = (partial.length(), 0);
        while let Some(problem) = self.attempt(hub, file, &mut partial, report)? {
            fruitless = if partial.length() > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(partial.length());
            if fruitless == MOST_FRUITLESS_ATTEMPTS || !pause(RETRY_PAUSE * fruitless, hub.control) {
                return Err(hub.failed(Some(&file.name), problem));
            }
        }
        partial.close().and_then(|()| fs::rename(&path, self.blob(file))).map_err(unwritable)
    }

    /// Tries to complete the file, and returns the problem if another attempt may help.
    fn attempt(
        &self,
        hub: &Hub,
        file: &RemoteFile,
        partial: &mut Partial,
        report: &mut dyn FnMut(u64),
    ) -> Result<Option<String>, Stopped> {
        let unwritable = |error| self.unwritable(hub.control, error);
        let mut resumed = partial.length() > 0;
        report(partial.length());
        if partial.length() < file.size {
            let response = match hub.open(&file.name, partial.length()) {
                Ok(response) if response.status.is_server_error() => return Ok(Some(response.status.to_string())),
                Ok(response) => response,
                Err(error) => return Ok(Some(error.to_string())),
            };
            let wanted = format!("bytes {}-", partial.length());
            let continues = response.header("content-range").is_some_and(|range| range.starts_with(&wanted));
            if response.status == 416 || response.status == 206 && !continues {
                partial.clear().map_err(unwritable)?;
                return Ok(Some("the server sent the wrong part of the file".into()));
            }
            let mut response = hub.accept(response, Some(&file.name))?;
            if response.status != 206 {
                partial.clear().map_err(unwritable)?;
                resumed = false;
            }
            let mut buffer = vec![0; 1 << 18];
            while partial.length() <= file.size {
                match response.read(&mut buffer) {
                    Ok(0) => break,
                    Ok(length) => partial.append(&buffer[..length]).map_err(unwritable)?,
                    Err(error) => return Ok(Some(error.to_string())),
                }
                report(partial.length());
            }
        }
        let flaw = partial.flaw();
        if let Some(flaw) = flaw.as_ref().filter(|_| partial.length() >= file.size) {
            partial.clear().map_err(unwritable)?;
            // After a resume the old part may be at fault. Otherwise the server would only send the same again.
            if !resumed {
                return Err(hub.failed(Some(&file.name), flaw));
            }
        }
        Ok(flaw)
    }

    /// Takes the lock that `huggingface_hub` takes, and shows another sconce's progress while that has it.
    fn lock(&self, file: &RemoteFile, control: &Control, report: &mut dyn FnMut(u64)) -> io::Result<File> {
        fs::create_dir_all(self.repository.blobs())?;
        fs::create_dir_all(&self.repository.locks)?;
        let lock = File::create(self.repository.locks.join(format!("{}.lock", file.etag)))?;
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) if pause(net::POLL, control) => report(self.bytes_so_far(file)),
                Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => return Ok(lock),
                result => return result.map(|()| lock).map_err(io::Error::from),
            }
        }
    }

    /// Makes the snapshot, once every blob is here.
    fn publish(&self) -> io::Result<()> {
        if self.variant.entry.is_none() && !self.files.iter().any(|file| file.name == TOKENIZER) {
            let mark = self.repository.no_tokenizer_mark(&self.commit);
            files::create_parent(&mark).and_then(|()| fs::write(&mark, ""))?;
        }
        for file in self.files.iter().filter(|file| !self.is_linked(file)) {
            let path = self.snapshot().join(&file.name);
            files::create_parent(&path)?;
            let _ = fs::remove_file(&path);
            let up = "../".repeat(2 + file.name.matches('/').count());
            let linked = symlink(&Path::new(&up).join("blobs").join(&file.etag), &path);
            // Another process may have been first. Where links cannot be made, a snapshot holds the files themselves.
            if linked.is_err() && !self.is_linked(file) {
                fs::rename(self.blob(file), &path)?;
            }
        }
        let main = self.repository.main_ref();
        if fs::read_to_string(&main).is_ok_and(|commit| commit == self.commit) {
            return Ok(());
        }
        files::create_parent(&main).and_then(|()| files::replace(&main, &self.commit))
    }

    fn unwritable(&self, control: &Control, error: io::Error) -> Stopped {
        if control.is_cancelled() {
            return Stopped::Cancelled;
        }
        let message = format!("{} could not be written: {error}.", self.repository.folder.display());
        let hint = "Make room there, or point HF_HUB_CACHE at another folder. The download resumes.";
        Diagnostic::new(Code::DownloadFailed, self.id.to_string(), message, hint).into()
    }
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(not(unix))]
    Err(io::Error::other(format!("cannot link {} to {}", link.display(), target.display())))
}

/// Returns false if it was cancelled.
fn pause(duration: Duration, control: &Control) -> bool {
    let end = Instant::now() + duration;
    while Instant::now() < end && !control.is_cancelled() {
        thread::sleep(net::POLL);
    }
    !control.is_cancelled()
}
