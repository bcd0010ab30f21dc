"""The `grouped-int4` group: the colibri container, with flat codes and their scales in `.qs`."""

import re
from dataclasses import replace
from functools import partial
from random import Random

import torch

from checkpoint import Checkpoint, Recipe, Tensors
from decode import group_size
from newer import glm_moe_dsa_config
from quantized import FP8_CONFIG, rewritten
from weights import randomised

INT8 = "embed_tokens|lm_head|indexer"


def encode(group: int | None, name: str, weight: torch.Tensor) -> Tensors:
    """Int8 by row for `INT8`; else int4, by `group` columns or by row."""
    wide, columns = re.search(INT8, name), weight.shape[1]
    limit, size = (127, columns) if wide else (7, min(group or columns, columns))
    groups = weight.float().split(size, 1)
    assert group_size(columns, len(groups)) == size, f"the scale count of {name} suggests another group size"
    scales = [part.abs().amax(1, keepdim=True) / limit for part in groups]
    codes = torch.cat([(part / scale).round() for part, scale in zip(groups, scales, strict=True)], 1)
    packed = codes.to(torch.int8).view(torch.uint8) if wide else (codes[:, ::2] + 8 + 16 * (codes[:, 1::2] + 8)).byte()
    return {name: packed.flatten(), f"{name}.qs": torch.cat(scales, 1).flatten()}


def file_of(name: str) -> str:
    return "out-idx-00000.safetensors" if "indexer" in name else f"out-0000{int('experts' in name)}.safetensors"


def container(rng: Random, hidden: int, group: int | None, indexer: bool = False) -> Checkpoint:
    config = glm_moe_dsa_config(rng, hidden) | {"intermediate_size": 128}
    model = randomised(rng, config | ({"moe_intermediate_size": 48} if indexer else {"index_topk": 2048}))
    model.tensors = {name: tensor.float() for name, tensor in model.tensors.items() if indexer or "indexer" not in name}
    model.config["quantization_config"] = FP8_CONFIG  # Stale: the converter copies its source's config.
    return replace(rewritten(model, r"(?<!\.gate)\.weight$", partial(encode, group)), file_of=file_of)


RECIPES = [
    Recipe("colibri-rows", "grouped-int4", partial(container, hidden=64, group=None)),
    Recipe("colibri-g64", "grouped-int4", partial(container, hidden=160, group=64)),
    Recipe("colibri-g32-indexer", "grouped-int4", partial(container, hidden=64, group=32, indexer=True)),
]
