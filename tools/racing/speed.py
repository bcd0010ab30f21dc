"""The rows that compare sconce with other programs."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from .confined import from_disk, memory_limit
from .contest import DECODE, PREFILL, Contest
from .peers import LLAMA_CPP_MODES, Work, every_peer, llama_cpp, run_llama_cpp
from .rounds import in_turn
from .runs import Race, Report, Run, bring_into_page_cache
from .table import Figure, Line

PROMPT, GENERATE, DEPTH = 512, 32, 7680
QUESTION = "What is the capital of France?"
MEMORY_LIMIT = 8 * 10**9
FIRST_TOKEN = Figure("first_token_ms", "ms", digits=0)


def decode_alone(race: Race) -> Work:
    """Without a prefill before it, the first timed run pages experts in. The median of three leaves that run out."""
    return Work(generate=12, repeats=max(race.repeats, 3))


def speed(race: Race, file: Path) -> Iterator[Line]:
    """Prefill and decode share each load. Decode drifts more and is quick to time, so it then has rounds of its own."""
    contest = Contest(race, file, every_peer(race, file))
    contest.play(Work(PROMPT, GENERATE, repeats=race.repeats), least=1)
    # The limit is that of int8 products, which unquantized weights do not use.
    is_quantized = not file.stem.endswith(("F16", "F32"))
    yield from contest.rates(f"Prefill of {PROMPT} tokens", PREFILL, contest.share_of_arithmetic() * is_quantized)
    contest.play(decode_alone(race), least=2)
    yield from contest.rates("Decode", DECODE, contest.share_of_bandwidth())
    yield contest.peak_memory("Peak memory")


def decode(race: Race, file: Path) -> Iterator[Line]:
    contest = Contest(race, file, every_peer(race, file))
    contest.play(decode_alone(race), least=3)
    yield from contest.rates("Decode", DECODE, contest.share_of_bandwidth())


def depth(race: Race, file: Path) -> Iterator[Line]:
    # Filling the cache takes far longer than what is timed, so the timed runs share a turn.
    contest = Contest(race, file, [llama_cpp(race, file)])
    contest.play(Work(0, 2 * GENERATE, DEPTH, max(race.repeats, 3)), least=1)
    yield from contest.rates(f"Decode at depth {DEPTH:,}", DECODE, contest.share_of_bandwidth())
    yield contest.peak_memory(f"Peak memory at depth {DEPTH:,}")


def start(race: Race, file: Path) -> Iterator[Line]:
    """Our time is that of the whole process, its exit included. Theirs leaves out Python, and the chat template."""
    ask = ["ask", "-m", file, QUESTION, "--think", "off", "--max-tokens", 1]
    prompt = race.ours(*ask, "--dry-run")

    def timed() -> Report:
        began = time.perf_counter()
        race.ours(*ask)
        return {FIRST_TOKEN.key: 1000 * (time.perf_counter() - began)}

    bring_into_page_cache(file)
    words = [file, "--first-token", prompt["prompt"], "-p", len(prompt["tokens"]), "-n", 1]
    runs: dict[str, Run] = {"sconce": timed}
    runs |= {mode: partial(run_llama_cpp, race, *words, *flags) for mode, flags in LLAMA_CPP_MODES.items()}
    rounds = in_turn(runs, race.schedule, least=3)
    best = min(LLAMA_CPP_MODES, key=lambda mode: median(each[mode][FIRST_TOKEN.key] for each in rounds))
    yield Line(f"Start to first token, with a prompt of {len(prompt['tokens'])}", FIRST_TOKEN, rounds, "sconce", best)


@contextmanager
def busy_loop(cores: int) -> Iterator[None]:
    """Keeps what is started to `cores` processors, and has another program compete for them."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()
            os.sched_setaffinity(0, allowed)


def threads(race: Race, file: Path) -> Iterator[Line]:
    def lines(count: int, remark: str = "") -> list[Line]:
        limited = replace(race, threads=count)
        contest = Contest(limited, file, [llama_cpp(limited, file)])
        contest.play(Work(PROMPT // 4, GENERATE, repeats=race.repeats), least=1)
        label = f"{count} thread{'s' * (count > 1)}{remark}"
        prefill = contest.rates(f"Prefill of {PROMPT // 4} tokens, {label}", PREFILL)
        return [*prefill, *contest.rates(f"Decode, {label}", DECODE)]

    for count in sorted({race.threads, *(2**power for power in range(race.threads.bit_length()))}):
        yield from lines(count)
    with busy_loop(race.threads):
        contended = lines(race.threads, " beside a busy loop")
    yield from contended


def large(race: Race, file: Path) -> Iterator[Line]:
    """Repacking would copy more weights than there is memory, so llama.cpp runs from the mapped file."""
    # The page cache starts empty, and is full by the second of the three runs whose median counts.
    words = [file, *Work(generate=8, repeats=3).flags()]
    with memory_limit(MEMORY_LIMIT) as launcher:
        inside = replace(race, launcher=launcher)
        runs: dict[str, Run] = {"sconce": partial(inside.ours, "bench", *words)}
        for mode, flags in LLAMA_CPP_MODES.items():
            runs[mode] = partial(run_llama_cpp, inside, *words, "--no-repack", *flags)
        rounds = in_turn({name: partial(from_disk, file, run) for name, run in runs.items()}, race.schedule, least=1)
    best = max(LLAMA_CPP_MODES, key=lambda mode: median(each[mode][DECODE.key] for each in rounds))
    note = f"sconce read {median(each['sconce']['disk_bytes'] for each in rounds) / 1e9:.0f} GB for 25 tokens"
    yield Line(f"Decode in {MEMORY_LIMIT / 1e9:g} GB of memory", DECODE, rounds, "sconce", best, note)
