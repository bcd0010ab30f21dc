"""Leave one mechanism out of a model that can see, to show that its case would notice the absence."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import torch
from mlx.utils import tree_flatten

from vision_libraries import Peer

Omission = Callable[[Peer], AbstractContextManager[Any]]
"""It may spoil the peer, so each is given a fresh one."""


def filled(values: dict[str, float]) -> Omission:
    """Fills the tensors whose names match each pattern."""

    @contextmanager
    def omission(peer: Peer) -> Iterator[None]:
        tensors = dict(tree_flatten(peer.tower.parameters())) if peer.tower else peer.network.state_dict()
        for pattern, value in values.items():
            names = [name for name in tensors if re.search(pattern, name)]
            assert names, f"no tensor matches {pattern}"
            for name in names:
                if peer.tower:
                    peer.tower.load_weights([(name, mx.full(tensors[name].shape, value))], strict=False)
                else:
                    tensors[name].fill_(value)
        yield

    return omission


def replaced(function: str, stand_in: Callable[..., Any]) -> Omission:
    """Replaces a function in the module that defines the tower."""

    def omission(peer: Peer) -> AbstractContextManager[Any]:
        owner = peer.tower.vision_tower if peer.tower else peer.network
        return patch.object(sys.modules[type(owner).__module__], function, stand_in)

    return omission


def with_inputs(changed: Callable[[torch.Tensor], dict[str, torch.Tensor]]) -> Omission:
    return lambda peer: patch.dict(peer.prompt.inputs, changed(peer.prompt.inputs["input_ids"]))


def causal(key: str) -> Omission:
    return with_inputs(lambda ids: {key: torch.zeros_like(ids)})


def decoder_window(peer: Peer) -> AbstractContextManager[Any]:
    return patch.object(peer.network.config.text_config, "sliding_window", len(peer.prompt.tokens))


@contextmanager
def tower_windows(peer: Peer) -> Iterator[None]:
    encoder = peer.tower.vision_tower.encoder
    encoder.fullatt_block_indexes = range(len(encoder.layers))
    yield


@contextmanager
def per_layer_padding(peer: Peer) -> Iterator[None]:
    """Reads the per-layer table at the image token, and not at the padding token."""
    config, table = peer.network.config, peer.network.model.language_model.embed_tokens_per_layer.weight.data
    table[config.text_config.pad_token_id] = table[config.image_token_id]
    yield


TABLE = {"position table": filled({"position_embedding|pos_emb": 0.0})}
QWEN = TABLE | {
    "tower's RoPE": replaced("apply_rotary_pos_emb_vision", lambda q, k, *_, **__: (q, k)),
    "M-RoPE": with_inputs(lambda ids: {"position_ids": torch.arange(ids.shape[1]).expand(3, 1, -1)}),
}
GEMMA4 = TABLE | {"tower's RoPE": replaced("apply_multidimensional_rope", lambda x, *_, **__: x)}
TWO_WAY = {"two-way pictures": causal("mm_token_type_ids"), "decoder's window": decoder_window}
OMISSIONS: dict[str, dict[str, Omission]] = {
    "idefics3": TABLE,
    "qwen3_5": QWEN,
    "qwen3_vl": QWEN | {"deepstack": filled({"deepstack.*linear_fc2": 0.0})},
    "gemma3": TABLE | TWO_WAY | {"two-way pictures": causal("token_type_ids")},
    "gemma4-causal": GEMMA4
    | {
        "input clamps": filled({"input_min": -torch.inf, "input_max": torch.inf}),
        "output clamps": filled({"output_min": -torch.inf, "output_max": torch.inf}),
        "padding's per-layer input": per_layer_padding,
    },
    "gemma4-two-way": GEMMA4 | TWO_WAY | {"standardizing": filled({"std_bias": 0.0, "std_scale": 1.0})},
    "gemma4_unified": TABLE | TWO_WAY,
    "kimi_vl": TABLE | {"tower's RoPE": replaced("apply_rope", lambda q, k, _: (q, k))},
    "minicpmv4_6": TABLE | {"attention in cells": filled({r"vit_merger\.self_attn\.out_proj": 0.0})},
    "youtu_vl": {
        "tower's RoPE": replaced("apply_rotary_pos_emb_vision", lambda q, k, *_: (q, k)),
        "tower's windows": tower_windows,
    },
}
