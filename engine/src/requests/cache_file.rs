//! Saves and restores the KV cache, so that a conversation resumes without being read again.
//!
//! A file is `MAGIC`, the format's version and the length of a JSON header (both `u32`, little-endian), that header,
//! the model's raw entries, and a CRC-32 of all that.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use crc32fast::Hasher;
use sconce_protocol::{Code, Diagnostic, LoadReport, Outcome};
use serde::{Deserialize, Serialize};

use super::Loaded;
use crate::checkpoint::names::{ADAPTER_CONFIG, AWQ_CONFIG, GPTQ_CONFIG};
use crate::checkpoint::sibling_parts;
use crate::job::{Abort, Control, Job};
use crate::model::weights::DraftHead;
use crate::model::{Contents, Network};

const MAGIC: &[u8; 8] = b"sconceKV";
/// Raise the version when this layout changes, or that of the cache's entries.
const VERSION: u32 = 1;
/// The limit on the header, which has room for the token ids of a context of several million.
const MAX_HEADER_BYTES: u32 = 64 << 20;
const BUFFER_BYTES: usize = 1 << 18;

/// Everything except the prompt that a cache's entries depend on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    engine: String,
    /// The path, size and modification time of each of the model's files. Hashing them would take longer than
    /// reading the conversation again.
    files: Vec<(String, u64, u128)>,
    /// The same for the files of the adapter.
    #[serde(default)]
    adapter: Vec<(String, u64, u128)>,
    settings: String,
}

impl Identity {
    /// The context is not a part of the identity, except where it chooses LongRoPE's factors.
    pub fn new(model: &Path, report: &LoadReport, long_rope: bool) -> Self {
        // Each layer's entries have the layout of the device that runs it, and the rounding of its kernels.
        let device = match report.division.map_or(0, |it| it.cpu_layers) {
            0 => report.device.to_string(),
            layers => format!("{} and {layers} of the layers on the cpu", report.device),
        };
        // Kernels compute the same whether or not their compiler is still there.
        let hardware = report.instruction_set.trim_end_matches(crate::backend::CACHED_KERNELS);
        let rope = if long_rope { ", the rope of a long context" } else { "" };
        Self {
            engine: env!("CARGO_PKG_VERSION").to_owned(),
            files: stamps(model),
            adapter: report.adapter.iter().flat_map(|adapter| adapter_stamps(Path::new(&adapter.path))).collect(),
            settings: format!("{device} ({hardware}), {:?} kernels{rope}", report.kernels).to_lowercase(),
        }
    }

    /// Adds the files of an MTP head that was named as the `draft`.
    pub fn with_head(mut self, network: &Network, draft: Option<&Path>) -> Self {
        if network.weights.draft_head.as_ref().is_some_and(DraftHead::has_cache) {
            self.files.extend(draft.into_iter().flat_map(stamps));
        }
        self
    }

    /// The identity of what the KV cache holds now. An MTP head's entries follow the model's, unless it was dropped.
    fn of_cache(loaded: &Loaded) -> Self {
        let mut identity = loaded.identity.clone();
        if loaded.sequence.has_head_cache() {
            identity.settings.push_str(" and an MTP head");
        }
        identity
    }

    fn require_same(&self, saved: &Self) -> io::Result<()> {
        let reason = if saved.files != self.files {
            "it was made by another model, or the model's files have changed".to_owned()
        } else if saved.adapter != self.adapter {
            match (saved.adapter.first(), self.adapter.is_empty()) {
                (None, _) => "it was made without an adapter".to_owned(),
                (Some((path, ..)), true) => format!("it was made with the adapter {path}"),
                (Some(_), false) => "it was made with another adapter, or the adapter's files have changed".to_owned(),
            }
        } else if saved.settings != self.settings {
            format!("it was made with {}, and the model now runs with {}", saved.settings, self.settings)
        } else if saved.engine != self.engine {
            format!("it was made by sconce {}", saved.engine)
        } else {
            return Ok(());
        };
        Err(io::Error::other(reason))
    }
}

/// The path, size and modification time of each of a model's files.
fn stamps(model: &Path) -> Vec<(String, u64, u128)> {
    let mut paths: Vec<_> = match model.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).filter(|path| is_model_file(path)).collect(),
        Err(_) => gguf_parts(model),
    };
    paths.sort();
    let stamp = |path: &PathBuf| {
        let metadata = path.metadata().ok()?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        Some((path.canonicalize().ok()?.display().to_string(), metadata.len(), modified.as_nanos()))
    };
    paths.iter().filter_map(stamp).collect()
}

/// The stamps of an adapter's tensors, and of the config beside them, which holds their scale.
fn adapter_stamps(tensors: &Path) -> Vec<(String, u64, u128)> {
    [stamps(tensors), stamps(&tensors.with_file_name(ADAPTER_CONFIG))].concat()
}

/// The files of a GGUF model. Any part of a split GGUF stands for all of them.
fn gguf_parts(file: &Path) -> Vec<PathBuf> {
    let names = file.file_name().and_then(|name| sibling_parts(name.to_str()?));
    names.map_or_else(|| vec![file.to_owned()], |names| names.iter().map(|name| file.with_file_name(name)).collect())
}

fn is_model_file(path: &Path) -> bool {
    ["config.json", "hf_quant_config.json", GPTQ_CONFIG, AWQ_CONFIG, "model.safetensors.index.json"]
        .iter()
        .any(|name| path.ends_with(name))
        || path.extension().is_some_and(|kind| kind == "safetensors" || kind == "gguf")
}

#[derive(Serialize, Deserialize)]
struct Header {
    identity: Identity,
    #[serde(flatten)]
    contents: Contents,
}

pub fn save(loaded: &Loaded, path: &Path, limit_bytes: Option<u64>, job: &mut Job<'_>) -> Outcome {
    let tokens = loaded.sequence.tokens().len();
    let written = if tokens == 0 { Ok(0) } else { write(loaded, path, limit_bytes.unwrap_or(u64::MAX), job.control) };
    match written {
        Ok(bytes) => Outcome::CacheSaved { tokens, bytes },
        Err(_) if job.control.is_cancelled() => Outcome::Cancelled,
        Err(error) => {
            let message = format!("The cache was not saved: {error}. The conversation will be read again on resuming.");
            job.report(Diagnostic::new(Code::CacheNotSaved, path.display().to_string(), message, ""));
            Outcome::CacheSaved { tokens: 0, bytes: 0 }
        }
    }
}

/// There is no sync before the rename: the checksum catches what a power cut tears, and nothing but time is lost.
fn write(loaded: &Loaded, path: &Path, limit: u64, control: &Control) -> io::Result<u64> {
    let folder = path.parent().filter(|folder| folder != &Path::new("")).unwrap_or(Path::new("."));
    let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
    let file = tempfile::Builder::new().prefix(&prefix).suffix(".partial").tempfile_in(folder)?;
    let header = serde_json::to_vec(&Header {
        identity: Identity::of_cache(loaded),
        contents: loaded.sequence.contents().clone(),
    })?;

    let mut out = Summed::new(BufWriter::with_capacity(BUFFER_BYTES, file.as_file()), limit, control);
    out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes(), &(header.len() as u32).to_le_bytes(), &header].concat())?;
    loaded.sequence.export_cache(&mut out)?;
    out.write_all(&out.sum())?;
    out.flush()?;
    let bytes = out.bytes;
    drop(out);
    file.persist(path)?;
    Ok(bytes)
}

pub fn restore(loaded: &mut Loaded, path: &Path, job: &mut Job<'_>) -> Result<Outcome, Abort> {
    let reason = match File::open(path).and_then(|file| read(loaded, file, job.control)) {
        Ok(()) => return Ok(Outcome::CacheRestored { tokens: loaded.sequence.tokens().len() }),
        Err(_) if job.control.is_cancelled() => return Err(Abort::Cancelled),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Outcome::CacheRestored { tokens: 0 }),
        Err(error) => error.to_string(),
    };
    let message = format!("The saved cache is not used: {reason}. The conversation is read again.");
    job.report(Diagnostic::new(Code::CacheStale, path.display().to_string(), message, ""));
    Ok(Outcome::CacheRestored { tokens: 0 })
}

fn read(loaded: &mut Loaded, file: File, control: &Control) -> io::Result<()> {
    let damaged = || io::Error::other("it is damaged");
    let mut input = Summed::new(BufReader::with_capacity(BUFFER_BYTES, file), u64::MAX, control);
    if input.array()? != *MAGIC {
        return Err(damaged());
    }
    let version = u32::from_le_bytes(input.array()?);
    if version != VERSION {
        return Err(io::Error::other(format!("it has format {version}, and this sconce reads format {VERSION}")));
    }
    let length = u32::from_le_bytes(input.array()?).min(MAX_HEADER_BYTES);
    let header: Header = serde_json::from_reader(input.by_ref().take(length.into())).map_err(|_| damaged())?;
    Identity::of_cache(loaded).require_same(&header.identity)?;

    let sequence = &mut loaded.sequence;
    let (tokens, context) = (header.contents.tokens().len(), sequence.network().context);
    if tokens > context {
        let reason = format!("it holds {tokens} tokens, and the context is now {context}");
        return Err(io::Error::other(reason));
    }
    let imported = sequence.import_cache(header.contents, &mut input).and_then(|()| {
        let sum = input.sum();
        if input.array()? == sum { Ok(()) } else { Err(damaged()) }
    });
    imported.inspect_err(|_| sequence.rewind(0))
}

/// A stream that checksums and counts what passes through it, and fails past a limit or on cancellation.
struct Summed<'a, T> {
    inner: T,
    hasher: Hasher,
    bytes: u64,
    limit: u64,
    control: &'a Control,
}

impl<'a, T> Summed<'a, T> {
    fn new(inner: T, limit: u64, control: &'a Control) -> Self {
        Self { inner, hasher: Hasher::new(), bytes: 0, limit, control }
    }

    fn sum(&self) -> [u8; 4] {
        self.hasher.clone().finalize().to_le_bytes()
    }

    fn pass(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
        if self.bytes > self.limit {
            return Err(io::Error::other(format!("it takes more than the limit of {} bytes", self.limit)));
        }
        if self.control.is_cancelled() { Err(io::Error::other("it was cancelled")) } else { Ok(bytes.len()) }
    }
}

impl<T: Read> Summed<'_, T> {
    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.read_exact(&mut array).map(|()| array)
    }
}

impl<T: Read> Read for Summed<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.inner.read(buffer)? {
            // Every read here is of bytes that the format promises.
            0 if !buffer.is_empty() => Err(io::Error::other("it is cut short")),
            count => self.pass(&buffer[..count]),
        }
    }
}

impl<T: Write> Write for Summed<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.pass(&bytes[..count])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use sconce_protocol::{Device, Division};

    use super::*;

    #[test]
    fn an_identity_tells_apart_the_layers_that_each_device_caches() {
        let settings = |report: &LoadReport| Identity::new(Path::new("absent"), report, false).settings;
        // This report has no `division`, as one for the CPU alone has none.
        let mut report: LoadReport = serde_json::from_str(r#"{"device": "cpu", "context": 64}"#).unwrap();
        report.instruction_set = "avx2".into();
        assert_eq!(settings(&report), "cpu (avx2), fast kernels");

        report.device = Device::Cuda;
        let [whole, experts, one, two] = [(0, 0), (3, 0), (3, 1), (3, 2)].map(|(expert_layers, layers)| {
            let division = report.division.insert(Division::default());
            (division.cpu_expert_layers, division.cpu_layers) = (expert_layers, layers);
            settings(&report)
        });
        assert!(whole == experts && experts != one && one != two);

        report.instruction_set += crate::backend::CACHED_KERNELS;
        assert_eq!(settings(&report), two);
    }
}
