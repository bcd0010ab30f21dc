"""Settings and layouts that change a family's arithmetic or its names, and that its plain case leaves out."""

import re
from collections.abc import Callable
from functools import partial
from random import Random

import torch

import newer
from checkpoint import Checkpoint, Json, Recipe, text_config
from families import GRANITE, NOAUX, TIED, deepseek_v3_config, qwen3_moe_config
from parts import body, experts, grouped, window
from quantized import ALIGNED, converted, packing
from weights import randomised


def llama_biased(rng: Random) -> Checkpoint:
    linear = {"rope_scaling": {"type": "linear", "factor": 4.0}}
    return randomised(rng, body(rng, "llama", "Llama") | linear | {"attention_bias": True, "mlp_bias": True})


def qwen2_window(rng: Random) -> Checkpoint:
    config = body(rng, "qwen2", "Qwen2") | window(rng)
    return randomised(rng, config | {"use_sliding_window": True, "max_window_layers": 1})


def qwen3_moe_fused(rng: Random) -> Checkpoint:
    """A dense layer, weights that are not normalized, and experts fused as transformers holds them in memory."""
    config: Json = qwen3_moe_config(rng) | {"mlp_only_layers": [0], "norm_topk_prob": False}
    model = randomised(rng, config, {"down_proj": 2})
    for prefix in {found[0] for name in model.tensors if (found := re.match(r".*\.experts", name))}:
        gate, up, down = (
            torch.stack([model.tensors.pop(f"{prefix}.{i}.{part}_proj.weight") for i in range(config["num_experts"])])
            for part in ("gate", "up", "down")
        )
        model.tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return model


def deepseek_v3_halves(rng: Random) -> Checkpoint:
    return randomised(rng, deepseek_v3_config(rng) | {"rope_interleave": False, "attention_bias": True})


def bailing_config(rng: Random, hidden: int) -> Json:
    config = body(rng, "bailing_moe", "BailingMoeV2", hidden) | grouped(rng, "num_experts", "num_shared_experts")
    return config | {"score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def bailing_moe_norm_head(rng: Random) -> Checkpoint:
    """In f32, since mlx-lm rounds the normalized head to its stored type."""
    settings = {"norm_head": True, "use_qkv_bias": True, "torch_dtype": "float32"}
    return randomised(rng, bailing_config(rng, 32) | settings, {r"^model\.norm": 5})


def mixtral_config(rng: Random, hidden: int) -> Json:
    return body(rng, "mixtral", "Mixtral", hidden) | experts(rng, "num_local_experts") | {"sliding_window": None}


def granitemoe_config(rng: Random, hidden: int) -> Json:
    config = body(rng, "granitemoe", "GraniteMoe", hidden) | TIED | GRANITE | {"attention_bias": False}
    return config | experts(rng, "num_local_experts")


def dots1_config(rng: Random, hidden: int) -> Json:
    return body(rng, "dots1", "Dots1", hidden) | grouped(rng) | NOAUX | {"attention_bias": False}


def in_mlx(make_config: Callable[[Random, int], Json], rng: Random) -> Checkpoint:
    """mlx-lm stacks each family's experts under other names."""
    config = make_config(rng, 32) | ALIGNED | {"intermediate_size": 32, "moe_intermediate_size": 32}
    return converted(randomised(rng, config), packing(4, 32, "affine"))


def whole_in_mlx(build: Callable[[Random], Checkpoint], rng: Random) -> Checkpoint:
    """mlx-lm reads the vocabulary's size from the wrapper, and leaves rows that are not whole groups unquantized."""
    model = build(rng)
    model.config["vocab_size"] = text_config(model.config)["vocab_size"]
    return converted(model, packing(4, 32, "affine"))


NEWER: dict[str, Callable[[Random], Checkpoint]] = {
    "qwen3_5": newer.qwen3_5,
    "qwen3_5_moe": partial(newer.qwen3_5_moe, moe_intermediate_size=32),
    "gemma4-moe": newer.gemma4_moe,
    "gemma4-shared-kv": newer.gemma4_shared_kv,
    "phi3": newer.phi3_longrope,
}
STACKED = {"mixtral": mixtral_config, "granitemoe": granitemoe_config, "dots1": dots1_config}
RECIPES = [
    Recipe("llama-biased", "dense", llama_biased),
    Recipe("qwen2-window", "dense", qwen2_window),
    Recipe("qwen3_moe-fused", "moe", qwen3_moe_fused),
    Recipe("deepseek_v3-halves", "moe", deepseek_v3_halves),
    Recipe("bailing_moe-norm-head", "moe", bailing_moe_norm_head, "mlx-lm"),
    *(
        Recipe(f"mlx-{name}", "quant", partial(in_mlx, config), "mlx-lm")
        for name, config in (STACKED | {"bailing_moe": bailing_config}).items()
    ),
    *(Recipe(f"mlx-{name}", "quant", partial(whole_in_mlx, build), "mlx-lm") for name, build in NEWER.items()),
    Recipe("mlx-gemma3", "quant", partial(whole_in_mlx, newer.gemma3)),  # mlx-lm rounds its embeddings' scale.
]
