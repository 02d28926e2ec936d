"""What happens when a worker dies or a step takes too long."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from spacecodec._engine.parent.attributes import AttributeLog
from spacecodec._engine.parent.backend import Backend, Loss, uninterrupted
from spacecodec._engine.protocol.handshake import Replacement
from spacecodec._os.clock import now

if TYPE_CHECKING:
    from spacecodec._engine.parent.dispatcher import Dispatcher

MIN_START_SECONDS = 10
LATE = 0.1
"""A wait looks at the clock twice as often as this."""


class Supervisor:
    def __init__(self, backend: Backend, max_restarts: int, step_timeout: float | None) -> None:
        self.backend = backend
        self.step_timeout = step_timeout
        self.losses: dict[int, Loss] = {}
        """The workers that are gone for good."""
        self.attributes = AttributeLog(backend.serializer) if max_restarts else None
        self._max_restarts = max_restarts
        self._restarts = [0] * len(backend.env_ranges)
        self._allowance = max(MIN_START_SECONDS, 5 * (now() - backend.created_at))
        self._clock = StepClock(now(), time.thread_time())
        self._seeds: dict[int, int] = {}

    def note_seeds(self, keywords: dict[int, dict[str, Any]]) -> None:
        self._seeds.update({env_id: own["seed"] for env_id, own in keywords.items() if own.get("seed") is not None})

    def check(self, dispatcher: Dispatcher, moment: float, may_raise: bool = True) -> set[int]:
        """Replace the workers that are dead or stuck.

        Any that may not be replaced are a WorkerError or, without `may_raise`, are returned and left as they are.
        """
        losses = self._overdue(dispatcher, moment) | self.backend.losses()
        left = set() if may_raise else {worker for worker in losses if self._restarts[worker] >= self._max_restarts}
        losses = {worker: loss for worker, loss in losses.items() if worker not in left}
        if not losses:
            return left
        with uninterrupted():
            for worker, loss in losses.items():
                self._recover(dispatcher, worker, loss)
        self.refuse_lost(losses)
        for worker, loss in losses.items():
            warnings.warn(
                f"{self.backend.describe_loss(worker, loss)}, and was replaced "
                f"(restart {self._restarts[worker]} of {self._max_restarts}).",
                RuntimeWarning,
                stacklevel=4,
            )
        return left

    def refuse_lost(self, workers: Iterable[int]) -> None:
        lost = {worker: self.losses[worker] for worker in sorted(workers) if worker in self.losses}
        if lost:
            account = "; ".join(self.backend.describe_loss(worker, loss) for worker, loss in lost.items())
            advice = f"The limit of max_restarts={self._max_restarts} allows no replacement."
            env_ids = [env_id for worker in lost for env_id in self.backend.env_ranges[worker]]
            raise self.backend.names.error(f"{account}. {advice}", env_ids, next(iter(lost.values())).exitcode)

    def _overdue(self, dispatcher: Dispatcher, moment: float) -> dict[int, Loss]:
        if self.step_timeout is None:
            return {}
        steps = dispatcher.steps_under_way()
        self._clock.look(moment, time.thread_time(), [start for start, _ in steps.values()])
        return {
            worker: Loss(f"took longer than step_timeout={self.step_timeout} seconds over a step")
            for worker, (start, is_first) in steps.items()
            if self._clock.seconds_since(max(start, self.backend.last_traffic(worker)))
            > self.step_timeout + self._allowance * is_first
        }

    def _recover(self, dispatcher: Dispatcher, worker: int, loss: Loss) -> None:
        self.losses[worker] = loss  # until a replacement has started, which can fail
        self.backend.kill(worker)
        dispatcher.withdraw(worker)
        if self.attributes is not None and self._restarts[worker] < self._max_restarts:
            self._restarts[worker] += 1
            replacements = {
                env_id: Replacement(self._derive_seed(env_id, worker), self.attributes.payloads(env_id))
                for env_id in self.backend.env_ranges[worker]
            }
            self.backend.replace(worker, self._restarts[worker], replacements)
            del self.losses[worker]
            dispatcher.repeat(worker)

    def _derive_seed(self, env_id: int, worker: int) -> int | None:
        seed = self._seeds.get(env_id)
        if not isinstance(seed, int) or seed < 0:
            return None
        # 31 bits, which simulators that take a C int accept.
        return int(np.random.SeedSequence([seed, env_id, self._restarts[worker]]).generate_state(1)[0] >> 1)


class StepClock:
    """How long a step has taken, leaving out the time for which the whole job was stopped, as by Ctrl-Z.

    A stop shows only as a gap between two looks at the clock, and so does the caller's own work. Of a gap we count what
    the CPU time proves, and LATE besides, so that a caller which mostly sleeps still finds a stuck worker in the end.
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
