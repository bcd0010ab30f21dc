//! Damaged and odd checkpoints, made from the reference cases. Each is refused by name or runs; none may panic.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use sconce_protocol::{Code, Diagnostic, Severity};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::model::Sequence;
use crate::testing::{config, copy_of, load_with_context};

const WEIGHTS: &str = "model.safetensors";

fn file_ending_in(folder: &TempDir, extension: &str) -> PathBuf {
    let mut files = folder.path().read_dir().unwrap().map(|file| file.unwrap().path());
    files.find(|path| path.extension().is_some_and(|it| it == extension)).unwrap()
}

fn set(folder: &TempDir, key: &str, value: Value) {
    let mut changed = config(folder);
    changed[key] = value;
    fs::write(folder.path().join("config.json"), changed.to_string()).unwrap();
}

fn add_floats(folder: &TempDir, name: &str, values: &[f32]) {
    let file = fs::read(folder.path().join(WEIGHTS)).unwrap();
    let (header, data) = file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    header[name] =
        json!({ "dtype": "F32", "shape": [values.len()], "data_offsets": [data.len(), data.len() + 4 * values.len()] });
    let header = header.to_string();
    let parts = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data, bytemuck::cast_slice(values)];
    fs::write(folder.path().join(WEIGHTS), parts.concat()).unwrap();
}

fn load(path: &Path) -> (Option<Sequence>, Vec<Diagnostic>) {
    load_with_context(path, 2)
}

fn logits(mut model: Sequence) -> Vec<f32> {
    model.feed(&[0, 0], &|| false).unwrap();
    model.logits(1..2).unwrap()
}

fn codes(diagnostics: &[Diagnostic]) -> Vec<Code> {
    diagnostics.iter().map(|it| it.code).collect()
}

#[track_caller]
fn assert_runs_or_is_refused(path: &Path, what: &str) {
    let outcome = std::panic::catch_unwind(|| {
        let (model, diagnostics) = load(path);
        (model.map(logits).is_some(), diagnostics)
    });
    let (ran, diagnostics) = outcome.unwrap_or_else(|_| panic!("{what} caused a panic"));
    assert_eq!(ran, !diagnostics.iter().any(Diagnostic::is_error), "{what}: {diagnostics:?}");
    assert!(diagnostics.iter().all(|it| it.severity == Severity::Note || !it.hint.is_empty()), "{what}");
}

#[test]
fn no_value_of_any_config_key_causes_a_panic() {
    let odd = json!([null, 0, 1, 3, -1, 0.5, 1e300, 4096, 1048576, u64::MAX, "", true, [], [1], {}]);
    for case in [
        "qwen3",
        "smollm3",
        "gpt_oss",
        "exaone_moe",
        "bailing_moe",
        "glm_moe_dsa",
        "mlx-deepseek_v3",
        "gptq-v2",
        "phi3-longrope",
        "gemma4-shared-kv",
        "qwen3_5_moe",
        "lfm2",
        "granitemoehybrid",
        "nemotron_h-latent",
    ] {
        let folder = copy_of(case);
        for (key, healthy) in config(&folder).as_object().unwrap() {
            for value in odd.as_array().unwrap() {
                set(&folder, key, value.clone());
                assert_runs_or_is_refused(folder.path(), &format!("{case} with {key} = {value}"));
                for inner in healthy.as_object().into_iter().flat_map(|it| it.keys()) {
                    let mut changed = healthy.clone();
                    changed[inner] = value.clone();
                    set(&folder, key, changed);
                    assert_runs_or_is_refused(folder.path(), &format!("{case} with {key}.{inner} = {value}"));
                }
            }
            set(&folder, key, healthy.clone());
        }
    }
}

#[test]
fn no_damage_to_a_header_causes_a_panic() {
    let mut rng = Rng::with_seed(1);
    for (case, extension) in [("gguf-llama", "gguf"), ("gguf-gpt-oss", "gguf"), ("mlx-gpt_oss", "safetensors")] {
        let folder = copy_of(case);
        let file = file_ending_in(&folder, extension);
        let (healthy, model) = (fs::read(&file).unwrap(), if extension == "gguf" { &file } else { folder.path() });
        for _ in 0..600 {
            let (mut damaged, place) = (healthy.clone(), rng.usize(..8000));
            damaged[place] = [0, 1, 0x7F, 0xFF, b'9', damaged[place].wrapping_add(1)][rng.usize(..6)];
            fs::write(&file, &damaged).unwrap();
            assert_runs_or_is_refused(model, &format!("{case} with {} at byte {place}", damaged[place]));
        }
        for length in (0..40).chain((0..60).map(|_| rng.usize(..healthy.len() - 32))) {
            fs::write(&file, &healthy[..length]).unwrap();
            assert_eq!(codes(&load(model).1), [Code::FileCorrupt], "{case} cut to {length} bytes");
        }
    }
}

#[test]
fn an_index_never_leads_outside_the_folder() {
    let (folder, outside) = (copy_of("llama-sharded"), copy_of("llama"));
    let absolute = outside.path().join(WEIGHTS);
    for name in [absolute.clone(), Path::new("..").join(outside.path().file_name().unwrap()).join(WEIGHTS)] {
        fs::write(
            folder.path().join("model.safetensors.index.json"),
            json!({ "weight_map": { "x": name } }).to_string(),
        )
        .unwrap();
        let (_, diagnostics) = load(folder.path());
        assert_eq!(codes(&diagnostics), [Code::FileCorrupt]);
        assert!(diagnostics[0].message.contains("not a file in the folder"), "{diagnostics:?}");
    }
}

#[test]
fn a_missing_shard_is_named_even_without_an_index() {
    let folder = copy_of("llama-sharded");
    fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    assert!(load(folder.path()).0.is_some());
    fs::remove_file(folder.path().join("model-00003-of-00003.safetensors")).unwrap();
    assert_eq!(load(folder.path()).1[0].message, "model-00003-of-00003.safetensors is missing.");
}

#[test]
fn a_folder_of_gguf_files_points_to_one() {
    let folder = copy_of("gguf-llama");
    let (file, (_, diagnostics)) = (file_ending_in(&folder, "gguf"), load(folder.path()));
    assert_eq!(codes(&diagnostics), [Code::ModelNotFound]);
    assert!(diagnostics[0].message.contains(file.to_str().unwrap()), "{diagnostics:?}");
}

#[test]
fn a_config_saved_on_windows_reads_the_same() {
    let folder = copy_of("llama");
    let (expected, path) = (logits(load(folder.path()).0.unwrap()), folder.path().join("config.json"));
    fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"))).unwrap();
    assert_eq!(logits(load(folder.path()).0.unwrap()), expected);
}

#[test]
fn a_setting_that_cannot_be_applied_is_refused_by_its_key() {
    let settings = [
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("rope_scaling", json!({ "rope_type": "spiral" }), "rope_type"),
        ("rope_scaling", json!({ "type": "linear" }), "factor"),
        ("num_key_value_heads", json!(3), "num_key_value_heads"),
        ("partial_rotary_factor", json!(1.5), "partial_rotary_factor"),
    ];
    for (key, value, blamed) in settings {
        let folder = copy_of("llama");
        set(&folder, key, value);
        let (_, diagnostics) = load(folder.path());
        assert_eq!((codes(&diagnostics), &*diagnostics[0].subject), (vec![Code::ConfigInvalid], blamed));
    }
}

#[test]
fn an_override_is_checked_though_no_tensor_uses_it() {
    let folder = copy_of("mlx-mxfp4");
    let mut declared = config(&folder)["quantization"].clone();
    declared["model.layers.99.mlp"] = json!({ "mode": null });
    declared["vision_tower.proj"] = json!({ "bits": 1 });
    set(&folder, "quantization_config", declared);
    let found: Vec<_> = load(folder.path()).1.into_iter().map(|it| (it.code, it.subject)).collect();
    let expected = [(Code::QuantModeRejected, "model.layers.99.mlp"), (Code::QuantParamsRejected, "vision_tower.proj")];
    assert_eq!(found, expected.map(|(code, subject)| (code, subject.into())));
}

#[test]
fn other_methods_are_refused_by_name() {
    let methods = [
        (json!({ "quant_method": "bitsandbytes", "load_in_4bit": true }), "bitsandbytes"),
        (json!({ "quant_method": "modelopt", "quant_algo": "W4A8_AWQ" }), "W4A8_AWQ"),
        (json!({ "quant_method": "fp8", "weight_block_size": [64, 64] }), "[64,64]"),
    ];
    for (declared, name) in methods {
        let folder = copy_of("llama");
        set(&folder, "quantization_config", declared);
        let (_, diagnostics) = load(folder.path());
        assert_eq!(codes(&diagnostics), [Code::QuantMethodUnsupported]);
        assert!(diagnostics[0].message.contains(name), "{diagnostics:?}");
    }
}

#[test]
fn an_mlx_global_scale_counts_in_units_of_2688() {
    // An MLP is linear in `up` and in `down`, so factors that cancel change nothing.
    let scaled = |factors: [f32; 2]| {
        let folder = copy_of("mlx-nvfp4");
        for (module, factor) in ["up_proj", "down_proj"].into_iter().zip(factors) {
            add_floats(&folder, &format!("model.layers.0.mlp.{module}.global_scale"), &[2688.0 * factor]);
        }
        logits(load(folder.path()).0.unwrap())
    };
    let plain = logits(load(copy_of("mlx-nvfp4").path()).0.unwrap());
    assert_eq!(scaled([4.0, 0.25]), plain);
    assert_ne!(scaled([4.0, 1.0]), plain);
}

#[test]
fn what_is_left_out_gives_a_note() {
    assert_eq!(codes(&load(copy_of("colibri-g64").path()).1), [Code::IndexerAbsent]);
    assert_eq!(codes(&load(copy_of("colibri-g32-indexer").path()).1), []);

    let (folder, expected) = (copy_of("youtu"), logits(load(copy_of("youtu").path()).0.unwrap()));
    set(&folder, "model_type", json!("youtu_vl"));
    add_floats(&folder, "siglip2.vision_model.post_layernorm.weight", &[1.0]);
    add_floats(&folder, "merger.ln_q.weight", &[1.0]);
    // A tower's tensors are not the decoder's to report. The request that loads a model says if the tower cannot run.
    assert_eq!(codes(&load(folder.path()).1), []);
    add_floats(&folder, "audio_tower.norm.weight", &[1.0]);
    let (model, diagnostics) = load(folder.path());
    assert_eq!((codes(&diagnostics), logits(model.unwrap())), (vec![Code::VisionIgnored], expected));
}

#[test]
fn flat_rope_parameters_leave_the_sliding_layers_their_own_rope() {
    for case in ["gemma3_text", "olmo3"] {
        let (usual, flat) = (copy_of(case), copy_of(case));
        let mut parameters = config(&flat)["rope_scaling"].clone();
        parameters["rope_theta"] = config(&flat)["rope_theta"].clone();
        set(&flat, "rope_parameters", parameters);
        set(&flat, "rope_scaling", Value::Null);
        let [usual, flat] = [usual, flat].map(|folder| {
            let mut model = load(folder.path()).0.unwrap();
            model.feed(&[5, 9], &|| false).unwrap();
            model.logits(1..2).unwrap()
        });
        assert_eq!(usual, flat, "{case}");
    }
}

#[test]
fn a_pattern_of_layers_must_agree_with_their_count() {
    let folder = copy_of("nemotron_h");
    set(&folder, "hybrid_override_pattern", "M-M".into());
    let (model, diagnostics) = load(folder.path());
    assert!(model.is_none());
    assert_eq!(
        (codes(&diagnostics), diagnostics[0].subject.as_str()),
        (vec![Code::ConfigInvalid], "num_hidden_layers")
    );
}

#[test]
fn a_chat_model_for_embedded_devices_is_not_called_an_embedding_model() {
    for (kind, is_embedding) in [("pangu-embedded", false), ("gemma-embedding", true)] {
        let folder = copy_of("llama");
        set(&folder, "model_type", kind.into());
        assert_eq!(load(folder.path()).1[0].message.contains("an embedding model"), is_embedding, "{kind}");
    }
}
