//! Every model of the catalogue at its real dimensions, on a back end that plans each launch and runs none.
//!
//! The tiny cases cannot show whether a fast kernel takes a real model's shapes, or whether the check at load reaches
//! each variant that a request then asks for.

use std::collections::BTreeMap;
use std::path::Path;

use sconce_protocol::Sampling;
use serde::Deserialize;
use serde_json::Map;

use super::*;
use crate::backend::check::PLANS_ONLY;
use crate::backend::sampling::{SampleRequest, SamplingParams};
use crate::checkpoint::Kind;
use crate::load::{Blind, names};
use crate::model::Embeddings;
use crate::weights::{BlockType, FloatType};

/// Each size of step that some kernel takes differently from the last, up to the one for cuBLAS.
const STEPS: [usize; 12] = [1, 2, 4, 5, 8, 9, 17, 33, 65, 130, 300, 1024];
const LONG_CONTEXT: usize = 8192;

#[derive(Deserialize)]
struct Entry {
    source: String,
    format: Option<String>,
    size_gb: f64,
    #[serde(default)]
    sees: bool,
}

impl Entry {
    fn format(&self) -> &str {
        self.format.as_deref().or(self.source.rsplit(':').next()).unwrap()
    }
}

/// How a publisher spreads the types over a GGUF, which the name of its format does not tell.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Recipe {
    /// That of llama.cpp's quantizer, with the tower in f16.
    Usual,
    /// Only the routed experts and the MLPs have the named type. All else is in Q8_0, or in bf16 where that cannot be.
    Wide,
}

/// The type of a matrix in a file of this `format`.
fn kind_of(format: &str, recipe: Recipe, name: &str, columns: usize) -> Kind {
    use BlockType::*;
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    if format == "bf16" {
        return Kind::Float(FloatType::Bf16);
    }
    if has(&["mlp.gate.", "shared_expert_gate", "pos_embed", "position_embedding"]) {
        return Kind::Float(FloatType::F32);
    }
    if names::is_vision(name) && recipe == Recipe::Usual {
        return Kind::Float(FloatType::F16);
    }
    if names::is_vision(name) && !columns.is_multiple_of(32) {
        return Kind::Float(FloatType::Bf16);
    }
    // Q4_K_M gives more bits to some matrices of about every second layer.
    let layer = name.split('.').find_map(|part| part.parse::<usize>().ok());
    let has_more_bits = has(&["v_proj", "down_proj", "in_proj_qkv"]) && layer.is_some_and(|it| it / 4 % 2 == 0);
    let is_mlp = has(&[".mlp."]) && !has(&["shared_expert"]) && !names::is_vision(name);
    let wanted = match format {
        _ if recipe == Recipe::Wide && !is_mlp => Q8_0,
        "Q8_0" => Q8_0,
        "MXFP4" if is_mlp => Mxfp4,
        "MXFP4" => Q8_0,
        "Q4_0" | "Q4_K_M" if has(&["lm_head", "embed_tokens.weight"]) => Q6K,
        "Q4_0" => Q4_0,
        "Q4_K_M" if has_more_bits && recipe == Recipe::Wide => Q5K,
        "Q4_K_M" if has_more_bits => Q6K,
        "Q4_K_M" => Q4K,
        _ => panic!("this test has no recipe for {format}"),
    };
    // A row that is no whole number of large blocks takes a type with small ones.
    Kind::Blocks(match wanted {
        _ if columns.is_multiple_of(wanted.weights()) => wanted,
        Q4K => Q5_0,
        Q5K => Q5_1,
        _ => Q8_0,
    })
}

fn blank(config: &Map<String, Value>, entry: &Entry, recipe: Recipe) -> Checkpoint {
    let stacked_experts = |layer: String| format!("{layer}.{}.weight", names::STACKED[2].safetensors[0]);
    let layers = (0..100).map(|layer| format!("model.layers.{layer}")).chain(["mtp.layers.0".into()]);
    let markers: Vec<_> = layers.map(stacked_experts).chain(entry.sees.then(|| "v.tower".into())).collect();
    let load = |checkpoint: &Checkpoint| {
        Plan::with_gpu(checkpoint, &options(Device::Cpu), |_| None, &mut Vec::new());
    };
    Checkpoint::blank(config, &markers, |name, columns| kind_of(entry.format(), recipe, name, columns), load)
}

fn read<T: serde::de::DeserializeOwned>(path: &str) -> T {
    toml::from_str(&fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()).unwrap()
}

/// Each entry of the catalogue with its name and its config. It fails if an entry has none.
fn catalogue() -> Vec<(String, Entry, Map<String, Value>)> {
    let mut entries: BTreeMap<String, BTreeMap<String, Entry>> = read("../models.toml");
    let mut configs: BTreeMap<String, Map<String, Value>> = read("../tests/reference/dimensions.toml");
    let with_config = |(name, entry): (String, Entry)| {
        let config = configs.remove(&name).unwrap_or_else(|| panic!("dimensions.toml lacks {name}"));
        (name, entry, config)
    };
    entries.remove("models").unwrap().into_iter().map(with_config).collect()
}

#[test]
fn each_entry_has_dimensions_that_give_its_size() {
    for (name, entry, config) in catalogue() {
        let is_counted = |name: &str| !name.starts_with("mtp.") && (entry.format.is_some() || !names::is_vision(name));
        let [usual, wide] = [Recipe::Usual, Recipe::Wide].map(|it| blank(&config, &entry, it).bytes_of(is_counted));
        let sizes = 0.9 * usual as f64..1.05 * wide as f64;
        assert!(sizes.contains(&(1e9 * entry.size_gb)), "{name} takes from {usual} to {wide} bytes");
    }
}

/// Makes each kind of step that a request can: prompts, tokens, drafts and their checks, and samples.
fn take_every_step(model: &mut Sequence) {
    let base = SamplingParams { temperature: 0.8, xtc_probability: 0.5, ..SamplingParams::new(&Sampling::default()) };
    let request = |top_k, top_p| SampleRequest {
        rules: SamplingParams { top_k, top_p, ..base },
        exclude_top: false,
        point: 0.5,
        seen: &[],
        allowed: None,
        forced: None,
        wants_logprobs: false,
    };
    let step = |model: &mut Sequence, tokens: usize, outputs: usize| {
        model.step(Segment::Tokens(&vec![1; tokens]), outputs, &|| false).unwrap();
    };
    // Attention is split into more parts as the cache fills, so the short steps come again after the long ones.
    for tokens in STEPS.into_iter().chain(STEPS.into_iter().take(7)) {
        let outputs = if tokens <= 17 { tokens } else { tokens % 2 };
        step(model, tokens, outputs);
        if outputs > 0 {
            model.logits(0..outputs).unwrap();
        }
    }
    for (top_k, top_p) in [(20, 0.95), (0, 0.95), (0, 1.0)] {
        step(model, 1, 1);
        // Without a sampler of its own, a back end would only make the host sort zeros.
        if model.network().backend.device == Device::Cuda {
            model.sample(0, &request(top_k, top_p)).unwrap();
        }
    }
    for depth in 0..2 {
        assert_eq!(model.draft(1, depth).unwrap(), model.network().weights.draft_head.is_some());
    }
}

/// Loads the model with its head and its tower, uses them all, and returns what was said about the device.
fn warnings(checkpoint: &Checkpoint, entry: &Entry, device: Device, open: Opener) -> Vec<String> {
    let (mut options, mut diagnostics) = (options(device), Vec::new());
    options.context = Some(LONG_CONTEXT);
    let roomy = |gpu| OpenGpu { working_set: u64::MAX, ..gpu };
    let open_gpu = |findings: &Findings| OpenGpu::open(device, open, &options, findings).map(roomy);
    let plan = Plan::with_gpu(checkpoint, &options, open_gpu, &mut diagnostics);
    let mut plan = plan.unwrap_or_else(|| panic!("{diagnostics:?}"));
    // With no memory free, the weights are not read ahead of their upload.
    plan.memory_free = Some(0);
    let sight = std::mem::replace(&mut plan.sight, Err(Blind::NoTower));
    assert_eq!(sight.is_ok(), entry.sees, "{:?}", sight.err().map(|it| it.vision()));
    let has_head = plan.spec.mtp_layer.is_some();
    let (mut model, report) = testing::start(plan, &mut diagnostics).unwrap_or_else(|| panic!("{diagnostics:?}"));
    assert_eq!((report.device, report.drafter.is_some()), (device, has_head), "{diagnostics:?}");
    take_every_step(&mut model);

    let mut backend = model.network().backend.clone();
    backend.gpu_bytes = u64::MAX;
    if let Ok(sight) = sight {
        let tower = testing::with_job(&mut diagnostics, |job| sight.tower.load(&backend, &report, job)).unwrap();
        assert_eq!(tower.backend.device, device, "{diagnostics:?}");
        let mut sides = [2, 12].map(|cells| tower.spec.side.unwrap_or(cells * tower.spec.cell())).to_vec();
        sides.dedup();
        for side in sides {
            let pixels = vec![0.0; 3 * side * side];
            let encoded = tower.encode(&pixels, (side, side), &Default::default(), &mut |_, _| {}, &|| false).unwrap();
            diagnostics.extend(encoded.warnings);
            let tokens = vec![1; encoded.rows.len() / model.network().spec.hidden];
            let picture = Embeddings { rows: encoded.rows, deepstack: Vec::new(), tokens, grid: None, source: [0; 32] };
            model.step(Segment::Embeddings(&picture), 1, &|| false).unwrap();
        }
    }
    diagnostics.extend(backend.new_fallbacks());
    diagnostics.into_iter().filter(|it| it.subject == device.to_string()).map(|it| it.message).collect()
}

fn assert_no_fallbacks(device: Device, gpus: &[(&str, Opener)]) {
    PLANS_ONLY.set(true);
    let mut found = Vec::new();
    for (name, entry, config) in catalogue() {
        for recipe in [Recipe::Usual, Recipe::Wide].into_iter().take(if entry.format() == "bf16" { 1 } else { 2 }) {
            let checkpoint = blank(&config, &entry, recipe);
            for (gpu, open) in gpus {
                let warnings = warnings(&checkpoint, &entry, device, open);
                found.extend(warnings.iter().map(|message| format!("{name} ({recipe:?}) on {gpu}: {message}")));
            }
        }
    }
    PLANS_ONLY.set(false);
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn no_model_gets_a_kernel_fallback_on_cuda() {
    let like = |capability, multiprocessors, shared_kib: usize| {
        move || -> Result<Box<dyn AnyGpu>> {
            Ok(Box::new(crate::backend::cuda::tests::open_like(capability, multiprocessors, shared_kib << 10)?))
        }
    };
    let (turing, ada, hopper) = (like(75, 40, 64), like(89, 128, 99), like(90, 132, 227));
    assert_no_fallbacks(Device::Cuda, &[("a T4", &turing), ("an RTX 4090", &ada), ("an H100", &hopper)]);
}

#[cfg(any(target_os = "macos", all(target_os = "linux", target_arch = "x86_64")))]
mod on_shaders {
    use super::*;
    use crate::backend::DeviceInfo;
    use crate::backend::shaders::tests::{Watch, Watched};
    use crate::backend::shaders::{Driver, Gpu, Launch};
    use crate::weights::Bytes;

    /// A driver that chooses its kernels as Metal's does, and has no memory and runs nothing.
    struct Idle(DeviceInfo);

    impl Driver for Idle {
        type Buffer = ();
        type Library = <Watched as Driver>::Library;

        const HAS_FAST_SHADERS: bool = Watched::HAS_FAST_SHADERS;

        fn info(&self) -> &DeviceInfo {
            &self.0
        }

        fn allocate(&self, _: usize) -> Result<()> {
            Ok(())
        }

        fn wrap(&self, _: &Bytes) -> Result<()> {
            Ok(())
        }

        fn write(&self, (): &(), _: usize, _: &[u8]) -> Result<()> {
            Ok(())
        }

        fn read(&self, (): &(), _: usize, _: &mut [u8]) -> Result<()> {
            Ok(())
        }

        fn launch(&self, _: &Launch<(), Self::Library>) -> Result<()> {
            Ok(())
        }

        fn commit(&self) {}

        fn catch_up(&self, _: usize) {}

        fn wait(&self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn a_long_default_context_leaves_room_for_the_tower() {
        let (_, entry, config) = catalogue().into_iter().find(|(name, ..)| name == "qwen3.5-9b").unwrap();
        let seeing = blank(&config, &entry, Recipe::Usual);
        let blind = blank(&config, &Entry { sees: false, ..entry }, Recipe::Usual);
        let (mut options, mut shortened) = (options(Device::Cuda), 0);
        options.context = None;
        for free in (9_000_000_000..16_000_000_000).step_by(200_000_000) {
            let [seeing, blind] = [&seeing, &blind].map(|checkpoint| {
                let open_gpu = |findings: &Findings| open_within(&options, free, &split::open, findings);
                Plan::with_gpu(checkpoint, &options, open_gpu, &mut Vec::new()).unwrap().report()
            });
            let sconce_protocol::Vision::Ready { bytes } = seeing.vision else { panic!("{:?}", seeing.vision) };
            assert!(seeing.context <= crate::USUAL_CONTEXT || need(&seeing) + bytes <= free, "{seeing:?}");
            shortened += usize::from(seeing.context < blind.context);
        }
        assert!(shortened > 0);
    }

    #[test]
    #[cfg_attr(target_os = "macos", ignore = "needs a GPU that runs Metal")]
    fn no_model_gets_a_kernel_fallback() {
        let idle = || Idle(DeviceInfo { largest_buffer: 8 << 30, ..Watch::default().driver().info });
        assert_no_fallbacks(Device::Metal, &[("a Mac", &|| Ok(Box::new(Gpu::new(idle())?)))]);
    }
}
