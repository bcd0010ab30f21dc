#!/usr/bin/env python3
"""Time sconce and llama.cpp in turn on GGUF files, and print a Markdown table.

    race.py BINARY FILE.gguf... [-p 512] [-n 64] [-d 0] [-r 3] [--threads 2]

llama.cpp runs with and without flash attention, and its better rate counts. Keep the machine otherwise idle.
Needs: llama-cpp-python, built on the machine that runs it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

PEER = [sys.executable, str(Path(__file__).with_name("bench_llama_cpp.py"))]
SIZES = {"-p": 512, "-n": 64, "-d": 0, "-r": 3, "--threads": 2}


def measure(command: list[str]) -> dict[str, float]:
    report: dict[str, float] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return report


def row(binary: str, file: str, flags: list[str]) -> list[str]:
    with_flash = measure([*PEER, file, *flags])
    ours = measure([binary, "bench", file, *flags, "--json"])
    without_flash = measure([*PEER, file, *flags, "--no-flash"])
    cells = [Path(file).stem]
    for key in ("prefill_tps", "decode_tps"):
        theirs = max(with_flash.get(key, 0), without_flash.get(key, 0))
        cells.append(f"{ours[key]:.1f} / {theirs:.1f} = {ours[key] / theirs:.2f}" if theirs else "")
    return [*cells, f"{ours['load_ms']} ms", f"{ours['peak_memory_bytes'] / 1e6:,.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("files", nargs="+")
    for flag, default in SIZES.items():
        parser.add_argument(flag, type=int, default=default)
    args = parser.parse_args()
    flags = [word for flag in SIZES for word in (flag, str(getattr(args, flag.lstrip("-"))))]
    print("| file | prefill: sconce / llama.cpp | decode: sconce / llama.cpp | load | peak memory |")
    print("|---|---|---|---|---|")
    for file in args.files:
        print(f"| {' | '.join(row(args.binary, file, flags))} |", flush=True)


if __name__ == "__main__":
    main()
