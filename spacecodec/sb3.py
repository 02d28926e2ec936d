"""A faster `SubprocVecEnv` for Stable-Baselines3. Needs the extra `sb3`."""

from __future__ import annotations

import multiprocessing
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

try:
    from stable_baselines3.common.env_util import is_wrapped
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn
    from stable_baselines3.common.vec_env.patch_gym import _patch_env
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(f"{_missing}. spacecodec.sb3 needs `pip install stable-baselines3`.") from _missing

from spacecodec._codec.compile import ARRAYS, kind
from spacecodec._engine.backends.pool import Pool
from spacecodec._engine.parent.launch import launch, starting
from spacecodec._engine.parent.workers import EnvFn
from spacecodec.vector import _arguments, _spaces

__all__ = ["SubprocVecEnv"]


class SubprocVecEnv(VecEnv):
    """Takes the arguments of Stable-Baselines3's class, and returns the types that its `DummyVecEnv` does.

    The keyword-only arguments are those of `spacecodec.vector.AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        start_method: str | None = None,
        *,
        shared_memory: bool = True,
        num_workers: int | Literal["auto"] | None = None,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        if start_method is None:
            start_method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        policy = _arguments.restart_policy(max_restarts, step_timeout)
        workers = _arguments.worker_count(num_workers, len(env_fns))
        pool = Pool([partial(_make, env_fn) for env_fn in env_fns], workers, start_method, True, shared_memory)
        self.closed = False
        with starting(pool) as described:
            observation_space, action_space = described[0].observation_space, described[0].action_space
            _spaces.require_same_layout(observation_space, [each.observation_space for each in described])
            # Here a batch of nested actions is a list with one for each environment, as for a custom space.
            actions = action_space if kind(action_space) in ARRAYS else gymnasium.Space()
            self._engine = launch(
                pool, observation_space, actions, AutoresetMode.SAME_STEP, batch_infos=False, **policy
            )
            super().__init__(len(env_fns), observation_space, action_space)
        self.processes = pool.processes

    @property
    def waiting(self) -> bool:
        """Whether a step has been started and not collected."""
        return self._engine.pending() == "step"

    def reset(self) -> VecEnvObs:
        keywords = {
            env_id: {"seed": None if seed is None else int(seed), **({"options": options} if options else {})}
            for env_id, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True))
        }
        self._engine.give_up()  # a `learn` that was interrupted can leave a step behind
        self._engine.start_resets(keywords, "reset")
        observations, infos = self._engine.finish_resets(None, "reset")
        self.reset_infos = [info for info, _ in infos]
        self._reset_seeds()
        self._reset_options()
        return _ordered(observations)

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._engine.start_steps(actions, None, "step_async")

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminations, truncations, replies = self._engine.finish_lock_step(None, "step_wait")
        infos = []
        for env_id, (info, final) in enumerate(replies):
            if final is None:
                info["TimeLimit.truncated"] = False
            else:
                self.reset_infos[env_id], info = info, final["final_info"]
                info["TimeLimit.truncated"] = not terminations[env_id]
                info["terminal_observation"] = final["final_obs"]
            infos.append(info)
        return _ordered(observations), rewards.astype(np.float32), terminations | truncations, infos

    def close(self) -> None:
        self.closed = True
        self._engine.close()

    def get_images(self) -> Sequence[np.ndarray[Any, Any] | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"The render mode is {self.render_mode}, but images need `rgb_array`.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._run(None, _has_attr, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._run(indices, _get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._run(indices, setattr, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._run(indices, _env_method, method_name, method_args, method_kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        return self._run(indices, is_wrapped, wrapper_class)

    def _run(self, indices: VecEnvIndices, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        ids = [int(index + self.num_envs if index < 0 else index) for index in chosen]
        if not all(0 <= env_id < self.num_envs for env_id in ids):
            raise IndexError(f"indices={indices} is out of range for {self.num_envs} environments")
        if len(set(ids)) < len(ids):  # the engine takes an environment once in a call
            return [self._run(env_id, function, *arguments)[0] for env_id in ids]
        return list(self._engine.call(function, [arguments] * len(ids), ids, function.__name__.lstrip("_")))


def _ordered(observations: VecEnvObs) -> VecEnvObs:
    return OrderedDict(observations) if type(observations) is dict else observations


def _make(env_fn: EnvFn) -> gymnasium.Env[Any, Any]:
    return _patch_env(env_fn())


def _get_attr(env: gymnasium.Env[Any, Any], name: str) -> Any:
    return env.get_wrapper_attr(name)


def _has_attr(env: gymnasium.Env[Any, Any], name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def _env_method(env: gymnasium.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
