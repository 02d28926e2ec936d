"""A faster `SubprocVecEnv` for Stable-Baselines3. Needs the extra `sb3`."""

from __future__ import annotations

import copy
import multiprocessing
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

try:
    from stable_baselines3.common.env_util import is_wrapped
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn
    from stable_baselines3.common.vec_env.patch_gym import _patch_env
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(f"{_missing}. spacecodec.sb3 needs `pip install stable-baselines3`.") from _missing

from spacecodec._codec.compile import ARRAYS, compile_space, kind
from spacecodec._engine.backends.processes import ProcessBackend
from spacecodec._engine.parent.launch import launch, starting
from spacecodec._engine.parent.rows import Rows
from spacecodec._engine.protocol.handshake import Setup
from spacecodec._engine.protocol.ids import ids_of
from spacecodec._engine.worker.driver import ResultWriter
from spacecodec.vector import _arguments, _spaces
from spacecodec.vector._arguments import EnvFn
from spacecodec.vector._driver import OUTCOME_SPACE, GymnasiumDriver

__all__ = ["SubprocVecEnv"]


class _Driver(GymnasiumDriver):
    """An episode that ends is reset at once, and its last info says whether a time limit ended it."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(_patch_env(env))

    def conclude(
        self, observation: Any, reward: float, terminated: bool, truncated: bool, info: Any, result: ResultWriter
    ) -> None:
        info = copy.copy(info)  # the environment may return the same dict from `reset`
        info["TimeLimit.truncated"] = truncated and not terminated
        if terminated or truncated:
            result.write_final(observation, info)
            observation, info = self.start_episode({})
        result.write(observation, (reward, terminated, truncated), info)


class _Collector:
    """A list of infos, in which the end of an episode takes the place of the next one's start."""

    def steps(self, rows: Rows) -> tuple[VecEnvStepReturn, dict[int, dict[str, Any]]]:
        """The result, and by environment the info of each reset in it."""
        rewards, terminations, truncations = rows.outcomes()
        pairs = rows.info_list()
        infos, reset_infos = [info if final is None else final for info, final in pairs], {}
        for row, observation in rows.final_observations():
            infos[row]["terminal_observation"], reset_infos[row] = observation, pairs[row][0]
        dones = terminations | truncations
        return (_ordered(rows.observations()), rewards.astype(np.float32), dones, infos), reset_infos

    def resets(self, rows: Rows) -> tuple[VecEnvObs, list[dict[str, Any]]]:
        return _ordered(rows.observations()), [info for info, _ in rows.info_list()]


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
        backend = ProcessBackend(_Driver, env_fns, workers, start_method, True, shared_memory)
        self.closed = False
        with starting(backend) as described:
            observation_space, action_space = described[0].observation_space, described[0].action_space
            _spaces.require_same_layout(observation_space, [each.observation_space for each in described])
            # Here a batch of nested actions is a list with one for each environment, as for a custom space.
            actions = action_space if kind(action_space) in ARRAYS else gymnasium.Space()
            observations, outcomes = compile_space(observation_space), compile_space(OUTCOME_SPACE)
            options = {"autoreset_mode": AutoresetMode.SAME_STEP}
            setup = Setup(observations, outcomes, compile_space(actions), options, batch_infos=False)
            self._engine = launch(backend, setup, _Collector(), **policy)
            super().__init__(len(env_fns), observation_space, action_space)
        self.processes = backend.processes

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
        observations, self.reset_infos = self._engine.finish_resets(None, "reset")
        self._reset_seeds()
        self._reset_options()
        return cast("VecEnvObs", observations)

    def step_async(self, actions: np.ndarray[Any, Any]) -> None:
        self._engine.start_steps(actions, None, "step_async")

    def step_wait(self) -> VecEnvStepReturn:
        result, reset_infos = self._engine.finish_lock_step(None, "step_wait")
        for env_id, info in reset_infos.items():
            self.reset_infos[env_id] = info
        return cast("VecEnvStepReturn", result)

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
        return list(self._engine.call(function, [arguments] * len(ids), ids_of(ids), function.__name__.lstrip("_")))


def _ordered(observations: VecEnvObs) -> VecEnvObs:
    return OrderedDict(observations) if type(observations) is dict else observations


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
