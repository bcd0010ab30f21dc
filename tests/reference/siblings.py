"""The `siblings` group: families that add little to one that another group has."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

import torch

import families
import newer
from checkpoint import Checkpoint, Recipe, text_config
from families import TIED
from newer import TOWER, wrapped
from parts import CONTEXT, body, experts, layer_types, modern, window, yarn
from quantized import ALIGNED, converted, packing
from weights import randomised

QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}


def renamed(model: Checkpoint, kind: str, architecture: str) -> Checkpoint:
    return replace(model, config=model.config | {"model_type": kind, "architectures": [architecture]})


def qwen2_vl(rng: Random, kind: str = "qwen2_vl", name: str = "Qwen2VL") -> Checkpoint:
    """The published config is flat, and the language model's tensors have no prefix of their own."""
    text = randomised(rng, body(rng, "qwen2", "Qwen2", 64) | ALIGNED | TIED | window(rng))
    text.tensors["visual.merger.ln_q.weight"] = torch.ones(8).bfloat16()
    text.config |= {
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "use_sliding_window": False,
        "vision_config": QWEN_TOWER | {"embed_dim": 8},
    }
    return renamed(text, kind, f"{name}ForConditionalGeneration")


def inside_qwen3_vl(text: Checkpoint, kind: str, name: str) -> Checkpoint:
    sections = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    text.config |= {"model_type": f"{kind}_text", "rope_scaling": sections}
    vision = QWEN_TOWER | {"model_type": kind, "deepstack_visual_indexes": []}
    return wrapped(text, name, "model.language_model.", vision, {"model.visual.blocks.0.attn.qkv.weight": (24, 8)})


def qwen3_vl(rng: Random) -> Checkpoint:
    return inside_qwen3_vl(randomised(rng, body(rng, "qwen3", "Qwen3", head_dim=16) | TIED), "qwen3_vl", "Qwen3VL")


def qwen3_vl_moe(rng: Random, transposed: bool = True) -> Checkpoint:
    """The experts are fused and stacked. Published files have them transposed, and transformers can save them plain."""
    text = randomised(rng, families.qwen3_moe_config(rng) | {"moe_intermediate_size": 24}, {"down_proj": 2})

    def stack(prefix: str, part: str) -> torch.Tensor:
        count = text.config["num_experts"]
        return torch.stack([text.tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(count)])

    for layer in range(text.config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts"
        fused = {"gate_up": torch.cat([stack(prefix, "gate"), stack(prefix, "up")], 1), "down": stack(prefix, "down")}
        text.tensors |= {f"{prefix}.{part}_proj": it.mT if transposed else it for part, it in fused.items()}
    return inside_qwen3_vl(text, "qwen3_vl_moe", "Qwen3VLMoe")


def qwen2_moe(rng: Random) -> Checkpoint:
    config = body(rng, "qwen2_moe", "Qwen2Moe") | experts(rng, "num_experts") | {"decoder_sparse_step": 1}
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "norm_topk_prob": False}
    gains = {r"experts\.\d+\.down_proj": 2, "shared_expert_gate": 2, r"gate\.weight": 0.6}
    return randomised(rng, config | sizes | {"use_sliding_window": False}, gains)


def gemma4_unified(rng: Random) -> Checkpoint:
    return unified(newer.gemma4_dense(rng))


def unified(gemma4: Checkpoint) -> Checkpoint:
    """Gemma 4 12B has no per-layer embedding, and its config does not say so."""
    model = renamed(gemma4, "gemma4_unified", "Gemma4UnifiedForConditionalGeneration")
    text = {key: it for key, it in model.config["text_config"].items() if not re.search("per_layer|moe", key)}
    tensors = {name: tensor for name, tensor in model.tensors.items() if "language_model" in name}
    tensors["model.vision_embedder.patch_ln1.weight"] = torch.ones(8).bfloat16()
    parts = {"text_config": text | {"model_type": "gemma4_unified_text"}, "vision_config": None, "audio_config": None}
    return replace(model, config=model.config | parts, tensors=tensors)


def inside_mistral3(text: Checkpoint) -> Checkpoint:
    vision = TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}
    model = wrapped(text, "Mistral3", "language_model.model.", vision, {"vision_tower.ln_pre.weight": (8,)})
    tensors = {re.sub("^lm_head", "language_model.lm_head", name): it for name, it in model.tensors.items()}
    return replace(model, config=model.config | {"model_type": "mistral3"}, tensors=tensors)


def mistral3(rng: Random) -> Checkpoint:
    return inside_mistral3(randomised(rng, body(rng, "mistral", "Mistral", head_dim=16) | {"sliding_window": None}))


def ministral3(rng: Random) -> Checkpoint:
    """The original context is so short that most of a case's tokens have their queries scaled."""
    scaling = yarn("type", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=1.0)
    scaling["rope_scaling"] |= {"original_max_position_embeddings": 8, "factor": CONTEXT / 8}
    config = body(rng, "ministral3", "Ministral3", head_dim=16) | TIED | scaling | {"sliding_window": None}
    return inside_mistral3(randomised(rng, modern(config), {"q_proj": 0.6}))


def kimi_k2(rng: Random) -> Checkpoint:
    model = randomised(rng, families.deepseek_v3_config(rng) | {"n_group": 1, "topk_group": 1})
    return renamed(model, "kimi_k2", "DeepseekV3ForCausalLM")


def gemma2(rng: Random, **settings: object) -> Checkpoint:
    config = newer.gemma_config(rng, "gemma2", "Gemma2") | {"num_hidden_layers": 3, "query_pre_attn_scalar": 10}
    caps = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
    return randomised(rng, config | caps | settings)


def uneven_heads(model: Checkpoint) -> Checkpoint:
    """Makes the heads of queries and keys differ in size, so that a norm across them is not a norm of each."""
    heads = {"q_proj": model.config["num_attention_heads"], "k_proj": model.config["num_key_value_heads"]}
    for name, tensor in model.tensors.items():
        if count := heads.get(name.split(".")[-2]):
            tensor.view(count, -1)[1:] *= 0.3
    return model


def olmo2(rng: Random) -> Checkpoint:
    return uneven_heads(randomised(rng, body(rng, "olmo2", "Olmo2") | ALIGNED))


def olmo3(rng: Random) -> Checkpoint:
    """transformers gives the sliding layers the published base frequency, whatever `rope_theta` says."""
    config = body(rng, "olmo3", "Olmo3", 64) | ALIGNED | window(rng) | layer_types("full", "sliding", "full")
    return uneven_heads(randomised(rng, config | yarn() | {"rope_theta": 5e5, "intermediate_size": 32}))


def minimax_m2(rng: Random) -> Checkpoint:
    config = body(rng, "minimax_m2", "MiniMaxM2", head_dim=16) | ALIGNED | experts(rng, "num_local_experts")
    settings = {"rotary_dim": 8, "intermediate_size": 32, "scoring_func": "sigmoid", "use_qk_norm": True}
    settings |= {"shared_intermediate_size": 0}
    return uneven_heads(randomised(rng, config | settings, {r"\.w2\.": 2}))


def in_mlx(build: Callable[[Random], Checkpoint], rng: Random) -> Checkpoint:
    """mlx-lm's conversion, with its names and layouts."""
    source = build(rng)
    vocabulary = {"vocab_size": text_config(source.config)["vocab_size"]}
    return converted(replace(source, config=source.config | vocabulary), packing(8, 32, "affine"))


BUILDS: dict[str, Callable[[Random], Checkpoint]] = {
    "qwen2_vl": qwen2_vl,
    "qwen2_5_vl": partial(qwen2_vl, kind="qwen2_5_vl", name="Qwen2_5_VL"),
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl_moe,
    "qwen3_vl_moe-plain": partial(qwen3_vl_moe, transposed=False),
    "qwen2_moe": qwen2_moe,
    "gemma4_unified": gemma4_unified,
    "mistral3": mistral3,
    "ministral3": ministral3,
    "gemma2": gemma2,
    "olmo2": olmo2,
    "olmo3": olmo3,
    "minimax_m2": minimax_m2,
}
IN_MLX = ("qwen3_vl_moe", "qwen2_moe", "ministral3", "olmo2", "minimax_m2")
RECIPES = [
    *(Recipe(name, "siblings", build) for name, build in BUILDS.items()),
    Recipe("mlx-gemma2", "siblings", partial(in_mlx, partial(gemma2, sliding_window=CONTEXT)), "mlx-lm"),
    Recipe("kimi_k2", "siblings", kimi_k2, "mlx-lm"),
    *(Recipe(f"mlx-{name}", "siblings", partial(in_mlx, BUILDS[name]), "mlx-lm") for name in IN_MLX),
]
