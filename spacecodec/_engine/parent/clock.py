"""How long a step has taken, leaving out the time for which the whole job was stopped."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

LATE = 0.1
"""A wait looks at the clock twice as often as this."""


class Gap(NamedTuple):
    start: float
    end: float
    is_in_wait: bool


class StepClock:
    """A stop, as by Ctrl-Z, shows only as a gap between two looks at the clock.

    A gap inside a wait is left out. One outside may as well be the caller's own work, so only a step's longest is left
    out, and a caller that is mostly busy still finds a stuck worker.
    """

    def __init__(self, moment: float) -> None:
        self._moment = moment
        self._gaps: list[Gap] = []

    def look(self, moment: float, waiting_since: float, starts: Iterable[float]) -> None:
        """`starts` are those of the steps under way."""
        if moment - self._moment > LATE:
            self._gaps.append(Gap(self._moment, moment, waiting_since <= self._moment))
        self._moment, oldest = moment, min(starts, default=moment)
        self._gaps = [gap for gap in self._gaps if gap.end > oldest]

    def seconds_since(self, start: float) -> float:
        """Until the last look."""
        lengths: dict[bool, list[float]] = {True: [], False: [0]}
        for gap in self._gaps:
            lengths[gap.is_in_wait].append(max(gap.end - max(gap.start, start), 0))
        return self._moment - start - sum(lengths[True]) - max(lengths[False])
