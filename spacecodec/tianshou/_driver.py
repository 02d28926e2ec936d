"""What a reset and a step mean to Tianshou, in the workers, and the form of their results, in the parent.

Tianshou stacks whatever an environment returns, whether or not it fits the space, and its own adapter of PettingZoo
relies on that. So nothing here has a column: the observation is a leaf of any value, and the rest goes as the info.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode

from spacecodec._codec.compile import ARRAYS, compile_space, kind, map_leaves
from spacecodec._engine import Driver, Rows, Setup
from spacecodec.vector.base.env_checks import check_env, wrong_result


def plan(casts: bool, described: list[Any]) -> tuple[Setup, TianshouCollector]:
    """A batch of actions that are not arrays is a list with one for each environment."""
    actions = compile_space(described[0] if kind(described[0]) in ARRAYS else Space[Any]())
    observations, outcomes = compile_space(Space[Any]()), compile_space(spaces.Tuple([]))
    return Setup(observations, outcomes, actions, AutoresetMode.DISABLED, driver_options=casts), TianshouCollector()


class TianshouDriver(Driver):
    """Nothing is reset but by the caller, so no step needs to say that it has ended an episode."""

    def __init__(self, env: Any) -> None:
        check_env(env)
        super().__init__(env)

    def describe(self, is_env_zero: bool) -> Any:
        return self.env.action_space if is_env_zero else None

    def reset(self, keywords: dict[str, Any]) -> tuple[Any, Any]:
        returned = self.env.reset(**keywords)
        if not isinstance(returned, (tuple, list)) or len(returned) != 2 or not isinstance(returned[1], dict):
            raise wrong_result("reset", returned)
        return self._observed(returned[0]), (returned[1],)

    def step(self, action: Any) -> None:
        returned = self.env.step(action)
        if not isinstance(returned, (tuple, list)) or len(returned) != 5:
            raise wrong_result("step", returned)
        self.write_step(self._observed(returned[0]), (), tuple(returned[1:]), has_ended=False)

    def write_restart(self, observation: Any) -> None:
        self.write_step(observation, (), (0.0, False, True, {"restarted": True}), has_ended=False)

    def _observed(self, observation: Any) -> Any:
        return map_leaves(_cast, self.env.observation_space, observation) if self.setup.driver_options else observation


def _cast(space: Any, value: Any) -> Any:
    """As the original's copy into shared memory does, it broadcasts."""
    return np.full(space.shape, np.asarray(value, space.dtype)) if kind(space) in ARRAYS else value


class TianshouCollector:
    def steps(self, rows: Rows) -> list[tuple[Any, ...]]:
        """What each environment returned, from a step or a reset."""
        pairs = zip(rows.observations(), rows.info_list(), strict=True)
        return [(observation, *rest) for observation, (rest, _) in pairs]

    resets = steps
