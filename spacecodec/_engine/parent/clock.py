"""How long a step has taken, leaving out the time for which the whole job was stopped."""

from __future__ import annotations

from collections.abc import Iterable

LATE = 0.1
"""A wait looks at the clock twice as often as this."""


class StepClock:
    """A stop, as by Ctrl-Z, shows only as a gap between two looks at the clock.

    So does the caller's own work. Of a gap we count what the CPU time proves, and LATE besides, so that a caller which
    mostly sleeps still finds a stuck worker in the end.
    """

    def __init__(self, moment: float, cpu_time: float) -> None:
        self._moment, self._cpu_time = moment, cpu_time
        self._stops: list[tuple[float, float]] = []
        """The end of each gap, and how much of it may have been a stop."""

    def look(self, moment: float, cpu_time: float, starts: Iterable[float]) -> None:
        """`starts` are those of the steps under way."""
        unexplained = moment - self._moment - max(cpu_time - self._cpu_time, 0) - LATE
        if unexplained > 0:
            self._stops.append((moment, unexplained))
        self._moment, self._cpu_time, oldest = moment, cpu_time, min(starts, default=moment)
        self._stops = [(end, seconds) for end, seconds in self._stops if end > oldest]

    def seconds_since(self, start: float) -> float:
        """Until the last look."""
        return self._moment - start - sum(min(seconds, end - start) for end, seconds in self._stops if end > start)
