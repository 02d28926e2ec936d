"""What the engine needs of a set of workers, be they processes, threads, Ray actors or the caller's own thread."""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from spacecodec._engine.protocol.handshake import Descriptions, EnvFn, Replacement, Setup
from spacecodec._engine.protocol.names import Names
from spacecodec._engine.protocol.serializers import Serializer
from spacecodec._engine.transport.interface import Transport
from spacecodec._engine.worker.server import Driver
from spacecodec._os.clock import now
from spacecodec._wire.pickling import UnportableError

GRACE = 1.0
"""Seconds that `close` gives a worker to finish what the caller has given up on."""


class Loss(NamedTuple):
    cause: str
    exitcode: int | None = None
    advice: str = ""


class Backend(ABC):
    serializer: Serializer
    shared_memory = is_released = False
    can_force = True

    def __init__(self, driver_class: type[Driver], env_fns: Sequence[EnvFn], count: int) -> None:
        self.driver_class, self.env_fns, self.names = driver_class, list(env_fns), Names(driver_class.noun)
        unpack = self.serializer.unpack  # equal pickles give one object, which needs no comparing
        self._load_description = unpack if self.serializer.in_one_process else functools.lru_cache(2)(unpack)
        self.created_at = now()
        self.processes: list[Any] = []
        count = min(count, len(env_fns))
        size, extra = divmod(len(env_fns), count)
        starts = [worker * size + min(worker, extra) for worker in range(count + 1)]
        self.env_ranges = [range(start, stop) for start, stop in itertools.pairwise(starts)]
        self.starting = set(range(count))
        """The first workers that have yet to describe their environments."""

    def describe_loss(self, worker: int, loss: Loss, when: str = "") -> str:
        advice = loss.advice and f" ({loss.advice})"
        return f"The worker of {self.names.some(self.env_ranges[worker])} {loss.cause}{when}{advice}"

    def read_descriptions(self, worker: int, descriptions: Descriptions) -> list[Any]:
        """Unpack a worker's descriptions, or raise what went wrong in a constructor."""
        self.starting.discard(worker)
        env_ids = self.env_ranges[worker]
        if failures := {env_id: data for env_id, (works, data) in zip(env_ids, descriptions, strict=True) if not works}:
            raise self.serializer.unpack_error(failures, self.names)
        try:
            return [self._load_description(data) for _, data in descriptions]
        except UnportableError as error:
            raise self.names.unreadable(list(env_ids), error) from error

    def require_no_losses(self) -> None:
        """For use while the workers start, when none may be replaced."""
        for worker, loss in self.losses().items():
            raise self.names.error(
                self.describe_loss(worker, loss, " as it started"), self.env_ranges[worker], loss.exitcode
            )

    @abstractmethod
    def start(self) -> list[Any]:
        """Start the workers, and describe each environment."""

    @abstractmethod
    def connect(self, setup: Setup) -> Transport:
        """Configure the workers, and return the transport to them."""

    def losses(self) -> dict[int, Loss]:
        """The workers that have died and have not been passed to `kill`."""
        return {}

    def last_traffic(self, worker: int) -> float:
        """The moment, by `now`, at which part of a message last moved, where messages move in parts."""
        return 0.0

    def kill(self, worker: int) -> None:
        """Make sure that the worker will write nothing more."""
        raise NotImplementedError

    def replace(self, worker: int, restart: int, replacements: dict[int, Replacement]) -> None:
        """Start a worker in place of a killed one, without waiting for its environments."""
        raise NotImplementedError

    @abstractmethod
    def ask_to_close(self) -> None:
        """Tell the workers to close their environments. From here on another thread may be inside the engine."""

    @abstractmethod
    def wait_for_close(self, stuck: set[int], is_overdue: Callable[[], bool]) -> set[int]:
        """Wait for the closing workers. Those in `stuck` get only GRACE to finish what they are doing.

        Returns the environments that were cut short, or have not closed when it is overdue.
        """

    @abstractmethod
    def force(self) -> None:
        """End the workers that are left."""

    @abstractmethod
    def release(self) -> None:
        """After `force`, once nothing is inside the engine: end any worker started since, and let go of everything."""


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
