"""What a reset and a step mean to Stable-Baselines3. This runs in the workers."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from spacecodec.vector.base.driver import GymnasiumDriver
from spacecodec.vector.base.env_checks import check_env


class Sb3Driver(GymnasiumDriver):
    """A step's info says whether a time limit ended the episode."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        check_env(env)
        super().__init__(_patch_env(env))

    def describe(self, is_env_zero: bool) -> Any:
        return (self.env.observation_space, self.env.action_space) if is_env_zero else None

    def write_step(self, observation: Any, outcome: Any, info: Any, has_ended: bool, extra: Any = None) -> None:
        _, terminated, truncated = outcome
        info = copy.copy(info)  # the environment may return the same dict from `reset`
        info["TimeLimit.truncated"] = truncated and not terminated
        super().write_step(observation, outcome, info, has_ended, extra)
