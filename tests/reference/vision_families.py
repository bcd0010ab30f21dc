"""Tiny models that can see: each family's published folder, with its tokenizer, template and processor's config."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from random import Random

import torch
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

import families
import newer
import siblings
import vision_libraries
from checkpoint import Checkpoint, Json, Tensors
from families import TIED
from parts import body, latent, layer_types
from vision_libraries import TOWER_TENSORS
from weights import randomised, uneven

PATCH = 4
PIXELS: Json = {
    "do_convert_rgb": True,
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
SMALL = {"num_hidden_layers": 2, "intermediate_size": 32}
ONE_KEY_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}
SIGLIP: Json = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_channels": 3,
    "patch_size": PATCH,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
ALIGNED_TOWER = {"hidden_size": 32, "intermediate_size": 64}  # Its rows are whole blocks, so it can be quantized.
CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"


class Vocabulary:
    """The bytes, a family's special tokens, and one merge: two newlines, which can span the edge of a picture."""

    def __init__(self, special: list[str], template: str, **named: str) -> None:
        symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
        self.tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(special)
        usual = {name: named.pop(name, None) for name in ("bos_token", "eos_token", "pad_token")}
        self.ids: Json = {f"{name}_id": token and self[token] for name, token in usual.items()}
        self.ids["vocab_size"] = self.tokenizer.get_vocab_size()
        self.settings = {"tokenizer_class": "PreTrainedTokenizerFast", **usual, "extra_special_tokens": named}
        self.settings["chat_template"] = template

    def __getitem__(self, token: str) -> int:
        return self.tokenizer.token_to_id(token)

    def files(self) -> dict[str, Json]:
        return {"tokenizer.json": json.loads(self.tokenizer.to_str()), "tokenizer_config.json": self.settings}


def template(start: str, head: str, picture: str, tail: str, prompt: str, text_filter: str = "") -> str:
    """A chat template that takes a message's content as a string or as a list of parts."""
    return (
        f"{start}{{% for message in messages %}}{head}"
        f"{{% if message['content'] is string %}}{{{{ message['content']{text_filter} }}}}"
        f"{{% else %}}{{% for part in message['content'] %}}{{% if part['type'] == 'image' %}}{picture}"
        f"{{% elif part['type'] == 'text' %}}{{{{ part['text']{text_filter} }}}}{{% endif %}}{{% endfor %}}"
        f"{{% endif %}}{tail}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def chatml(markers: list[str], picture: str, **named: str) -> Vocabulary:
    text = template("", "<|im_start|>{{ message['role'] }}\n", picture, "<|im_end|>\n", "<|im_start|>assistant\n")
    return Vocabulary(CHATML + markers, text, eos_token="<|im_end|>", pad_token="<|endoftext|>", **named)


def gemma_vocabulary(turn: str, end: str, picture: str, **named: str) -> Vocabulary:
    head = turn + "{{ 'model' if message['role'] == 'assistant' else message['role'] }}\n"
    text = template("{{ bos_token }}", head, picture, f"{end}\n", f"{turn}model\n", " | trim")
    special = ["<pad>", "<bos>", turn, end, *named.values()]
    return Vocabulary(special, text, bos_token="<bos>", eos_token=end, pad_token="<pad>", **named)


def draw(name: str, blank: torch.Tensor) -> torch.Tensor:
    """A tower's tensor. Tables are about as large as patches, and attention is sharp enough for RoPE to matter."""
    unit = torch.rand(blank.shape)
    if name.endswith(("_min", "_max")):
        return (0.8 + 0.6 * unit) * (1 if name.endswith("_max") else -1)
    if name.endswith("std_bias"):
        return 8 * (unit - 0.5)
    if name.endswith("std_scale"):
        return 0.1 + 0.3 * unit
    if blank.ndim == 1:
        is_scale = name.endswith("weight") and "soft_emb_norm" not in name
        return (is_scale + 0.8 * (unit - 0.5)) * (0.6 if "k_norm" in name else 1)
    if re.search("position_embedding|pos_emb", name):
        return 0.5 * torch.randn(blank.shape)
    inputs = len(blank) if name.endswith("mm_input_projection_weight") else blank[0].numel()
    return uneven(blank.shape) / inputs**0.5 * (1.5 if re.search(r"qkv|[qkv]_proj|patch_embed", name) else 1)


def seeing(model: Checkpoint, words: Vocabulary, settings: Json, files: dict[str, Json]) -> Checkpoint:
    """`model` with `settings` in its config, and the random tower that they describe in place of any other."""
    config = model.config | settings
    blank = BLANKS.get(config["model_type"], blank_transformers)(config)
    text = {name: tensor for name, tensor in model.tensors.items() if not re.search(TOWER_TENSORS, name)}
    tower = {name: draw(name, blank[name]).bfloat16() for name in sorted(blank)}
    return Checkpoint(config, text | tower, sidecars=words.files() | files)


PUBLISHED_NAMES = {
    "gemma3": {
        r"^model\.vision_tower\.(vision_model\.)?": "vision_tower.vision_model.",
        r"^model\.multi_modal": "multi_modal",
    },
    "gemma4_unified": {r"embed_vision\.(?=patch|pos)": "vision_embedder.", r"multimodal_embedder\.": ""},
    "kimi_vl": {r"\.attn\.": ".", r"tower\.(?=blocks|final)": "tower.encoder."},
    "youtu_vl": {r"^vision_tower\.merger": "merger", "^vision_tower": "siglip2.vision_model"},
}


def published(kind: str, tensors: Tensors) -> Tensors:
    for pattern, replacement in PUBLISHED_NAMES.get(kind, {}).items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def blank_transformers(config: Json) -> Tensors:
    tensors = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**deepcopy(config))).state_dict()
    return published(config["model_type"], {name: it for name, it in tensors.items() if re.search(TOWER_TENSORS, name)})


def blank_mlx(config: Json) -> Tensors:
    arrays = tree_flatten(vision_libraries.mlx_tower(config).parameters())
    tensors = {name: torch.empty(array.shape) for name, array in arrays if re.search(TOWER_TENSORS, name)}
    channels_first = {name: it.permute(0, 3, 1, 2) if it.ndim == 4 else it for name, it in tensors.items()}
    return published(config["model_type"], channels_first)


BLANKS = {"kimi_vl": blank_mlx, "youtu_vl": blank_mlx}


def idefics3(rng: Random) -> Checkpoint:
    """SmolVLM. Its template has no space after the role if a picture comes first."""
    is_picture_first = "message['content'] is not string and message['content'][0]['type'] == 'image'"
    head = "{{ message['role'] | capitalize }}{{ ':' if " + is_picture_first + " else ': ' }}"
    text = template("<|im_start|>", head, "<image>", "<end_of_utterance>\n", "Assistant:")
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = [*CHATML, "<global-img>", *tiles, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    words = Vocabulary(special, text, bos_token="<|im_start|>", eos_token="<end_of_utterance>", pad_token="<|im_end|>")
    decoder = randomised(rng, body(rng, "llama", "VLlama3", head_dim=16) | words.ids | SMALL | ONE_KEY_HEAD)
    model = newer.wrapped(decoder, "Idefics3", "model.text_model.", {}, {})
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    settings = {
        "model_type": "idefics3",
        "text_config": decoder.config,
        "vision_config": SIGLIP | sizes | ALIGNED_TOWER | {"model_type": "idefics3", "image_size": 32},
        "scale_factor": 4,
        "image_token_id": words["<image>"],
    }
    tiling = {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": True, "do_pad": True}
    files: dict[str, Json] = {
        "preprocessor_config.json": PIXELS | sizes | tiling | {"resample": 1},
        "processor_config.json": {"image_seq_len": 4, "processor_class": "Idefics3Processor"},
        "chat_template.json": {"chat_template": text},
    }
    return seeing(model, words, settings, files)


def qwen(model: Checkpoint, words: Vocabulary, tower: Json) -> Checkpoint:
    """The range of areas is so narrow that one picture shrinks and the other grows."""
    shared = {"patch_size": PATCH, "temporal_patch_size": 2}
    vision: Json = shared | {
        "model_type": model.config["model_type"],
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_heads": 2,
        "in_channels": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "spatial_merge_size": 2,
        "num_position_embeddings": 36,
        "out_hidden_size": 32,
        "deepstack_visual_indexes": [],
    }
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    settings: Json = {key: words[marker] for key, marker in zip(keys, QWEN_MARKERS, strict=True)}
    processor = shared | {
        "size": {"longest_edge": 1600, "shortest_edge": 1024},
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    return seeing(model, words, settings | {"vision_config": vision | tower}, {"preprocessor_config.json": processor})


def qwen3_5_decoder(rng: Random, words: Vocabulary) -> Checkpoint:
    """Its one attention layer is made strong and rotates half of each head, so that positions matter."""
    rope = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    settings = SMALL | layer_types("linear", "full") | {"full_attention_interval": 2, "mtp_num_hidden_layers": 0}
    settings |= ONE_KEY_HEAD | {"linear_value_head_dim": 8}
    settings["rope_parameters"] = rope | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    model = newer.qwen3_5(rng, settings=TIED | words.ids | settings)
    model.tensors["model.language_model.layers.1.self_attn.o_proj.weight"] *= 4
    return model


def qwen3_5(rng: Random) -> Checkpoint:
    words = chatml(QWEN_MARKERS, QWEN_PICTURE)
    return qwen(qwen3_5_decoder(rng, words), words, {})


def qwen3_vl(rng: Random) -> Checkpoint:
    words = chatml(QWEN_MARKERS, QWEN_PICTURE)
    sizes = SMALL | ONE_KEY_HEAD | {"num_hidden_layers": 3}
    decoder = randomised(rng, body(rng, "qwen3", "Qwen3", head_dim=16) | TIED | words.ids | sizes)
    tower = {"depth": 4, "deepstack_visual_indexes": [0, 2]}
    return qwen(siblings.inside_qwen3_vl(decoder, "qwen3_vl", "Qwen3VL"), words, tower)


def gemma3(rng: Random) -> Checkpoint:
    """The tower has the published head size. A picture is longer than the sliding window."""
    markers = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    words = gemma_vocabulary("<start_of_turn>", "<end_of_turn>", "<start_of_image>", **markers)
    sizes = {"hidden_size": 72, "num_attention_heads": 1, "num_hidden_layers": 1, "patch_size": 6, "image_size": 48}
    settings: Json = {f"{name}_index": words[marker] for name, marker in markers.items()}
    settings |= {
        "vision_config": SIGLIP | sizes | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "mm_tokens_per_image": 16,
    }
    resize = {"size": {"height": 48, "width": 48}, "resample": 2, "do_pan_and_scan": None, "image_seq_length": 16}
    files = {
        "preprocessor_config.json": PIXELS | resize | {"image_processor_type": "Gemma3ImageProcessor"},
        "processor_config.json": {"image_seq_length": 16, "processor_class": "Gemma3Processor"},
    }
    # A GGUF stores none of these, so they are the published ones.
    implied = {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6, "rope_local_base_freq": 10000.0}
    decoder = newer.gemma3(rng, **words.ids, **ONE_KEY_HEAD, **implied, num_hidden_layers=6, intermediate_size=16)
    return seeing(decoder, words, settings, files)


def gemma4(rng: Random, text: Json, vision: Json, name: str = "Gemma4") -> Checkpoint:
    """70 tokens are the fewest that Gemma 4's processor allows."""
    markers = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    audio = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    words = gemma_vocabulary("<|turn>", "<turn|>", "<|image|>", **markers, **audio)
    small = SMALL | layer_types("sliding", "full") | {"num_attention_heads": 2}
    model = newer.gemma4(rng, small | text | words.ids | {"vocab_size_per_layer_input": words.ids["vocab_size"]})
    if name == "Gemma4Unified":
        model = siblings.unified(model)
    sizes = {"patch_size": PATCH, "pooling_kernel_size": 3}
    settings: Json = {f"{key}_id": words[marker] for key, marker in markers.items()}
    settings |= {"vision_config": vision | sizes | {"rms_norm_eps": 1e-6}, "audio_config": None}
    unscaled = {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    resize = {"image_processor_type": f"{name}ImageProcessor", "max_soft_tokens": 70, "resample": 3}
    processor = {"image_processor": PIXELS | unscaled | sizes | resize, "processor_class": f"{name}Processor"}
    return seeing(model, words, settings, {"processor_config.json": processor | {"image_seq_length": 70}})


GEMMA4_TOWER: Json = {
    "model_type": "gemma4_vision",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "hidden_activation": "gelu_pytorch_tanh",
    "position_embedding_size": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "use_clipped_linears": False,
    "standardize": False,
}
TWO_WAY = {"use_bidirectional_attention": "vision"}


def gemma4_causal(rng: Random) -> Checkpoint:
    """The E2B layout: per-layer inputs, causal pictures, and clamps around the tower's linears."""
    text = layer_types("sliding", "full", "sliding") | {
        "num_global_key_value_heads": None,
        "num_key_value_heads": 1,
        "attention_k_eq_v": False,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 1,
        "use_bidirectional_attention": None,
    }
    return gemma4(rng, text, GEMMA4_TOWER | {"use_clipped_linears": True})


def gemma4_two_way(rng: Random) -> Checkpoint:
    """The 31B layout: two-way pictures that are longer than the sliding window, and a standardized tower."""
    return gemma4(rng, TWO_WAY, GEMMA4_TOWER | {"standardize": True})


def gemma4_unified(rng: Random) -> Checkpoint:
    sizes = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 24, "model_patch_size": 3 * PATCH}
    return gemma4(rng, TWO_WAY, sizes | {"model_type": "gemma4_unified_vision"}, "Gemma4Unified")


def kimi_vl(rng: Random) -> Checkpoint:
    """One picture shrinks to the limit of patches, and both are padded."""
    media = ["<|media_start|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"]
    roles = ["<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>", "[PAD]"]
    head = "<|im_{{ message['role'] }}|>{{ message['role'] }}<|im_middle|>"
    picture = "<|media_start|>image<|media_content|><|media_pad|><|media_end|>"
    text = template("", head, picture, "<|im_end|>", "<|im_assistant|>assistant<|im_middle|>")
    words = Vocabulary(roles + media, text, eos_token="<|im_end|>", pad_token="[PAD]")
    routing = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}  # No choice, so no ties.
    config = families.moonlight_config(rng) | routing | words.ids | SMALL
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    table = {"init_pos_emb_height": 6, "init_pos_emb_width": 6, "merge_kernel_size": [2, 2]}
    deep = SIGLIP | {"num_hidden_layers": 3}  # With fewer, llama.cpp's converter has no name for `linear_2`.
    settings = {
        "vision_config": {"model_type": "moonvit"} | {key: deep[key] for key in sizes} | table,
        "media_placeholder_token_id": words["<|media_pad|>"],
    }
    processor = {
        "in_token_limit": 100,
        "patch_size": PATCH,
        "num_pooled_tokens": 1024,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "pad_input": True,
    }
    model = families.inside_kimi_vl(randomised(rng, config))
    return seeing(model, words, settings, {"preprocessor_config.json": processor})


def minicpmv4_6(rng: Random) -> Checkpoint:
    """One picture has two rows of slices, and the other has none."""
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for name in ("image", "slice", "image_id"):
        named |= {f"{name}_start_token": f"<{name}>", f"{name}_end_token": f"</{name}>"}
    words = chatml(list(named.values()), "<|image_pad|>", **named)
    model = qwen3_5_decoder(rng, words)
    sizes = {"num_hidden_layers": 3, "image_size": 28}
    settings = {
        "architectures": ["MiniCPMV4_6ForConditionalGeneration"],
        "model_type": "minicpmv4_6",
        "vision_config": SIGLIP | sizes | {"model_type": "minicpmv4_6_vision"},
        "drop_vision_last_layer": False,
        "insert_layer_id": 1,
        "image_size": 1120,
        "image_token_id": words["<|image_pad|>"],
        "video_token_id": words["<|video_pad|>"],
    }
    processor = {
        "image_processor_type": "MiniCPMV4_6ImageProcessor",
        "processor_class": "MiniCPMV4_6Processor",
        "max_slice_nums": 9,
        "scale_resolution": 32,
        "patch_size": PATCH,
        "use_image_id": True,
        "slice_mode": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return seeing(model, words, settings, {"preprocessor_config.json": processor})


def youtu_vl(rng: Random) -> Checkpoint:
    """The published config is flat. The tower's windows do not divide either picture."""
    words = chatml(QWEN_MARKERS, QWEN_PICTURE)
    config = body(rng, "youtu", "Youtu") | latent(rng) | TIED | words.ids | SMALL | {"pad_token_id": None}
    windows = {"window_size": 8 * PATCH, "fullatt_block_indexes": [1], "num_hidden_layers": 3}
    merger = {"model_type": "siglip2_vision_model", "out_hidden_size": 32, "spatial_merge_size": 2}
    settings = {
        "architectures": ["YoutuVLForConditionalGeneration"],
        "model_type": "youtu_vl",
        "vision_config": SIGLIP | windows | merger | {"num_patches": 4096},
        "image_token_id": words["<|image_pad|>"],
        "video_token_id": words["<|video_pad|>"],
    }
    resize = {"image_processor_type": "Siglip2ImageProcessorFast", "max_num_patches": 256, "patch_size": PATCH}
    model = randomised(rng, config | {"rope_interleave": True})
    return seeing(model, words, settings, {"preprocessor_config.json": PIXELS | resize | {"resample": 2}})


BUILDS: dict[str, Callable[[Random], Checkpoint]] = {
    "idefics3": idefics3,
    "qwen3_5": qwen3_5,
    "qwen3_vl": qwen3_vl,
    "gemma3": gemma3,
    "gemma4-causal": gemma4_causal,
    "gemma4-two-way": gemma4_two_way,
    "gemma4_unified": gemma4_unified,
    "kimi_vl": kimi_vl,
    "minicpmv4_6": minicpmv4_6,
    "youtu_vl": youtu_vl,
}
