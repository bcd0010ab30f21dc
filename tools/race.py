#!/usr/bin/env python3
"""Time sconce against llama.cpp, ik_llama.cpp and itself, and print the table of docs/performance.md.

    race.py BINARY MODELS [--ik LLAMA_BENCH] [--rows ROW...] [--files NAME...] [--seconds 15 | --rounds N]

ahead        Enter to first token in the chat, with an attachment that was read ahead and with one that was not
steps        the time of a step of 4 and of 8 tokens, against a step of one
drafts       fresh prose and code with a draft model, and prose with a bad one, against plain decode
speed        prefill, decode and peak memory, against the peers
decode       the decode of `speed` alone
depth        decode with a long KV cache
start        from the program's start to the first token
picture      from the program's start to SmolVLM's first token about a picture, with the same tiles for both
threads      prefill and decode on fewer threads, and beside a busy loop
speculation  prompt lookup on an edit and on prose, against plain decode
large        decode of a model that is larger than memory; it writes a file of 18.6 GB

MODELS is a folder of NAME.gguf files. One that is missing is made, by make_models.sh or synth_gguf.py.
The runs of a measurement take turns in rounds. A ratio is sconce's figure over the other's, and is the median of the
rounds' ratios. llama.cpp runs with and without flash attention, and ik_llama.cpp with and without repacking; the faster
mode counts. Keep the machine otherwise idle. A row that fails does not stop the next, and makes the status 1.
Needs: Linux, a C compiler, gguf, and llama-cpp-python built on this machine, for `picture` with its libmtmd.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from racing import machine, peers, rows, table
from racing.rounds import Schedule
from racing.runs import Failure, Race


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def program(text: str) -> Path:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(found).absolute()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=program)
    parser.add_argument("models", type=Path)
    parser.add_argument("--ik", type=program, metavar="LLAMA_BENCH", help="ik_llama.cpp's, for `speed` and `decode`")
    parser.add_argument(
        "--rows", nargs="+", choices=rows.ROWS, default=rows.USUAL, metavar="ROW", help="default: %(default)s"
    )
    parser.add_argument("--files", nargs="+", metavar="NAME", help="run the rows on these files, not on their own")
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--seconds", type=positive, default=15, help="add rounds to a measurement's one to three while they fit in this"
    )
    length.add_argument("--rounds", type=positive, help="give each measurement exactly this many rounds")
    parser.add_argument("--trials", type=positive, default=1, help="rounds before a peer's slower mode is dropped")
    parser.add_argument("-r", dest="repeats", type=positive, default=1, help="timed runs within a turn")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--peer", default=sys.executable, metavar="PYTHON", help="the Python that has llama-cpp-python")
    return parser.parse_args()


def explain(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        said = f"{(error.stdout or '')[-2000:]}{(error.stderr or '')[-2000:]}"
        return f"{' '.join(error.cmd)[:300]} ended with status {error.returncode}.\n{said}"
    return str(error)


def main() -> int:
    args = arguments()
    schedule = Schedule(args.rounds, args.seconds)
    race = Race(args.binary, args.peer, args.ik, args.models, args.threads, schedule, args.trials, args.repeats)
    work = [(row, race.model(name)) for row in args.rows for name in args.files or rows.ROWS[row].files]
    instruction_set = race.ours("inspect", work[0][1])["instruction_set"]
    print(f"{machine.processor()}, {race.threads} threads, instruction set `{instruction_set}`.")
    if any(rows.ROWS[row].needs_llama_cpp for row in args.rows):
        instruction = machine.limits(race.threads)["instruction"]
        print(f"llama.cpp is {peers.llama_cpp_version(race)}. The int8 limit is that of {instruction}.")
    print(f"\n{table.HEADER}", flush=True)
    status = 0
    for row, file in work:
        try:
            for line in rows.ROWS[row].measure(race, file):
                print(line.markdown(file.stem), flush=True)
        except (Failure, OSError, subprocess.CalledProcessError) as error:
            print(f"The row `{row}` failed on {file.stem}. {explain(error)}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(explain(error))
