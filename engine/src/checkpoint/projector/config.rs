//! Restates a GGUF tower's keys as the `config.json` and the `preprocessor_config.json` that it was converted from.
//!
//! Sizes that some converters leave out, or write for another purpose, are taken from the tensors' shapes.

use sconce_protocol::{Code, Diagnostic};
use serde_json::{Map, Value, json};

use super::{File, VisionFamily, architecture};
use crate::checkpoint::excerpt;

/// The limit on a count, with which a product of three cannot overflow. The tower's own checks are stricter.
const COUNT_LIMIT: u64 = 1 << 20;

type Object = Map<String, Value>;

pub struct Tower<'a> {
    file: &'a File,
    family: VisionFamily,
}

impl<'a> Tower<'a> {
    pub fn new(file: &'a File, family: VisionFamily) -> Self {
        Self { file, family }
    }

    /// Returns the model's config and the image processor's.
    pub fn restate(&self) -> Result<(Object, Object), Diagnostic> {
        let (patch, hidden) = (self.required("patch_size")?, self.required("embedding_length")?);
        let mut vision = object(json!({ "patch_size": patch, "hidden_size": hidden }));
        if self.family != VisionFamily::Gemma4Unified {
            vision.extend(self.blocks(hidden)?);
        }
        let mut processor = object(json!({ "image_mean": self.get("image_mean"), "image_std": self.get("image_std") }));
        let (mut config, own, sizing) = self.of_family(patch)?;
        vision.extend(object(own));
        processor.extend(object(sizing));
        config["vision_config"] = vision.into();
        Ok((object(config), processor))
    }

    fn blocks(&self, hidden: u64) -> Result<Object, Diagnostic> {
        let up =
            ["ffn_up", "mlp.fc1", "mlp.linear_fc1"].into_iter().find_map(|it| self.shape(&format!("v.blk.0.{it}")));
        // Early converters swapped the MLP's two matrices, and wrote its width as 0 or as the tower's.
        let mlp_width = up.and_then(|shape| shape.iter().find(|&&size| size as u64 != hidden).or(shape.first()));
        // For Qwen llama.cpp's converter writes the decoder's epsilon, and the tower's is always the same.
        let epsilon = self.get("attention.layer_norm_epsilon").filter(|_| self.family != VisionFamily::Qwen);
        let is_silu = self.file.metadata.get("clip.use_silu").is_some_and(|it| it == true);
        Ok(object(json!({
            "num_hidden_layers": self.required("block_count")?,
            "num_attention_heads": self.required("attention.head_count")?,
            "intermediate_size": mlp_width,
            "layer_norm_eps": epsilon,
            "hidden_act": is_silu.then_some("silu"),
        })))
    }

    /// Returns the family's keys for the whole model, for its tower and for its processor.
    fn of_family(&self, patch: u64) -> Result<(Value, Value, Value), Diagnostic> {
        let table = self.shape("v.position_embd").or(self.shape("v.pos_embed")).unwrap_or_default();
        let entries = table.iter().rev().nth(1).copied();
        let table_side = entries.map(usize::isqrt);
        let merge = self.count("projector.scale_factor")?;
        // llama.cpp has no key for a limit on tokens or patches, so that on pixels stands for them.
        let most_squares = |side: u64| self.get("image_max_pixels")?.as_u64()?.checked_div(side * side);
        let gemma4_merge = merge.unwrap_or(3);
        let gemma4_sizing = || json!({ "max_soft_tokens": most_squares(patch * gemma4_merge) });
        Ok(match self.family {
            VisionFamily::SmolVlm => (
                json!({ "model_type": "idefics3", "scale_factor": merge }),
                json!({ "image_size": self.required("image_size")? }),
                json!({ "size": self.count("preproc_image_size")?.map(|side| json!({ "longest_edge": side })) }),
            ),
            VisionFamily::Gemma3 => {
                let side = self.required("image_size")?;
                let tokens = self.file.metadata.get("gemma3.mm.tokens_per_image").cloned();
                let tokens = tokens.unwrap_or((side / patch / merge.unwrap_or(4)).pow(2).into());
                (
                    json!({ "model_type": "gemma3", "mm_tokens_per_image": tokens }),
                    json!({ "image_size": side }),
                    json!({}),
                )
            }
            VisionFamily::Qwen => {
                // Ollama writes 0 for a limit that it does not know.
                let area = |keys: [&str; 2]| keys.into_iter().find_map(|key| self.get(key)).filter(|&it| it != 0);
                let vision = json!({
                    "num_position_embeddings": entries,
                    "spatial_merge_size": self.get("spatial_merge_size"),
                    "temporal_patch_size": self.get("temporal_patch_size"),
                    "rope_theta": self.get("rope.freq_base"),
                    "deepstack_visual_indexes": self.deepstack_blocks(),
                });
                let (least, most) =
                    (area(["image_min_pixels", "shortest_edge"]), area(["image_max_pixels", "longest_edge"]));
                (json!({ "model_type": "qwen3_vl" }), vision, json!({ "min_pixels": least, "max_pixels": most }))
            }
            VisionFamily::Gemma4 => {
                let rows = |name: &str| self.shape(name)?.first().copied();
                let head = rows("v.blk.0.attn_q_norm");
                let vision = json!({
                    "head_dim": head,
                    "num_key_value_heads": rows("v.blk.0.attn_k").zip(head).and_then(|(all, one)| all.checked_div(one)),
                    "position_embedding_size": entries,
                    "pooling_kernel_size": gemma4_merge,
                    "use_clipped_linears": self.file.tensors.contains_key("v.blk.0.attn_q.input_max"),
                    "standardize": self.file.tensors.contains_key("v.std_bias"),
                });
                (json!({ "model_type": "gemma4" }), vision, gemma4_sizing())
            }
            VisionFamily::Gemma4Unified => {
                let vision = json!({
                    "mm_embed_dim": self.get("embedding_length"),
                    "mm_posemb_size": entries,
                    "pooling_kernel_size": gemma4_merge,
                    "rms_norm_eps": self.get("attention.layer_norm_epsilon"),
                });
                (json!({ "model_type": "gemma4_unified" }), vision, gemma4_sizing())
            }
            VisionFamily::KimiVl => (
                json!({ "model_type": "kimi_vl" }),
                json!({ "init_pos_emb_height": table_side, "init_pos_emb_width": table_side, "merge_kernel_size": merge }),
                json!({ "in_token_limit": most_squares(patch) }),
            ),
            // Here `image_size` is the size of a slice, and the list of layers has the block that the inner merger follows.
            VisionFamily::MiniCpm => {
                let mode = if merge == Some(2) { "4x" } else { "16x" };
                let inner = self.get("wa_layer_indexes").and_then(|it| it.get(0));
                let slices = json!({
                    "scale_resolution": self.get("image_size"),
                    "max_slice_nums": self.get("max_slice_nums"),
                });
                let config = json!({ "model_type": "minicpmv4_6", "downsample_mode": mode, "insert_layer_id": inner });
                (config, json!({ "image_size": table_side.map(|side| side as u64 * patch) }), slices)
            }
            VisionFamily::YoutuVl => {
                let vision = json!({
                    "spatial_merge_size": self.get("spatial_merge_size"),
                    "window_size": self.get("window_size"),
                    "fullatt_block_indexes": self.get("wa_layer_indexes"),
                });
                (json!({ "model_type": "youtu_vl" }), vision, json!({}))
            }
        })
    }

    /// The blocks that feed deepstack. llama.cpp has a flag for each block, and Ollama a list of their numbers.
    pub fn deepstack_blocks(&self) -> Vec<u64> {
        let list = |key: &str| self.get(key).and_then(Value::as_array);
        match list("is_deepstack_layers") {
            Some(flags) => (0..).zip(flags).filter(|(_, flag)| *flag == true).map(|(block, _)| block).collect(),
            None => list("deepstack_visual_indexes").into_iter().flatten().filter_map(Value::as_u64).collect(),
        }
    }

    /// Ollama writes an empty list for one that it does not know.
    fn get(&self, key: &str) -> Option<&'a Value> {
        self.file.get(key).filter(|value| !value.as_array().is_some_and(Vec::is_empty))
    }

    fn shape(&self, module: &str) -> Option<&'a [usize]> {
        Some(&self.file.tensors.get(&format!("{module}.weight"))?.shape)
    }

    fn count(&self, key: &str) -> Result<Option<u64>, Diagnostic> {
        self.get(key).map(|_| self.required(key)).transpose()
    }

    fn required(&self, key: &str) -> Result<u64, Diagnostic> {
        self.get(key).and_then(Value::as_u64).filter(|count| (1..=COUNT_LIMIT).contains(count)).ok_or_else(|| {
            let found = self.get(key).map_or("missing".into(), excerpt);
            let key = format!("{}.vision.{key}", excerpt(architecture(&self.file.metadata)));
            let message = format!("{key} is {found}, but must be a whole number from 1 to {COUNT_LIMIT}.");
            Diagnostic::new(Code::ConfigInvalid, key, message, "Download the file again, or use another conversion.")
        })
    }
}

/// The keys of `value` that are not null.
fn object(value: Value) -> Object {
    let Value::Object(mut object) = value else { return Object::new() };
    object.retain(|_, value| !value.is_null());
    object
}
