//! Ollama's store: a manifest at `HOST/NAMESPACE/NAME/TAG` lists layers, which lie in `blobs` under their digests.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use sconce_protocol::{Code, Diagnostic};
use serde_json::Value;

use super::{InstalledModel, Modelfile, split};
use crate::{files, paths};

pub const STORE: &str = "Ollama";
/// The folders of manifests. The newer layout comes first, and wins.
const MANIFEST_FOLDERS: [&str; 2] = ["manifests-v2", "manifests"];
const OWN_HOSTS: [&str; 2] = ["ollama.com", "registry.ollama.ai"];
const OWN_NAMESPACE: &str = "library";

/// Lists Ollama's models. An error stands for a model that sconce cannot run, and has its name as the subject.
pub fn all() -> Vec<Result<InstalledModel, Diagnostic>> {
    let (mut models, mut seen) = (Vec::new(), HashSet::new());
    for (root, manifests) in manifest_folders() {
        for path in files::names_under(&manifests).into_iter().map(|name| manifests.join(name)) {
            models.extend(read(&root, &path).filter(|_| seen.insert((root.clone(), name_of(&path)))));
        }
    }
    models
}

/// Finds a model by `[[HOST/]NAMESPACE/]NAME[:TAG]`, in any case. The error is for a model that sconce cannot run.
pub fn find(name: &str) -> Option<Result<InstalledModel, Diagnostic>> {
    let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let mut parts = name.rsplitn(3, '/');
    let (name, namespace, host) = (parts.next()?, parts.next().unwrap_or(OWN_NAMESPACE), parts.next());
    let hosts = host.filter(|host| !OWN_HOSTS.contains(host)).map_or(OWN_HOSTS.to_vec(), |host| vec![host]);
    // Only what a folder lists is entered, so no name leads out of the store.
    let child = |folder: PathBuf, wanted: &str| {
        files::children(&folder).into_iter().find(|child| part(child).eq_ignore_ascii_case(wanted))
    };
    manifest_folders().into_iter().find_map(|(root, manifests)| {
        let manifest = |host: &&str| [*host, namespace, name, tag].into_iter().try_fold(manifests.clone(), child);
        hosts.iter().find_map(|host| read(&root, &manifest(host)?))
    })
}

/// The folders of manifests, each after its store's root.
fn manifest_folders() -> Vec<(PathBuf, PathBuf)> {
    let usual = || vec![paths::home().join(".ollama/models"), "/usr/share/ollama/.ollama/models".into()];
    let roots = paths::from_env("OLLAMA_MODELS").map_or_else(usual, |root| vec![root]);
    roots.iter().flat_map(|root| MANIFEST_FOLDERS.map(|folder| (root.clone(), root.join(folder)))).collect()
}

/// The last part of a manifest's path. The colon before a host's port is escaped.
fn part(path: &Path) -> String {
    percent_decode_str(files::file_name(path)).decode_utf8_lossy().into_owned()
}

fn read(root: &Path, path: &Path) -> Option<Result<InstalledModel, Diagnostic>> {
    let blob = |descriptor: &Value| {
        let hash = descriptor["digest"].as_str()?.strip_prefix("sha256:")?;
        hash.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| root.join("blobs").join(format!("sha256-{hash}")))
    };
    let layer = |manifest: &Value, kind: &str| blob(layers(manifest, kind).next()?);
    // A manifest may only list others, one for each form of the model.
    let listed = files::read_json(path)?;
    let forms = listed["manifests"].as_array().into_iter().flatten().filter_map(|form| files::read_json(&blob(form)?));
    let forms: Vec<_> = std::iter::once(listed.clone()).chain(forms).collect();
    let name = name_of(path)?;
    let refuse = |message: &str, hint: &str| Some(Err(Diagnostic::new(Code::ModelNotFound, &name, message, hint)));
    let json = |blob: Option<PathBuf>| blob.and_then(|path| files::read_json(&path)).unwrap_or_default();
    let Some(manifest) = forms.iter().find(|form| layer(form, "model").is_some()) else {
        if json(blob(&listed["config"]))["remote_host"].is_string() {
            let message = "It runs in Ollama's cloud, and its weights are not on this machine.";
            return refuse(message, "Add Ollama's url to models.toml and let Ollama run it.");
        }
        forms.iter().find_map(|form| layer(form, "tensor"))?;
        let message =
            "Ollama keeps it as one blob for each tensor, for its MLX runner, and sconce does not read those.";
        return refuse(message, "Pull a GGUF tag of it, or add Ollama's url to models.toml and let Ollama run it.");
    };
    let adapters: Vec<_> = layers(manifest, "adapter").map(blob).collect();
    if adapters.len() > 1 {
        let message = "It has several LoRA adapters, and sconce applies only one.";
        return refuse(message, "Add Ollama's url to models.toml and let Ollama run it, or name its base model.");
    }
    let adapter = adapters.iter().flatten().find(|path| path.is_file()).and_then(|it| std::path::absolute(it).ok());
    if adapter.is_none() && !adapters.is_empty() {
        let message = format!("Its LoRA adapter is missing from {}.", root.join("blobs").display());
        return refuse(&message, "Pull or create the model again with Ollama.");
    }
    let parts = layers(manifest, "model").map(blob).collect::<Option<Vec<_>>>()?;
    let Some(bytes) = parts.iter().map(|part| files::size(part)).sum::<Option<u64>>() else {
        let message = format!("Its weights are missing from {}, or cannot be read.", root.join("blobs").display());
        return refuse(&message, "Check that folder's permissions, or pull the model again with Ollama.");
    };
    let weights = match parts.as_slice() {
        [only] => only.clone(),
        _ => match split::link(&parts) {
            Ok(first) => first,
            Err(error) => {
                let folder = paths::links_dir();
                let message =
                    format!("Its parts need links in {}, which could not be made: {error}.", folder.display());
                let hint = "Check that folder's permissions and the free space on its disk.";
                return Some(Err(Diagnostic::new(Code::WriteFailed, name, message, hint)));
            }
        },
    };

    let config = json(blob(&manifest["config"]));
    let format = config["file_type"].as_str().unwrap_or_default().to_owned();
    let mut modelfile = Modelfile::read(|kind| files::read_settings_file(&layer(manifest, kind)?).ok());
    modelfile.renderer = config["renderer"].as_str().map(str::to_owned);
    modelfile.projector = layer(manifest, "projector");
    modelfile.settings.lora = adapter.map(|path| path.display().to_string());
    Some(Ok(InstalledModel { name, format, bytes, store: STORE, path: weights, modelfile }))
}

/// The layers of one kind, in order.
fn layers<'a>(manifest: &'a Value, kind: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    let media_type = format!("application/vnd.ollama.image.{kind}");
    manifest["layers"].as_array().into_iter().flatten().filter(move |layer| layer["mediaType"] == *media_type)
}

/// The name of a manifest's model, as `ollama list` shows it.
fn name_of(manifest: &Path) -> Option<String> {
    let [tag, name, namespace, host] = manifest.ancestors().take(4).map(part).collect::<Vec<_>>().try_into().ok()?;
    Some(match (OWN_HOSTS.contains(&host.as_str()), namespace.as_str()) {
        (true, OWN_NAMESPACE) => format!("{name}:{tag}"),
        (true, _) => format!("{namespace}/{name}:{tag}"),
        (false, _) => format!("{host}/{namespace}/{name}:{tag}"),
    })
}
