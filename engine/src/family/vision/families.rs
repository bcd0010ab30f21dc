//! The tower of each family.

use serde_json::{Value, json};

use super::keys::{MERGE_LIMIT, PATCH_LIMIT, block_numbers, blocks, require, square, vision_config};
use super::spec::{BlockSpec, Resampling, RopeAxes, TableSpec, VisionFamily, VisionSpec, Windows};
use crate::backend::Pointwise;
use crate::checkpoint::Config;
use crate::family::Spec;
use crate::family::common::HEAD_LIMIT;

/// The largest side of a view that a config may name, in pixels.
const SIDE_LIMIT: usize = 1 << 14;

/// A tower with no positions and no merges yet.
fn plain(family: VisionFamily, vision: &Config, decoder: &Spec) -> VisionSpec {
    let expected = format!("the width of the decoder's embeddings, {}", decoder.hidden);
    require(vision, "out_hidden_size", decoder.hidden, &expected);
    VisionSpec {
        family,
        patch: square(vision, "patch_size", PATCH_LIMIT).unwrap_or(1),
        side: None,
        frames: 1,
        hidden: vision.size("hidden_size"),
        output: decoder.hidden,
        table: None,
        blocks: blocks(vision),
        merges: Vec::new(),
        merges_after: None,
        deepstack: Vec::new(),
        standardize: false,
    }
}

fn siglip_defaults() -> Value {
    json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "image_size": 224, "patch_size": 16,
    })
}

/// SigLIP, whose table has an entry for each patch of a view of `image_size`.
fn siglip(family: VisionFamily, vision: &Config, decoder: &Spec) -> VisionSpec {
    let spec = plain(family, vision, decoder);
    let side = square(vision, "image_size", SIDE_LIMIT).unwrap_or(spec.patch);
    if side < spec.patch {
        vision.reject("image_size", "at least patch_size");
    }
    let entries = (side / spec.patch).max(1);
    let table = TableSpec::Grid { rows: entries, columns: entries, resampling: Resampling::Nearest };
    VisionSpec { side: Some(side), table: Some(table), ..spec }
}

pub fn smolvlm(config: &Config, decoder: &Spec) -> VisionSpec {
    let defaults = json!({ "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32 });
    let vision = &vision_config(config, defaults).with_defaults(siglip_defaults());
    let merge = config.count_in("scale_factor", 1..=MERGE_LIMIT).unwrap_or(2);
    let spec = VisionSpec { merges: vec![merge], ..siglip(VisionFamily::SmolVlm, vision, decoder) };
    if spec.side.is_some_and(|side| !(side / spec.patch).is_multiple_of(merge)) {
        config.reject("scale_factor", "a divisor of the number of patches along a view's side");
    }
    spec
}

pub fn gemma3(config: &Config, decoder: &Spec) -> VisionSpec {
    let vision = &vision_config(config, siglip_defaults());
    vision.choice("model_type", &[("siglip_vision_model", ()), ("gemma3_vision", ()), ("gemma3", ())]);
    let spec = siglip(VisionFamily::Gemma3, vision, decoder);
    let (patches, tokens) =
        (spec.side.unwrap_or(0) / spec.patch, config.optional_size("mm_tokens_per_image").unwrap_or(256));
    let cells = tokens.isqrt();
    if cells * cells != tokens || !patches.is_multiple_of(cells) {
        config.reject("mm_tokens_per_image", format_args!("the square of a divisor of {patches}"));
    }
    VisionSpec { merges: vec![(patches / cells).max(1)], ..spec }
}

pub fn qwen3_vl(config: &Config, decoder: &Spec) -> VisionSpec {
    qwen(config, decoder, &[8, 16, 24])
}

pub fn qwen3_5(config: &Config, decoder: &Spec) -> VisionSpec {
    qwen(config, decoder, &[])
}

fn qwen(config: &Config, decoder: &Spec, usual_deepstack: &[usize]) -> VisionSpec {
    let defaults = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
        "num_position_embeddings": 2304, "deepstack_visual_indexes": usual_deepstack,
    });
    let vision = &vision_config(config, defaults);
    let spec = plain(VisionFamily::Qwen, vision, decoder);
    let entries = vision.size("num_position_embeddings");
    let side = entries.isqrt();
    if side * side != entries {
        vision.reject("num_position_embeddings", "a square");
    }
    let deepstack = block_numbers(vision, "deepstack_visual_indexes", spec.blocks.count);
    if deepstack.len() > decoder.layers.len() {
        vision.reject("deepstack_visual_indexes", "no longer than the decoder has layers");
    }
    VisionSpec {
        frames: vision.count_in("temporal_patch_size", 1..=MERGE_LIMIT).unwrap_or(2),
        table: Some(TableSpec::Grid { rows: side, columns: side, resampling: Resampling::Bilinear }),
        blocks: spec.blocks.with_rope(vision, 1e4, RopeAxes::RowThenColumn),
        merges: vec![square(vision, "spatial_merge_size", MERGE_LIMIT).unwrap_or(2)],
        deepstack,
        ..spec
    }
}

pub fn gemma4(config: &Config, decoder: &Spec) -> VisionSpec {
    let defaults = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16, "position_embedding_size": 10240,
    });
    let vision = &vision_config(config, defaults);
    let spec = plain(VisionFamily::Gemma4, vision, decoder);
    let key_heads = vision.size_up_to("num_key_value_heads", HEAD_LIMIT);
    if !spec.blocks.heads.is_multiple_of(key_heads) {
        vision.reject("num_key_value_heads", format_args!("a divisor of the {} heads", spec.blocks.heads));
    }
    let blocks = BlockSpec { key_heads, scale: 1.0, clamps: vision.flag("use_clipped_linears"), ..spec.blocks };
    VisionSpec {
        table: Some(TableSpec::Axes { length: vision.size("position_embedding_size") }),
        blocks: blocks.with_rope(vision, 100.0, RopeAxes::HalfEach),
        merges: vec![square(vision, "pooling_kernel_size", MERGE_LIMIT).unwrap_or(3)],
        standardize: vision.flag("standardize"),
        ..spec
    }
}

/// The processor joins the pixels of each cell, so here a patch is a whole cell.
pub fn gemma4_unified(config: &Config, decoder: &Spec) -> VisionSpec {
    let vision = &vision_config(config, json!({ "mm_embed_dim": 3840, "mm_posemb_size": 1120 }));
    let patch = square(vision, "patch_size", PATCH_LIMIT).unwrap_or(16)
        * square(vision, "pooling_kernel_size", MERGE_LIMIT).unwrap_or(3);
    require(vision, "model_patch_size", patch, "patch_size times pooling_kernel_size");
    let hidden = vision.size("mm_embed_dim");
    require(vision, "output_proj_dims", hidden, "mm_embed_dim");
    let blocks = BlockSpec {
        count: 0,
        heads: 0,
        key_heads: 0,
        head_width: 0,
        scale: 1.0,
        rope: None,
        windows: None,
        mlp_width: 0,
        activation: Pointwise::Gelu,
        norm_epsilon: vision.number("rms_norm_eps").unwrap_or(1e-6) as f32,
        clamps: false,
    };
    VisionSpec {
        family: VisionFamily::Gemma4Unified,
        patch,
        side: None,
        frames: 1,
        hidden,
        output: decoder.hidden,
        table: Some(TableSpec::Axes { length: vision.size("mm_posemb_size") }),
        blocks,
        merges: Vec::new(),
        merges_after: None,
        deepstack: Vec::new(),
        standardize: false,
    }
}

pub fn kimi_vl(config: &Config, decoder: &Spec) -> VisionSpec {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
        "patch_size": 14, "init_pos_emb_height": 64, "init_pos_emb_width": 64, "layer_norm_eps": 1e-5,
    });
    let vision = &vision_config(config, defaults);
    let spec = plain(VisionFamily::KimiVl, vision, decoder);
    let [rows, columns] = ["init_pos_emb_height", "init_pos_emb_width"].map(|key| vision.size_up_to(key, SIDE_LIMIT));
    VisionSpec {
        table: Some(TableSpec::Grid { rows, columns, resampling: Resampling::Bicubic }),
        blocks: spec.blocks.with_rope(vision, 1e4, RopeAxes::Alternating),
        merges: vec![square(vision, "merge_kernel_size", MERGE_LIMIT).unwrap_or(2)],
        ..spec
    }
}

pub fn minicpm(config: &Config, decoder: &Spec) -> VisionSpec {
    const MOST_MERGERS: usize = 3;
    let vision = &vision_config(config, siglip_defaults());
    let spec = siglip(VisionFamily::MiniCpm, vision, decoder);
    if config.flag("drop_vision_last_layer") {
        config.reject("drop_vision_last_layer", "false");
    }
    let times = config.count_in("merger_times", 1..=MOST_MERGERS).unwrap_or(1);
    let mut merges = vec![square(config, "merge_kernel_size", MERGE_LIMIT).unwrap_or(2); times];
    let mut merges_after = None;
    if config.choice("downsample_mode", &[("16x", true), ("4x", false)]).unwrap_or(true) {
        let config = config.with_defaults(json!({ "insert_layer_id": 6 }));
        merges_after = config.count_in("insert_layer_id", 0..=spec.blocks.count - 1);
        merges.insert(0, square(vision, "window_kernel_size", MERGE_LIMIT).unwrap_or(2));
    }
    VisionSpec { side: None, merges, merges_after, ..spec }
}

pub fn youtu_vl(config: &Config, decoder: &Spec) -> VisionSpec {
    let defaults = json!({
        "hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16,
        "patch_size": 16, "window_size": 256, "fullatt_block_indexes": [7, 15, 23, 26],
    });
    let vision = &vision_config(config, defaults);
    let merge = square(vision, "spatial_merge_size", MERGE_LIMIT).unwrap_or(2);
    let spec = VisionSpec { merges: vec![merge], ..plain(VisionFamily::YoutuVl, vision, decoder) };
    let side = vision.size("window_size") / spec.cell();
    if side == 0 {
        vision.reject("window_size", format_args!("at least {} pixels", spec.cell()));
    }
    let full_blocks = block_numbers(vision, "fullatt_block_indexes", spec.blocks.count);
    let blocks = BlockSpec { windows: Some(Windows { side, full_blocks }), ..spec.blocks };
    VisionSpec { blocks: blocks.with_rope(vision, 1e4, RopeAxes::RowThenColumn), ..spec }
}
