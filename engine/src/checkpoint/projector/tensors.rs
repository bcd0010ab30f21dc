//! Gives a GGUF tower's tensors the names that they had in transformers.

use super::VisionFamily;
use crate::checkpoint::{Kind, Tensor, Tensors};
use crate::weights::{FloatType, Repacker, Vector};

/// Pairs of modules: the GGUF's name, then transformers'. Where a module has several names, llama.cpp's is the first and
/// the others are Ollama's.
type Modules = &'static [(&'static str, &'static str)];

struct Names {
    /// The prefix of the tower's own modules, and those modules.
    tower: (&'static str, Modules),
    /// The list of blocks within the tower, and a block's modules.
    blocks: (&'static str, Modules),
    /// The modules outside the tower.
    projector: Modules,
}

const SIGLIP_TOWER: Modules = &[
    ("v.patch_embd", "embeddings.patch_embedding"),
    ("v.patch_embedding", "embeddings.patch_embedding"),
    ("v.position_embd", "embeddings.position_embedding"),
    ("v.position_embedding", "embeddings.position_embedding"),
    ("v.post_ln", "post_layernorm"),
    ("v.post_layernorm", "post_layernorm"),
];

const SIGLIP_BLOCK: Modules = &[
    ("ln1", "layer_norm1"),
    ("ln2", "layer_norm2"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_out", "self_attn.out_proj"),
    ("attn_output", "self_attn.out_proj"),
    ("ffn_up", "mlp.fc1"),
    ("ffn_down", "mlp.fc2"),
];

const fn siglip(prefix: &'static str, projector: Modules) -> Names {
    Names { tower: (prefix, SIGLIP_TOWER), blocks: ("encoder.layers", SIGLIP_BLOCK), projector }
}

const SMOLVLM: Names = siglip("vision_model", &[("mm.model.fc", "connector.modality_projection.proj")]);

const GEMMA3: Names = siglip(
    "vision_tower.vision_model",
    &[
        ("mm.input_projection", "multi_modal_projector.mm_input_projection_weight"),
        ("mm.mm_input_projection", "multi_modal_projector.mm_input_projection_weight"),
        ("mm.soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
        ("mm.mm_soft_emb_norm", "multi_modal_projector.mm_soft_emb_norm"),
    ],
);

const MINICPM: Names = siglip(
    "vision_tower",
    &[
        ("v.vit_merger.ln1", "vision_tower.vit_merger.layer_norm1"),
        ("v.vit_merger.attn_q", "vision_tower.vit_merger.self_attn.q_proj"),
        ("v.vit_merger.attn_k", "vision_tower.vit_merger.self_attn.k_proj"),
        ("v.vit_merger.attn_v", "vision_tower.vit_merger.self_attn.v_proj"),
        ("v.vit_merger.attn_out", "vision_tower.vit_merger.self_attn.out_proj"),
        ("v.vit_merger.ds_ln", "vision_tower.vit_merger.pre_norm"),
        ("v.vit_merger.ds_ffn_up", "vision_tower.vit_merger.linear_1"),
        ("v.vit_merger.ds_ffn_down", "vision_tower.vit_merger.linear_2"),
        ("mm.input_norm", "merger.mlp.0.pre_norm"),
        ("mm.up", "merger.mlp.0.linear_1"),
        ("mm.down", "merger.mlp.0.linear_2"),
    ],
);

const YOUTU_VL: Names = siglip(
    "siglip2.vision_model",
    &[("mm.input_norm", "merger.ln_q"), ("mm.0", "merger.mlp.0"), ("mm.2", "merger.mlp.2")],
);

const QWEN: Names = Names {
    tower: (
        "visual",
        &[
            ("v.patch_embd", "patch_embed.proj"),
            ("v.patch_embed", "patch_embed.proj"),
            ("v.position_embd", "pos_embed"),
            ("v.pos_embed", "pos_embed"),
            ("v.post_ln", "merger.norm"),
            ("mm.0", "merger.linear_fc1"),
            ("mm.2", "merger.linear_fc2"),
            ("v.merger", "merger"),
            ("v.deepstack_merger", "deepstack_merger_list"),
        ],
    ),
    blocks: (
        "blocks",
        &[
            ("ln1", "norm1"),
            ("ln2", "norm2"),
            ("attn_qkv", "attn.qkv"),
            ("attn_q", "attn.q"),
            ("attn_k", "attn.k"),
            ("attn_v", "attn.v"),
            ("attn_out", "attn.proj"),
            ("ffn_up", "mlp.linear_fc1"),
            ("ffn_down", "mlp.linear_fc2"),
        ],
    ),
    projector: &[],
};

const DEEPSTACK: Modules = &[("fc1", "linear_fc1"), ("fc2", "linear_fc2")];
const GEMMA4_PROJECTOR: Modules = &[("mm.input_projection", "embed_vision.embedding_projection")];

const GEMMA4: Names = Names {
    tower: (
        "vision_tower",
        &[
            ("v.patch_embd", "patch_embedder.input_proj"),
            ("v.position_embd", "patch_embedder.position_embedding_table"),
            ("v.std_bias", "std_bias"),
            ("v.std_scale", "std_scale"),
        ],
    ),
    blocks: (
        "encoder.layers",
        &[
            ("ln1", "input_layernorm"),
            ("attn_q", "self_attn.q_proj"),
            ("attn_k", "self_attn.k_proj"),
            ("attn_v", "self_attn.v_proj"),
            ("attn_q_norm", "self_attn.q_norm"),
            ("attn_k_norm", "self_attn.k_norm"),
            ("attn_out", "self_attn.o_proj"),
            ("attn_post_norm", "post_attention_layernorm"),
            ("ln2", "pre_feedforward_layernorm"),
            ("ffn_gate", "mlp.gate_proj"),
            ("ffn_up", "mlp.up_proj"),
            ("ffn_down", "mlp.down_proj"),
            ("ffn_post_norm", "post_feedforward_layernorm"),
        ],
    ),
    projector: GEMMA4_PROJECTOR,
};

const GEMMA4_UNIFIED: Names = Names {
    tower: (
        "vision_embedder",
        &[
            ("v.patch_norm.1", "patch_ln1"),
            ("v.patch_embd", "patch_dense"),
            ("v.patch_norm.2", "patch_ln2"),
            ("v.position_embd", "pos_embedding"),
            ("v.patch_norm.3", "pos_norm"),
        ],
    ),
    blocks: ("blocks", &[]),
    projector: GEMMA4_PROJECTOR,
};

const KIMI_VL: Names = Names {
    tower: (
        "vision_tower",
        &[
            ("v.patch_embd", "patch_embed.proj"),
            ("v.position_embd", "patch_embed.pos_emb"),
            ("v.post_ln", "encoder.final_layernorm"),
        ],
    ),
    blocks: (
        "encoder.blocks",
        &[
            ("ln1", "norm0"),
            ("ln2", "norm1"),
            ("attn_q", "wq"),
            ("attn_k", "wk"),
            ("attn_v", "wv"),
            ("attn_out", "wo"),
            ("ffn_up", "mlp.fc0"),
            ("ffn_down", "mlp.fc1"),
        ],
    ),
    projector: &[
        ("mm.input_norm", "multi_modal_projector.pre_norm"),
        ("mm.1", "multi_modal_projector.linear_1"),
        ("mm.2", "multi_modal_projector.linear_2"),
    ],
};

/// Returns the tower's tensors alone. One that has no known name keeps its own, so that the load reports it as unused.
pub fn restate(stored: &Tensors, family: VisionFamily, deepstack_blocks: &[u64]) -> Tensors {
    let names = match family {
        VisionFamily::SmolVlm => SMOLVLM,
        VisionFamily::Qwen => QWEN,
        VisionFamily::Gemma3 => GEMMA3,
        VisionFamily::Gemma4 => GEMMA4,
        VisionFamily::Gemma4Unified => GEMMA4_UNIFIED,
        VisionFamily::KimiVl => KIMI_VL,
        VisionFamily::MiniCpm => MINICPM,
        VisionFamily::YoutuVl => YOUTU_VL,
    };
    let is_swapped = has_swapped_mlps(stored);
    // Ollama also packs Gemma 4's clamps into one tensor, which is only a copy.
    let is_copy = |name: &str| name == "v.clamp_data" && stored.contains_key("v.blk.0.attn_q.input_max");
    let is_vision = |name: &str| (name.starts_with("v.") || name.starts_with("mm.")) && !name.starts_with("mm.a.");
    let restate = |(stored, tensor): (&String, &Tensor)| {
        let unswapped = if is_swapped { swapped(stored) } else { stored.clone() };
        let name = names.restate(&unswapped, deepstack_blocks).unwrap_or(unswapped);
        let tensor = as_published(&name, tensor.clone());
        (name, tensor)
    };
    stored.iter().filter(|(name, _)| is_vision(name) && !is_copy(name)).map(restate).collect()
}

impl Names {
    fn restate(&self, name: &str, deepstack_blocks: &[u64]) -> Option<String> {
        let (tower, modules) = self.tower;
        let within = |rest: &str, modules| renamed(rest, modules).unwrap_or(rest.into());
        if let Some((block, rest)) = name.strip_prefix("v.blk.").and_then(|it| it.split_once('.')) {
            return Some(format!("{tower}.{}.{block}.{}", self.blocks.0, within(rest, self.blocks.1)));
        }
        // llama.cpp numbers a deepstack merger by its block, and transformers by its place in the list.
        if let Some((block, rest)) = name.strip_prefix("v.deepstack.").and_then(|it| it.split_once('.')) {
            let place = deepstack_blocks.iter().position(|&it| Ok(it) == block.parse())?;
            return Some(format!("{tower}.deepstack_merger_list.{place}.{}", within(rest, DEEPSTACK)));
        }
        renamed(name, self.projector).or_else(|| Some(format!("{tower}.{}", renamed(name, modules)?)))
    }
}

/// `name` with the module that it starts with replaced.
fn renamed(name: &str, modules: Modules) -> Option<String> {
    modules.iter().find_map(|(stored, published)| {
        let rest = name.strip_prefix(stored).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        Some(format!("{published}{rest}"))
    })
}

/// Whether `ffn_down` is the first matrix of each MLP, as in the files of Gemma 3 and SmolVLM from before May 2025.
fn has_swapped_mlps(tensors: &Tensors) -> bool {
    let shape = |name: &str| tensors.get(name).map(|it| &it.shape[..]);
    match (shape("v.blk.0.ffn_down.weight"), shape("v.blk.0.ln1.weight")) {
        (Some([rows, columns]), Some([hidden])) => rows != hidden && columns == hidden,
        _ => false,
    }
}

fn swapped(name: &str) -> String {
    if name.contains(".ffn_up.") {
        name.replace(".ffn_up.", ".ffn_down.")
    } else {
        name.replace(".ffn_down.", ".ffn_up.")
    }
}

/// Undoes what the converters do to the tensor with transformers' `name`.
fn as_published(name: &str, mut tensor: Tensor) -> Tensor {
    match (name, &tensor.shape[..]) {
        // A GGUF's tensor has at most four axes, so Ollama joins those of the outputs and the colours.
        ("visual.patch_embed.proj.weight", &[joined, frames @ 2, height, width]) if joined.is_multiple_of(3) => {
            tensor.shape = vec![joined / 3, 3, frames, height, width];
        }
        // The columns are reordered to a plane for each colour, which makes this layer a convolution.
        ("vision_embedder.patch_dense.weight", &[rows, columns]) => {
            let side = (columns / 3).isqrt();
            if 3 * side * side == columns {
                tensor.shape = vec![rows, 3, side, side];
            }
        }
        ("multi_modal_projector.mm_soft_emb_norm.weight", _) => return less_one(&tensor).unwrap_or(tensor),
        _ => {}
    }
    tensor
}

/// Gemma 3's norm without the 1 that the converters add to its weights. They are read only when the tower loads.
fn less_one(tensor: &Tensor) -> Option<Tensor> {
    let Kind::Float(kind) = tensor.kind else { return None };
    let stored = Vector::new(kind, tensor.bytes.clone())?;
    let bytes = Repacker::default().plane(4 * tensor.bytes.len() / kind.bytes(), move |plane| {
        for (out, value) in plane.as_chunks_mut().0.iter_mut().zip(stored.values()) {
            *out = (value - 1.0).to_le_bytes();
        }
        Ok(())
    });
    Some(Tensor { kind: Kind::Float(FloatType::F32), shape: tensor.shape.clone(), bytes })
}
