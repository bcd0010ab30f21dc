"""Running the two programs in turn."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synth_gguf import SHAPES

TOOLS = Path(__file__).parent.parent
PEER = TOOLS / "bench_llama_cpp.py"
Report = dict[str, Any]
Run = Callable[[], Report]


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout


def model_file(folder: Path, name: str) -> Path:
    """It is made if it is missing."""
    file = folder / f"{name}.gguf"
    if not file.exists():
        print(f"Making {file}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        if name in SHAPES:
            output(sys.executable, TOOLS / "synth_gguf.py", name, file)
        else:
            output(TOOLS / "make_models.sh", folder, name.partition("-")[0])
    return file


def in_turn(runs: Sequence[Run], rounds: int) -> list[Report]:
    """For each run, the medians of the numbers in its reports."""
    reports = [[run() for run in runs] for _ in range(rounds)]
    return [medians(own) for own in zip(*reports, strict=True)]


def medians(reports: Sequence[Report]) -> Report:
    numbers = [key for key, value in reports[0].items() if isinstance(value, int | float)]
    return reports[0] | {key: statistics.median(report[key] for report in reports) for key in numbers}


@dataclass(frozen=True)
class Race:
    binary: str
    peer_python: str
    models: Path
    threads: int
    rounds: int
    repeats: int
    # Words to put before each program.
    launcher: tuple[str, ...] = ()

    def model(self, name: str) -> Path:
        return model_file(self.models, name)

    def ours(self, *words: object) -> Report:
        return json.loads(output(*self.launcher, self.binary, *words, "--threads", self.threads, "--json"))

    def theirs(self, *words: object) -> Report:
        return json.loads(output(*self.launcher, self.peer_python, PEER, *words, "--threads", self.threads))

    def peer_version(self) -> str:
        return output(self.peer_python, PEER, "--version").strip()

    def against(self, ours: Run, theirs: Callable[..., Report]) -> tuple[Report, list[Report]]:
        """Our report, and llama.cpp's with and without flash attention. `theirs` takes further flags."""
        flash, own, no_flash = in_turn([theirs, ours, lambda: theirs("--no-flash")], self.rounds)
        return own, [flash, no_flash]

    def bench(self, file: Path, prompt: int, generate: int, depth: int = 0) -> tuple[Report, list[Report]]:
        words = [file, "-p", prompt, "-n", generate, "-d", depth, "-r", self.repeats]
        return self.against(lambda: self.ours("bench", *words), lambda *flags: self.theirs(*words, *flags))
