//! Which `mmproj` file a GGUF gets, and the towers that older converters, mlx-vlm and Ollama write.

use std::fs;
use std::path::PathBuf;

use sconce_engine::Control;
use sconce_engine::protocol::{Code, Event, LoadOptions, Outcome, Request, Sampling, ScoreInput, Vision};
use sconce_engine::quantize::{Conversion, Mix};

use crate::assemble::Shard;
use crate::gguf::{Gguf, float, list, text, whole};
use crate::picture_files::patterned;
use crate::pictures::{seeing, showing};
use crate::support::{Files, Session, with};

const PROJECTOR: &str = "mmproj-model.gguf";

fn projector(files: &Files) -> PathBuf {
    files.path.with_file_name(PROJECTOR)
}

fn scores(files: &Files) -> Vec<f64> {
    let messages = vec![showing(&[&patterned(60, 30, 0)], "What is it?")];
    let input = ScoreInput::Messages { messages, options: Box::default() };
    let run = files.load().run(Request::Score { input, chunk: None });
    let is_unused = |event: &Event| matches!(event, Event::Diagnostic(it) if it.code == Code::TensorUnused);
    match &run.outcome {
        Outcome::Scored { logprobs, .. } if !run.events.iter().any(is_unused) => logprobs.clone(),
        _ => panic!("{run:?}"),
    }
}

fn largest_difference(one: &Files, other: &Files) -> f64 {
    let (one, other) = (scores(one), scores(other));
    assert_eq!(one.len(), other.len());
    one.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

fn vision(files: &Files) -> Vision {
    files.check().report().vision.clone()
}

/// The GGUF of `case`, after `edit` has changed its projector.
fn with_projector(case: &str, edit: impl FnOnce(Gguf) -> Gguf) -> Files {
    let files = seeing(case);
    let model = files.path.clone();
    let edited = edit(Gguf::of(Files { path: projector(&files), ..files })).saved();
    Files { path: model, ..edited }
}

/// Qwen3.5's case under the name `model`, beside its projector under the name `projector` and with no `general.name`.
fn named(model: &str, name: &str) -> Files {
    let files = with_projector("gguf-qwen3_5", |file| file.without("general.name"));
    let path = files.path.with_file_name(model);
    fs::rename(projector(&files), path.with_file_name(name)).unwrap();
    fs::rename(&files.path, &path).unwrap();
    Files { path, ..files }
}

#[test]
fn a_projector_is_found_under_the_names_that_publishers_give_it() {
    for (model, name) in [
        ("Qwen3.5-4B-Q4_K_M.gguf", "mmproj-Qwen3.5-4B-Q8_0.gguf"),
        ("Qwen3.5-4B-UD-Q4_K_XL.gguf", "mmproj-F16.gguf"),
        ("Qwen3.5-4B-Q4_K_M.gguf", "mmproj-model-f16.gguf"),
        ("Qwen_Qwen3.5-4B-IQ4_XS.gguf", "mmproj-Qwen_Qwen3.5-4B-bf16.gguf"),
        ("Qwen3.5-4B.i1-Q4_K_M.gguf", "Qwen3.5-4B.mmproj-f16.gguf"),
        ("qwen3.5-4b-q4_0.gguf", "Qwen3.5-4B-MMPROJ.gguf"),
        ("gemma-4-E2B_q4_0-it.gguf", "gemma-4-E2B-it-mmproj.gguf"),
        ("gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-4B.gguf"),
    ] {
        assert!(matches!(vision(&named(model, name)), Vision::Ready { .. }), "{model} {name}");
    }
}

#[test]
fn a_projector_that_is_named_for_another_model_is_taken_only_if_both_declare_one_name() {
    for name in ["mmproj-Other-4B-f16.gguf", "mmproj-Qwen3.5-4B-Base-f16.gguf", "._mmproj-F16.gguf"] {
        assert_eq!(vision(&named("Qwen3.5-4B-Q4_K_M.gguf", name)), Vision::NeedsProjector, "{name}");
    }
    let files = seeing("gguf-qwen3_5");
    fs::rename(projector(&files), files.path.with_file_name("mmproj-Other-4B-f16.gguf")).unwrap();
    assert!(matches!(vision(&files), Vision::Ready { .. }));
}

#[test]
fn a_projector_that_is_named_for_no_model_is_not_taken_in_a_folder_of_several() {
    let files = named("Tiny-2B-Q4_K_M.gguf", "mmproj-F16.gguf");
    for same_model in ["Tiny-2B-UD-Q4_K_XL.gguf", "Tiny-2B.i1-IQ4_XS.gguf", "Tiny-2B-BF16-00001-of-00002.gguf"] {
        fs::write(files.path.with_file_name(same_model), "").unwrap();
    }
    assert!(matches!(vision(&files), Vision::Ready { .. }));
    fs::write(files.path.with_file_name("Tiny-30B-A3B-Q4_K_M.gguf"), "").unwrap();
    let Vision::Unusable { reason } = vision(&files) else { panic!() };
    let advised = "mmproj-Tiny-2B-Q4_K_M.gguf";
    assert!(reason.contains("Tiny-30B-A3B") && reason.contains(advised), "{reason}");
    fs::rename(files.path.with_file_name("mmproj-F16.gguf"), files.path.with_file_name(advised)).unwrap();
    assert!(matches!(vision(&files), Vision::Ready { .. }));
}

#[test]
fn minicpms_tower_is_refused_for_a_qwen_of_its_width() {
    let (files, other) = (seeing("gguf-qwen3_5"), seeing("gguf-minicpmv4_6"));
    fs::copy(projector(&other), projector(&files)).unwrap();
    assert!(matches!(vision(&files), Vision::Unusable { reason } if reason.contains("<slice>")));
}

#[test]
fn of_several_projectors_the_one_with_the_models_name_and_type_is_taken() {
    let files = named("Tiny-Q8_0.gguf", "mmproj-Tiny-Q8_0.gguf");
    let other = with_projector("gguf-qwen3_5", |file| file.with("clip.vision.image_mean", list([0.0; 3].map(float))));
    for name in ["mmproj-F16.gguf", "mmproj-Q8_0.gguf", "mmproj-Tiny-F16.gguf"] {
        fs::copy(projector(&other), files.path.with_file_name(name)).unwrap();
    }
    assert_eq!(scores(&files), scores(&seeing("gguf-qwen3_5")));
    fs::remove_file(files.path.with_file_name("mmproj-Tiny-Q8_0.gguf")).unwrap();
    assert_eq!(scores(&files), scores(&other));
    assert_ne!(scores(&files), scores(&seeing("gguf-qwen3_5")));
}

#[test]
fn a_projector_that_does_not_fit_is_refused_with_the_difference() {
    let (files, deepstack) = (seeing("gguf-qwen3_5"), seeing("gguf-qwen3_vl"));
    let wider = with_projector("gguf-qwen3_5", |file| file.with("clip.vision.projection_dim", whole(64)));
    for (path, difference) in [
        (projector(&deepstack), "Qwen3-VL"),
        (projector(&wider), "64 values, and the model takes 32"),
        (wider.path.clone(), "no vision tower"),
    ] {
        let options = with(|options: &mut LoadOptions| options.projector = Some(path));
        let run = Session::default().run(Request::Check { path: files.path.clone(), options });
        assert!(run.refused(Code::ProjectorMismatch).message.contains(difference), "{run:?}");
    }
    let text_only = Files::case("gguf-llama");
    fs::copy(projector(&files), projector(&text_only)).unwrap();
    assert_eq!(vision(&text_only), Vision::None);
}

#[test]
fn a_damaged_or_unknown_projector_leaves_a_model_that_chats_and_says_why_it_cannot_see() {
    let edited = |key: &str, value| with_projector("gguf-gemma3", |file| file.with(key, value));
    let cut_short = seeing("gguf-gemma3");
    fs::File::options().write(true).open(projector(&cut_short)).unwrap().set_len(5000).unwrap();
    for (files, cause) in [
        (cut_short, "cut short"),
        (edited("clip.projector_type", text("pixtral")), "pixtral"),
        (edited("clip.vision.patch_size", whole(0)), "clip.vision.patch_size is 0"),
        (edited("clip.vision.projector.scale_factor", text("two")), "scale_factor"),
        (edited("clip.vision.block_count", whole(2)), "layers.1."),
        (edited("clip.vision.image_size", whole(u32::MAX)), "image_size"),
    ] {
        let found = vision(&files);
        assert!(matches!(&found, Vision::Unusable { reason } if reason.contains(cause)), "{cause}: {found:?}");
    }
}

#[test]
fn early_projectors_with_swapped_mlp_names_change_no_score() {
    for case in ["gguf-gemma3", "gguf-idefics3"] {
        let early = with_projector(case, |file| {
            let file = file.renaming("ffn_up", "first").renaming("ffn_down", "ffn_up").renaming("first", "ffn_down");
            file.with("clip.vision.feed_forward_length", whole(0))
        });
        assert_eq!(scores(&early), scores(&seeing(case)), "{case}");
    }
}

#[test]
fn kimi_vls_tower_in_mlx_vlms_layout_changes_no_score() {
    let files = seeing("kimi_vl");
    let mut shard = Shard::read(files.path.join("model.safetensors"));
    let renamed = |name: String| {
        name.replace("tower.encoder.", "tower.").replace(".wqkv", ".attn.wqkv").replace(".wo.", ".attn.wo.")
    };
    shard.tensors = shard.tensors.into_iter().map(|(name, tensor)| (renamed(name), tensor)).collect();
    let patches = shard.tensors.get_mut("vision_tower.patch_embed.proj.weight").unwrap();
    let values = patches.data.as_chunks::<2>().0;
    patches.data = (0..values.len()).flat_map(|at| values[at / 48 * 48 + at % 3 * 16 + at % 48 / 3]).collect();
    patches.shape = [16, 4, 4, 3].into();
    shard.write();
    assert_eq!(scores(&files), scores(&seeing("kimi_vl")));
}

/// A tensor's name, shape and values.
type Tensor = (String, Vec<usize>, Vec<f32>);

/// A case's GGUF with the tower of its folder inside, as Ollama's converter puts it there: each name goes through the
/// `replacements`, and each tensor through `convert`. `keys` are those of the tower.
fn as_ollama(
    case: &str,
    keys: (&str, &[(&str, u32)]),
    replacements: &[(&str, &str)],
    convert: fn(Tensor) -> Vec<Tensor>,
) -> Gguf {
    let (folder, files) = (seeing(case), seeing(&format!("gguf-{case}")));
    fs::remove_file(projector(&files)).unwrap();
    let mut file = Gguf::of(files);
    for (key, value) in keys.1 {
        file = file.with(&format!("{}.{key}", keys.0), whole(*value));
    }
    for (name, tensor) in Shard::read(folder.path.join("model.safetensors")).tensors {
        let name = replacements.iter().fold(name, |name, (from, to)| name.replace(from, to));
        if name.starts_with("v.") || name.starts_with("mm.") {
            let values = tensor.data.chunks(2).map(|bf16| f32::from_le_bytes([0, 0, bf16[0], bf16[1]])).collect();
            for (name, shape, values) in convert((name, serde_json::from_value(tensor.shape).unwrap(), values)) {
                file = file.with_tensor(&name, if shape.is_empty() { &[1] } else { &shape }, &values);
            }
        }
    }
    file
}

fn ollama_gemma3() -> Gguf {
    let keys = [
        ("vision.block_count", 1),
        ("vision.embedding_length", 72),
        ("vision.attention.head_count", 1),
        ("vision.image_size", 48),
        ("vision.patch_size", 6),
        ("mm.tokens_per_image", 16),
    ];
    let replacements = [
        ("vision_tower.vision_model.embeddings", "v"),
        ("vision_tower.vision_model", "v"),
        ("encoder.layers", "blk"),
        ("self_attn.out_proj", "attn_output"),
        ("self_attn.", "attn_"),
        ("_proj.", "."),
        ("multi_modal_projector", "mm"),
        ("_weight", ".weight"),
    ];
    as_ollama("gemma3", ("gemma3", &keys), &replacements, |(name, shape, values)| {
        let offset = f32::from(name.ends_with("_norm.weight"));
        vec![(name, shape, values.iter().map(|value| value + offset).collect())]
    })
}

fn ollama_qwen(case: &str, architecture: &str, blocks: u32) -> Gguf {
    let keys = [
        ("vision.block_count", blocks),
        ("vision.embedding_length", 16),
        ("vision.attention.head_count", 2),
        ("vision.patch_size", 4),
        ("vision.shortest_edge", 1024),
        ("vision.longest_edge", 1600),
    ];
    let replacements = [
        ("model.visual", "v"),
        ("patch_embed.proj", "patch_embed"),
        ("blocks", "blk"),
        ("attn.qkv", "attn_qkv"),
        ("attn.proj", "attn_out"),
        ("deepstack_merger_list", "deepstack_merger"),
    ];
    let file = as_ollama(case, (architecture, &keys), &replacements, |(name, mut shape, values)| {
        if name.contains("attn_qkv") {
            shape[0] /= 3;
            let parts = ["q", "k", "v"].into_iter().zip(values.chunks(values.len() / 3));
            return parts.map(|(part, values)| (name.replace("qkv", part), shape.clone(), values.into())).collect();
        }
        if name == "v.patch_embed.weight" {
            shape = [&[shape[0] * shape[1]], &shape[2..]].concat();
        }
        vec![(name, shape, values)]
    });
    let sections = list([3, 3, 2].map(whole));
    file.without(&format!("{architecture}.rope.dimension_sections"))
        .with(&format!("{architecture}.rope.mrope_section"), sections)
}

fn ollama_gemma4() -> Gguf {
    let keys = [
        ("vision.block_count", 2),
        ("vision.embedding_length", 16),
        ("vision.attention.head_count", 2),
        ("vision.patch_size", 4),
        ("vision.projector.scale_factor", 3),
        // Ollama has no such key. It keeps the case's budget of 70 tokens.
        ("vision.image_max_pixels", 70 * 12 * 12),
    ];
    let replacements = [
        (".linear.weight", ".weight"),
        ("model.vision_tower.encoder.layers", "v.blk"),
        ("model.vision_tower.patch_embedder.input_proj", "v.patch_embd"),
        ("model.vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
        ("model.embed_vision.embedding_projection", "mm.input_projection"),
        ("input_layernorm", "ln1"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
        ("_proj.", "."),
    ];
    let file = as_ollama("gemma4-causal", ("gemma4", &keys), &replacements, |(name, shape, values)| {
        if name != "v.patch_embd.weight" {
            return vec![(name, shape, values)];
        }
        let planes = (0..values.len()).map(|at| values[at / 48 * 48 + at % 16 * 3 + at % 48 / 16]).collect();
        vec![(name, vec![16, 3, 4, 4], planes)]
    });
    file.with_tensor("v.clamp_data", &[60], &[0.0; 60]).with_tensor(
        "mm.a.input_projection.weight",
        &[32, 1],
        &[0.0; 32],
    )
}

#[test]
fn a_tower_inside_ollamas_file_scores_as_llama_cpps_projector() {
    let deepstack = list([0, 2].map(whole));
    for (case, file) in [
        ("gemma3", ollama_gemma3()),
        ("gemma4-causal", ollama_gemma4()),
        ("qwen3_5", ollama_qwen("qwen3_5", "qwen35", 2)),
        ("qwen3_vl", ollama_qwen("qwen3_vl", "qwen3vl", 4).with("qwen3vl.vision.deepstack_visual_indexes", deepstack)),
    ] {
        let difference = largest_difference(&file.saved(), &seeing(&format!("gguf-{case}")));
        assert!(difference < 0.002, "{case}: {difference}");
    }
}

/// Ollama's files have no Jinja template.
#[test]
fn a_tower_is_used_with_the_format_that_stands_in_for_a_missing_template() {
    for file in [ollama_gemma3(), ollama_gemma4(), ollama_qwen("qwen3_5", "qwen35", 2)] {
        scores(&file.without("tokenizer.chat_template").saved());
    }
}

#[test]
fn a_quantized_copy_sees_or_says_that_it_does_not() {
    for (files, loses_sight) in [
        (seeing("qwen3_vl"), true),
        (seeing("gemma4-two-way"), true),
        (seeing("gguf-gemma3"), true),
        (ollama_gemma3().saved(), false),
    ] {
        let conversion = Conversion::plan(&files.path, Mix::Q8_0, "copy", &Sampling::default()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let copy = Files { path: folder.path().join("copy.gguf"), folder };
        fs::write(&copy.path, "").unwrap();
        let mut has_warned = false;
        let notice = |event| has_warned |= matches!(event, Event::Diagnostic(it) if it.code == Code::TowerNotCopied);
        assert!(conversion.write(&copy.path, Some(1), &Control::default(), notice));
        let sees = matches!(vision(&copy), Vision::Ready { .. });
        assert_eq!((has_warned, sees), (loses_sight, !loses_sight), "{:?}", files.path);
    }
}
