#!/usr/bin/env python3
"""Write the `gguf` group. llama.cpp's source and its gguf-py folder must be on PYTHONPATH."""

import logging
from fnmatch import fnmatchcase
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory

import inputs
import libraries
import llama_peer
from bounds import QUANTIZED_BOUND, REFERENCE_BOUND
from broken import diagnostic
from checkpoint import Json, text_config, write_json
from gguf_file import Gguf, Quantizer, convert
from gguf_recipes import RECIPES, GgufRecipe
from make import arguments, emptied

AGREEMENT = REFERENCE_BOUND / 4
GELU_AGREEMENT = 0.01


def llama_cpp_logprobs(file: Gguf, tokens: list[int]) -> list[float]:
    with TemporaryDirectory() as scratch:
        return llama_peer.logprobs(file.write(Path(scratch))[0], tokens)


def errors(found: list[float], wanted: list[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(found, wanted, strict=True)]


def write_case(recipe: GgufRecipe, folder: Path, rng: Random) -> Json:
    quantizer = Quantizer(recipe.kinds)
    source = quantizer.rounded(recipe.build(rng))
    file = recipe.older(quantizer.packed(convert(source, recipe.file_type, {}, **recipe.options)))
    parts = file.write(folder, recipe.tensors_a_part)

    model = libraries.load_copy(source, recipe.library)
    tokens = inputs.choose(model, rng)
    wanted = model.logprobs(tokens).tolist()
    stored = Gguf.read(*parts).with_keys(dict(recipe.by_size))
    exact = llama_cpp_logprobs(stored.dequantized(), tokens)  # On any type but f32 it rounds the activations.
    gap, rounding = max(errors(exact, wanted)), fmean(errors(llama_cpp_logprobs(stored, tokens), exact))
    print(f"{folder.name:32} from {recipe.library} {gap:.1e}, rounding {rounding:.3f}", flush=True)
    differs = gap > (GELU_AGREEMENT if recipe.gelu else AGREEMENT)
    assert differs == recipe.llama_cpp_errs, f"llama.cpp is {gap} from {model.source}"
    assert rounding <= QUANTIZED_BOUND, "llama.cpp's own kernels miss the fast bound"

    from_source = recipe.llama_cpp_errs or recipe.gelu
    expected = {
        "group": "gguf",
        "file": parts[0].name,
        "loaded": True,
        "layers": text_config(source.config)["num_hidden_layers"],
        "diagnostics": recipe.diagnostics,
        "tokens": tokens,
        "logprobs": [round(value, 6) for value in (wanted if from_source else exact)],
        "source": model.source if from_source else llama_peer.SOURCE,
    }
    write_json(folder / "expected.json", expected)
    return expected


def write_damaged(split: Path, expected: Json) -> None:
    """The split set with its last file cut short, and without it."""
    last = max(split.glob("*.gguf")).name
    refused = {
        "loaded": False,
        "layers": None,
        "diagnostics": [diagnostic("file-corrupt", subject=last)],
        "tokens": [1, 2],
        "logprobs": None,
        "source": "specification",
        "weights": f"../{split.name}",
    }
    for name, edit in {"truncated": {"truncate": last, "by": 100}, "missing": {"remove": last}}.items():
        folder = emptied(split.with_name(f"{split.name}-{name}"))
        write_json(folder / "expected.json", expected | refused | {"edits": [edit]})


def main() -> None:
    args = arguments(__doc__)
    logging.disable(logging.WARNING)
    args.out.mkdir(parents=True, exist_ok=True)
    chosen = {name: recipe for recipe in RECIPES if fnmatchcase(name := f"gguf-{recipe.name}", args.only)}
    if not chosen:
        raise SystemExit(f"no case matches {args.only}")
    for name, recipe in chosen.items():
        expected = write_case(recipe, emptied(args.out / name), Random(f"{args.seed}/{name}"))
        if recipe.tensors_a_part:
            write_damaged(args.out / name, expected)


if __name__ == "__main__":
    main()
