//! A GGUF model: one file, or a set of parts of which the first has the metadata.

pub mod config;
mod header;

use std::path::Path;

use sconce_protocol::Diagnostic;
use serde_json::{Map, Value};

use super::excerpt;
use super::files::{corrupt, map, sibling_parts};
use super::tensor::Tensors;
use header::Header;

pub type Metadata = Map<String, Value>;

fn read_part(path: &Path) -> Result<Header, Diagnostic> {
    header::parse(&map(path)?).map_err(|fault| corrupt(path, fault))
}

fn number(metadata: &Metadata, key: &str) -> Option<u64> {
    metadata.get(key)?.as_u64()
}

/// Any part opens the whole set.
pub fn read(path: &Path) -> Result<(Metadata, Tensors), Diagnostic> {
    let given = read_part(path)?;
    let parts = match number(&given.metadata, "split.count") {
        Some(count @ 2..) => {
            let names = path.file_name().and_then(|name| sibling_parts(name.to_str()?));
            let renamed =
                || corrupt(path, format!("is one of {count} parts, but is not named NAME-00001-of-{count:05}.gguf"));
            let names = names.filter(|names| names.len() as u64 == count).ok_or_else(renamed)?;
            let read = |(place, name): (u64, String)| {
                let (path, part) = (path.with_file_name(&name), read_part(&path.with_file_name(&name))?);
                let in_place = number(&part.metadata, "split.no") == Some(place);
                if in_place { Ok(part) } else { Err(corrupt(&path, "is not the part that its name says")) }
            };
            (0..).zip(names).map(read).collect::<Result<_, _>>()?
        }
        _ => vec![given],
    };

    let (mut first, mut tensors) = (None, Tensors::new());
    for part in parts {
        first.get_or_insert(part.metadata);
        for (name, tensor) in part.tensors {
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(corrupt(path, format!("holds {} twice", excerpt(name))));
            }
        }
    }
    let metadata = first.unwrap_or_default();
    match number(&metadata, "split.tensors.count") {
        Some(count) if count != tensors.len() as u64 => {
            Err(corrupt(path, format!("declares {count} tensors, but its parts hold {}", tensors.len())))
        }
        _ => Ok((metadata, tensors)),
    }
}

/// The name of a mix of types, where the commonest type does not say it all.
pub fn mix_name(metadata: &Metadata) -> Option<&'static str> {
    const MIXES: [&str; 7] = ["Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M"];
    MIXES.get(usize::try_from(number(metadata, "general.file_type")?.checked_sub(11)?).ok()?).copied()
}
