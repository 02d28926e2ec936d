"""What `num_workers` means."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from typing import Literal

from spacecodec._engine.backends.in_process import InProcessBackend
from spacecodec._engine.backends.processes import ProcessBackend
from spacecodec._engine.worker.server import Driver
from spacecodec._os.cores import usable_cores
from spacecodec._os.processes import start_method
from spacecodec.vector._arguments import EnvFn, count

NumWorkers = int | Literal["auto"] | None


def choose_backend(
    driver_class: type[Driver],
    env_fns: Sequence[EnvFn],
    num_workers: NumWorkers,
    context: str | None,
    daemon: bool,
    shared_memory: bool,
) -> ProcessBackend | InProcessBackend:
    """Without workers, the last three have nothing to apply to. They are accepted, so that one number is the switch."""
    if workers := _worker_count(num_workers, len(env_fns)):
        return ProcessBackend(driver_class, env_fns, workers, context, daemon, shared_memory)
    multiprocessing.get_context(start_method(context))  # a wrong name is an error all the same
    return InProcessBackend(driver_class, env_fns)


def _worker_count(num_workers: NumWorkers, num_envs: int) -> int:
    if num_workers is None:
        return num_envs
    if isinstance(num_workers, str):
        if num_workers != "auto":
            raise ValueError(f'`num_workers` must be a number, "auto" or None, got {num_workers!r}')
        return usable_cores()
    return count("num_workers", num_workers, 0)
