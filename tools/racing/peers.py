"""The programs that sconce is compared with, and the modes in which each runs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from .runs import TOOLS, Failure, Race, Report, output

LLAMA_CPP = TOOLS / "bench_llama_cpp.py"
LLAMA_CPP_MODES = {"llama.cpp": [], "llama.cpp, no flash attention": ["--no-flash"]}
IK_MODES = {"ik_llama.cpp": ["-rtr", "0"], "ik_llama.cpp, repacked": ["-rtr", "1"]}


@dataclass(frozen=True)
class Work:
    """The sizes of a benchmark. A phase of 0 tokens is skipped."""

    prompt: int = 0
    generate: int = 0
    depth: int = 0
    repeats: int = 1

    def flags(self) -> list[object]:
        return ["-p", self.prompt, "-n", self.generate, "-d", self.depth, "-r", self.repeats]


# Each mode, by its name, gives a report with the keys of `sconce bench`.
Peer = dict[str, Callable[[Work], Report]]


def llama_cpp_version(race: Race) -> str:
    return output(race.peer_python, LLAMA_CPP, "--version").strip()


def run_llama_cpp(race: Race, *words: object) -> Report:
    return json.loads(output(*race.launcher, race.peer_python, LLAMA_CPP, *words, "--threads", race.threads))


def llama_cpp(race: Race, file: Path) -> Peer:
    def bench(flags: list[str], work: Work) -> Report:
        return run_llama_cpp(race, file, *work.flags(), *flags)

    return {name: partial(bench, flags) for name, flags in LLAMA_CPP_MODES.items()}


def ik_llama_cpp(race: Race, file: Path) -> Peer:
    def bench(flags: list[str], work: Work) -> Report:
        if work.depth:
            raise Failure("ik_llama.cpp's llama-bench has no flag for a depth.")
        sizes = ["-p", work.prompt, "-n", work.generate, "-r", work.repeats]
        printed = output(*race.launcher, race.ik, "-m", file, *sizes, "-t", race.threads, "-o", "json", *flags)
        # Its loader prints messages between the objects of the JSON list.
        tests = [json.loads(test) for test in re.findall(r"^  \{$.*?^  \}", printed, re.DOTALL | re.MULTILINE)]
        if len(tests) != bool(work.prompt) + bool(work.generate):
            raise Failure(f"{race.ik} did not print one result for each phase:\n{printed[-2000:]}")
        return {"prefill_tps" if test["n_prompt"] else "decode_tps": median(test["samples_ts"]) for test in tests}

    return {name: partial(bench, flags) for name, flags in IK_MODES.items()}


def every_peer(race: Race, file: Path) -> list[Peer]:
    return [llama_cpp(race, file), ik_llama_cpp(race, file)] if race.ik else [llama_cpp(race, file)]
