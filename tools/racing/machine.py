"""What the machine can do at best, and how much of that a model asks for."""

import atexit
import functools
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf

from .runs import Report, output


@dataclass(frozen=True)
class TokenWork:
    """What one token takes. Prefill's operations leave out attention, the last layer and the output projection."""

    weight_bytes: float
    cache_bytes: int
    operations: float


@functools.cache
def limits_program() -> Path:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    program, source = Path(folder.name, "limits"), Path(__file__).with_name("limits.c")
    output(os.environ.get("CC", "cc"), "-O2", "-march=native", "-pthread", source, "-o", program)
    return program


def limits(threads: int) -> Report:
    """The `bytes` that the threads read in a second right now, and their int8 `operations` with `instruction`."""
    return json.loads(output(limits_program(), threads))


def processor() -> str:
    facts = {fact["field"]: fact["data"] for fact in json.loads(output("env", "LC_ALL=C", "lscpu", "--json"))["lscpu"]}
    return f"{facts['Model name:']} (family {facts.get('CPU family:', 'unknown')}, model {facts['Model:']})"


@functools.cache
def token_work(file: Path) -> TokenWork:
    reader = gguf.GGUFReader(file)
    counts = {key.partition(".")[2]: field for key, field in reader.fields.items()}
    chosen = (
        counts["expert_used_count"].contents() / counts["expert_count"].contents() if "expert_count" in counts else 1
    )
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    layers = [(tensor, chosen if "_exps" in name else 1) for name, tensor in tensors.items() if name.startswith("blk.")]
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    cached = [tensor for name, tensor in tensors.items() if name.endswith(("attn_k.weight", "attn_v.weight"))]
    last = f"blk.{counts['block_count'].contents() - 1}."
    return TokenWork(
        weight_bytes=int(head.n_bytes) + sum(int(tensor.n_bytes) * share for tensor, share in layers),
        cache_bytes=sum(2 * int(tensor.shape[1]) for tensor in cached),
        operations=sum(2 * int(it.n_elements) * share for it, share in layers if not it.name.startswith(last)),
    )
