#!/usr/bin/env python3
"""Measures replies that obey a schema, over the ten schemas in schemas.json.

Usage: tools/schemas.py valid SCONCE MODEL [--seeds N]   checks sampled replies with Python's jsonschema
       tools/schemas.py cost SCONCE MODEL [--only NAME...]   gives the share of decoding that the grammar takes

Any other flags, such as `--threads 1`, go to `sconce ask`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CASES = json.loads(Path(__file__).with_suffix(".json").read_text())


def ask(command: list[str], case: dict[str, Any], *flags: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(case["schema"], file)
        file.flush()
        arguments = [*command, "--json", "--timings", "--schema", file.name, *flags, case["prompt"]]
        done = subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    reply: dict[str, Any] = json.loads(done.stdout)
    if "content" not in reply:
        sys.exit(f"{case['name']}: {done.stdout}{done.stderr}")
    return reply


def fault(schema: dict[str, Any], text: str) -> str | None:
    import jsonschema

    validator = jsonschema.validators.validator_for(schema)
    # jsonschema passes over the formats whose libraries are missing.
    if not {"date-time", "uri"} <= set(validator.FORMAT_CHECKER.checkers):
        sys.exit("Formats cannot be checked. Run: pip install --group schemas")
    try:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    except (json.JSONDecodeError, jsonschema.ValidationError) as error:
        return str(error).splitlines()[0]
    return None


def valid(command: list[str], cases: list[dict[str, Any]], seeds: int) -> bool:
    failed = 0
    for case in cases:
        for seed in range(1, seeds + 1):
            reply = ask(command, case, "--seed", str(seed))
            found = fault(case["schema"], reply["content"])
            failed += found is not None
            codes = " ".join(diagnostic["code"] for diagnostic in reply["diagnostics"])
            tokens = reply["usage"]["completion_tokens"]
            print(f"{case['name']} {seed}: {found or 'valid'}, {tokens} tokens {codes}", flush=True)
            if found:
                print(f"  {reply['content'][-300:]!r}")
    print(f"{len(cases) * seeds - failed} of {len(cases) * seeds} replies are valid.")
    return failed == 0


def cost(command: list[str], cases: list[dict[str, Any]]) -> bool:
    """Both times come from the same run, so other load on the machine stretches them alike."""
    print("| Schema | Tokens | Decode, ms a token | Grammar and sampler, ms a token | Share |\n|---|---|---|---|---|")
    rows = []
    for case in cases:
        reply = ask(command, case, "--seed", "1", "--think", "off", "--speculate", "off", "--max-tokens", "200")
        timings = reply["timings"]
        rows.append((reply["usage"]["completion_tokens"], timings["generation_ms"], timings["sampling_ms"]))
        show(case["name"], *rows[-1])
    tokens, decode, sampling = map(sum, zip(*rows, strict=True))
    show("All", tokens, decode, sampling)
    return sampling < decode / 10


def show(name: str, tokens: int, decode: float, sampling: float) -> None:
    print(
        f"| {name} | {tokens} | {decode / tokens:.1f} | {sampling / tokens:.2f} | {sampling / decode:.2%} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("measure", choices=["valid", "cost"])
    parser.add_argument("sconce")
    parser.add_argument("model")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=[case["name"] for case in CASES])
    options, flags = parser.parse_known_args()
    command = [options.sconce, "ask", "--no-save", "-m", options.model, *flags]
    cases = [case for case in CASES if case["name"] in (options.only or [case["name"]])]
    passed = valid(command, cases, options.seeds) if options.measure == "valid" else cost(command, cases)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
