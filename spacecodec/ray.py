"""The same vector environment on a Ray cluster. Needs the extra `ray`."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from spacecodec._extras import needing

with needing("ray", __name__):
    from spacecodec._engine.backends.actors import ActorBackend
from spacecodec.vector._arguments import EnvFn, count
from spacecodec.vector._driver import GymnasiumDriver
from spacecodec.vector._front_end import FrontEnd
from spacecodec.vector._kinds import check_env_fns
from spacecodec.vector._spaces import ObservationMode

__all__ = ["RayVectorEnv"]

_made: weakref.WeakSet[FrontEnd] = weakref.WeakSet()


@atexit.register  # after Ray has registered its shutdown, and so ahead of that
def _close_at_exit() -> None:
    for envs in list(_made):
        envs._close_unattended()
        envs._engine.close_unattended()


# Gymnasium's class is a base only so that other libraries recognise this one. None of its code runs.
class RayVectorEnv(FrontEnd, gymnasium.vector.AsyncVectorEnv):  # type: ignore[override]
    """`spacecodec.vector.AsyncVectorEnv` with actors for workers, in the Ray session that the caller has started.

    Args:
        env_fns: Functions that make the environments. They run only in the actors.
        num_actors: How many actors share the environments, or None for one each.
        actor_options: Passed to Ray's `options` for each actor.
        placement_timeout: The seconds to wait for Ray to start one more actor, or None to wait for ever.

    The other arguments are those of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        *,
        num_actors: int | None = None,
        actor_options: Mapping[str, Any] | None = None,
        placement_timeout: float | None = 30,
        copy: bool = True,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        check_env_fns(env_fns)
        self.env_fns = env_fns
        num_actors = len(env_fns) if num_actors is None else count("num_actors", num_actors, 1)
        actors = ActorBackend(GymnasiumDriver, env_fns, num_actors, dict(actor_options or {}), placement_timeout)
        self._open(actors, copy, observation_mode, autoreset_mode, max_concurrency, max_restarts, step_timeout)
        _made.add(self)
