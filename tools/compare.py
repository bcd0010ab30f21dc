#!/usr/bin/env python3
"""Compare `sconce score` with another implementation, on a real model and the same ids of prose.txt.

    compare.py record MODEL RECORD.json [--tokens 2000] [--lora ADAPTER]
    compare.py record MODEL RECORD.json --picture FILE
    compare.py check BINARY RECORD.json... [--threads N]

The peer is llama.cpp for a GGUF file, mlx-lm for an MLX folder and transformers in f32 for any other folder.
ADAPTER is a GGUF file for a GGUF, and a PEFT folder for transformers. With a picture, SmolVLM scores a short
conversation about it, and each program builds its own prompt. `check` needs only the standard library.
"""

import argparse
import base64
import json
import math
import mimetypes
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from tempfile import NamedTemporaryFile
from typing import Any
from unittest.mock import patch

TOOLS = Path(__file__).resolve().parent
MEAN_DIFFERENCE = 0.05
MEAN_DIFFERENCE_WITH_PICTURE = 0.02
# How far sconce's perplexity may be below and above the peer's. Finer rounding of activations can lower it.
LOWEST_SHARE, HIGHEST_SHARE = -0.01, 0.005
sys.path.append(str(TOOLS.parent / "tests/reference"))


def record(model: Path, count: int, adapter: Path | None) -> dict[str, object]:
    text = (TOOLS / "prose.txt").read_text()
    if model.is_file():
        import llama_peer

        tokens = llama_peer.tokenize(model, text)[:count]
        peer, logprobs = llama_peer.SOURCE, llama_peer.logprobs(model, tokens, adapter)
    else:
        from tokenizers import Tokenizer

        import libraries

        tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text, add_special_tokens=False).ids[:count]
        quantized = "quantization" in json.loads((model / "config.json").read_text())
        network = libraries.load(model, "mlx-lm" if quantized else "transformers")
        if adapter:
            import peft

            network.network = peft.PeftModel.from_pretrained(network.network, adapter).eval()
        with patch("mlx.core.gather_mm", libraries.gather_mm_by_expert):
            peer, logprobs = network.source, network.logprobs(tokens).tolist()
    lora = str(adapter.absolute()) if adapter else "off"
    return {"model": str(model.absolute()), "lora": lora, "peer": peer, "tokens": tokens, "logprobs": logprobs}


def about(picture: dict[str, Any]) -> list[dict[str, Any]]:
    texts = ["What is written in this picture?", "There are dark letters on a pale background.", "Read the first line."]
    question, answer, follow_up = ({"type": "text", "text": text} for text in texts)
    turns = [("user", [picture, question]), ("assistant", [answer]), ("user", [follow_up])]
    return [{"role": role, "content": parts} for role, parts in turns]


def record_picture(model: Path, picture: Path) -> dict[str, object]:
    import torch
    import transformers
    from transformers.image_utils import load_image
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = json.loads((model / "processor_config.json").read_text())["image_seq_len"]
    processor = transformers.Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(model), tokenizer, rows)
    text = tokenizer.apply_chat_template(about({"type": "image"}), tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[text], images=[[load_image(str(picture))]], return_tensors="pt")
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logprobs = network(**inputs).logits[0].double().log_softmax(-1)
    ids = inputs["input_ids"][0]
    url = f"data:{mimetypes.guess_type(picture)[0]};base64,{base64.b64encode(picture.read_bytes()).decode()}"
    return {
        "model": str(model.absolute()),
        "peer": f"transformers {transformers.__version__}",
        "messages": about({"type": "image_url", "image_url": {"url": url}}),
        "tokens": ids.tolist(),
        "logprobs": logprobs[:-1].gather(1, ids[1:, None])[:, 0].tolist(),
    }


def check(binary: str, file: Path, flags: list[str]) -> bool:
    """Unquantized weights are held to each log-probability, quantized ones to the perplexity."""
    peer = json.loads(file.read_text())
    with NamedTemporaryFile("w") as messages:
        print(json.dumps(peer.get("messages")), file=messages, flush=True)
        scored = (
            ["--messages", messages.name] if "messages" in peer else ["--tokens", ",".join(map(str, peer["tokens"]))]
        )
        command = [binary, "score", peer["model"], *scored, "--json", *flags, "--lora", peer.get("lora", "off")]
        ours = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if ours["tokens"] != peer["tokens"]:
        print(f"{file.stem}: FAILS, since the prompt's tokens are not those of {peer['peer']}", flush=True)
        return False
    differences = [abs(a - b) for a, b in zip(ours["logprobs"], peer["logprobs"], strict=True)]
    difference, bound = fmean(differences), MEAN_DIFFERENCE_WITH_PICTURE if "messages" in peer else MEAN_DIFFERENCE
    perplexity = math.exp(-fmean(peer["logprobs"]))
    share = ours["perplexity"] / perplexity - 1
    is_exact = peer["peer"].startswith("transformers")
    holds = difference <= bound if is_exact else LOWEST_SHARE <= share <= HIGHEST_SHARE
    print(
        f"{file.stem}: {'holds' if holds else 'FAILS'} against {peer['peer']} on {len(peer['tokens'])} tokens;",
        f"perplexity {ours['perplexity']:.3f} and {perplexity:.3f} ({share:+.2%}), mean difference {difference:.4f},",
        f"largest {max(differences):.4f}",
        flush=True,
    )
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, checking = commands.add_parser("record"), commands.add_parser("check")
    recording.add_argument("model", type=Path)
    recording.add_argument("record", type=Path)
    recording.add_argument("--tokens", type=int, default=2000, help="at most this many")
    recording.add_argument("--lora", type=Path, metavar="ADAPTER")
    recording.add_argument("--picture", type=Path, metavar="FILE")
    checking.add_argument("binary")
    checking.add_argument("records", type=Path, nargs="+")
    checking.add_argument("--threads", metavar="N")
    args = parser.parse_args()
    if args.command == "record":
        found = record_picture(args.model, args.picture) if args.picture else record(args.model, args.tokens, args.lora)
        args.record.write_text(json.dumps(found))
        return 0
    flags = ["--threads", args.threads] if args.threads else []
    verdicts = [check(args.binary, file, flags) for file in args.records]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
