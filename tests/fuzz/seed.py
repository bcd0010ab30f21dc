"""Writes first inputs for the fuzz targets into tests/fuzz/corpus, most of them from the reference cases."""

import base64
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests/reference/cases"
# Of GGUF's value types, by number. Strings and arrays have no fixed size.
VALUE_BYTES = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8]
STRING, ARRAY = 8, 9


def compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def value_end(file: bytes, at: int, kind: int) -> int:
    if kind == STRING:
        return at + 8 + int.from_bytes(file[at : at + 8], "little")
    if kind == ARRAY:
        kind, count = struct.unpack_from("<IQ", file, at)
        at += 12
        for _ in range(count):
            at = value_end(file, at, kind)
        return at
    return at + VALUE_BYTES[kind]


def gguf() -> Iterator[bytes]:
    """Headers without their tokenizer, which is slow to build and has a target of its own."""
    for path in sorted(CASES.glob("*/*.gguf")):
        file = path.read_bytes()
        tensors, key_count = struct.unpack_from("<QQ", file, 8)
        at, keys = 24, []
        for _ in range(key_count):
            name_end = value_end(file, at, STRING)
            start, at = at, value_end(file, name_end + 4, file[name_end])
            if not file.startswith(b"tokenizer.", start + 8):
                keys.append(file[start:at])
        start = at
        for _ in range(tensors):
            at = value_end(file, at, STRING)
            at += 4 + 8 * file[at] + 12
        yield file[:16] + struct.pack("<Q", len(keys)) + b"".join(keys) + file[start:at]


def folder() -> Iterator[bytes]:
    for path in sorted(CASES.glob("*/config.json")):
        weights = path.parent / json.loads((path.parent / "expected.json").read_text()).get("weights", ".")
        for shard in sorted(weights.glob("*.safetensors"))[:1]:
            file = shard.read_bytes()
            header = file[8 : 8 + int.from_bytes(file[:8], "little")]
            files = [compact(json.loads(path.read_text())), header]
            if (weights / "model.safetensors.index.json").exists():
                files.append(compact({"weight_map": {"lm_head.weight": "shard.safetensors"}}))
            yield b"\0".join(files)


def tokenizer() -> Iterator[bytes]:
    text = "ab  ba<s>é 12\n".encode()
    tokens = ["<unk>", "<s>", "a", "b", "ab", "Ġ", "▁", "▁ab", "1", "2", "Ċ", "Ã", "©", "<0xC3>", "<0xA9>", *"<s>"]
    kinds = [2, 3] + [1] * (len(tokens) - 2)
    vocabulary = {token: id for id, token in enumerate(tokens)}
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": ["a b", ["▁", "ab"]], "unk_token": "<unk>"}
    unigram = {"type": "Unigram", "unk_id": 0, "vocab": [[token, -1.5] for token in tokens], "byte_fallback": True}
    spelled = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    pattern = {"Regex": r"[a-z]+| ?[0-9]{1,3}(?=x)|\s+(?!\S)|\s+"}
    cuts: list[dict[str, Any]] = [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithNext", "invert": False},
        {"type": "Punctuation", "behavior": "Contiguous"},
        {"type": "FixedLength", "length": 2},
    ]
    normalizers: list[dict[str, Any]] = [
        {"type": "NFKC"},
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"Regex": " +"}, "content": "▁"},
        {"type": "Strip", "strip_left": True, "strip_right": True},
    ]
    added = [{"id": 1, "content": "<s>", "special": True, "lstrip": False, "rstrip": False, "single_word": False}]
    pipelines: list[dict[str, Any]] = [{"pre_tokenizer": {"pretokenizers": [cut, spelled]}} for cut in cuts]
    pipelines.append({"normalizer": {"normalizers": normalizers}, "pre_tokenizer": spaces})
    for pipeline in pipelines:
        for model in [bpe, unigram, {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}]:
            yield b"j" + text + b"\0" + compact({"added_tokens": added, **pipeline, "decoder": spaces, "model": model})
    for name in ["gpt2", "llama", "gemma4"]:
        keys = {
            "model": name,
            "pre": "gpt-2",
            "tokens": tokens,
            "token_type": kinds,
            "merges": ["a b"],
            "scores": kinds,
        }
        yield b"g" + text + b"\0" + compact({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    pieces = [
        b"\x0a%c%s\x15\0\0\0\xbf\x18%c" % (len(t.encode()), t.encode(), kinds[id]) for t, id in vocabulary.items()
    ]
    yield b"s" + text + b"\0\x12\x02\x18\x02" + b"".join(b"\x0a%c%s" % (len(piece), piece) for piece in pieces)
    yield (
        b"t" + text + b"\0" + b"".join(b"%s %d\n" % (base64.b64encode(t.encode()), id) for t, id in vocabulary.items())
    )


def events() -> Iterator[bytes]:
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 3}}
    for first in [{"reasoning_content": "Hm"}, {"reasoning": "Hm"}, {"content": "<think>Hm</think>"}]:
        chunks = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in [first, {"content": "Yes"}]]
        last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
        yield b"".join(b"data: %s\n\n" % compact(chunk) for chunk in [*chunks, last]) + b"data: [DONE]\n\n"


def calls() -> Iterator[bytes]:
    """Replies with calls, each after every byte that chooses a format."""
    for case in json.loads((ROOT / "tests/reference/tool_templates/own.json").read_text()):
        reply = case["replies"][-1]["reply"].replace('"time"', '"g"').replace("files__write-2", "f")
        yield from (bytes([choice]) + reply.encode()[:399] for choice in range(32))


def markdown() -> Iterator[bytes]:
    for page in sorted(ROOT.glob("docs/*.md")):
        for section in page.read_bytes().split(b"\n#"):
            yield b"(#" + section[:400]


for target in [gguf, folder, tokenizer, events, calls, markdown]:
    corpus = ROOT / "tests/fuzz/corpus" / target.__name__
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target()):
        (corpus / f"seed-{number}").write_bytes(seed)
