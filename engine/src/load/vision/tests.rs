//! The towers of the reference cases, apart from their decoders. `tests/reference` holds them to other libraries' numbers.

use std::cell::Cell;
use std::fs;

use sconce_protocol::{Code, Device, Diagnostic, Kernels, LoadOptions};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::TowerPlan;
use crate::checkpoint::Checkpoint;
use crate::job::{Abort, Job};
use crate::model::vision::Tower;
use crate::testing::{self, TOWERS, config, load_with_options, tower_rows};
use crate::weights::formats::tests::assert_close;

fn copy_of(case: &str) -> TempDir {
    testing::copy_of(&format!("../vision/{case}"))
}

fn options(kernels: Kernels, threads: usize) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.device, options.kernels, options.threads, options.context) =
        (Device::Cpu, kernels, Some(threads), Some(8));
    options
}

fn set(folder: &TempDir, key: &str, value: Value) {
    let mut changed = config(folder);
    changed["vision_config"][key] = value;
    fs::write(folder.path().join("config.json"), changed.to_string()).unwrap();
}

/// The tower, with the warnings of its load. The decoder must load whatever is wrong with the tower.
fn load(folder: &TempDir, options: &LoadOptions) -> Result<(Tower, Vec<Diagnostic>), Vec<Diagnostic>> {
    let (sequence, diagnostics) = load_with_options(folder.path(), options);
    let network = sequence.unwrap_or_else(|| panic!("{diagnostics:?}")).network().clone();
    let plan = TowerPlan::find(&Checkpoint::open(folder.path()).unwrap(), &network.spec, options)?.unwrap();
    let mut warnings = Vec::new();
    let tower = testing::with_job(&mut warnings, |job| plan.load(&network.backend, &Default::default(), job));
    Ok((tower.unwrap(), warnings))
}

fn tower(case: &str, kernels: Kernels, threads: usize) -> Tower {
    let (tower, warnings) = load(&copy_of(case), &options(kernels, threads)).unwrap();
    assert_eq!(warnings, [], "{case}");
    tower
}

fn codes(diagnostics: &[Diagnostic]) -> Vec<Code> {
    diagnostics.iter().map(|it| it.code).collect()
}

#[test]
fn neither_chunks_nor_threads_change_a_bit() {
    for case in TOWERS {
        let expected = tower_rows(&tower(case, Kernels::Fast, 1));
        assert_close(&expected, &tower_rows(&tower(case, Kernels::Reference, 1)), 5e-3, case);
        for (chunk, threads) in [(1, 1), (70, 3)] {
            assert!(tower_rows(&Tower { chunk, ..tower(case, Kernels::Fast, threads) }) == expected, "{case}, {chunk}");
        }
    }
}

#[test]
fn progress_counts_blocks() {
    let (tower, pixels) = (tower("qwen3_vl", Kernels::Fast, 1), [0.5; 3 * 8 * 8]);
    let mut told = Vec::new();
    tower.encode(&pixels, (8, 8), &Default::default(), &mut |done, total| told.push((done, total)), &|| false).unwrap();
    assert_eq!(told, [0, 1, 2, 3, 5].map(|done| (done, 5)));
}

#[test]
fn a_cancelled_view_goes_on_from_its_last_whole_block() {
    for case in ["qwen3_vl", "minicpmv4_6", "youtu_vl"] {
        let tower = tower(case, Kernels::Fast, 1);
        let side = 2 * tower.spec.cell();
        let pixels: Vec<f32> = (0..3 * side * side).map(|index| (index as f32).sin()).collect();
        let whole = tower.encode(&pixels, (side, side), &Default::default(), &mut |_, _| {}, &|| false).unwrap();
        for block in 0..tower.weights.blocks.len() {
            let (reached, last, mut told) = (Default::default(), Cell::new(None), Vec::new());
            let cancelled = || last.get() == Some(block);
            let stopped =
                tower.encode(&pixels, (side, side), &reached, &mut |done, _| last.set(Some(done)), &cancelled);
            assert!(matches!(stopped, Err(Abort::Cancelled)) && last.get() == Some(block));
            let rest =
                tower.encode(&pixels, (side, side), &reached, &mut |done, _| told.push(done), &|| false).unwrap();
            assert!(told[0] == block && rest.rows == whole.rows && rest.deepstack == whole.deepstack, "{case}");
        }
    }
}

#[test]
fn a_view_that_the_tower_cannot_take_is_refused() {
    for (case, (width, height), value, code) in [
        ("qwen3_5", (12, 8), 0.0, Code::InputInvalid),
        ("qwen3_5", (0, 8), 0.0, Code::InputInvalid),
        ("idefics3", (64, 64), 0.0, Code::InputInvalid),
        ("gemma4-causal", (12, 264), 0.0, Code::InputInvalid),
        ("qwen3_5", (8, 8), f32::NAN, Code::NonFiniteLogits),
    ] {
        let pixels = vec![value; 3 * width * height];
        let refusal = tower(case, Kernels::Fast, 1).encode(
            &pixels,
            (width, height),
            &Default::default(),
            &mut |_, _| {},
            &|| false,
        );
        assert!(matches!(refusal, Err(Abort::Failed(errors)) if codes(&errors) == [code]), "{case}, {width}");
    }
}

#[test]
fn one_pass_finds_every_fault_of_a_tower() {
    let faults = |changes: Value| {
        let folder = copy_of("qwen3_vl");
        changes.as_object().unwrap().iter().for_each(|(key, value)| set(&folder, key, value.clone()));
        load(&folder, &options(Kernels::Fast, 1)).err().unwrap()
    };
    let found = faults(json!({
        "hidden_act": "relu", "in_channels": 4, "out_hidden_size": 7, "deepstack_visual_indexes": [9],
        "rope_parameters": { "rope_type": "yarn" },
    }));
    let mut subjects: Vec<_> = found.iter().map(|it| it.subject.as_str()).collect();
    subjects.sort_unstable();
    let keys = ["deepstack_visual_indexes", "in_channels", "out_hidden_size", "rope_type", "vision_config.hidden_act"];
    assert_eq!(subjects, keys);
    assert_eq!(
        codes(&faults(json!({ "depth": 5, "intermediate_size": 25 }))),
        [Code::TensorShape, Code::TensorMissing]
    );
}

#[test]
fn keys_that_change_the_arithmetic_are_applied() {
    let expected = tower_rows(&tower("youtu_vl", Kernels::Fast, 1));
    let changes = json!({ "hidden_act": "gelu", "layer_norm_eps": 0.1, "rope_theta": 10.0, "window_size": 16 });
    for (key, value) in changes.as_object().unwrap() {
        let folder = copy_of("youtu_vl");
        set(&folder, key, value.clone());
        assert!(tower_rows(&load(&folder, &options(Kernels::Fast, 1)).unwrap().0) != expected, "{key}");
    }
}

#[test]
fn blocks_that_the_config_leaves_out_give_a_warning() {
    let folder = copy_of("youtu_vl");
    set(&folder, "num_hidden_layers", json!(2));
    assert_eq!(codes(&load(&folder, &options(Kernels::Fast, 1)).unwrap().1), [Code::TensorUnused]);
}

#[test]
fn an_adapter_that_updates_the_tower_gives_a_warning() {
    let warnings = |modules: &[&str]| {
        let (folder, adapter) = (copy_of("qwen3_vl"), TempDir::new().unwrap());
        let settings = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 1, "layers_to_transform": [0] });
        fs::write(adapter.path().join("adapter_config.json"), settings.to_string()).unwrap();
        let text = &config(&folder)["text_config"];
        let (inputs, outputs) = (text["hidden_size"].as_u64().unwrap(), text["intermediate_size"].as_u64().unwrap());
        let (mut header, mut end) = (json!({}), 0);
        for (module, (factor, shape)) in
            modules.iter().flat_map(|it| [(it, ("A", [1, inputs])), (it, ("B", [outputs, 1]))])
        {
            let offsets = [end, end + 4 * shape[0] * shape[1]];
            header[format!("base_model.model.model.{module}.lora_{factor}.weight")] =
                json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
            end = offsets[1];
        }
        let header = header.to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; end as usize]].concat();
        fs::write(adapter.path().join("adapter_model.safetensors"), file).unwrap();
        let mut options = options(Kernels::Fast, 1);
        options.adapter = Some(adapter.path().into());
        codes(&load(&folder, &options).unwrap().1)
    };
    let of_decoder = "language_model.layers.0.mlp.up_proj";
    assert_eq!(warnings(&[of_decoder]), []);
    assert_eq!(warnings(&[of_decoder, "visual.blocks.0.mlp.linear_fc1"]), [Code::AdapterPartial]);
}

#[test]
fn no_value_of_any_key_causes_a_panic() {
    let odd = json!([null, 0, 1, 3, -1, 1e300, 1048576, "", [], [1, 1], {}]);
    for case in TOWERS {
        let (folder, options) = (copy_of(case), options(Kernels::Fast, 1));
        let network = load_with_options(folder.path(), &options).0.unwrap().network().clone();
        let healthy = config(&folder);
        let keys = |object: &Value, path: &str| -> Vec<String> {
            object.as_object().unwrap().keys().map(|key| format!("{path}/{key}")).collect()
        };
        for key in [keys(&healthy, ""), keys(&healthy["vision_config"], "/vision_config")].concat() {
            for value in odd.as_array().unwrap() {
                let mut changed = healthy.clone();
                *changed.pointer_mut(&key).unwrap() = value.clone();
                fs::write(folder.path().join("config.json"), changed.to_string()).unwrap();
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    let checkpoint = Checkpoint::open(folder.path()).ok()?;
                    let plan = TowerPlan::find(&checkpoint, &network.spec, &options).ok()??;
                    let load = |job: &mut Job<'_>| plan.load(&network.backend, &Default::default(), job);
                    let tower = testing::with_job(&mut Vec::new(), load).unwrap();
                    let side = tower.spec.side.unwrap_or(tower.spec.cell());
                    tower
                        .encode(&vec![0.3; 3 * side * side], (side, side), &Default::default(), &mut |_, _| {}, &|| {
                            false
                        })
                        .ok()
                }));
                assert!(outcome.is_ok(), "{case} with {key} = {value}");
            }
        }
    }
}

#[test]
fn a_missing_compiler_is_not_reported_as_a_bug() {
    let hint = super::hint_after(&crate::backend::Error::NoCompiler("it is gone".into()), Device::Cuda);
    assert!(hint.contains("NVRTC") && !hint.contains("report"), "{hint}");
}
