#!/usr/bin/env python3
"""Write the cases of draft heads. llama.cpp's source and its gguf-py folder must be on PYTHONPATH."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch

import families
import gguf_recipes
import inputs
import libraries
import newer
import vocabulary
from bounds import REFERENCE_BOUND
from checkpoint import Checkpoint, Json, Tensors, text_config, write_json
from gguf_file import convert
from head_libraries import Head, assistant_of, mlx_vlm_head, transformers_head
from make import arguments, emptied
from parts import layer_types
from weights import draw, randomised

# The lengths of the texts after which a draft is made. The longer one is past every window and every `index_topk`.
LENGTHS = (1, 29)
DRAFTED = 3
# A mistake must move the logits by this much on average.
NOTICED = 10 * REFERENCE_BOUND


@dataclass(frozen=True)
class HeadRecipe:
    name: str
    build: Callable[[Random], Checkpoint]
    head: Callable[[Checkpoint, libraries.Model], Head]
    assistant: Callable[[Random, Json], Checkpoint] | None = None
    ggufs: dict[str, dict[str, bool]] = field(default_factory=lambda: {"model.gguf": {}})
    """The name of each GGUF of the model, with the converter's switches."""


def drawn(config: Json, blank: Tensors) -> Tensors:
    return {name: draw(name, tensor, config).bfloat16() for name, tensor in blank.items()}


def with_trailing_head(model: Checkpoint) -> Checkpoint:
    """`model` with its last layer made into an MTP head. Its norms differ, so that none can stand in for another."""
    model = families.with_trailer(model)
    hidden, layers = model.config["hidden_size"], model.config["num_hidden_layers"]
    blank = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], torch.ones(hidden))
    blank["eh_proj"] = torch.zeros(hidden, 2 * hidden)
    own = drawn(model.config, {f"model.layers.{layers}.{name}.weight": it for name, it in blank.items()})
    lists = {"indexer_types": model.config["indexer_types"][:layers]} if "indexer_types" in model.config else {}
    return replace(model, config=model.config | lists, tensors=model.tensors | own)


def deepseek_v3(rng: Random) -> Checkpoint:
    return with_trailing_head(randomised(rng, families.deepseek_v3_config(rng) | {"num_hidden_layers": 3}))


def glm4_moe(rng: Random) -> Checkpoint:
    return with_trailing_head(families.glm4_moe(rng, num_hidden_layers=3))


def glm_moe_dsa(rng: Random) -> Checkpoint:
    """The head has an indexer of its own though the model's last layer has none, as in GLM-5.2."""
    sharing = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
    return with_trailing_head(gguf_recipes.sparse("glm_moe_dsa", "GlmMoeDsa", sharing, rng))


def with_qwen_head(model: Checkpoint) -> Checkpoint:
    """Adds an MTP head. Its experts are stored one by one, though the model's are stacked."""
    config = text_config(model.config)
    hidden, last = config["hidden_size"], f"model.language_model.layers.{config['num_hidden_layers'] - 1}."
    blank = {name.replace(last, "mtp.layers.0."): it for name, it in model.tensors.items() if last in name}
    blank |= {f"mtp.{it}.weight": torch.zeros(hidden) for it in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head = drawn(config, blank | {"mtp.fc.weight": torch.zeros(hidden, 2 * hidden)})
    if "num_experts" in config:
        experts = "mtp.layers.0.mlp.experts"
        gates, ups = head.pop(f"{experts}.gate_up_proj").chunk(2, 1)
        for part, stack in {"gate": gates, "up": ups, "down": head.pop(f"{experts}.down_proj")}.items():
            head |= {f"{experts}.{index}.{part}_proj.weight": matrix for index, matrix in enumerate(stack)}
    return replace(model, tensors=model.tensors | head)


def qwen3_5(rng: Random) -> Checkpoint:
    return with_qwen_head(newer.qwen3_5(rng, settings=families.TIED | gguf_recipes.SQUARE_MEMORY))


def qwen3_5_moe(rng: Random) -> Checkpoint:
    return with_qwen_head(newer.qwen3_5_moe(rng, **gguf_recipes.SQUARE_MEMORY))


def gemma4(rng: Random) -> Checkpoint:
    """Two layers of each kind have keys of their own, so that it matters which the assistant reads."""
    return newer.gemma4(rng, layer_types("sliding", "full", "sliding", "full") | {"intermediate_size": 16})


def gemma4_assistant(rng: Random, target: Json, ordered: bool = False) -> Checkpoint:
    """With `ordered` embeddings every cluster is chosen, so that every token has its logit."""
    hidden, backbone, clusters = 24, target["hidden_size"], 8
    text = target | layer_types("sliding", "sliding", "full") | {"hidden_size": hidden, "num_attention_heads": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text |= {"num_kv_shared_layers": 0, "final_logit_softcapping": None}
    body = randomised(rng, text, {"q_norm": 0.7}).tensors
    tensors = {name: it for name, it in body.items() if not re.search(r"\.[kv]_(proj|norm)\.", name)}
    blank = {"pre_projection": (hidden, 2 * backbone), "post_projection": (backbone, hidden)}
    if ordered:
        blank["masked_embedding.centroids"] = (clusters, hidden)
        tensors["masked_embedding.token_ordering"] = torch.randperm(vocabulary.SIZE)
    tensors |= drawn(text, {f"{name}.weight": torch.zeros(shape) for name, shape in blank.items()})
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": backbone,
        "use_ordered_embeddings": ordered,
        "num_centroids": clusters,
        "centroid_intermediate_top_k": clusters,
        "tie_word_embeddings": True,
        "text_config": text | {"num_kv_shared_layers": 3},
    }
    return Checkpoint(config, tensors)


APART = {"model.gguf": {}, "mtp-model.gguf": {"mtp_only": True}}
RECIPES = [
    HeadRecipe("qwen3_5", qwen3_5, mlx_vlm_head, ggufs=APART),
    HeadRecipe("qwen3_5_moe", qwen3_5_moe, mlx_vlm_head),
    HeadRecipe("deepseek_v3", deepseek_v3, transformers_head, ggufs={}),  # The converter drops this head.
    HeadRecipe("glm4_moe", glm4_moe, transformers_head),
    HeadRecipe("glm_moe_dsa", glm_moe_dsa, transformers_head),
    HeadRecipe("gemma4", gemma4, assistant_of, gemma4_assistant),
    HeadRecipe("gemma4-shared-kv", newer.gemma4_shared_kv, assistant_of, partial(gemma4_assistant, ordered=True), {}),
]


def choose_draft(head: Head, text: list[int], rng: Random) -> list[int]:
    """Tokens to feed the head after `text`, each the candidate whose top-k decisions are furthest from a tie."""
    fed: list[int] = []
    while len(fed) < DRAFTED:
        candidates = rng.sample(range(vocabulary.SIZE), inputs.CANDIDATES)
        with inputs.margins() as found:
            head.last_logits(text, torch.tensor([[*fed, token] for token in candidates]))
        # The decisions of the target and of the earlier tokens are the same for all candidates.
        margins = [it for rows in found if (it := rows.reshape(inputs.CANDIDATES, -1)[:, -1]).std() > inputs.TIE]
        fed.append(candidates[int(torch.stack(margins).amin(0).argmax()) if margins else 0])
    return fed


def logits(head: Head, text: list[int], fed: list[int]) -> torch.Tensor:
    """A row of logits after each of the tokens that are `fed`."""
    return torch.cat([head.last_logits(text, torch.tensor([fed[: count + 1]])) for count in range(len(fed))])


def mistakes(source: Checkpoint, opened: Callable[[Checkpoint], Head]) -> Iterator[tuple[str, Head]]:
    """Heads that each have one mistake which an implementation could make."""

    def edited(pattern: str, edit: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[tuple[str, Head]]:
        for name, tensor in source.tensors.items():
            if re.search(pattern, name):
                yield name, opened(replace(source, tensors=source.tensors | {name: edit(tensor)}))

    yield from edited(r"(eh_proj|mtp\.fc|pre_projection)\.", lambda it: it.roll(it.shape[1] // 2, 1))
    yield from edited(r"mtp\.(pre_fc_)?norm", lambda it: it - 1)
    yield from edited(r"\.(enorm|hnorm|shared_head\.norm)\.", torch.ones_like)
    yield "position", replace(opened(source), position_error=1)


def write_gguf(model: Checkpoint, path: Path, switches: dict[str, bool]) -> None:
    with TemporaryDirectory() as scratch:
        shutil.copy(convert(model, "MOSTLY_BF16", switches).write(Path(scratch))[0], path)


def write_case(recipe: HeadRecipe, folder: Path, rng: Random) -> None:
    torch.set_grad_enabled(False)
    model = recipe.build(rng)
    assistant = recipe.assistant(rng, text_config(model.config)) if recipe.assistant else None
    model.write(folder)
    for name, switches in recipe.ggufs.items():
        write_gguf(model, folder / name, switches)
    if assistant:
        assistant.write(folder / "assistant")
        write_gguf(assistant, folder / "assistant.gguf", {})

    target, source = libraries.load(folder, "transformers"), assistant or model
    head, tokens = recipe.head(source, target), inputs.choose(target, rng)[: LENGTHS[-1]]
    drafts = []
    for length in LENGTHS:
        fed = choose_draft(head, tokens[:length], rng)
        right = logits(head, tokens[:length], fed)
        drafts.append({"length": length, "fed": fed, "logits": right.double().round(decimals=4).tolist()})
    write_json(folder / "expected.json", {"source": head.source, "tokens": tokens, "drafts": drafts})

    for mistake, wrong in mistakes(source, lambda it: recipe.head(it, target)):
        error = (logits(wrong, tokens, fed) - right).abs().mean()
        print(f"{folder.name:18} {mistake:44} {error:.2f}", flush=True)
        assert error > NOTICED, "the case would not notice this mistake"


def main() -> None:
    args = arguments(__doc__)
    logging.disable(logging.WARNING)
    args.out.mkdir(parents=True, exist_ok=True)
    chosen = [recipe for recipe in RECIPES if fnmatchcase(recipe.name, args.only)]
    if not chosen:
        raise SystemExit(f"no case matches {args.only}")
    for recipe in chosen:
        write_case(recipe, emptied(args.out / recipe.name), Random(f"{args.seed}/heads/{recipe.name}"))


if __name__ == "__main__":
    main()
