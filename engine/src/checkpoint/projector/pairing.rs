//! Finds the `mmproj` file of a model among the files beside it.
//!
//! A folder may hold many models, and another model's tower can have the right sizes and give nonsense. So a file counts
//! only if it is named for this model or for none, and also fits it.

use std::cmp::Reverse;
use std::path::Path;

use sconce_protocol::{Code, Diagnostic};

use super::{File, architecture, usual_projector_type};
use crate::checkpoint::files;
use crate::checkpoint::gguf::Metadata;

/// The words that name a tower's type. The model's own type is preferred, and then the first of these.
const TYPES: [&[&str]; 6] = [&["f16"], &["fp16"], &["bf16"], &["f32"], &["fp32"], &["q8", "0"]];
/// How many files are opened at most, so that a folder with very many costs little.
const MOST_OPENED: usize = 32;

/// If no file fits the model at `path`, the error says what is wrong with the likeliest one.
pub fn beside(path: &Path, model: &Metadata) -> Option<Result<File, Diagnostic>> {
    let own_name = path.file_name()?.to_str()?;
    let (own, own_type) = (words(own_name), model_and_type(own_name).1);
    let names = files::list(&Path::new(".").join(path).with_file_name("")).ok()?;
    let mut names: Vec<_> = names.into_iter().filter(|name| is_projector(name)).collect();
    let is_named_for_it = |name: &str| own.starts_with(&model_and_type(name).0);
    names.sort_by_cached_key(|name| {
        let (model, rank) = model_and_type(name);
        (!is_named_for_it(name), Reverse(model.len()), rank != own_type || rank == TYPES.len(), rank)
    });

    let declared_name = |metadata: &Metadata| Some(words(metadata.get("general.name")?.as_str()?));
    let is_from_same_source =
        |file: &File| declared_name(model).is_some_and(|it| Some(it) == declared_name(&file.metadata));
    let expects_tower = usual_projector_type(architecture(model)).is_some();
    let mut fault = None;
    for name in names.iter().take(MOST_OPENED) {
        let fitting =
            File::open(&path.with_file_name(name)).and_then(|file| file.check_fit(path, model).map(|()| file));
        match fitting {
            Ok(file) if is_named_for_it(name) || is_from_same_source(&file) => return Some(Ok(file)),
            Err(found) if is_named_for_it(name) && (expects_tower || found.code != Code::ProjectorMismatch) => {
                fault.get_or_insert(found);
            }
            _ => {}
        }
    }
    fault.map(Err)
}

fn is_projector(name: &str) -> bool {
    name.ends_with(".gguf") && !name.starts_with('.') && name.to_lowercase().contains("mmproj")
}

fn words(name: &str) -> Vec<String> {
    let words = name.trim_end_matches(".gguf").split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// The words of a projector's name that name its model, and its place in [`TYPES`]. `mmproj-model-f16.gguf` names none.
fn model_and_type(name: &str) -> (Vec<String>, usize) {
    let mut words = words(name);
    words.retain(|word| word != "mmproj");
    let ends_with = |ending: &[&str]| words.iter().rev().take(ending.len()).eq(ending.iter().rev());
    let rank = TYPES.iter().position(|ending| ends_with(ending));
    words.truncate(words.len() - rank.map_or(0, |rank| TYPES[rank].len()));
    (if words == ["model"] { Vec::new() } else { words }, rank.unwrap_or(TYPES.len()))
}
