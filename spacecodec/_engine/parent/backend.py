"""What the engine needs of a set of workers, be they processes or Ray actors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from spacecodec._engine.protocol.handshake import Descriptions, EnvFn, Setup, read_descriptions
from spacecodec._engine.transport.interface import Transport
from spacecodec._engine.worker.driver import Driver
from spacecodec._wire.pickling import loads
from spacecodec.errors import WorkerError

GRACE = 1.0
"""Seconds that `close` gives a worker to finish what the caller has given up on."""
EXIT_SECONDS = 10
"""Seconds that workers get to close where no caller is there to say how long: at exit, or on collection."""


class Loss(NamedTuple):
    cause: str
    exitcode: int | None = None
    advice: str = ""


class Backend(ABC):
    is_local: bool

    def __init__(self, driver_class: type[Driver], env_fns: Sequence[EnvFn], count: int) -> None:
        self.driver_class, self.env_fns = driver_class, list(env_fns)
        self._load_description = functools.lru_cache(2)(loads)  # most are alike, and then need no comparing
        self.created_at = time.monotonic()
        count = min(count, len(env_fns))
        size, extra = divmod(len(env_fns), count)
        starts = [worker * size + min(worker, extra) for worker in range(count + 1)]
        self.env_ranges = [range(start, stop) for start, stop in itertools.pairwise(starts)]
        self.starting = set(range(count))
        """The first workers that have yet to describe their environments."""

    def account(self, worker: int, loss: Loss, when: str = "") -> str:
        advice = loss.advice and f" ({loss.advice})"
        return f"The worker of environments {list(self.env_ranges[worker])} {loss.cause}{when}{advice}"

    def read_descriptions(self, worker: int, descriptions: Descriptions) -> list[Any]:
        self.starting.discard(worker)
        return read_descriptions(self.env_ranges[worker], descriptions, self._load_description)

    def require_no_losses(self) -> None:
        """For use while the workers start, when none may be replaced."""
        for worker, loss in self.losses().items():
            raise WorkerError(self.account(worker, loss, " as it started"), self.env_ranges[worker], loss.exitcode)

    def close(self, timeout: float | None, stuck: set[int]) -> None:
        """`stop`, with a warning of any force, unless a timeout of zero asked for it."""
        if (forced := self.stop(timeout, stuck)) and timeout != 0:
            warnings.warn(
                f"Environments {sorted(forced)} were stopped by force, so what they were saving may be lost. "
                "To give them longer, call `close(timeout=seconds)`.",
                RuntimeWarning,
                stacklevel=4,
            )

    @abstractmethod
    def start(self) -> list[Any]:
        """Start the workers, and describe each environment."""

    @abstractmethod
    def connect(self, setup: Setup) -> Transport:
        """Configure the workers, and return the transport to them."""

    @abstractmethod
    def losses(self) -> dict[int, Loss]:
        """The workers that have died and have not been passed to `kill`."""

    def last_traffic(self, worker: int) -> float:
        """The `time.monotonic` at which part of a message last moved, where messages move in parts."""
        return 0.0

    @abstractmethod
    def kill(self, worker: int) -> None:
        """Make sure that the worker will write nothing more."""

    @abstractmethod
    def replace(self, worker: int, seeds: dict[int, int | None]) -> None:
        """Start a worker in place of a killed one, without waiting for its environments."""

    @abstractmethod
    def stop(self, timeout: float | None, stuck: set[int]) -> set[int]:
        """Have the workers close their environments, and end any that are left after `timeout` seconds.

        Those in `stuck` get GRACE to finish what they are doing. Returns the environments that met with force.
        Another thread may be inside the engine meanwhile.
        """

    @abstractmethod
    def release(self) -> None:
        """After `stop`, once nothing is inside the engine: end any worker started since, and let go of everything."""


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the end of the block."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
