"""A model that can see as llama.cpp's converter and mlx-vlm's write it. Each returns its own keys of expected.json."""

import json
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import torch
from mlx.utils import tree_flatten
from mlx_vlm.utils import load_model

import vision_libraries
from arrays import to_mlx, to_torch
from bounds import QUANTIZED_BOUND
from checkpoint import Checkpoint, Json
from gguf_file import convert, convert_projector
from vision_libraries import MLX_VLM, Prompt

MLX_FORMS = ("idefics3", "qwen3_5", "gemma4-two-way")
"""SmolVLM is quantized, with its tower."""
QUANTIZATION = {"group_size": 32, "bits": 8, "mode": "affine"}


def rounded(logprobs: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in logprobs.tolist()]


def pixel_limits(model: Checkpoint) -> dict[str, int]:
    """The converter leaves a processor's limits out, and the published ones would make a tiny model's views huge."""
    settings = model.sidecars.get("preprocessor_config.json") or model.sidecars["processor_config.json"]
    settings = settings.get("image_processor", settings)
    if "shortest_edge" in (size := settings.get("size", {})):
        return {"vision.image_min_pixels": size["shortest_edge"], "vision.image_max_pixels": size["longest_edge"]}
    if "max_soft_tokens" in settings:
        cell = settings["patch_size"] * settings["pooling_kernel_size"]
        return {"vision.image_max_pixels": settings["max_soft_tokens"] * cell**2}
    if "in_token_limit" in settings:
        return {"vision.image_max_pixels": settings["in_token_limit"] * settings["patch_size"] ** 2}
    return {}


def write_gguf(model: Checkpoint, folder: Path) -> Json:
    """The weights stay in bf16, so the results are those of the folder."""
    if model.config["model_type"] == "gemma4_unified":  # The converter insists on a part for audio.
        audio = {"model_type": "gemma4_unified_audio", "audio_embed_dim": 8}
        model = replace(model, config=model.config | {"audio_config": audio})
    convert(model, "MOSTLY_BF16", {"no_mtp": True}).write(folder)
    convert_projector(model, "MOSTLY_BF16").with_keys({**pixel_limits(model)}).write(folder, name="mmproj-model.gguf")
    return {"file": "model.gguf"}


def write_mlx(source: Path, prompt: Prompt, wanted: torch.Tensor, folder: Path) -> Json:
    """The numbers are mlx-vlm's, since converting rounds some weights. They must stay close to `wanted`."""
    network, config = load_model(source), json.loads((source / "config.json").read_text())
    if config["model_type"] == "idefics3":
        nn.quantize(network, **QUANTIZATION)
        config |= {"quantization": QUANTIZATION, "quantization_config": QUANTIZATION}
    tensors = {name: to_torch(array) for name, array in tree_flatten(network.parameters())}
    Checkpoint(config, tensors, format="mlx").write(folder)
    own = {"weights": f"../{source.name}"}
    if config["model_type"] == "gemma4":  # No value has changed, and mlx-vlm masks pictures otherwise.
        return own

    network = load_model(folder)
    network.set_dtype(mx.float32)
    inputs = {key: to_mlx(value) for key, value in prompt.inputs.items() if key != "attention_mask"}
    logits = network(inputs.pop("input_ids"), inputs.pop("pixel_values"), mask=None, **inputs).logits
    found = vision_libraries.logprobs(to_torch(logits[0]), prompt.tokens)
    gap = (found - wanted).abs().mean().item()
    print(f"{folder.name:16} is {gap:.4f} from its source", flush=True)
    assert gap <= QUANTIZED_BOUND, "mlx-vlm computes another model"
    return own | {"logprobs": rounded(found), "source": MLX_VLM}
