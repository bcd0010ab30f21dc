"""Rounds of prefill and decode in which sconce and its peers take turns on one file."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

from . import machine
from .peers import Peer, Work
from .rounds import Round, play
from .runs import Race, Run, bring_into_page_cache
from .table import Figure, Line

PREFILL, DECODE = Figure("prefill_tps", "tok/s"), Figure("decode_tps", "tok/s")
PEAK_MEMORY = Figure("peak_memory_bytes", "MB", 1e-6, 0)


@dataclass
class Contest:
    race: Race
    file: Path
    peers: list[Peer]
    rounds: list[Round] = field(default_factory=list)

    def play(self, work: Work, least: int) -> None:
        """Adds rounds. sconce and the machine's limits are measured between the peers, so as to be close to each."""
        bring_into_page_cache(self.file)
        for _ in self.race.schedule.numbers(least):
            runs = self.runs_of(self.peers[0], work)
            runs["sconce"] = partial(self.race.ours, "bench", self.file, *work.flags())
            runs["limits"] = partial(machine.limits, self.race.threads)
            for peer in self.peers[1:]:
                runs |= self.runs_of(peer, work)
            played = play(runs, len(self.rounds))
            played["sconce"]["mean_depth"] = work.depth + work.generate / 2
            self.rounds.append(played)

    def runs_of(self, peer: Peer, work: Work) -> dict[str, Run]:
        """After the trials, each phase runs only in the mode that was fastest at it."""
        runs: dict[str, Run] = {}
        for mode, bench in peer.items():
            own = work
            if len(self.rounds) >= self.race.trials:
                if own.prompt and mode != self.fastest(peer, PREFILL):
                    own = replace(own, prompt=0)
                if own.generate and mode != self.fastest(peer, DECODE):
                    own = replace(own, generate=0)
            if own.prompt or own.generate:
                runs[mode] = partial(bench, own)
        return runs

    def fastest(self, peer: Peer, figure: Figure) -> str:
        trials = [each for each in self.rounds[: self.race.trials] if each["sconce"][figure.key]]
        return max(peer, key=lambda mode: median(each[mode][figure.key] for each in trials))

    def rates(self, work: str, figure: Figure, note: str = "") -> Iterator[Line]:
        for peer in self.peers:
            yield Line(work, figure, self.rounds, "sconce", self.fastest(peer, figure), note)

    def peak_memory(self, work: str) -> Line:
        """Against the first peer's most frugal mode, in the first round, where all modes did the same work."""
        first = self.rounds[0]
        mode = min(self.peers[0], key=lambda mode: first[mode][PEAK_MEMORY.key])
        return Line(work, PEAK_MEMORY, [first], "sconce", mode)

    def share_of_bandwidth(self) -> str:
        token, shares, limits = machine.token_work(self.file), [], []
        for each in self.rounds:
            read = token.weight_bytes + token.cache_bytes * each["sconce"]["mean_depth"]
            limits.append(each["limits"]["bytes"])
            shares.append(each["sconce"][DECODE.key] * read / limits[-1])
        return f"{median(shares):.0%} of {median(limits) / 1e9:.1f} GB/s"

    def share_of_arithmetic(self) -> str:
        token, shares, limits = machine.token_work(self.file), [], []
        for each in self.rounds:
            if each["sconce"][PREFILL.key]:
                limits.append(each["limits"]["operations"])
                shares.append(each["sconce"][PREFILL.key] * token.operations / limits[-1])
        return f"{median(shares):.0%} of {median(limits) / 1e9:,.0f} int8 GOPS"
