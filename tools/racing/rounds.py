"""Taking turns, so that a machine whose speed drifts treats all programs alike."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

# The report of each run that took part, by the run's name.
Round = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Schedule:
    """A fixed number of rounds, or else as many as fit in a time."""

    rounds: int | None
    seconds: float

    def numbers(self, least: int) -> Iterator[int]:
        """Counts the rounds. Past `least`, one starts only if it should end in time, to judge by the one before."""
        if self.rounds is not None:
            yield from range(self.rounds)
            return
        deadline = time.monotonic() + self.seconds
        for number in count():
            began = time.monotonic()
            yield number
            ended = time.monotonic()
            if number + 1 >= least and ended + (ended - began) > deadline:
                return


def play(runs: Mapping[str, Callable[[], dict[str, Any]]], number: int) -> Round:
    """Every other round goes backwards, so that a steady drift favours no run."""
    names = list(reversed(list(runs))) if number % 2 else list(runs)
    return {name: runs[name]() for name in names}


def in_turn(runs: Mapping[str, Callable[[], dict[str, Any]]], schedule: Schedule, least: int) -> list[Round]:
    return [play(runs, number) for number in schedule.numbers(least)]
