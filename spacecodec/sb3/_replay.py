"""Our replay buffer in the form that Stable-Baselines3's off-policy algorithms use."""

from __future__ import annotations

import re
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from spacecodec import LayoutError, replay, take

VERSION = 1
_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class ReplayBuffer(buffers.ReplayBuffer):
    """For `replay_buffer_class=`. It stores each observation once, be it plain or a `Dict`.

    The algorithm passes `buffer_size`, `observation_space`, `action_space`, `device`, `n_envs` and
    `optimize_memory_usage`. Give `handle_timeout_termination`, or `n_steps` with `gamma`, in `replay_buffer_kwargs`.
    """

    __module__ = "spacecodec.sb3"  # which saved files name

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError("Leave out `optimize_memory_usage`: this buffer always stores each observation once.")
        if n_steps != 1 and "discounts" not in ReplayBufferSamples._fields:
            raise ValueError("`n_steps` needs Stable-Baselines3 2.7 or later.")
        if n_steps < 1 or (n_steps > 1 and gamma is None):
            raise ValueError(
                f"`n_steps` is {n_steps}. It must be at least 1, and above 1 it needs a `gamma` beside it."
            )
        size = max(int(buffer_size) // n_envs, 1)
        buffers.BaseBuffer.__init__(self, size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.n_steps, self.gamma = n_steps, 1.0 if gamma is None else gamma
        self.reset()

    def reset(self) -> None:
        """Drop all stored transitions. The draws that follow are seeded from NumPy's global generator."""
        super().reset()
        self._replay = self._empty(np.random.randint(2**31))  # noqa: NPY002 (which the algorithm has seeded)

    def _empty(self, seed: int) -> replay.ReplayBuffer:
        """Its spaces have the shapes and dtypes of the original's arrays."""
        actions = spaces.Box(0, 1, (self.action_dim,), self._maybe_cast_dtype(self.action_space.dtype))  # type: ignore[arg-type]
        observations = _as_boxes(self.observation_space, self.obs_shape)
        try:
            return replay.ReplayBuffer(observations, actions, self.buffer_size * self.n_envs, self.n_envs, seed=seed)
        except LayoutError as error:
            raise LayoutError(re.sub("`capacity`.*", "`buffer_size`.", str(error))) from None

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """Add a step of each environment: from `obs` by `action` to `next_obs`, which is the last if it is `done`."""
        ends, timeouts = np.asarray(done, bool).reshape(self.n_envs), np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination:
            for row in ends.nonzero()[0]:
                timeouts[row] = infos[row].get("TimeLimit.truncated", False)
        self._replay._ring.start(obs, None, only_if_new=True)  # nothing else tells of a reset
        rewards, actions = np.asarray(reward).reshape(self.n_envs), action.reshape(self.n_envs, self.action_dim)
        self._replay.add(actions, rewards, next_obs, ends ^ timeouts, timeouts)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw `batch_size` transitions as tensors on the device, normalised by `env` if there is one."""
        if self.n_steps > 1 and env is not None and env.norm_reward:
            batch, rewards = self._with_normalized_returns(batch_size, env)
        else:
            batch = self._replay.sample(batch_size, n_step=self.n_steps, gamma=self.gamma)
            rewards = self._normalize_reward(_column(batch.rewards), env)
        observations = self._normalize_obs(batch.observations, env)
        fields = [observations, batch.actions, self._normalize_obs(batch.next_observations, env)]
        fields += [_column(batch.terminations), rewards, *[_column(batch.discounts)] * (self.n_steps > 1)]
        cls = DictReplayBufferSamples if isinstance(observations, dict) else ReplayBufferSamples
        return cls(*map(self._as_tensors, fields))

    def _with_normalized_returns(self, count: int, env: VecNormalize) -> tuple[Any, NDArray[np.float32]]:
        """Each reward is clipped by itself, so they are drawn apart and summed here."""
        runs, space = self._replay.sample_sequences(count, self.n_steps), self._replay.observation_space
        steps, powers = runs.mask.sum(1), self.gamma ** np.arange(self.n_steps + 1)
        last = np.arange(count), steps - 1
        batch = runs._replace(
            observations=take(space, runs.observations, (last[0], 0)),
            actions=runs.actions[last[0], 0],
            next_observations=take(space, runs.next_observations, last),
            terminations=runs.terminations[last],
            discounts=powers[steps],
        )
        return batch, _column((self._normalize_reward(runs.rewards, env) * runs.mask) @ powers[:-1])

    def _as_tensors(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {key: self._as_tensors(array) for key, array in batch.items()}
        return torch.from_numpy(batch).to(self.device)

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> NoReturn:
        raise NotImplementedError("Transitions have no fixed rows in this buffer. Use `sample`.")

    def __getattr__(self, name: str) -> NoReturn:
        advice = ": each observation is stored once, and not in the original's arrays" if name in _ARRAYS else ""
        raise AttributeError(f"spacecodec.sb3.ReplayBuffer has no `{name}`{advice}")

    def __getstate__(self) -> dict[str, Any]:
        """docs/replay.md describes it, and it must go on loading."""
        attributes = {name: value for name, value in vars(self).items() if name != "_replay"}
        return {"version": VERSION, "attributes": attributes, "files": self._replay._to_files()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != VERSION:
            raise ValueError(f"The file has version {state['version']}, but this spacecodec reads {VERSION} only.")
        vars(self).update(state["attributes"])
        self._replay = self._empty(0)
        self._replay._from_files(state["files"])


def _as_boxes(space: Any, shape: Any) -> spaces.Space[Any]:
    if isinstance(shape, dict):
        return spaces.Dict([(key, _as_boxes(space[key], shape[key])) for key in shape])
    return spaces.Box(0, 1, shape, space.dtype)


def _column(numbers: NDArray[Any]) -> NDArray[np.float32]:
    return numbers.astype(np.float32).reshape(-1, 1)
