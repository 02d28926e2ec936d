"""What a reset and a step mean to Stable-Baselines3. This runs in the workers."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from spacecodec._engine.worker.server import ResultWriter
from spacecodec.vector import _kinds, _rewards
from spacecodec.vector._driver import GymnasiumDriver


class Sb3Driver(GymnasiumDriver):
    """An episode that ends is reset at once, and its last info says whether a time limit ended it."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        _kinds.check_env(env)
        super().__init__(_patch_env(env))

    def describe(self, is_first: bool) -> Any:
        return (self.env.observation_space, self.env.action_space) if is_first else None

    def configure(self, options: dict[str, Any]) -> None:
        """There is one autoreset mode only."""

    def reset(self, keywords: dict[str, Any], result: ResultWriter) -> None:
        observation, info = self.start_episode(keywords)
        result.write_any(observation, (0.0, False, False), info)

    def conclude(
        self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any, result: ResultWriter
    ) -> None:
        info = copy.copy(info)  # the environment may return the same dict from `reset`
        info["TimeLimit.truncated"] = truncated and not terminated
        if not isinstance(reward, float):
            reward, info[_rewards.KEY] = 0.0, reward
        if terminated or truncated:
            result.write_final(observation, info)
            observation, info = self.start_episode({})
        result.write_any(observation, (reward, terminated, truncated), info)
