"""The row that times SmolVLM from a picture's file to the first token."""

import os
import re
import struct
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from .peers import LLAMA_CPP_MODES, run_llama_cpp
from .rounds import in_turn
from .runs import Failure, Race, Report, Run, bring_into_page_cache
from .table import Figure, Line

WIDTH, HEIGHT = 1024, 768
QUESTION = "What is in this picture?"
TOKENS_A_TILE = 64
# A picture in SmolVLM's prompt, with or without its tiles' markers.
IN_PROMPT = re.compile(r"<fake_token_around_image>.*<fake_token_around_image>|<image>", re.DOTALL)
FIRST_TOKEN = Figure("first_token_ms", "s", 1e-3, 2)


def write_noise(path: Path) -> None:
    """A PNG of new noise, so that no cache can answer for it. A tower's work does not depend on what it sees."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + os.urandom(3 * WIDTH) for _ in range(HEIGHT))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows, 1)) + chunk(b"IEND", b""))


def first_token(race: Race, file: Path) -> Iterator[Line]:
    """Both times include loading. Ours is that of the whole process, and theirs leaves out Python and the template."""
    projector = file.with_name(f"mmproj-{file.name}")
    bring_into_page_cache(file)
    bring_into_page_cache(projector)
    with TemporaryDirectory() as folder:
        picture = Path(folder, "noise.png")
        write_noise(picture)
        ask = ["ask", "-m", file, QUESTION, "--file", picture, "--max-tokens", 1]
        prompt = race.ours(*ask, "--dry-run")
        [(_, picture_tokens)] = Counter(prompt["tokens"]).most_common(1)
        text = IN_PROMPT.sub("<__media__>", prompt["prompt"])
        words = [file, "--mmproj", projector, "--picture", picture, "--first-token", text, "-p", len(prompt["tokens"])]

        def ours() -> Report:
            write_noise(picture)
            began = time.perf_counter()
            race.ours(*ask)
            return {FIRST_TOKEN.key: 1000 * (time.perf_counter() - began)}

        def theirs(flags: list[str]) -> Report:
            report = run_llama_cpp(race, *words, *flags)
            if (found := report["picture_tokens"]) != picture_tokens:
                raise Failure(f"The tiles differ: llama.cpp has {found} tokens for them, and sconce {picture_tokens}.")
            return report

        runs: dict[str, Run] = {"sconce": ours}
        runs |= {mode: partial(theirs, flags) for mode, flags in LLAMA_CPP_MODES.items()}
        rounds = in_turn(runs, race.schedule, least=3)
    best = min(LLAMA_CPP_MODES, key=lambda mode: median(each[mode][FIRST_TOKEN.key] for each in rounds))
    note = f"{picture_tokens // TOKENS_A_TILE} tiles for both, with the overview"
    yield Line(f"A picture of {WIDTH:,} by {HEIGHT} to first token", FIRST_TOKEN, rounds, "sconce", best, note)
