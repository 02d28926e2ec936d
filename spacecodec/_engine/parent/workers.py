"""What the engine needs of a set of workers, be they processes or Ray actors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium

from spacecodec._engine.protocol.failure import rebuild, unreadable
from spacecodec._engine.protocol.setup import Description, Setup
from spacecodec._engine.transport.transport import Transport
from spacecodec._wire.pickling import UnportableError, loads
from spacecodec.errors import WorkerError

EnvFn = Callable[[], gymnasium.Env[Any, Any]]
Messages = deque[tuple[int, bytes]]
"""Each with the number of the worker that it is for, or from."""

GRACE = 1.0
"""Seconds that `close` gives a worker to finish what the caller has given up on."""


class Loss(NamedTuple):
    cause: str
    exitcode: int | None = None


class Workers(ABC):
    is_local: bool

    def __init__(self, env_fns: Sequence[EnvFn], count: int) -> None:
        if len(env_fns) == 0:
            raise ValueError("env_fns is empty: a vector environment needs at least one environment")
        for env_id, env_fn in enumerate(env_fns):
            if not callable(env_fn):
                raise TypeError(f"env_fns[{env_id}] is a {type(env_fn).__name__}; it must be a function that makes one")
        self.env_fns = list(env_fns)
        self._load_description = functools.lru_cache(2)(loads)  # most are alike, and then need no comparing
        self.created_at = time.monotonic()
        count = min(count, len(env_fns))
        size, extra = divmod(len(env_fns), count)
        starts = [worker * size + min(worker, extra) for worker in range(count + 1)]
        self.shares = [range(start, stop) for start, stop in itertools.pairwise(starts)]

    def account(self, worker: int, loss: Loss) -> str:
        return f"The worker of environments {list(self.shares[worker])} {loss.cause}"

    def read_descriptions(self, worker: int, answers: list[tuple[bool, bytes]]) -> list[Description]:
        """Unpickle what `Stepper.describe` returned, or raise what went wrong in a constructor."""
        share = self.shares[worker]
        failures = {env_id: data for env_id, (works, data) in zip(share, answers, strict=True) if not works}
        if failures:
            raise rebuild(failures)
        try:
            return [self._load_description(data) for _, data in answers]
        except UnportableError as error:
            raise unreadable(list(share), error) from error

    def require_no_losses(self) -> None:
        """For use while the workers start, when none may be replaced."""
        for worker, loss in self.losses().items():
            raise WorkerError(f"{self.account(worker, loss)} as it started.", self.shares[worker], loss.exitcode)

    @abstractmethod
    def start(self) -> list[Description]:
        """Start the workers, and describe each environment."""

    @abstractmethod
    def connect(self, setup: Setup) -> Transport:
        """Configure the workers, and return the transport to them."""

    @abstractmethod
    def exchange(self, outbox: Messages, inbox: Messages, timeout: float, wanted: int) -> bool:
        """Send `outbox`. Unless `timeout` is negative, wait up to that long for messages, and add them to `inbox`.

        `wanted` is how many replies the engine needs; returning with fewer is allowed.
        Returns whether something is still on its way out. Ctrl-C must neither lose a message nor repeat one.
        """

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
    def replace(self, worker: int, setup: Setup) -> None:
        """Start a worker in place of a killed one, without waiting for its environments."""

    @abstractmethod
    def close(self, timeout: float | None, stuck: set[int]) -> None:
        """Have the workers close their environments, and end any that are left after `timeout` seconds.

        Those in `stuck` get at most GRACE.
        """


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
