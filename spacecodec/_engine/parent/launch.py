"""From workers that have not started to an engine that will not outlive its owner."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from multiprocessing.util import Finalize
from typing import Any

from spacecodec._engine.parent.backend import EXIT_SECONDS, Backend
from spacecodec._engine.parent.engine import Engine
from spacecodec._engine.protocol.handshake import Setup


@contextlib.contextmanager
def starting(backend: Backend) -> Iterator[list[Any]]:
    """Start the workers and yield a description of each environment. If that or the block fails, no worker is left."""
    try:
        yield backend.start()
    except BaseException:
        try:
            backend.close(EXIT_SECONDS, backend.starting)
        finally:
            backend.release()
        raise


def launch(backend: Backend, setup: Setup, collector: Any, **options: Any) -> Engine:
    engine = Engine(backend, setup, collector, **options)
    # At exit this runs before multiprocessing joins its children. A strong reference would keep `env_fns` alive,
    # and with them any object that both owns the vector environment and made those functions.
    Finalize(engine, _close_at_exit, (weakref.ref(engine),), exitpriority=10)
    return engine


def _close_at_exit(reference: weakref.ref[Engine]) -> None:
    if (engine := reference()) is not None:
        engine.close_unattended()
