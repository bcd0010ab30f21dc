//! Plans a quantized copy of a model, and gives it a file that appears only when it is complete.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use sconce_engine::Control;
use sconce_engine::quantize::{Conversion, Mix};
use sconce_protocol::{Code, Diagnostic, Event};
use sconce_session::{ModelEntry, Settings, Verdict, format};
use tempfile::NamedTempFile;

use super::recommend::LEAST_SPEED;
use super::speed::token_bytes;
use super::stores::quantized;
use super::{MemoryBudget, Model, Source, Speeds};
use crate::{files, hints, paths};

/// The start of an unfinished file's name. The dot keeps it out of every list of models.
const PARTIAL: &str = ".sconce-quantizing-";

/// Refuses a model that has an adapter. Its copy would be the base model under the name of the tuned one.
pub fn refuse_adapted(model: &Model) -> Result<(), Diagnostic> {
    let settings = model.settings();
    let Some(adapter) = settings.adapter() else { return Ok(()) };
    let base = match &model.source {
        Source::Path(path) => path.display().to_string(),
        Source::Hub(id) => id.to_string(),
        // Such a model is refused for having no files.
        Source::Server(_) => return Ok(()),
    };
    // `/set save` keeps settings under the model's own path or id.
    let first = match base == model.name {
        true => "Take lora out of this model's entry, and quantize it".to_owned(),
        false => format!("Quantize the base model by its own path or id, {base}"),
    };
    let message = format!("It runs with the LoRA adapter {adapter}, which a quantized copy would not hold.");
    let hint = format!("{first}. Then make the copy the source of an entry in models.toml, with the same lora.");
    Err(Diagnostic::new(Code::InputInvalid, &model.name, message, hint))
}

/// Plans the copy of `model`, whose files are at `path`. If that fails, it emits the reasons and returns `None`.
pub fn plan(model: &Model, path: &Path, mix: Mix, emit: &dyn Fn(Event)) -> Option<Conversion> {
    let planned = Conversion::plan(path, mix, &quantized::base_name(model), &model.advised_sampling);
    let report = |faults: Vec<_>| faults.into_iter().for_each(|it| emit(Event::Diagnostic(hints::reword(it))));
    let conversion = planned.map_err(report).ok()?;
    // The engine warns only of a tower that it finds by itself.
    if let Some(projector) = model.projector().path.filter(|_| !conversion.loses_sight()) {
        let message = "The quantized copy holds only the language model, so by itself it cannot see pictures.";
        let hint = format!("For pictures, name {} as the copy's projector.", projector.display());
        emit(Event::Diagnostic(Diagnostic::new(Code::TowerNotCopied, &model.name, message, hint)));
    }
    Some(conversion)
}

/// Writes `conversion` into the [`Output::partial`] file, and returns whether that is complete.
pub fn write(
    conversion: Conversion,
    partial: &Path,
    threads: Option<usize>,
    control: &Control,
    emit: &dyn Fn(Event),
) -> bool {
    conversion.write(partial, threads, control, |event| emit(hints::reword_event(event)))
}

/// The warning for a model with settings outside its files, which its copy does not get.
pub fn settings_left_behind(model: &Model) -> Option<Diagnostic> {
    let message = "The model's settings in models.toml or in its Modelfile do not apply to the quantized copy.";
    let hint = "Give the copy an entry of its own in models.toml, or use /set save in the chat.";
    let has_some = model.settings() != Settings::default() || model.modelfile.renderer.is_some();
    has_some.then(|| Diagnostic::new(Code::SettingIgnored, &model.name, message, hint))
}

/// Whether an examined `entry` is a float model that is too big or slow.
pub fn is_worth_offering(entry: &ModelEntry) -> bool {
    let is_slow = entry.speed.is_some_and(|speed| speed.tokens_per_second < LEAST_SPEED && !speed.leaves_out_gpu);
    let is_float = ["bf16", "f16", "f32"].iter().any(|it| entry.format.eq_ignore_ascii_case(it));
    is_float && !entry.is_unusable() && (is_slow || entry.verdict != Some(Verdict::Fits))
}

/// The copies of `model` that could be written and do not exist yet, each with its size, verdict and speed.
pub fn offers(model: &Model, entry: &ModelEntry, budget: &MemoryBudget, speeds: &mut Speeds) -> Vec<ModelEntry> {
    if refuse_adapted(model).is_err() {
        return Vec::new();
    }
    let Some((source, report)) = model.path().zip(entry.report.as_ref()) else { return Vec::new() };
    let Some(mut conversion) = plan(model, &source, Mix::Q8_0, &drop) else { return Vec::new() };
    let active_share = token_bytes(&source, report).map(|bytes| bytes / report.memory.weights_bytes as f64);
    let loses_sight = conversion.loses_sight() || model.projector().path.is_some();
    let sight = if loses_sight { " It cannot see pictures." } else { "" };
    let mut offers = Vec::new();
    for mix in Mix::ALL {
        let Some(path) = quantized::path_of_copy(model, mix).ok().filter(|path| !path.exists()) else { continue };
        conversion = conversion.with_mix(mix);
        let bytes = conversion.bytes();
        let quality = match mix {
            Mix::Q8_0 => "Its answers are nearly those of the original.",
            Mix::Q4KM => "Its answers are a little worse than the original's.",
        };
        let mut offer = ModelEntry {
            name: quantized::name_of_copy(model, mix),
            format: mix.name().to_owned(),
            bytes: Some(bytes),
            verdict: Some(budget.verdict(bytes)),
            about: format!("{quality}{sight} The original stays, and the copy is written to {}.", path.display()),
            ..ModelEntry::default()
        };
        offer.speed = speeds.of_row(&offer, active_share);
        offers.push(offer);
    }
    offers
}

/// A file that is being written. Dropping it before [`Self::keep`] leaves nothing behind.
pub struct Output {
    partial: NamedTempFile,
    path: PathBuf,
    overwrite: bool,
}

impl Output {
    /// Refuses a `path` that is taken, unless it is a file that may be overwritten.
    pub fn check_vacant(path: &Path, overwrite: bool) -> Result<(), Diagnostic> {
        match path.symlink_metadata() {
            Ok(_) if !overwrite => Err(taken(path)),
            Ok(_) if !path.is_file() => Err(files::write_failed(path, "it is not a regular file")),
            _ => Ok(()),
        }
    }

    /// Starts a file of so many `bytes`, if its disk has room. Only sconce's own folder is made if it is missing.
    pub fn create(path: &Path, bytes: u64, overwrite: bool) -> Result<Self, Diagnostic> {
        Self::check_vacant(path, overwrite)?;
        let failed = |error| files::write_failed(path, error);
        let folder = Path::new(".").join(path.parent().unwrap_or(path));
        if path.starts_with(paths::quantized_dir()) {
            fs::create_dir_all(&folder).map_err(failed)?;
        }
        fs::metadata(&folder).map_err(failed)?;
        remove_abandoned(&folder);
        if let Some(free) = free_space(&folder).filter(|&free| free < bytes) {
            let message = format!("It needs {}, and its disk has {} free.", format::bytes(bytes), format::bytes(free));
            let hint = "Free some space, or name a file on another disk with `sconce quantize -o FILE`.";
            return Err(Diagnostic::new(Code::WriteFailed, path.display().to_string(), message, hint));
        }
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let partial = builder.prefix(PARTIAL).tempfile_in(&folder).map_err(failed)?;
        // The lock tells other runs that the file is not abandoned. On Windows it would also keep the engine out.
        if cfg!(unix) {
            let _ = partial.as_file().try_lock();
        }
        Ok(Self { partial, path: path.into(), overwrite })
    }

    pub fn partial(&self) -> PathBuf {
        self.partial.path().into()
    }

    pub fn keep(self) -> Result<(), Diagnostic> {
        let Self { partial, path, overwrite } = self;
        let kept = if overwrite { partial.persist(&path) } else { partial.persist_noclobber(&path) };
        kept.map(drop).map_err(|failure| match failure.error.kind() {
            ErrorKind::AlreadyExists => taken(&path),
            _ => files::write_failed(&path, failure.error),
        })
    }
}

fn taken(path: &Path) -> Diagnostic {
    let hint = "With `sconce quantize`, --force replaces it, and -o names another file.";
    Diagnostic::new(Code::WriteFailed, path.display().to_string(), "It exists already, and was left as it is.", hint)
}

/// Removes the unfinished files of runs that were killed. An empty file may be one that is about to be locked.
fn remove_abandoned(folder: &Path) {
    let is_unlocked = |file: io::Result<File>| file.is_ok_and(|file| file.try_lock().is_ok());
    for path in files::children(folder).iter().filter(|path| files::file_name(path).starts_with(PARTIAL)) {
        if cfg!(unix) && files::size(path) > Some(0) && is_unlocked(files::open_regular(path)) {
            let _ = fs::remove_file(path);
        }
    }
}

/// The bytes that this user can still write in `folder`, if the system tells.
#[cfg(unix)]
fn free_space(folder: &Path) -> Option<u64> {
    let path = std::ffi::CString::new(folder.as_os_str().as_encoded_bytes()).ok()?;
    let mut facts = std::mem::MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the path ends in NUL, and a call that returns zero has filled in the struct.
    let facts = unsafe { (libc::statvfs(path.as_ptr(), facts.as_mut_ptr()) == 0).then(|| facts.assume_init()) }?;
    // Some network file systems give no sizes at all.
    u64::try_from(u128::from(facts.f_bavail) * u128::from(facts.f_frsize)).ok().filter(|_| facts.f_blocks > 0)
}

#[cfg(not(unix))]
fn free_space(_: &Path) -> Option<u64> {
    None
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_its_disk_cannot_hold_is_not_begun() {
        let folder = tempfile::tempdir().unwrap();
        let refusal = Output::create(&folder.path().join("huge.gguf"), 1 << 60, false).err().unwrap();
        assert!(refusal.message.contains("its disk has"), "{refusal}");
        assert_eq!(files::children(folder.path()), [] as [PathBuf; 0]);
    }

    #[test]
    fn a_run_spares_the_files_of_another_that_is_under_way() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        let first = Output::create(&path, 1, false).unwrap();
        fs::write(first.partial(), "first").unwrap();
        let second = Output::create(&path, 1, false).unwrap();
        first.keep().unwrap();
        assert!(second.keep().unwrap_err().message.contains("exists already"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "first");
        assert_eq!(files::children(folder.path()), [path]);
    }
}
