"""The running statistics of a stack of vector wrappers, where Stable-Baselines3 looks for them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.layer import Env, every_layer, has_own_flag
from spacecodec.vector.base.statistics import FRESH, held_statistics, mended, statistics_in

VERSION = 1
_Numbers = dict[str, dict[str, Any]]


def has_statistics(envs: Env) -> bool:
    return any(map(held_statistics, every_layer(envs)))


def _callers_variables() -> dict[str, Any]:
    """Those of the algorithm that has called a method of `VecNormalize`. No one else may.

    An off-policy algorithm stores that class's "original" results in place of those that it got, and normalises them
    when it draws them. Here it must store what it got, which may have passed further wrappers, and only it has that.
    """
    caller = sys._getframe(2)
    if caller.f_code.co_name not in ("_setup_learn", "_store_transition", "_normalize_obs", "_normalize_reward"):
        raise NotImplementedError(
            "The wrappers of `vector_env` do the normalising here. `NormalizeObservation` and `NormalizeReward` have a "
            "method `normalize`, and `vector_env.unwrapped.observations` has the raw observations."
        )
    return dict(caller.f_locals)


def _unchanged(self: object, value: Any) -> Any:
    """For an algorithm alone, which gets `value` back."""
    _callers_variables()
    return value


class VecStatistics(VecNormalize):
    """What `as_vec_env` returns for wrappers that have running statistics. It changes no result of its `venv`.

    `EvalCallback` copies the statistics from one to another, `save` writes them to a file, and
    `VecNormalize.load(path, as_vec_env(envs))` puts those into the wrappers of `envs`.
    """

    __module__ = "spacecodec.sb3"  # which saved files name
    normalize_obs = unnormalize_obs = normalize_reward = unnormalize_reward = _unchanged  # type: ignore[assignment]

    def __init__(self, venv: VecEnv) -> None:
        VecEnvWrapper.__init__(self, venv)
        self.metadata = venv.metadata

    def reset(self) -> Any:
        """Reset all environments, and return their observations."""
        observations, self.reset_infos = self.venv.reset(), self.venv.reset_infos
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        """The observations, rewards, dones and infos of `step_async`."""
        return self.venv.step_wait()

    def get_original_obs(self) -> Any:
        """For an algorithm alone, which gets the observations that it has just been given."""
        variables = _callers_variables()
        return variables["new_obs"] if "new_obs" in variables else variables["self"]._last_obs

    def get_original_reward(self) -> Any:
        """For an algorithm alone, which gets the rewards that it has just been given."""
        return _callers_variables()["reward"]

    @property
    def obs_rms(self) -> Any:
        """All statistics but those of rewards: one wrapper's as it has them, or a list. To set it copies them."""
        return _one_or_all(self._held(of_rewards=False))

    @obs_rms.setter
    def obs_rms(self, statistics: Any) -> None:
        _assign(self.obs_rms, _numbers(statistics), "observations")

    @property
    def ret_rms(self) -> Any:
        """The same for rewards. Where they are not normalised, to set it does nothing."""
        return _one_or_all(self._held(of_rewards=True) or [RunningMeanStd()])

    @ret_rms.setter
    def ret_rms(self, statistics: Any) -> None:
        if self.norm_reward:
            _assign(self.ret_rms, _numbers(statistics), "rewards")

    @property
    def training(self) -> bool:
        """Whether any wrapper updates its statistics. To set it reaches them all."""
        return any(layer.update_running_mean for layer in self._layers() if has_own_flag(layer))

    @training.setter
    def training(self, updates: bool) -> None:
        for layer in filter(has_own_flag, self._layers()):
            layer.update_running_mean = updates

    update_running_mean = training

    @property
    def norm_obs(self) -> bool:
        """Whether a wrapper has statistics of observations."""
        return bool(self._held(of_rewards=False))

    @norm_obs.setter
    def norm_obs(self, normalizes: bool) -> None:
        _require_same(normalizes, self.norm_obs, "norm_obs", "NormalizeObservation")

    @property
    def norm_reward(self) -> bool:
        """Whether a wrapper has statistics of rewards."""
        return bool(self._held(of_rewards=True))

    @norm_reward.setter
    def norm_reward(self, normalizes: bool) -> None:
        _require_same(normalizes, self.norm_reward, "norm_reward", "NormalizeReward")

    def _layers(self) -> list[Any]:
        """From the inside out."""
        return list(every_layer(vars(self.venv.unwrapped)["vector_env"]))[::-1]

    def _held(self, of_rewards: bool) -> list[Any]:
        held = [(layer, name) for layer in self._layers() for name in held_statistics(layer)]
        return [getattr(layer, name) for layer, name in held if (name == "return_rms") == of_rewards]

    def __getstate__(self) -> dict[str, Any]:
        """docs/saving.md describes it, and it must go on loading."""
        returns = self.ret_rms if self.norm_reward else None
        return {"version": VERSION, "obs_rms": _numbers(self.obs_rms), "ret_rms": _numbers(returns)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != VERSION:
            raise ValueError(f"The file has version {state['version']}, but this spacecodec reads {VERSION} only.")
        self._saved, self.class_attributes = state, {}
        self.venv = None  # type: ignore[assignment]

    def set_venv(self, venv: VecEnv) -> None:
        """For `VecNormalize.load`: put the saved statistics into the wrappers beneath `venv`."""
        if self.venv is not None:
            raise ValueError("These statistics have a `venv` already.")
        if "vector_env" not in vars(venv.unwrapped):
            raise TypeError(
                "These statistics are of vector wrappers. Load them onto `as_vec_env` of the same wrappers."
            )
        VecStatistics.__init__(self, venv.venv if isinstance(venv, VecStatistics) else venv)
        saved = vars(self).pop("_saved")
        _assign(self.obs_rms, saved["obs_rms"], "observations")
        if self.norm_reward and saved["ret_rms"]:
            _assign(self.ret_rms, saved["ret_rms"], "rewards")


def _one_or_all(values: list[Any]) -> Any:
    return _as_theirs(values[0] if len(values) == 1 else values)


def _as_theirs(value: Any) -> Any:
    """The same statistics, and no copies, in the class that the original `VecNormalize` insists on."""
    if isinstance(value, dict):
        return {key: _as_theirs(member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_theirs, value))
    if not statistics_in(value):
        return None
    theirs = RunningMeanStd()
    theirs.__dict__ = vars(value)
    return theirs


def _numbers(statistics: Any) -> _Numbers:
    found = statistics_in(statistics)
    return {path: {part: to_numpy(getattr(found[path], part)).tolist() for part in FRESH} for path in found}


def _assign(statistics: Any, numbers: _Numbers, subject: str) -> None:
    found = statistics_in(statistics)
    own = {path: np.shape(statistic.mean) for path, statistic in found.items()}
    given = {path: np.shape(each["mean"]) for path, each in numbers.items()}
    if own.keys() != given.keys() or any(own[path] not in ((), given[path]) for path in own):
        raise ValueError(
            f"The statistics of {subject} differ. By path, those given have the shapes {given}, and these wrappers' "
            f"have {own}. Put the same normalising wrappers round the environments for training and for evaluation."
        )
    for path, statistic in found.items():
        vars(statistic).update(mended(numbers[path], f"{subject}{path}"))


def _require_same(wanted: bool, actual: bool, name: str, wrapper: str) -> None:
    if bool(wanted) != actual:
        raise ValueError(
            f"`{name}` cannot be changed here. Build the wrappers {'with' if wanted else 'without'} {wrapper}."
        )
