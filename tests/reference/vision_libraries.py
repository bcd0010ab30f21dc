"""Run a model that can see on a conversation with pictures, in f32, with transformers and mlx-vlm."""

import json
import math
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import torch
import transformers
from mlx_vlm.models import kimi_vl, youtu_vl
from mlx_vlm.models.kimi_vl.kimi_vl import KimiVLMultiModalProjector
from mlx_vlm.models.kimi_vl.processing_kimi_vl import KimiVLImageProcessor
from PIL import Image
from transformers import AutoModelForImageTextToText, PreTrainedTokenizerFast, ProcessorMixin

import decode
import libraries
from arrays import to_mlx, to_torch
from checkpoint import Checkpoint, Json

TOWER_TENSORS = "vision|visual|multi_modal|merger|connector|siglip2"
TRANSFORMERS = f"transformers {version('transformers')}"
MLX_VLM = f"mlx-vlm {version('mlx-vlm')}"
NO_VIDEO = SimpleNamespace(slice_mode=False, downsample_mode="16x")  # The real video processors need torchvision.


@dataclass
class Prompt:
    tokens: list[int]
    inputs: dict[str, Any]
    """The arguments of the model, as the processor gives them."""
    views: list[torch.Tensor]
    """The tiles, slices or whole pictures that the tower is given, channels first, from `black` to 1."""
    black: int = -1


@dataclass
class Peer:
    """A model in another library, with the prompt that its processor has made."""

    network: Any
    prompt: Prompt
    source: str
    tower: Any = None
    """mlx-vlm's tower, for a family that transformers has only the decoder of."""

    def logits(self) -> torch.Tensor:
        if self.tower is None:
            return self.network(**self.prompt.inputs | self.masks(), use_cache=False).logits[0]
        ids = torch.tensor(self.prompt.tokens)
        embeddings = self.network.get_input_embeddings()(ids)
        embeddings[ids == self.tower.image_token] = to_torch(self.tower(self.prompt.inputs))
        return self.network(inputs_embeds=embeddings[None], use_cache=False).logits[0]

    def masks(self) -> dict[str, Any]:
        """The unified Gemma 4 has two masks in transformers. This is the one that its documentation describes."""
        config, types = self.network.config, self.prompt.inputs.get("mm_token_type_ids")
        if config.model_type != "gemma4_unified" or types is None:
            return {}
        shape = torch.empty(*types.shape, 0)
        return {"attention_mask": self.network.create_masks_for_generate(config, shape, None, None, None, types)}

    def logprobs(self) -> torch.Tensor:
        with torch.no_grad():
            return logprobs(self.logits(), self.prompt.tokens)


def logprobs(logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    assert logits.dtype == torch.float32
    return logits[:-1].double().log_softmax(-1).gather(1, torch.tensor(tokens)[1:, None])[:, 0]


def load(folder: Path, prompt: Prompt) -> Peer:
    model = Checkpoint.read(folder)
    if model.config["model_type"] in MLX_TOWERS:
        source = f"{MLX_VLM} for the tower, {TRANSFORMERS} for the decoder"
        return Peer(decoder_alone(model), prompt, source, loaded_mlx_tower(model))
    plain = {"dtype": torch.float32, "attn_implementation": "eager"}
    network, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True, **plain)
    assert not report["missing_keys"] and not report["unexpected_keys"], f"transformers and {folder} differ: {report}"
    return Peer(network, prompt, TRANSFORMERS)


def decoder_alone(model: Checkpoint) -> Any:
    if decode.needed(model.config):
        return libraries.load_copy(model, "transformers").network
    config = {key: value for key, value in model.config.items() if key != "vision_config"}
    tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search(TOWER_TENSORS, name)}
    return libraries.load_copy(Checkpoint(config | {"model_type": "youtu"}, tensors), "transformers").network


def torch_bicubic(table: mx.array, size: tuple[int, int]) -> mx.array:
    return to_mlx(torch.nn.functional.interpolate(to_torch(table), size=size, mode="bicubic"))


class KimiTower(nn.Module):
    """mlx-vlm's tower, with the makers' arithmetic in the three places where mlx-vlm departs from it."""

    def __init__(self, config: Json) -> None:
        super().__init__()
        vision = config["vision_config"]
        spelled = {"depth": "num_hidden_layers", "embed_dim": "hidden_size", "num_heads": "num_attention_heads"}
        settings = kimi_vl.VisionConfig.from_dict(vision | {key: vision[own] for key, own in spelled.items()})
        whole = kimi_vl.ModelConfig(kimi_vl.TextConfig.from_dict(config["text_config"]), settings, "kimi_vl")
        self.vision_tower = kimi_vl.VisionModel(settings)
        self.multi_modal_projector = KimiVLMultiModalProjector(whole)
        self.image_token = config["media_placeholder_token_id"]
        self.vision_tower.final_layernorm.eps = 1e-5
        for block in self.vision_tower.blocks:
            block.norm0.eps = block.norm1.eps = 1e-5
            block.mlp.activation_fn = nn.GELU("tanh")

    def renamed(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return self.vision_tower.sanitize(kimi_vl.Model.sanitize(self, weights))

    def __call__(self, inputs: dict[str, Any]) -> mx.array:
        with patch.object(kimi_vl.vision, "bicubic_interpolate", torch_bicubic):
            cells = self.vision_tower(inputs["pixel_values"].transpose(0, 2, 3, 1), inputs["image_grid_hws"])
        return self.multi_modal_projector(cells)


class YoutuTower(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        self.config = youtu_vl.ModelConfig.from_dict(deepcopy(config))
        self.vision_tower = youtu_vl.VisionModel(self.config.vision_config)
        self.image_token = config["image_token_id"]

    def renamed(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return youtu_vl.Model.sanitize(self, weights)

    def __call__(self, inputs: dict[str, Any]) -> mx.array:
        return self.vision_tower(inputs["pixel_values"], inputs["spatial_shapes"])


MLX_TOWERS = {"kimi_vl": KimiTower, "youtu_vl": YoutuTower}


def mlx_tower(config: Json) -> Any:
    return MLX_TOWERS[config["model_type"]](config)


def loaded_mlx_tower(model: Checkpoint) -> Any:
    tower = mlx_tower(model.config)
    weights = {name: to_mlx(it.float()) for name, it in model.tensors.items() if re.search(TOWER_TENSORS, name)}
    return tower.load_weights(list(tower.renamed(weights).items()))


def prompt(folder: Path, messages: list[Json], pictures: list[Image.Image]) -> Prompt:
    """What the family's processor makes of a conversation, from the files in `folder`."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    return PROCESSORS[kind](folder, tokenizer, text, pictures)


def pil_processor(family: str, name: str, folder: Path, **settings: int) -> Any:
    """The processor that resizes with Pillow. The other one, for torchvision, gives slightly different pixels."""
    module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    return getattr(module, f"{name}ImageProcessorPil").from_pretrained(folder, **settings)


def processed(name: str, text: str, pictures: list[Image.Image], **parts: Any) -> dict[str, Any]:
    """Runs one of transformers' processors, without its check that the parts for video and audio are real."""
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        processor = getattr(transformers, f"{name}Processor")(**parts)
    return dict(processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))


def with_views(inputs: dict[str, Any], views: list[torch.Tensor]) -> Prompt:
    return Prompt(inputs["input_ids"][0].tolist(), inputs, views)


def read(folder: Path, name: str) -> Json:
    return json.loads((folder / name).read_text())


def idefics3_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    parts = {"image_processor": pil_processor("idefics3", "Idefics3", folder), "tokenizer": tokenizer}
    length = read(folder, "processor_config.json")["image_seq_len"]
    inputs = processed("Idefics3", text, pictures, **parts, image_seq_len=length)
    return with_views(inputs, list(inputs["pixel_values"][0]))


def gemma3_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    parts = {"image_processor": pil_processor("gemma3", "Gemma3", folder), "tokenizer": tokenizer}
    length = read(folder, "processor_config.json")["image_seq_length"]
    inputs = processed("Gemma3", text, pictures, **parts, image_seq_length=length)
    return with_views(inputs, list(inputs["pixel_values"]))


def gemma4_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    """The unified model has no processor for Pillow. Gemma 4's gives the same patches if it makes them whole cells."""
    vision = read(folder, "config.json")["vision_config"]
    cells = {"patch_size": vision["model_patch_size"], "pooling_kernel_size": 1} if "mm_embed_dim" in vision else {}
    images = pil_processor("gemma4", "Gemma4", folder, **cells)
    others = {"feature_extractor": None, "video_processor": NO_VIDEO}
    inputs = processed("Gemma4", text, pictures, image_processor=images, tokenizer=tokenizer, **others)
    views, side = [], images.patch_size
    for patches, positions in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        columns, rows = (positions.amax(0) + 1).tolist()
        grid = patches[: rows * columns].view(rows, columns, side, side, 3)
        views.append(grid.permute(4, 0, 2, 1, 3).reshape(3, rows * side, -1))
    return replace(with_views(inputs, views), black=0)


def qwen_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    images = pil_processor("qwen2_vl", "Qwen2VL", folder)
    parts = {"image_processor": images, "tokenizer": tokenizer, "video_processor": NO_VIDEO}
    inputs = processed("Qwen3VL", text, pictures, **parts)
    views, side, grids = [], images.patch_size, inputs["image_grid_thw"]
    for patches, (_, rows, columns) in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True):
        first_frame = patches.view(rows // 2, columns // 2, 2, 2, 3, 2, side, side)[..., 0, :, :]
        views.append(first_frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, -1))
    return with_views(inputs, views)


def minicpm_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    images = pil_processor("minicpmv4_6", "MiniCPMV4_6", folder)
    parts = {"image_processor": images, "tokenizer": tokenizer, "video_processor": NO_VIDEO}
    inputs = processed("MiniCPMV4_6", text, pictures, **parts)
    side, grids = images.patch_size, inputs["target_sizes"]
    strips = inputs["pixel_values"][0].split((grids.prod(1) * side).tolist(), -1)
    rows = grids[:, 0].tolist()
    views = [it.unflatten(2, (count, -1)).transpose(1, 2).flatten(1, 2) for it, count in zip(strips, rows, strict=True)]
    return with_views(inputs, views)


def expanded(tokenizer: Any, text: str, placeholder: str, grids: mx.array) -> list[int]:
    """The ids of `text`, with one placeholder for every four patches of each picture."""
    counts = iter(rows * columns // 4 for rows, columns in grids.tolist())
    return tokenizer.encode(re.sub(re.escape(placeholder), lambda _: placeholder * next(counts), text))


def kimi_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    images = KimiVLImageProcessor(**read(folder, "preprocessor_config.json"))
    inputs = dict(images(pictures))
    views = [to_torch(images.normalize(images.to_mlx(images.rescale(picture)))) for picture in pictures]
    return Prompt(expanded(tokenizer, text, "<|media_pad|>", inputs["image_grid_hws"]), inputs, views)


def youtu_prompt(folder: Path, tokenizer: Any, text: str, pictures: list[Image.Image]) -> Prompt:
    """Neither library has this processor. It rounds the sides up to whole cells, and keeps a patch's channels last."""
    settings = read(folder, "preprocessor_config.json")
    side, views, patches, grids = settings["patch_size"], [], [], []
    for picture in pictures:
        columns, rows = (2 * math.ceil(length / (2 * side)) for length in picture.size)
        assert rows * columns <= settings["max_num_patches"]
        resized = picture.resize((columns * side, rows * side), settings["resample"])
        pixels = torch.tensor(list(resized.tobytes())).view(rows * side, -1, 3) / 127.5 - 1
        cells = pixels.view(rows // 2, 2, side, columns // 2, 2, side, 3).permute(0, 3, 1, 4, 2, 5, 6)
        views.append(pixels.permute(2, 0, 1))
        patches.append(cells.reshape(rows * columns, -1))
        grids.append((rows, columns))
    inputs = {"pixel_values": to_mlx(torch.cat(patches)), "spatial_shapes": mx.array(grids)}
    return Prompt(expanded(tokenizer, text, "<|image_pad|>", inputs["spatial_shapes"]), inputs, views)


PROCESSORS: dict[str, Callable[[Path, Any, str, list[Image.Image]], Prompt]] = {
    "idefics3": idefics3_prompt,
    "qwen3_5": qwen_prompt,
    "qwen3_vl": qwen_prompt,
    "gemma3": gemma3_prompt,
    "gemma4": gemma4_prompt,
    "gemma4_unified": gemma4_prompt,
    "kimi_vl": kimi_prompt,
    "minicpmv4_6": minicpm_prompt,
    "youtu_vl": youtu_prompt,
}
