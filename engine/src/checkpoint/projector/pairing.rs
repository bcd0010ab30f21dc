//! Finds the `mmproj` file of a model among the files beside it.
//!
//! A folder may hold many models, and another model's tower can have the right sizes and give nonsense. So a file counts
//! only if it fits the model, and if its name, its metadata or its being alone with the model ties it to that.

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
    let ggufs = names.into_iter().filter(|name| name.ends_with(".gguf") && !name.starts_with('.'));
    let (mut names, models): (Vec<_>, Vec<_>) = ggufs.partition(|name| name.to_lowercase().contains("mmproj"));
    let neighbour = models.iter().find(|name| before_type(name) != before_type(own_name));
    let is_named_for_it = |name: &str| {
        let mut own = own.iter();
        model_and_type(name).0.iter().all(|word| own.any(|it| it == word))
    };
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
            Ok(file) if is_from_same_source(&file) => return Some(Ok(file)),
            Ok(file) if is_named_for_it(name) => match neighbour.filter(|_| model_and_type(name).0.is_empty()) {
                None => return Some(Ok(file)),
                Some(neighbour) => fault = fault.or(expects_tower.then(|| ambiguous(name, own_name, neighbour))),
            },
            Err(found) if is_named_for_it(name) && (expects_tower || found.code != Code::ProjectorMismatch) => {
                fault.get_or_insert(found);
            }
            _ => {}
        }
    }
    fault.map(Err)
}

fn ambiguous(projector: &str, model: &str, neighbour: &str) -> Diagnostic {
    let message = format!(
        "{projector} does not say which model it belongs to, and the folder also holds {neighbour}. If it came with this \
         model, rename it to mmproj-{model}."
    );
    Diagnostic::new(Code::ProjectorMismatch, projector, message, "Or give each model a folder of its own.")
}

/// The words of a model's name before its quantization, which all its quantizations and shards share.
fn before_type(name: &str) -> Vec<String> {
    let is_type = |word: &str| {
        let (letters, number) = word.split_at(word.find(|c: char| c.is_ascii_digit()).unwrap_or(word.len()));
        let is_shard = letters.is_empty() && number.len() == 5;
        word == "ud"
            || is_shard
            || !number.is_empty() && ["q", "iq", "tq", "i", "f", "bf", "fp", "mxfp"].contains(&letters)
    };
    words(name).into_iter().take_while(|word| !is_type(word)).collect()
}

fn words(name: &str) -> Vec<String> {
    let words = name.trim_end_matches(".gguf").split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// The words of a projector's name that name its model, and its place in [`TYPES`]. `mmproj-model-f16.gguf` names none.
fn model_and_type(name: &str) -> (Vec<String>, usize) {
    let mut words = words(name);
    words.retain(|word| word != "mmproj" && word != "model");
    for (rank, spelling) in TYPES.iter().enumerate() {
        if let Some(start) = words.windows(spelling.len()).position(|it| it == *spelling) {
            words.drain(start..start + spelling.len());
            return (words, rank);
        }
    }
    (words, TYPES.len())
}
