"""Rewards scaled or clipped."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.error import InvalidBound
from gymnasium.wrappers.utils import RunningMeanStd
from numpy.typing import ArrayLike

from spacecodec._codec.messages import show
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._checks import number, positive
from spacecodec.wrappers._numbers import Clip, scale_rewards
from spacecodec.wrappers._relay import Results
from spacecodec.wrappers._wrapper import PerEnvironment, Wrapper


class NormalizeReward(Wrapper):
    """Divides rewards by the running deviation of their sum, discounted by `gamma`. `epsilon` is added to the variance.

    Attributes:
        return_rms: Gymnasium's `RunningMeanStd`, of the discounted sums. Over agents it is a dict by agent.
        accumulated_reward: Each environment's sum so far.
        update_running_mean: Set it to False to freeze the statistics.
    """

    accumulated_reward = PerEnvironment(np.float64)
    _update_running_mean, _has_warned = True, False

    def __init__(self, env: Env, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self.gamma, self.epsilon = number("gamma", gamma), positive("epsilon", epsilon)
        if not 0 <= self.gamma <= 1:
            raise InvalidBound(f"`gamma` should be in the interval [0, 1]. Received {gamma}")
        self.return_rms: Any = self._for_each_agent(lambda _: RunningMeanStd(shape=()))
        self.accumulated_reward = np.zeros(self.num_envs)
        self.update_running_mean = True

    def _update(self, results: Results) -> None:
        if (agents := self._relay.agents) is None:
            results.rewards = scale_rewards(self, results)
        else:
            scaled = {agent: scale_rewards(self, results.of_agent(agent), agent) for agent in agents}
            results.rewards = None if results.rewards is None else scaled

    def normalize(self, reward: Any) -> Any:
        """Scale rewards of your own, of any shape. The statistics stay as they are."""
        if isinstance(self.return_rms, dict):
            return {agent: own / np.sqrt(self.return_rms[agent].var + self.epsilon) for agent, own in reward.items()}
        return reward / np.sqrt(self.return_rms.var + self.epsilon)


class ClipReward(Wrapper):
    """Clips rewards to between `min_reward` and `max_reward`. One may be None, or a vector if rewards are."""

    def __init__(self, env: Env, min_reward: ArrayLike | None = None, max_reward: ArrayLike | None = None) -> None:
        super().__init__(env)
        if min_reward is None and max_reward is None:
            raise InvalidBound("Both `min_reward` and `max_reward` cannot be None")
        low, high = _bound("min_reward", min_reward, -np.inf), _bound("max_reward", max_reward, np.inf)
        if not (low <= high).all():
            raise InvalidBound(f"Min reward ({low}) must be smaller than max reward ({high})")
        self._clip, self._are_vectors = Clip(low, high), max(low.size, high.size) > 1
        self._keeps_integers = all((bound == bound.round()).all() for bound in (low, high))

    def rewards(self, rewards: Any) -> Any:
        """A batch, clipped. It keeps its dtype, unless that is of integers and a bound is not one."""
        if isinstance(rewards, dict):
            return {agent: ClipReward.rewards(self, own) for agent, own in rewards.items()}
        given = rewards if type(rewards) is np.ndarray else to_numpy(rewards)
        if self._are_vectors and given.ndim == 1 and not given.any():  # resets, before any reward has had a shape
            return given
        clipped = self._clip(given)
        if clipped.dtype is not given.dtype and (given.dtype.kind == "f" or self._keeps_integers):
            return clipped.astype(given.dtype)
        return clipped


def _bound(name: str, given: Any, default: float) -> Any:
    array = to_numpy(default if given is None else given)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"`{name}` must be a number, an array of them or None, got {show(given)}")
    return array.astype(np.float64)
