"""The rows that compare speculative decoding with sconce's own plain decode."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from .rounds import in_turn
from .runs import Failure, Race, Report, bring_into_page_cache
from .table import Figure, Line

SAMPLE = Path(__file__).with_name("sample.txt").read_text()
EDIT = f"```python\n{SAMPLE}```\nRepeat this whole file, with running_low renamed to nearly_gone. Say nothing else."
PROSE = "Write a long essay on why lighthouses were built, and what life in one was like."
CODE = "Write a Python class for a binary search tree, with insert, search and delete methods. Reply with code only."
DRAFT, BAD_DRAFT = "smollm2-Q4_0", "smollm2-shuffled"
TIMED_STEPS, FRESH_TOKENS = 8, 96
STEP_TIME, RATE = Figure("step_ms", "ms"), Figure("rate", "tok/s")
PLAIN = "sconce, no speculation"


def steps(race: Race, file: Path) -> Iterator[Line]:
    """What it costs to verify a draft."""

    def bench(width: int) -> Report:
        sizes = ["-p", 0, "-n", TIMED_STEPS * width, "--step", width, "-r", race.repeats]
        return {STEP_TIME.key: 1000 * width / race.ours("bench", file, *sizes)["decode_tps"]}

    bring_into_page_cache(file)
    names = {width: f"sconce, a step of {width}" for width in (4, 1, 8)}
    rounds = in_turn({name: partial(bench, width) for width, name in names.items()}, race.schedule, least=3)
    for width in (4, 8):
        yield Line(f"A step of {width} tokens", STEP_TIME, rounds, names[width], names[1])


def against_plain(
    race: Race, file: Path, prompt: str, most_tokens: int, drafters: dict[str, list[object]], least: int
) -> Iterator[Line]:
    """`drafters` has the flags for each line's work. It is a failure if any reply differs from the plain one."""

    def ask(*flags: object) -> Report:
        settings = ["--think", "off", "--temperature", 0, "--max-tokens", most_tokens, "--timings"]
        reply = race.ours("ask", "-m", file, prompt, *settings, *flags)
        tokens, timings = reply["usage"]["completion_tokens"], reply["timings"]
        if tokens < 2:
            raise Failure("The reply is too short to be timed.")
        # The first token comes with the prompt.
        rate = 1000 * (tokens - 1) / timings["generation_ms"]
        return timings | {"text": reply["content"], "tokens": tokens, RATE.key: rate}

    bring_into_page_cache(file)
    runs = [(work, partial(ask, "--speculate", "on", *flags)) for work, flags in drafters.items()]
    runs.insert(1, (PLAIN, partial(ask, "--speculate", "off")))
    rounds = in_turn(dict(runs), race.schedule, least)
    changed = [work for work in drafters if any(each[work]["text"] != each[PLAIN]["text"] for each in rounds)]
    for work in drafters:
        accepted, drafted, tokens = (
            median(each[work][key] for each in rounds) for key in ("accepted_tokens", "drafted_tokens", "tokens")
        )
        text = "DIFFERENT text" if work in changed else "same text"
        note = f"{accepted:.0f} of {drafted:.0f} drafted tokens accepted, in {tokens:.0f}; {text}"
        yield Line(work, RATE, rounds, work, PLAIN, note)
    if changed:
        raise Failure(f"Speculation changed the reply: {'; '.join(changed)}.")


def drafts(race: Race, file: Path) -> Iterator[Line]:
    good: list[object] = ["--draft", race.model(DRAFT)]
    bad: list[object] = ["--draft", race.model(BAD_DRAFT)]
    prose = {f"Fresh prose, drafted by {DRAFT}": good, f"Fresh prose, drafted by {BAD_DRAFT}": bad}
    yield from against_plain(race, file, PROSE, FRESH_TOKENS, prose, least=3)
    yield from against_plain(race, file, CODE, FRESH_TOKENS, {f"Fresh code, drafted by {DRAFT}": good}, least=3)


def lookup(race: Race, file: Path) -> Iterator[Line]:
    yield from against_plain(race, file, EDIT, 700, {"A 60-line file with one name changed, by lookup": []}, least=1)
    yield from against_plain(race, file, PROSE, 256, {"Fresh prose, by lookup": []}, least=1)
