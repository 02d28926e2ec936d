"""What a reset and a step mean to Tianshou, in the workers, and the form of their results, in the parent.

Tianshou stacks whatever an environment returns, whether or not it fits the space, and its own adapter of PettingZoo
relies on that. So nothing here has a column: the observation is a leaf of any value, and the rest goes as the info.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from spacecodec._codec.compile import ARRAYS, compile_space, kind, map_leaves
from spacecodec._engine.parent.rows import Rows
from spacecodec._engine.protocol.handshake import Setup
from spacecodec._engine.worker.server import Driver, ResultWriter
from spacecodec.vector import _kinds


def setup_for(action_space: Any, casts: bool) -> Setup:
    """A batch of actions that are not arrays is a list with one for each environment."""
    actions = action_space if kind(action_space) in ARRAYS else Space[Any]()
    observations, outcomes = compile_space(Space[Any]()), compile_space(spaces.Tuple([]))
    return Setup(observations, outcomes, compile_space(actions), {"casts": casts}, batch_infos=False)


class TianshouDriver(Driver):
    """Nothing is reset but by the caller."""

    def __init__(self, env: Any) -> None:
        _kinds.check_env(env)
        super().__init__(env)
        self._is_fresh, self._seed = False, None

    def describe(self, is_first: bool) -> Any:
        return self.env.action_space if is_first else None

    def configure(self, options: dict[str, Any]) -> None:
        self._casts = options["casts"]

    def take_over(self, seed: Any) -> None:
        self._is_fresh, self._seed = True, seed

    def reset_as_step(self, keywords: dict[str, Any], result: ResultWriter) -> None:
        self._write(*self._reset(keywords), result=result)

    def step(self, action: Any, result: ResultWriter) -> None:
        if self._is_fresh:
            self._reset({})
        returned = self.env.step(action)
        if not isinstance(returned, (tuple, list)) or len(returned) != 5:
            raise _kinds.wrong_result("step", returned)
        self._write(*returned, result=result)

    def revive(self, observation: Any, result: ResultWriter) -> None:
        self._write(observation, 0.0, False, True, {"restarted": True}, result=result)

    def _reset(self, keywords: dict[str, Any]) -> Any:
        if self._seed is not None and keywords.get("seed") is None:
            keywords["seed"] = self._seed
        returned = self.env.reset(**keywords)
        if not isinstance(returned, (tuple, list)) or len(returned) != 2 or not isinstance(returned[1], dict):
            raise _kinds.wrong_result("reset", returned)
        self._is_fresh, self._seed = False, None
        return returned

    def _write(self, observation: Any, *rest: Any, result: ResultWriter) -> None:
        if self._casts:
            observation = map_leaves(_cast, self.env.observation_space, observation)
        result.write(observation, (), rest)


def _cast(space: Any, value: Any) -> Any:
    return np.asarray(value, space.dtype).reshape(space.shape) if kind(space) in ARRAYS else value


class TianshouCollector:
    def steps(self, rows: Rows) -> list[tuple[Any, ...]]:
        """What each environment returned, from a step or a reset."""
        pairs = zip(rows.observations(), rows.info_list(), strict=True)
        return [(observation, *rest) for observation, (rest, _) in pairs]

    resets = steps
