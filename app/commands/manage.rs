//! `sconce pull`, `list` and `rm`.

use std::path::Path;

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{ModelEntry, Place, format};
use serde_json::json;

use super::CommandError;
use super::runner::Runner;
use crate::cli::Pull;
use crate::config::Config;
use crate::files;
use crate::models::hub::{self, HubId, cache, projector};
use crate::models::{MemoryBudget, Source, quantized};

pub async fn pull(runner: &mut Runner<'_>, arguments: &Pull) -> Result<(), CommandError> {
    let text = &arguments.target.model;
    let mut id = hub_id(runner, text, "Only a Hub model can be downloaded; this one is ready to use.")?;
    let mut offers_projector = false;
    let (path, mut downloaded) = match (runner.plan(&id).await, cache::locate(&id)) {
        (Ok(plan), _) => {
            let plan = runner.blocking(move |control, emit| plan.verified(control, emit)).await?;
            id = plan.id().clone();
            offers_projector = plan.offers_projector();
            let missing = plan.missing_bytes();
            (runner.download(plan).await?, missing)
        }
        (Err(CommandError::Refused(_)), Some(path)) if hub::is_offline() => (path, 0),
        (Err(CommandError::Refused(cause)), Some(path)) => {
            let message = format!("The copy in the cache is kept, and may be out of date. {}", cause.message);
            runner.console.report(Diagnostic::new(Code::UpdateSkipped, id.to_string(), message, cause.hint));
            (path, 0)
        }
        (Err(error), _) => return Err(error),
    };
    let shown = path.display().to_string();
    runner.console.record(json!({"model": id.to_string(), "path": shown, "downloaded_bytes": downloaded}));
    // An `mmproj` that was asked for once is kept up to date with its model. A folder's tower is among its weights.
    let has_projector = projector::locate(&path).is_some();
    let wants_projector = if has_projector { offers_projector } else { arguments.projector && path.is_file() };
    if wants_projector {
        downloaded += pull_projector(runner, &path).await?;
        runner.console.record(json!({"downloaded_bytes": downloaded}));
    } else if offers_projector {
        runner.console.tell(&format!("To let it see pictures, run `sconce pull {text} --projector`."));
    }
    if let Some(projector) = projector::locate(&path) {
        runner.console.record(json!({"projector": projector.display().to_string()}));
    }
    runner.console.print(&format!("{shown}\n"))
}

/// Downloads the `mmproj` of the GGUF at `model`, and returns the bytes that were missing.
async fn pull_projector(runner: &mut Runner<'_>, model: &Path) -> Result<u64, CommandError> {
    let model = model.to_owned();
    let plan = runner
        .blocking(move |control, emit| hub::plan_projector(&model, control, emit)?.verified(control, emit))
        .await?;
    let missing = plan.missing_bytes();
    runner.download(plan).await.map(|_| missing)
}

pub fn remove(runner: &mut Runner, text: &str) -> Result<(), CommandError> {
    let model = runner.catalogue.resolve(text)?;
    let (name, freed) = match &model.source {
        Source::Path(path) if quantized::holds(path) => {
            let bytes = path.symlink_metadata().map_or(0, |file| file.len());
            files::remove(path).map_err(|error| files::write_failed(path, error))?;
            (model.name, bytes)
        }
        _ => {
            let hint = "sconce removes models only from the Hugging Face cache and from its own folder of quantized \
                        models. Nothing was removed.";
            let id = hub_id(runner, text, hint)?;
            (id.to_string(), hub::remove(&id)?)
        }
    };
    runner.console.record(json!({"removed": name, "freed_bytes": freed}));
    runner.console.print(&format!("Removed {name}, which frees {}.\n", format::bytes(freed)))
}

fn hub_id(runner: &Runner, text: &str, hint: &str) -> Result<HubId, Diagnostic> {
    let message = match runner.catalogue.resolve(text)?.source {
        Source::Hub(id) => return Ok(id),
        Source::Path(path) => format!("It is at {}, and is not a Hub model.", path.display()),
        Source::Server(server) => format!("It runs at {}, and is not a Hub model.", server.url),
    };
    Err(Diagnostic::new(Code::InputInvalid, text, message, hint))
}

pub fn list(runner: &mut Runner, all: bool) -> Result<(), CommandError> {
    // A mistake in `config.toml` may have cost its model folders.
    for mistake in Config::load().1 {
        runner.console.report(mistake);
    }
    let source = |name: &str| match runner.catalogue.resolve(name).ok()?.source {
        Source::Hub(id) => Some(id.to_string()),
        Source::Path(path) => Some(path.display().to_string()),
        Source::Server(server) => Some(server.url),
    };
    let mut models = Vec::new();
    let mut table = vec![["NAME", "FORMAT", "SIZE", "WHERE"].map(str::to_owned)];
    let stored = runner.catalogue.stored();
    let rows = runner.catalogue.list(&stored, &MemoryBudget::default()).into_iter();
    let (unusable, catalogue): (Vec<_>, Vec<_>) = rows.partition(ModelEntry::is_unusable);
    for model in stored {
        let id = (model.store == cache::STORE).then(|| source(&model.name)).flatten();
        let path = model.path.display().to_string();
        let store = id.iter().filter(|id| **id != model.name).fold(model.store.into(), |at, id| format!("{at}: {id}"));
        models.push(json!({
            "name": model.name, "source": id.as_ref().unwrap_or(&path), "format": model.format, "bytes": model.bytes,
            "store": model.store, "path": path,
        }));
        table.push([model.name, model.format, format::bytes(model.bytes), store]);
    }
    for row in catalogue.into_iter().filter(|row| all && row.place != Place::Local) {
        let (store, licence) = if row.place == Place::Server { ("server", None) } else { ("Hub", Some(&row.origin)) };
        models.push(json!({
            "name": row.name, "source": source(&row.name), "format": row.format, "bytes": row.bytes,
            "store": store, "path": null, "licence": licence,
        }));
        let place = format!("{}: {}", if licence.is_some() { "to download" } else { store }, row.origin);
        table.push([row.name, row.format, row.bytes.map(format::bytes).unwrap_or_default(), place]);
    }
    runner.console.record(json!({"models": models}));
    if !unusable.is_empty() {
        let reasons: Vec<_> = unusable.iter().map(|row| json!({"name": row.name, "reason": row.about})).collect();
        runner.console.record(json!({"unusable": reasons}));
    }
    for row in unusable {
        runner.console.tell(&format!("{} is not listed. {}", row.name, row.about));
    }
    if models.is_empty() {
        runner.console.tell("No models on this machine yet. `sconce list --all` shows some to download.");
        return Ok(());
    }
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let (names, formats, sizes) = (width(0), width(1), width(2));
    let line = |[name, format, size, place]: &[String; 4]| {
        format!("{name:names$}  {format:formats$}  {size:>sizes$}  {}\n", place.trim_end_matches([':', ' ']))
    };
    runner.console.print(&table.iter().map(line).collect::<String>())
}
