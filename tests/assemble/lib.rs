//! Turns a reference case into a model that sconce can open, as `assemble.py` does.
//!
//! It is apart from `sconce-test-support` so that the engine's tests need no C compiler.

pub mod scripted;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

/// The folder that holds the cases.
pub fn cases() -> PathBuf {
    // Read at run time, so that a test program can be taken to a checkout on another machine.
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let mut candidates = Path::new(&package).ancestors().map(|dir| dir.join("tests/reference/cases"));
    candidates.find(|dir| dir.is_dir()).expect("tests/reference/cases is in the workspace")
}

/// The cases that put an adapter on one of the other cases.
pub fn adapter_cases() -> Vec<String> {
    files(&cases().with_file_name("adapters"), "*").iter().map(|path| path.to_str().unwrap().to_owned()).collect()
}

pub fn adapter_case(name: &str) -> String {
    cases().with_file_name("adapters").join(name).to_str().unwrap().to_owned()
}

/// The cases of models that can see.
pub fn vision_cases() -> Vec<String> {
    let folders = files(&cases().with_file_name("vision"), "*").into_iter().filter(|path| path.is_dir());
    folders.map(|path| path.to_str().unwrap().to_owned()).collect()
}

pub fn vision_case(name: &str) -> String {
    cases().with_file_name("vision").join(name).to_str().unwrap().to_owned()
}

/// The adapter of a case that has been assembled in `folder`, if it has one.
pub fn adapter_in(case: &str, folder: &Path) -> Option<PathBuf> {
    Some(folder.join(expected(case)["lora"].as_str()?))
}

/// Writes the files of the adapter case `name` into `folder`, without its model.
pub fn copy_adapter(name: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for file in files(adapter_case(name).as_ref(), "adapter*") {
        fs::write(folder.join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
    }
}

/// The `expected.json` of a case. Here and below, a case is a name in [`cases`], or the absolute path of a folder.
pub fn expected(case: &str) -> Value {
    let text = fs::read(cases().join(case).join("expected.json")).unwrap_or_else(|error| panic!("{case}: {error}"));
    serde_json::from_slice(&text).unwrap()
}

/// Writes `case` into `folder`, and returns what to open: the folder, or the GGUF file in it.
pub fn assemble(case: &str, folder: &Path) -> PathBuf {
    let (expected, own) = (expected(case), cases().join(case));
    let base = own.join(expected["weights"].as_str().unwrap_or("."));
    let gguf = expected["file"].as_str();
    let tokenizer = if gguf.is_some() { Vec::new() } else { files(own.parent().unwrap(), "tokenizer*.json") };
    fs::create_dir_all(folder).unwrap();
    for file in [tokenizer, files(&base, "*"), files(&own, "*")].concat() {
        if !file.ends_with("expected.json") {
            // Not `fs::copy`, which would carry over the permissions of a read-only checkout.
            fs::write(folder.join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
        }
    }
    for edit in expected["edits"].as_array().into_iter().flatten() {
        apply(edit, folder);
    }
    gguf.map_or_else(|| folder.to_owned(), |file| folder.join(file))
}

/// Writes the case `llama` into `folder` with MLPs of this `width`, as a sparse file of zeros in f32. Its weights take
/// 768 bytes for each unit of width.
pub fn wide_llama(folder: &Path, width: u64) -> PathBuf {
    assemble("llama", folder);
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let narrow = std::mem::replace(&mut config["intermediate_size"], width.into());
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let (path, mut header, mut end) = (folder.join("model.safetensors"), Map::new(), 0);
    for (name, tensor) in Shard::read(path.clone()).tensors {
        let widened =
            |size: &Value| if name.contains("mlp") && *size == narrow { width } else { size.as_u64().unwrap() };
        let shape: Vec<_> = tensor.shape.as_array().unwrap().iter().map(widened).collect();
        let offsets = [end, end + 4 * shape.iter().product::<u64>()];
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header).unwrap();
    header.resize(header.len().next_multiple_of(8), b' ');
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    fs::File::options().write(true).open(path).unwrap().set_len(8 + header.len() as u64 + end).unwrap();
    folder.into()
}

/// The entries of `folder` whose names match `pattern`, in order.
pub fn files(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut found: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    found.retain(|path| matches(pattern, &path.file_name().unwrap().to_string_lossy()));
    found.sort();
    found
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((prefix, pattern)) = pattern.split_once('*') else { return pattern == name };
    let Some(name) = name.strip_prefix(prefix) else { return false };
    (0..=name.len()).filter_map(|start| name.get(start..)).any(|tail| matches(pattern, tail))
}

fn apply(edit: &Value, folder: &Path) {
    let file = |verb: &str| edit[verb].as_str().map(|name| folder.join(name));
    if let Some(path) = file("remove") {
        fs::remove_file(path).unwrap();
    } else if let Some(path) = file("truncate") {
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len(file.metadata().unwrap().len() - edit["by"].as_u64().unwrap()).unwrap();
    } else if let Some(path) = file("overwrite") {
        fs::write(path, edit["text"].as_str().unwrap()).unwrap();
    } else {
        let mut shards: Vec<_> = files(folder, "*.safetensors").into_iter().map(Shard::read).collect();
        edit_tensors(edit, &mut shards);
        shards.iter().for_each(Shard::write);
        update_index(&folder.join("model.safetensors.index.json"), &shards);
    }
}

fn edit_tensors(edit: &Value, shards: &mut [Shard]) {
    let home = |name: &str| shards.iter().position(|shard| shard.tensors.contains_key(name));
    if let Some(pattern) = edit["drop"].as_str() {
        shards.iter_mut().for_each(|shard| shard.tensors.retain(|name, _| !matches(pattern, name)));
    } else if let Some(name) = edit["put"].as_str() {
        let width = match edit["dtype"].as_str() {
            Some("F32") => 4,
            Some("BF16") => 2,
            _ => panic!("unknown type in {edit}"),
        };
        let count: u64 = edit["shape"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap()).product();
        let data = vec![0; width * count as usize];
        let tensor = Tensor { dtype: edit["dtype"].clone(), shape: edit["shape"].clone(), data };
        shards[home(name).unwrap_or(0)].tensors.insert(name.to_owned(), tensor);
    } else if let Some(name) = edit["poison"].as_str() {
        let tensor = shards[home(name).unwrap()].tensors.get_mut(name).unwrap();
        assert_eq!(tensor.dtype, "F32");
        tensor.data[..4].copy_from_slice(&f32::NAN.to_le_bytes());
    } else {
        panic!("unknown edit {edit}");
    }
}

fn update_index(index: &Path, shards: &[Shard]) {
    if !index.exists() {
        return;
    }
    let (mut size, mut homes) = (0, Map::new());
    for shard in shards {
        for (name, tensor) in &shard.tensors {
            size += tensor.data.len();
            homes.insert(name.clone(), shard.path.file_name().unwrap().to_string_lossy().into());
        }
    }
    fs::write(index, json!({"metadata": {"total_size": size}, "weight_map": homes}).to_string()).unwrap();
}

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Value,
    pub shape: Value,
    pub data: Vec<u8>,
}

/// One safetensors file.
pub struct Shard {
    path: PathBuf,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Shard {
    pub fn read(path: PathBuf) -> Self {
        let content = fs::read(&path).unwrap();
        let (length, rest) = content.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
        header.remove("__metadata__");
        let tensors = header.into_iter().map(|(name, entry)| {
            let [start, end] = [0, 1].map(|i| entry["data_offsets"][i].as_u64().unwrap() as usize);
            let data = data[start..end].to_vec();
            (name, Tensor { dtype: entry["dtype"].clone(), shape: entry["shape"].clone(), data })
        });
        Self { tensors: tensors.collect(), path }
    }

    pub fn write(&self) {
        let (mut header, mut data) = (Map::new(), Vec::new());
        for (name, tensor) in &self.tensors {
            let offsets = [data.len(), data.len() + tensor.data.len()];
            header.insert(name.clone(), json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}));
            data.extend(&tensor.data);
        }
        let mut header = serde_json::to_vec(&header).unwrap();
        header.resize(header.len().next_multiple_of(8), b' ');
        fs::write(&self.path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
    }
}
