"""Running programs, and making the files that they run on."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synth_gguf import SHAPES

from .rounds import Schedule

TOOLS = Path(__file__).parent.parent
Report = dict[str, Any]
Run = Callable[[], Report]


class Failure(Exception):
    """Why a measurement or a check failed."""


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
            output(TOOLS / "make_models.sh", folder, name.rsplit("-", 1)[0])
    if not file.exists():
        raise Failure(f"make_models.sh has no recipe for {file.name}.")
    return file


def bring_into_page_cache(file: Path) -> None:
    with file.open("rb") as opened:
        while opened.read(1 << 24):
            pass


@functools.cache
def warn_once(message: str) -> None:
    print(message, file=sys.stderr)


@dataclass(frozen=True)
class Race:
    binary: Path
    # The Python that has llama-cpp-python.
    peer_python: str
    # ik_llama.cpp's llama-bench.
    ik: Path | None
    models: Path
    threads: int
    schedule: Schedule
    # The rounds in which a peer runs in all of its modes.
    trials: int
    repeats: int
    # Words to put before each program.
    launcher: tuple[str, ...] = ()

    def model(self, name: str) -> Path:
        return model_file(self.models, name)

    def ours(self, *words: object) -> Report:
        flags = ["--device", "cpu", "--threads", self.threads, "--json"]
        report: Report = json.loads(output(*self.launcher, self.binary, *words, *flags))
        for found in report.get("diagnostics", []):
            if found["severity"] != "note":
                warn_once(f"{found['code']}: {found['message']}")
        return report
