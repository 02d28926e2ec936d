"""Stable-Baselines3's interface over the engine."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from spacecodec._codec.compile import ARRAYS, compile_space, kind, snapshot
from spacecodec._engine import NumWorkers, Options, Setup, check_ids, open_engine
from spacecodec.sb3 import _calls
from spacecodec.sb3._collector import Sb3Collector
from spacecodec.sb3._driver import Sb3Driver
from spacecodec.vector.base import calls
from spacecodec.vector.base.arguments import EnvFn
from spacecodec.vector.base.driver import OUTCOME_SPACE


# The original is a base because VecVideoRecorder looks for it. None of its code runs.
class SubprocVecEnv(vec_env.SubprocVecEnv):
    """A faster replacement for Stable-Baselines3's class, with its arguments and the return types of `DummyVecEnv`.

    `start_method` is that of `multiprocessing`. The keyword-only arguments are those of
    `spacecodec.vector.AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        start_method: str | None = None,
        *,
        shared_memory: bool = True,
        daemon: bool = True,
        num_workers: NumWorkers = None,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        if start_method is None:
            start_method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        options = Options.among(locals(), context=start_method)
        self._engine, self.closed = open_engine(options, Sb3Driver, self._plan), False
        self.processes = self._engine.backend.processes
        try:
            VecEnv.__init__(self, len(env_fns), self.observation_space, self.action_space)
        except BaseException:
            self._engine.close_unattended()
            raise

    def _plan(self, described: list[Any]) -> tuple[Setup, Sb3Collector]:
        self.observation_space, self.action_space = described[0]
        # Here a batch of nested actions is a list with one for each environment, as for a custom space.
        actions = self.action_space if kind(self.action_space) in ARRAYS else gymnasium.Space()
        observations, outcomes = compile_space(self.observation_space), compile_space(OUTCOME_SPACE)
        setup = Setup(observations, outcomes, compile_space(actions), AutoresetMode.SAME_STEP, keeps_misfits=True)
        return setup, Sb3Collector(snapshot(self.observation_space))  # VecNormalize rewrites the other

    @property
    def waiting(self) -> bool:
        """Whether a step has been started and not collected."""
        return self._engine.pending() == "step"

    @waiting.setter
    def waiting(self, is_waiting: bool) -> None:
        """Scripts clear it so that `close` does not wait for a step."""
        if not is_waiting and hasattr(self, "_engine"):
            self._engine.give_up()

    def reset(self) -> VecEnvObs:
        """Reset all environments, with what `seed` and `set_options` gave. Their infos are left in `reset_infos`."""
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
        """Start a step with an action for each environment, and return at once. `step_wait` gives its result."""
        self._engine.start_steps(actions, None, "step_async")

    def step_wait(self) -> VecEnvStepReturn:
        """The observations, rewards, dones and infos of `step_async`. Whichever is done has already been reset."""
        result, reset_infos = self._engine.finish_lock_step(None, "step_wait")
        for env_id, info in reset_infos.items():
            self.reset_infos[env_id] = info
        return cast("VecEnvStepReturn", result)

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the environments. Workers get the time they need, or `timeout` seconds, or with `terminate` none."""
        try:
            self._engine.close(timeout, terminate)
        finally:
            self.closed = self._engine.closed

    def get_images(self) -> Sequence[np.ndarray[Any, Any] | None]:
        """The frame of each environment, or None for each unless the render mode is `rgb_array`."""
        if self.render_mode != "rgb_array":
            warnings.warn(f"The render mode is {self.render_mode}, but images need `rgb_array`.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment, or one of its wrappers, has the attribute `attr_name`."""
        return all(self._run(None, _calls.has_attr, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The attribute `attr_name` of the environments `indices`, or of all, from whichever wrapper has it."""
        return self._run(indices, _calls.get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of the environments `indices`, or of all, on whichever wrapper has it."""
        self._run(indices, calls.set_attr, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call the method `method_name` of the environments `indices`, or of all, and return the results."""
        return self._run(indices, _calls.env_method, method_name, method_args, method_kwargs)

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        """For the environments `indices`, or for all, whether one of its wrappers is a `wrapper_class`."""
        return self._run(indices, is_wrapped, wrapper_class)

    def _run(self, indices: VecEnvIndices, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        def call(ids: list[int]) -> Any:
            return self._engine.call(function, [arguments] * len(ids), check_ids(ids, self.num_envs), function.__name__)

        return _calls.once_each(_calls.chosen(indices, self.num_envs), call)
