"""The vector environment that runs on this machine."""

from __future__ import annotations

from collections.abc import Sequence

import gymnasium
from gymnasium.vector import AutoresetMode

from spacecodec._engine import NumWorkers, Options
from spacecodec.vector.base.arguments import EnvFn, refuse_worker
from spacecodec.vector.base.front_end import FrontEnd
from spacecodec.vector.base.spaces import ObservationMode


# Gymnasium's class is a base only so that other libraries recognise this one. None of its code runs.
class AsyncVectorEnv(FrontEnd, gymnasium.vector.AsyncVectorEnv):  # type: ignore[override]
    """Steps many environments in worker processes: a faster replacement for `gymnasium.vector.AsyncVectorEnv`.

    Args:
        env_fns: Functions that make the environments. They run only where the environments will.
        shared_memory: Whether to use shared memory, or pipes.
        copy: Whether each batch of observations is the caller's to keep, or is overwritten by the next.
        context: The start method of `multiprocessing`, or None for its default.
        daemon: Whether the workers are daemons, which `multiprocessing` does not let have children.
        worker: Must be None.
        observation_mode: "same", "different", or a pair of the batched observation space and the single one.
        autoreset_mode: When an environment whose episode has ended is reset: by the next step ("NextStep"), within
            the step that ends it ("SameStep"), or only by you ("Disabled").
        max_concurrency: The most environments that may be stepping or resetting at once.
        num_workers: How many processes share the environments: None for one each, "auto" for one for each core.
            With 0 they all run in this process, where a debugger and a profiler see them.
        threads: Whether the workers are threads of this process, for environments that mostly wait.
        max_restarts: How many times each worker may be replaced, after it dies or passes `step_timeout`.
        step_timeout: The seconds after which a step of one environment counts as stuck.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: NumWorkers = None,
        threads: bool = False,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        refuse_worker(worker)
        self._open(Options.among(locals()), observation_mode, autoreset_mode)
