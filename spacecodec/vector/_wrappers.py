"""Wrappers for any vector environment."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from spacecodec._codec.compile import compile_space
from spacecodec._codec.flatten import FlatForm, Keys


class FlattenObservation(VectorWrapper):
    """Gives observations as one `(n, total)` array, as `flatten_batch` does. `final_obs` is flattened too."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], keys: Keys = None, one_hot: bool = True) -> None:
        super().__init__(envs)
        self._form = FlatForm(envs.single_observation_space, keys, one_hot)
        self._resets_same_step = envs.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP
        self._tree = compile_space(envs.single_observation_space)
        self.single_observation_space = self._form.flat_space()
        self.observation_space = batch_space(self.single_observation_space, envs.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._form.flatten(observations), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        if self._resets_same_step and "final_obs" in infos:
            infos = {**infos, "final_obs": self._flatten_finals(infos["final_obs"], infos["_final_obs"])}
        return self._form.flatten(observations), rewards, terminations, truncations, infos

    def _flatten_finals(self, finals: Any, mask: Any) -> Any:
        rows = np.flatnonzero(mask)
        batch = self._tree.stack([finals[row] for row in rows])
        result = np.empty(len(mask), object)
        for row, flat in zip(rows, self._form.flatten(batch), strict=True):
            result[row] = flat
        return result
