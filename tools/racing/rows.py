"""The rows of the table: what each measures, and on which files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import attachment, picture, speculation, speed
from .runs import Race
from .table import Line


@dataclass(frozen=True)
class Row:
    measure: Callable[[Race, Path], Iterator[Line]]
    files: list[str]
    needs_llama_cpp: bool


LARGER_FILES = ["smollm3-Q4_K_M", "llama-1b", "granite-Q4_K_M"]
ROWS = {
    "ahead": Row(attachment.read_ahead, ["smollm3-Q4_K_M"], needs_llama_cpp=False),
    "steps": Row(speculation.steps, ["smollm3-Q4_K_M"], needs_llama_cpp=False),
    "drafts": Row(speculation.drafts, ["smollm2-1.7b-Q8_0"], needs_llama_cpp=False),
    "speed": Row(speed.speed, [*LARGER_FILES, "smollm2-Q8_0", "smollm2-BF16"], needs_llama_cpp=True),
    "decode": Row(speed.decode, LARGER_FILES, needs_llama_cpp=True),
    "depth": Row(speed.depth, ["smollm2-Q8_0"], needs_llama_cpp=True),
    "start": Row(speed.start, ["smollm3-Q4_K_M"], needs_llama_cpp=True),
    "picture": Row(picture.first_token, ["smolvlm-Q8_0", "smolvlm-F16"], needs_llama_cpp=True),
    "threads": Row(speed.threads, ["llama-1b"], needs_llama_cpp=True),
    "speculation": Row(speculation.lookup, ["smollm3-Q4_K_M", "granite-Q4_K_M"], needs_llama_cpp=False),
    "large": Row(speed.large, ["qwen3-30b-a3b"], needs_llama_cpp=True),
}
USUAL = ["ahead", "steps", "drafts", "speed"]
