//! The `mmproj` file that holds a GGUF's vision tower. A repository often has several, and they may be in another folder
//! or another snapshot than the model.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::HubId;
use super::cache::{self, Repository};
use super::layout::{self, Variant};
use crate::files;

const MARK: &str = "mmproj";
/// The types of `mmproj`, most wanted first. Quantizing a tower saves little, and F32 only doubles its size.
const TAGS: [&str; 4] = ["F16", "BF16", "Q8_0", "F32"];

pub fn is_projector(name: &str) -> bool {
    let file = file_of(name).to_lowercase();
    file.contains(MARK) && file.ends_with(".gguf") && !file.starts_with('.')
}

/// The `mmproj` among `names` that fits the GGUF `model`. It is in the model's folder or in one above it, and its name
/// is most like the model's.
pub fn choose(names: &[String], model: &str) -> Option<Variant> {
    let model_words = words(model);
    let rank = |name: &&String| {
        let (shared, foreign): (Vec<_>, Vec<_>) = words(name).into_iter().partition(|word| model_words.contains(word));
        let tag = tag_of(name).and_then(|tag| TAGS.iter().position(|usual| *usual == tag));
        (Reverse(folder_of(name).len()), foreign.len(), Reverse(shared.len()), tag.unwrap_or(TAGS.len()))
    };
    let near = names.iter().filter(|name| is_projector(name) && model.starts_with(folder_of(name)));
    let name = near.min_by_key(rank)?;
    let format = tag_of(name).map_or_else(|| MARK.to_owned(), |tag| format!("{MARK} {tag}"));
    Some(Variant { format, files: vec![name.clone()], entry: Some(name.clone()) })
}

/// The downloaded `mmproj` of a GGUF in the Hugging Face cache.
pub fn locate(model: &Path) -> Option<PathBuf> {
    let (id, name) = place_in_cache(model)?;
    let snapshots = Repository::of(&id).snapshots();
    let own = snapshots.iter().filter(|snapshot| model.starts_with(snapshot));
    own.chain(&snapshots).find_map(|snapshot| Some(choose(&cache::present(snapshot), &name)?.path_in(snapshot)))
}

/// The repository of a GGUF in the Hugging Face cache, and the file's name in it.
pub fn place_in_cache(model: &Path) -> Option<(HubId, String)> {
    let parts: Option<Vec<_>> = model.strip_prefix(cache::root()).ok()?.iter().map(|part| part.to_str()).collect();
    match parts?.as_slice() {
        [folder, "snapshots", _, name @ ..] if files::file_name(model).ends_with(".gguf") => {
            Some((HubId::from_folder_name(folder)?, name.join("/")))
        }
        _ => None,
    }
}

fn file_of(name: &str) -> &str {
    &name[folder_of(name).len()..]
}

/// The folder of a file in a repository, with its slash.
fn folder_of(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

fn tag_of(name: &str) -> Option<String> {
    layout::tag_of(file_of(name).trim_end_matches(".gguf"))
}

/// The words of a file's name that may tell which model it belongs to.
fn words(name: &str) -> Vec<String> {
    let stem = file_of(name).to_uppercase().replace(&tag_of(name).unwrap_or_default(), "");
    let is_telling = |word: &&str| !["", "MMPROJ", "MODEL", "GGUF"].contains(word);
    stem.split(|character: char| !character.is_alphanumeric()).filter(is_telling).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_projector_is_the_models_own_in_the_most_wanted_type() {
        for (model, names, expected) in [
            ("Q-4B-Q4_K_M.gguf", "mmproj-BF16.gguf mmproj-F32.gguf mmproj-F16.gguf", Some("mmproj-F16.gguf")),
            ("g-Q8_0.gguf", "mmproj-g-Q8_0.gguf mmproj-g-bf16.gguf", Some("mmproj-g-bf16.gguf")),
            ("g-4b-Q4_0.gguf", "mmproj-g-12b-f16.gguf g-4b.mmproj-Q8_0.gguf", Some("g-4b.mmproj-Q8_0.gguf")),
            ("Q8_0/m-00001-of-00002.gguf", "mmproj-model-f16.gguf BF16/mmproj.gguf", Some("mmproj-model-f16.gguf")),
            ("big/m.gguf", "mmproj-F16.gguf big/mmproj-F32.gguf", Some("big/mmproj-F32.gguf")),
            ("m.gguf", "m.gguf ._mmproj-F16.gguf other/mmproj-F16.gguf mmproj/notes.gguf mmproj.txt", None),
        ] {
            let names: Vec<_> = names.split(' ').map(str::to_owned).collect();
            assert_eq!(choose(&names, model).and_then(|variant| variant.entry).as_deref(), expected, "{model}");
        }
    }
}
