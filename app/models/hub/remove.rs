//! Removes one model from the cache. A repository's other quantizations stay, and so does whatever a link leads to.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sconce_protocol::{Code, Diagnostic};

use super::cache::{self, Repository};
use super::{HubId, layout, projector, shared_blobs};
use crate::files;

/// Removes a model from the cache, and returns the bytes freed.
pub fn remove(id: &HubId) -> Result<u64, Diagnostic> {
    let id = &cache::as_downloaded(id);
    let repository = Repository::of(id);
    let absent = |message: String, hint: String| Diagnostic::new(Code::ModelNotFound, id.to_string(), message, hint);
    let not_here = |hint| absent(format!("It is not in {}.", cache::root().display()), hint);
    if !repository.folder.is_dir() {
        return Err(not_here("`sconce list` shows what is there.".into()));
    }
    let snapshots = repository.snapshots();
    if let Some(link) = snapshots.iter().flat_map(|snapshot| snapshot.ancestors().take(2)).find(|it| it.is_symlink()) {
        let message = format!("{} is a link, so the files in it may not be this model's own.", link.display());
        return Err(Diagnostic::new(Code::InputInvalid, id.to_string(), message, "Remove what you want by hand."));
    }
    let links: Vec<(PathBuf, String)> = snapshots
        .into_iter()
        .flat_map(|snapshot| files::names_under(&snapshot).into_iter().map(move |name| (snapshot.join(&name), name)))
        .collect();
    let mut names: Vec<_> = links.iter().map(|(_, name)| name.clone()).collect();
    names.sort();
    names.dedup();

    let quantizations = layout::quantizations(&names);
    let tags = || quantizations.iter().map(|variant| variant.format.as_str()).collect::<Vec<_>>().join(", ");
    let doomed: Vec<_> = match (id.tag(), quantizations.as_slice()) {
        (Some(layout::ADAPTER_TAG), _) => {
            let is_model = |wanted: &str| links.iter().any(|(link, name)| name == wanted && !cache::is_adapter(link));
            let adapter = layout::adapter(&names).filter(|it| !it.supposed_adapter().is_some_and(is_model));
            let adapter = adapter.ok_or_else(|| not_here("No adapter of it was pulled.".into()))?;
            // A model of the same repository needs the other files.
            if layout::has_safetensors(&names) { Vec::from_iter(adapter.entry) } else { adapter.files }
        }
        (Some(tag), _) => {
            let hint = format!("`sconce list` shows what is there. `sconce rm {}` removes a part.", id.repository());
            let model = layout::with_tag(&quantizations, tag).ok_or_else(|| not_here(hint))?;
            // The quantizations share their `mmproj`, so it goes with the last of them.
            let projectors = names.iter().filter(|name| quantizations.len() == 1 && projector::is_projector(name));
            model.files.iter().chain(projectors).cloned().collect()
        }
        (None, [_, ..]) if layout::has_safetensors(&names) => {
            names.into_iter().filter(|name| !name.ends_with(".gguf")).collect()
        }
        (None, [] | [_]) => names,
        (None, [first, ..]) => {
            let hint = format!("Name one, as in `sconce rm {}`.", id.with_tag(&first.format));
            return Err(absent(format!("The cache holds several of its quantizations: {}.", tags()), hint));
        }
    };
    let (doomed, kept): (Vec<_>, Vec<_>) = links.iter().partition(|(_, name)| doomed.contains(name));

    let failed = |error| files::write_failed(&repository.folder, error);
    // The folder may itself be a link, to another disk.
    let folder = repository.folder.canonicalize().map_err(failed)?;
    let (before, shared) = (disk_use(&folder), shared_blobs::linked_from(&repository.blobs()));
    let unfinished = files::names_under(&repository.blobs()).iter().any(|name| name.ends_with(".incomplete"));
    // An unfinished download may be of another quantization.
    let removed = if kept.is_empty() && !(unfinished && id.tag().is_some()) {
        fs::remove_dir_all(&repository.folder)
    } else {
        unlink(&folder, &doomed, &kept)
    };
    removed.map_err(failed)?;
    let still_linked = shared_blobs::linked_from(&repository.blobs());
    let unlinked = shared.iter().filter(|blob| !still_linked.contains(blob));
    let released = unlinked.map(|blob| shared_blobs::release(blob).map_err(|error| files::write_failed(blob, error)));
    Ok(before.saturating_sub(disk_use(&folder)) + released.sum::<Result<u64, _>>()?)
}

fn unlink(folder: &Path, doomed: &[&(PathBuf, String)], kept: &[&(PathBuf, String)]) -> io::Result<()> {
    let blobs = folder.join("blobs");
    // If the folder of blobs is a link, others may use what is in it.
    let blob = |link: &Path| Some(blobs.join(fs::read_link(link).ok()?.file_name()?)).filter(|_| !blobs.is_symlink());
    let in_use: HashSet<_> = kept.iter().filter_map(|(link, _)| blob(link)).collect();
    for (link, _) in doomed {
        let blob = blob(link).filter(|blob| !in_use.contains(blob) && blob.symlink_metadata().is_ok());
        fs::remove_file(link)?;
        blob.map_or(Ok(()), fs::remove_file)?;
    }
    Ok(())
}

fn disk_use(folder: &Path) -> u64 {
    let metadata = files::names_under(folder).into_iter().filter_map(|name| folder.join(name).symlink_metadata().ok());
    metadata.filter(fs::Metadata::is_file).map(|metadata| metadata.len()).sum()
}
