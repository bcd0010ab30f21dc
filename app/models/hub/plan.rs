//! Which files a model needs from the Hub, and which of them are in the cache already.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sconce_engine::Control;
use sconce_protocol::{Code, Diagnostic, Event, Progress, Stage};

use super::api::{Hub, RemoteFile};
use super::cache::{self, Repository};
use super::checksum::Checksum;
use super::id::is_name;
use super::layout::{self, Variant};
use super::{HubId, preflight, projector};
use crate::abort::Abort;
use crate::files;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

/// The files of one model at one commit.
#[derive(Clone, Debug)]
pub struct DownloadPlan {
    /// The model's id, with the tag that is really downloaded.
    pub(super) id: HubId,
    /// The catalogue's tag, if the repository no longer has it.
    pub(super) gone_tag: Option<String>,
    pub(super) repository: Repository,
    pub(super) commit: String,
    pub(super) variant: Variant,
    pub(super) files: Vec<RemoteFile>,
    /// The names of cached files with the wrong contents. Each stays until its replacement is whole.
    damaged: Vec<String>,
    /// Whether the repository has an `mmproj` for this model, which the plan does not include.
    offers_projector: bool,
}

/// Asks the Hub what there is to download, and refuses a model that could not run. Nothing is written.
pub fn plan(id: &HubId, control: &Control, emit: &dyn Fn(Event)) -> Result<DownloadPlan, Abort> {
    let hub = Hub::new(id, control, Some(emit))?;
    let listing = hub.listing()?;
    let names = listing.names();
    // A copy in the cache is better than a substitute.
    let replaceable = id.preferred_tag().filter(|tag| cache::locate(&id.with_tag(tag)).is_none());
    let substitute = replaceable.and_then(|tag| layout::substitute(&names, tag));
    let gone_tag = substitute.as_ref().and(id.tag()).map(str::to_owned);
    let id = substitute.map_or_else(|| id.clone(), |tag| id.with_tag(&tag)).spelled_as(listing.id.as_deref());

    let mut abort = None;
    let read = |name: &str| {
        let text = hub.read_text(name).map_err(|error| abort = Some(error)).ok()??;
        serde_json::from_str(&text).ok()
    };
    let variant = layout::choose(&names, id.tag(), read).map_err(|problem| {
        let hint = "Name a safetensors repository as owner/name, or one GGUF of a repository as owner/name:TAG.";
        abort.unwrap_or_else(|| Diagnostic::new(Code::ModelNotFound, id.to_string(), problem, hint).into())
    })?;
    let model = variant.entry.as_deref().filter(|_| variant.format != layout::ADAPTER_TAG);
    let offers_projector = model.is_some_and(|model| projector::choose(&names, model).is_some());
    let plan = DownloadPlan { gone_tag, offers_projector, ..DownloadPlan::new(&hub, id, variant, listing.sha)? };
    if let Some(name) = plan.variant.supposed_adapter() {
        preflight::require_adapter(&hub, name)?;
    } else if plan.missing_bytes() > 0 {
        preflight::check(&hub, &plan.variant)?;
    }
    Ok(plan)
}

/// Asks the Hub for the `mmproj` that fits the GGUF at `model`, which is in the cache. Nothing is written.
pub fn plan_projector(model: &Path, control: &Control, emit: &dyn Fn(Event)) -> Result<DownloadPlan, Abort> {
    let absent = |subject: String, message: &str| {
        let hint = "If the model has an mmproj file, name it as projector in the model's entry in models.toml.";
        Diagnostic::new(Code::ModelNotFound, subject, message, hint)
    };
    let elsewhere =
        || absent(model.display().to_string(), "It is not a GGUF from the Hub, so its mmproj cannot be downloaded.");
    let (id, name) = projector::place_in_cache(model).ok_or_else(elsewhere)?;
    let hub = Hub::new(&id, control, Some(emit))?;
    let listing = hub.listing()?;
    let variant = projector::choose(&listing.names(), &name)
        .ok_or_else(|| absent(id.to_string(), &format!("The repository has no mmproj file for {name}.")))?;
    DownloadPlan::new(&hub, id.clone(), variant, listing.sha)
}

impl DownloadPlan {
    /// Asks the Hub about each file of `variant`. `listed_commit` counts only if the files name none.
    fn new(hub: &Hub, id: HubId, variant: Variant, listed_commit: Option<String>) -> Result<Self, Abort> {
        let files = variant.files.iter().map(|name| hub.describe(name)).collect::<Result<Vec<_>, _>>()?;
        let mut commits = files.iter().filter_map(|file| file.commit.clone());
        let commit = commits.next().or(listed_commit).filter(|commit| is_name(commit));
        let commit = commit.ok_or_else(|| hub.failed(None, "it named no usable commit"))?;
        if commits.any(|other| other != commit) {
            return Err(hub.failed(None, "the repository changed while it was being listed"));
        }
        let repository = Repository::of(&id);
        Ok(Self {
            id,
            gone_tag: None,
            repository,
            commit,
            variant,
            files,
            damaged: Vec::new(),
            offers_projector: false,
        })
    }

    pub fn offers_projector(&self) -> bool {
        self.offers_projector
    }

    pub fn id(&self) -> &HubId {
        &self.id
    }

    pub fn gone_tag(&self) -> Option<&str> {
        self.gone_tag.as_deref()
    }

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

    /// Reads the files that are in the cache, and counts those that differ from the Hub's as missing.
    pub fn verified(mut self, control: &Control, emit: &dyn Fn(Event)) -> Result<Self, Abort> {
        let cached: Vec<_> = self.files.iter().filter_map(|file| Some((file, self.cached_copy(file)?))).collect();
        let total = cached.iter().map(|(file, _)| file.size).fold(0, u64::saturating_add);
        let mut meter = ProgressMeter::new(Stage::Verifying, 0, total, emit);
        let mut damaged = Vec::new();
        for (file, path) in cached {
            let mut checksum = Checksum::new(file);
            let flaw = match files::size(&path) {
                Some(size) if size != file.size => Some(format!("it has {size} bytes, not {}", file.size)),
                _ if !checksum.has_hash() => None,
                _ => File::open(&path)
                    .and_then(|copy| checksum.read(copy, control, |length| meter.report(length)))
                    .map_or_else(|error| Some(format!("it cannot be read ({error})")), |()| checksum.flaw()),
            };
            if control.is_cancelled() {
                return Err(Abort::Cancelled);
            }
            if let Some(flaw) = flaw {
                let message = format!("The cached copy is not the Hub's file: {flaw}. It is downloaded again.");
                let hint =
                    "To keep changes of your own, copy the model out of the cache. If you made none, check the disk.";
                let subject = format!("{}/{}", self.id.repository(), file.name);
                emit(Event::Diagnostic(Diagnostic::new(Code::FileReplaced, subject, message, hint)));
                damaged.push(file.name.clone());
            }
            meter.finish(file);
        }
        self.damaged = damaged;
        Ok(self)
    }

    /// The file that a load would read, or else the blob that the snapshot would link to.
    fn cached_copy(&self, file: &RemoteFile) -> Option<PathBuf> {
        let places = [self.snapshot().join(&file.name), self.blob(file)];
        let whole = places.iter().find(|path| files::size(path) == Some(file.size));
        whole.or_else(|| places.iter().find(|path| path.is_file())).cloned()
    }

    pub(super) fn snapshot(&self) -> PathBuf {
        self.repository.snapshot(&self.commit)
    }

    pub(super) fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.repository.blobs().join(&file.etag)
    }

    pub(super) fn partial_path(&self, file: &RemoteFile) -> PathBuf {
        self.blob(file).with_added_extension("incomplete")
    }

    pub(super) fn bytes_so_far(&self, file: &RemoteFile) -> u64 {
        files::size(&self.partial_path(file)).unwrap_or(0)
    }

    /// Whether the cache has this file. One of the wrong size was cut short after it came, and is fetched again.
    pub(super) fn is_here(&self, file: &RemoteFile) -> bool {
        !self.is_damaged(file) && (files::size(&self.blob(file)) == Some(file.size) || self.is_linked(file))
    }

    pub(super) fn is_linked(&self, file: &RemoteFile) -> bool {
        files::size(&self.snapshot().join(&file.name)) == Some(file.size)
    }

    pub(super) fn is_damaged(&self, file: &RemoteFile) -> bool {
        self.damaged.contains(&file.name)
    }
}

/// Reports the progress through a series of files, no more often than a screen can show it.
pub struct ProgressMeter<'a> {
    /// The progress so far, in which `done` counts only the finished files.
    progress: Progress,
    next_report: Instant,
    emit: &'a dyn Fn(Event),
}

impl<'a> ProgressMeter<'a> {
    pub fn new(stage: Stage, done: u64, total: u64, emit: &'a dyn Fn(Event)) -> Self {
        Self { progress: Progress { stage, done, total }, next_report: Instant::now(), emit }
    }

    /// Reports that `length` bytes of the current file are done.
    pub fn report(&mut self, length: u64) {
        let done = self.progress.done.saturating_add(length).min(self.progress.total);
        if Instant::now() >= self.next_report || done == self.progress.total {
            self.next_report = Instant::now() + PROGRESS_INTERVAL;
            (self.emit)(Event::Progress(Progress { done, ..self.progress }));
        }
    }

    pub fn finish(&mut self, file: &RemoteFile) {
        self.progress.done = self.progress.done.saturating_add(file.size);
    }
}
