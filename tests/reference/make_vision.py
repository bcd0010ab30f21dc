#!/usr/bin/env python3
"""Write the `vision` group: tiny models that can see, and one conversation with two pictures for all of them.

llama.cpp's source and its gguf-py folder must be on PYTHONPATH.
"""

import hashlib
import json
import logging
from base64 import b64encode
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from io import BytesIO
from pathlib import Path
from random import Random

import torch
from PIL import Image

import vision_forms
import vision_libraries
from bounds import FLOAT_BOUND
from checkpoint import Checkpoint, Json, text_config, write_json
from make import arguments, emptied
from vision_families import BUILDS
from vision_libraries import Prompt
from vision_omissions import OMISSIONS

SHAPES = [(61, 45), (23, 37)]


def picture(rng: Random, size: tuple[int, int]) -> Image.Image:
    """Random blocks of colour. Their hard edges tell one resampling filter from another."""
    blocks = size[0] // 3, size[1] // 3
    return Image.frombytes("RGB", blocks, rng.randbytes(3 * blocks[0] * blocks[1])).resize(size, Image.NEAREST)


def conversation(first: Json, second: Json) -> list[Json]:
    before, between, after = ({"type": "text", "text": text} for text in ("See this:\n", "\nWhat is it?", "And now?"))
    return [
        {"role": "user", "content": [before, first, between]},
        {"role": "assistant", "content": "Dots."},
        {"role": "user", "content": [second, after]},
    ]


def openai_part(image: Image.Image) -> Json:
    file = BytesIO()
    image.save(file, "PNG")
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"}}


def described(view: torch.Tensor, black: int) -> Json:
    """A view's size, and the digest of the bytes that its pixels were normalized from."""
    levels = 255 * (view - black) / (1 - black)
    assert (levels - levels.round()).abs().max() < 1e-3
    digest = hashlib.sha256(levels.round().byte().contiguous().numpy().tobytes()).hexdigest()
    return {"width": view.shape[2], "height": view.shape[1], "black": black, "sha256": digest}


def expectation(model: Checkpoint, prompt: Prompt, logprobs: torch.Tensor, source: str) -> Json:
    return {
        "group": "vision",
        "loaded": True,
        "layers": text_config(model.config)["num_hidden_layers"],
        "diagnostics": [],
        "messages": "../messages.json",
        "views": [described(view, prompt.black) for view in prompt.views],
        "tokens": prompt.tokens,
        "logprobs": vision_forms.rounded(logprobs),
        "source": source,
    }


def prove(name: str, folder: Path, prompt: Prompt, wanted: torch.Tensor) -> None:
    for mechanism, omission in OMISSIONS[name].items():
        peer = vision_libraries.load(folder, prompt)
        with omission(peer):
            error = (peer.logprobs() - wanted).abs().mean().item()
        print(f"{name:16} without the {mechanism:26} {error:.2f}", flush=True)
        assert error > 2 * FLOAT_BOUND, f"{name} would not notice the absence of the {mechanism}"


def write_family(name: str, out: Path, rng: Random, pictures: list[Image.Image]) -> None:
    model = BUILDS[name](rng)
    folder = model.write(emptied(out / name))
    prompt = vision_libraries.prompt(folder, conversation({"type": "image"}, {"type": "image"}), pictures)
    peer = vision_libraries.load(folder, prompt)
    wanted = peer.logprobs()
    write_json(folder / "expected.json", expectation(model, prompt, wanted, peer.source))
    prove(name, folder, prompt, wanted)

    def write_form(prefix: str, write: Callable[[Path], Json]) -> None:
        folder = emptied(out / f"{prefix}-{name}")
        write_json(folder / "expected.json", expectation(model, prompt, wanted, peer.source) | write(folder))

    write_form("gguf", partial(vision_forms.write_gguf, model))
    if name in vision_forms.MLX_FORMS:
        write_form("mlx", partial(vision_forms.write_mlx, folder, prompt, wanted))


def main() -> None:
    args = arguments(__doc__)
    logging.disable(logging.WARNING)
    args.out.mkdir(parents=True, exist_ok=True)
    rng = Random(f"{args.seed}/pictures")
    pictures = [picture(rng, size) for size in SHAPES]
    (args.out / "messages.json").write_text(json.dumps(conversation(*map(openai_part, pictures)), indent=1) + "\n")
    names = [name for name in BUILDS if fnmatchcase(name, args.only)]
    if not names:
        raise SystemExit(f"no case matches {args.only}")
    for name in names:
        write_family(name, args.out, Random(f"{args.seed}/{name}"), pictures)


if __name__ == "__main__":
    main()
