#!/usr/bin/env python3
"""Test and time the CUDA back end on this machine's GPU.

    gpu.py [--steps STEP...] [--models FOLDER] [--files NAME...] [--small]
           [--binary PATH --tests PATH... [--checker PATH]]

tests      the engine's CUDA tests, which fail if they find no GPU
cases      every reference case, with --device cuda
sanitizer  compute-sanitizer's memcheck, racecheck and synccheck on a few cases
agreement  the GPU's log-probabilities against the CPU's, on full-size files of random weights, and against
           its own without graphs and overlapping launches, which must be equal
speed      sconce bench on those files, against llama.cpp's figures

A step that fails does not stop the next. The status is 1 if any failed.
For a machine without Rust, run `gpu.py --pack FOLDER` on one that has it, and pass the programs from there.
Needs: Linux, a C++ compiler, gguf, numpy, and 25 GB for the files, which are written once.
"""

import argparse
import ctypes
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from racing.machine import token_work
from racing.runs import TOOLS, Failure, Report, model_file, output
from synth_gguf import SHAPES

ROOT = TOOLS.resolve().parent
REFERENCE = ROOT / "tests/reference"
SANITIZED = ["gguf-Q4_K", "gguf-mixed-experts", "mlx-gpt_oss", "deepseek_v32", "qwen3_5_moe", "colibri-g64"]
# On the mean difference. It is the bound of the reference cases, as the CPU rounds activations to bytes.
AGREEMENT = 0.15
# Each process takes about 600 MB of the GPU's memory.
JOBS = min(os.cpu_count() or 1, 8)
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Work:
    prompt: int = 0
    generate: int = 0
    depth: int = 0

    def __str__(self) -> str:
        return f"prefill {self.prompt:,}" if self.prompt else f"decode at depth {self.depth:,}"


WORK = [Work(generate=128), Work(generate=128, depth=8192), Work(prompt=512), Work(prompt=4096)]
SMALL_WORK = [Work(generate=2), Work(generate=2, depth=24), Work(prompt=8), Work(prompt=24)]
# For each of WORK: tokens a second of llama.cpp f5e6915c2, with CUDA graphs and flash attention.
PEER = {
    "llama-8b": {"H100": [265, 231, 10_057, 9_643], "H200": [273, 240, 10_202, 10_029]},
    "llama-1b": {"H100": [883, 764, 38_695, 36_174], "H200": [916, 806, 45_463, 44_623]},
    "qwen3-30b-a3b": {"H100": [293, 232, 10_788, 12_600], "H200": [301, 241, 11_124, 13_428]},
}
SMALL_FILES = ["llama-tiny", "qwen3moe-tiny"]


def run(*command: object, **variables: str) -> None:
    """Its output goes to the terminal."""
    words = [str(word) for word in command]
    subprocess.run(words, stdin=subprocess.DEVNULL, env=os.environ | variables, check=True)


def side_by_side(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(JOBS) as pool:
        return list(pool.map(work, items))


def build(target: str, *arguments: str) -> Path:
    """The program that cargo makes of `target`."""
    command = ["cargo", *arguments, "--locked", "--features", "cuda", "--message-format", "json-render-diagnostics"]
    lines = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    made = [message for message in map(json.loads, lines) if message.get("executable")]
    return next(Path(message["executable"]) for message in made if message["target"]["name"] == target)


def bandwidth() -> float:
    """Bytes a second of the first GPU's memory, by its clock and its width."""
    try:  # in the order in which sconce looks
        driver = ctypes.CDLL("libcuda.so")
    except OSError:
        driver = ctypes.CDLL("libcuda.so.1")
    device, kilohertz, bits = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    memory_clock_rate, global_memory_bus_width = 36, 37
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(kilohertz), memory_clock_rate, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(bits), global_memory_bus_width, device)
    )
    if status or not kilohertz.value * bits.value:
        raise Failure(f"the driver does not tell the memory's speed (status {status}); give --bandwidth")
    return 2 * 1e3 * kilohertz.value * bits.value / 8


@dataclass
class Session:
    args: argparse.Namespace

    @cached_property
    def binary(self) -> Path:
        return self.args.binary or build("sconce", "build", "--release", "--bin", "sconce")

    @cached_property
    def test_binaries(self) -> list[Path]:
        targets = {"sconce_engine": ["--lib"], "gpu_memory": ["--test", "gpu_memory"]}
        return self.args.tests or [build(name, "test", "--no-run", *flags) for name, flags in targets.items()]

    @cached_property
    def checker(self) -> Path:
        """The test program that holds a binary to the reference cases. --pack puts it beside the binary."""
        if self.args.checker:
            return self.args.checker
        packed = self.args.binary and self.args.binary.with_name("checker")
        return packed if packed and packed.exists() else build("reference", "test", "--no-run", "--test", "reference")

    def files(self) -> list[Path]:
        names = self.args.files or (SMALL_FILES if self.args.small else PEER)
        return side_by_side(partial(model_file, self.args.models), names)

    def sconce(self, *words: object, device: str = "cuda", without: str = "") -> Report:
        setting = ["env", f"SCONCE_CUDA_WITHOUT={without}"] if without else []
        report: Report = json.loads(output(*setting, self.binary, *words, "--device", device, "--json"))
        for found in report["diagnostics"]:
            if found["severity"] != "note":
                print(f"{found['code']}: {found['message']}", file=sys.stderr)
        return report

    def tests(self) -> None:
        for program in self.test_binaries:
            run(program, "cuda", "--include-ignored", CARGO_MANIFEST_DIR=str(ROOT / "engine"))

    def cases(self) -> None:
        flags = ["--device", "cuda", "--jobs", JOBS, "--checker", self.checker]
        for folder, few in {"cases": "qwen3*moe", "vision": "qwen3_vl"}.items():
            only = ["--only", few] if self.args.small else []
            run(sys.executable, REFERENCE / "check.py", self.binary, REFERENCE / folder, *flags, *only)

    def sanitizer(self) -> None:
        program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if not program:
            raise Failure("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
        cases = SANITIZED[:1] if self.args.small else SANITIZED
        side_by_side(lambda it: self.sanitize(program, *it), product(("memcheck", "racecheck", "synccheck"), cases))

    def sanitize(self, program: str, tool: str, case: str) -> None:
        tokens = ",".join(map(str, json.loads((REFERENCE / "cases" / case / "expected.json").read_text())["tokens"]))
        with TemporaryDirectory() as folder:
            model = output(sys.executable, REFERENCE / "assemble.py", REFERENCE / "cases" / case, folder).strip()
            # A prompt, a draft, and single tokens, which take different kernels.
            for chunk in (512, 3, 1):
                score = ["score", model, "--tokens", tokens, "--chunk", chunk, "--device", "cuda"]
                output(program, "--tool", tool, "--error-exitcode", 1, self.binary, *score)
        print(f"{case}: {tool} is clean", flush=True)

    def agreement(self) -> None:
        worst = 0.0
        for file in self.files():
            ids = random.Random(0).choices(range(SHAPES[file.stem]["vocab"]), k=20 if self.args.small else 600)
            score = ["score", file, "--tokens", ",".join(map(str, ids))]
            expected = self.sconce(*score, device="cpu")["logprobs"]
            for chunk in (len(ids), 4, 1):
                found = self.sconce(*score, "--chunk", chunk)["logprobs"]
                gaps = [abs(a - b) for a, b in zip(found, expected, strict=True)]
                mean = statistics.fmean(gaps)
                print(f"{file.stem}, {chunk} a step: mean difference {mean:.4f}, largest {max(gaps):.4f}", flush=True)
                worst = max(worst, mean)
            # A race between overlapping launches would change some bit.
            if found != self.sconce(*score, "--chunk", 1, without="graphs,overlap")["logprobs"]:
                raise Failure(f"{file.stem} gives other numbers without graphs and overlapping launches")
        if worst > AGREEMENT:
            raise Failure(f"a mean difference of {worst:.4f} is over {AGREEMENT}")

    def speed(self) -> None:
        files, limit = self.files(), 1e9 * (self.args.bandwidth or 0) or bandwidth()
        card = self.sconce("inspect", files[0])["instruction_set"]
        print(f"{card}, whose memory gives {limit / 1e9:,.0f} GB/s. Rates are tokens a second.\n")
        print("| file | work | sconce | llama.cpp, H100 / H200 | times better | share of the bandwidth |")
        print("|---|---|---|---|---|---|")
        for file in files:
            for place, work in enumerate(SMALL_WORK if self.args.small else WORK):
                sizes = ["-p", work.prompt, "-n", work.generate, "-d", work.depth, "-r", 1 if self.args.small else 5]
                report = self.sconce("bench", file, *sizes)
                rate, share = report["prefill_tps"] or report["decode_tps"], ""
                if work.generate:
                    token = token_work(file)
                    read = token.weight_bytes + token.cache_bytes * (work.depth + work.generate / 2)
                    share = f"{rate * read / limit:.0%}"
                is_split = any(found["code"] == "device-fallback" for found in report["diagnostics"])
                cells = [file.stem, f"{work}{', partly on the CPU' * is_split}", f"{rate:,.1f}"]
                print("|", " | ".join([*cells, *against_peer(file.stem, place, card, rate), share]), "|", flush=True)


def against_peer(file: str, place: int, card: str, rate: float) -> list[str]:
    """llama.cpp's figures, and the ratio only if one of them is for this card."""
    figures = {name: rates[place] for name, rates in PEER.get(file, {}).items()}
    cells = [" / ".join(f"{figure:,}" for figure in figures.values())]
    same = next((figure for name, figure in figures.items() if name in card), None)
    return [*cells, "" if same is None else f"{rate / same:.2f}"]


STEPS: dict[str, Callable[[Session], None]] = {
    step.__name__: step for step in (Session.tests, Session.cases, Session.sanitizer, Session.agreement, Session.speed)
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS), help="default: all")
    parser.add_argument("--models", type=Path, default=ROOT / "target/models", help="default: target/models")
    parser.add_argument("--files", nargs="+", choices=SHAPES, metavar="NAME", help=f"default: {' '.join(PEER)}")
    parser.add_argument("--binary", type=Path, help="a sconce that was built with CUDA")
    parser.add_argument("--tests", type=Path, nargs="+", help="the engine's test programs, built with CUDA")
    parser.add_argument("--checker", type=Path, help="the test program `reference`; default: beside --binary")
    parser.add_argument("--pack", type=Path, metavar="FOLDER", help="only build those, and copy them there")
    parser.add_argument("--bandwidth", type=float, metavar="GB/S", help="default: by the memory's clock and width")
    parser.add_argument("--small", action="store_true", help="tiny files and few cases, for the simulator")
    return parser.parse_args()


def attempt(name: str, session: Session) -> bool:
    print(f"\n## {name}\n", flush=True)
    try:
        STEPS[name](session)
    except subprocess.CalledProcessError as error:
        said = f"{(error.stdout or '')[-4000:]}{(error.stderr or '')[-2000:]}"
        print(f"{said}\n{' '.join(error.cmd)[:300]} ended with status {error.returncode}", flush=True)
    except (Failure, OSError) as error:
        print(error, flush=True)
    else:
        return True
    return False


def main() -> int:
    session = Session(arguments())
    if folder := session.args.pack:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(session.binary, folder / "sconce")
        shutil.copy(session.checker, folder / "checker")
        for number, program in enumerate(session.test_binaries):
            shutil.copy(program, folder / f"tests-{number}")
        return 0
    os.environ.setdefault("SCONCE_KERNEL_CACHE", str(ROOT / "target/tmp/kernels"))
    passed = {name: attempt(name, session) for name in session.args.steps}
    print("\n" + "\n".join(f"{name}: {'passed' if verdict else 'FAILED'}" for name, verdict in passed.items()))
    return int(not all(passed.values()))


if __name__ == "__main__":
    raise SystemExit(main())
