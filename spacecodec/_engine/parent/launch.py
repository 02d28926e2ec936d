"""From workers that have not started to an engine that will not outlive its owner."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from multiprocessing.util import Finalize
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from spacecodec._codec.compile import compile_space
from spacecodec._engine.parent.engine import Engine
from spacecodec._engine.parent.workers import GRACE, Workers
from spacecodec._engine.protocol.setup import Description, Setup


@contextlib.contextmanager
def starting(workers: Workers) -> Iterator[list[Description]]:
    """Start the workers and yield what they hold. If that or the block fails, no worker is left."""
    try:
        yield workers.start()
    except BaseException:
        workers.close(GRACE, set())
        raise


def launch(
    workers: Workers,
    observation_space: Space[Any],
    action_space: Space[Any],
    autoreset_mode: AutoresetMode,
    *,
    batch_infos: bool,
    **options: Any,
) -> Engine:
    trees = compile_space(observation_space), compile_space(action_space)
    engine = Engine(workers, Setup(*trees, autoreset_mode, batch_infos, workers.is_local, {}), **options)
    # At exit this runs before multiprocessing joins its children. A strong reference would keep `env_fns` alive,
    # and with them any object that both owns the vector environment and made those functions.
    Finalize(engine, _close_at_exit, (weakref.ref(engine),), exitpriority=10)
    return engine


def _close_at_exit(reference: weakref.ref[Engine]) -> None:
    if (engine := reference()) is not None:
        engine.close(GRACE)
