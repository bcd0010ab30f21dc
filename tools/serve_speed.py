#!/usr/bin/env python3
"""Time `sconce serve` against `sconce bench`, and count what two alternating conversations read again.

    serve_speed.py BINARY MODEL [--threads N] [--rounds N] [--tokens N]

Each round runs `bench`, and then streams as many tokens over loopback, without drafts. The client's clock times them.
Needs nothing but Python.
"""

import argparse
import json
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

# A proxy in the environment must not get requests for loopback.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def stream(url: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with OPENER.open(request) as response:
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def served_rate(url: str, tokens: int) -> float:
    prompt = "1, 2, 3, 4, 5, 6, 7, 8, 9,"
    body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "speculate": False, "loop_guard": False}
    chunks = [(time.perf_counter(), chunk) for chunk in stream(f"{url}/completions", body)]
    (first, _), (last, final) = chunks[0], chunks[-1]
    return (final["usage"]["completion_tokens"] - 1) / (last - first)


def alternate(url: str) -> None:
    """Each conversation starts with a text of its own, so that neither can use the other's cache."""
    topics = ("lighthouses", "beekeeping")
    talks = [[{"role": "system", "content": f"You know all about {topic}. " * 100}] for topic in topics]
    held = [0, 0]
    print("| conversation | turn | prompt | held after its last turn | cached | seconds to the first token |")
    print("|---|---|---|---|---|---|")
    for turn in range(1, 4):
        for number, messages in enumerate(talks):
            messages.append({"role": "user", "content": f"Tell me fact number {turn}."})
            start, first, answer = time.perf_counter(), 0.0, ""
            for chunk in stream(f"{url}/chat/completions", {"messages": messages, "max_tokens": 16, "think": False}):
                answer += "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
                first = first or (time.perf_counter() - start if answer else 0.0)
            messages.append({"role": "assistant", "content": answer})
            usage = chunk["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            print(f"| {topics[number]} | {turn} | {usage['prompt_tokens']} | {held[number]} | {cached} | {first:.2f} |")
            held[number] = usage["total_tokens"] - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--threads", help="default: sconce's own")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    parser.add_argument("--tokens", type=int, default=64, help="in each round; default: 64")
    args = parser.parse_args()
    flags = [args.model, *(["--threads", args.threads] if args.threads else [])]
    bench = [args.binary, "bench", *flags, "-p", "0", "-n", str(args.tokens), "-d", "24", "-r", "1", "--json"]
    with subprocess.Popen([args.binary, "serve", *flags, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip() if server.stdout else ""
            rounds = [
                (json.loads(subprocess.check_output(bench))["decode_tps"], served_rate(url, args.tokens))
                for _ in range(args.rounds)
            ]
            shares = sorted(served / benched for benched, served in rounds)
            benched, served = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            print(f"Tokens a second: bench {benched:.1f}, served {served:.1f}.", end=" ")
            print(
                f"The rounds' shares are {shares[0]:.1%} to {shares[-1]:.1%}, median {statistics.median(shares):.1%}.\n"
            )
            alternate(url)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
