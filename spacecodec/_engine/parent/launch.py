"""From workers that have not started to an engine that will not outlive its owner."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any

from spacecodec._engine.parent.backend import Backend
from spacecodec._engine.parent.closing import Closing
from spacecodec._engine.parent.engine import Engine
from spacecodec._engine.protocol.handshake import Setup


@contextlib.contextmanager
def starting(backend: Backend) -> Iterator[list[Any]]:
    """Start the workers and yield a description of each environment. If that or the block fails, no worker is left."""
    try:
        yield backend.start()
    except BaseException:
        try:
            closing = Closing(backend)
            closing.limit()
            closing.run(backend.starting, advice="")
        finally:
            backend.release()
        raise


def launch(backend: Backend, setup: Setup, collector: Any, **options: Any) -> Engine:
    engine = Engine(backend, setup, collector, **options)
    at_exit(engine, Engine.close_unattended)
    return engine


def at_exit(owner: Any, close: Callable[[Any], None]) -> None:
    """Call `close(owner)` before multiprocessing ends its children, and before any that was registered earlier.

    A strong reference would keep `env_fns` alive, and with them any object that both owns the vector environment and
    made those functions.
    """
    Finalize(owner, _close_if_alive, (weakref.ref(owner), close), exitpriority=10)


def _close_if_alive(reference: weakref.ref[Any], close: Callable[[Any], None]) -> None:
    if (owner := reference()) is not None:
        close(owner)
