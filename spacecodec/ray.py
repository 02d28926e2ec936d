"""The same vector environment on a Ray cluster. Needs the extra `ray`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from spacecodec._engine import Options, count
from spacecodec._extras import needing
from spacecodec.vector.base.arguments import EnvFn
from spacecodec.vector.base.front_end import FrontEnd
from spacecodec.vector.base.spaces import ObservationMode

with needing("ray", __name__):
    import ray  # noqa: F401

__all__ = ["RayVectorEnv"]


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
        num_workers = None if num_actors is None else count("num_actors", num_actors, 1)
        options = Options.among(locals(), num_workers=num_workers, actor_options=actor_options or {})
        self._open(options, observation_mode, autoreset_mode)
