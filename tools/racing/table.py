"""The lines of the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from .rounds import Round

HEADER = """\
| Work | File | sconce | Compared with | Its figure | Ratio | Range of the ratio | Rounds | Note |
|---|---|---|---|---|---|---|---|---|"""


@dataclass(frozen=True)
class Figure:
    """A number in a run's report, and how it is shown."""

    key: str
    unit: str
    scale: float = 1
    digits: int = 1

    def spell(self, value: float) -> str:
        return f"{value * self.scale:,.{self.digits}f} {self.unit}"


@dataclass(frozen=True)
class Line:
    """Compares the runs named `ours` and `theirs`, in the rounds in which both measured the figure."""

    work: str
    figure: Figure
    rounds: Sequence[Round]
    ours: str
    theirs: str
    note: str = ""

    def markdown(self, file: str) -> str:
        key = self.figure.key
        found = [(each[self.ours].get(key), each.get(self.theirs, {}).get(key)) for each in self.rounds]
        pairs = [(ours, theirs) for ours, theirs in found if ours is not None and theirs is not None]
        our_figure, their_figure = (self.figure.spell(median(side)) for side in zip(*pairs, strict=True))
        ratios = [ours / theirs for ours, theirs in pairs]
        spread = f"{spell_ratio(min(ratios))} to {spell_ratio(max(ratios))}" if len(ratios) > 1 else ""
        cells = [self.work, file, our_figure, self.theirs, their_figure, spell_ratio(median(ratios)), spread]
        return f"| {' | '.join(cells)} | {len(ratios)} | {self.note} |"


def spell_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.3f}"
