"""A function of each batch: the user's, or the one that flattens observations."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from spacecodec._codec.flatten import FlatForm, Keys
from spacecodec._codec.messages import show
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._wrapper import Wrapper

Function = Callable[[Any], Any]


class TransformObservation(Wrapper):
    """Returns `func(observations)`. It gets batches of any number of rows, final observations among them.

    If it changes the space, give `single_observation_space`; the batched `observation_space` follows from that.
    """

    def __init__(
        self,
        env: Env,
        func: Function,
        observation_space: Space[Any] | None = None,
        single_observation_space: Space[Any] | None = None,
    ) -> None:
        super().__init__(env)
        self.func = _checked(func)
        _set_spaces(self, "observation_space", observation_space, single_observation_space)

    def observations(self, observations: Any) -> Any:
        """What `func` makes of a batch of observations."""
        return self.func(observations)


class TransformAction(Wrapper):
    """Passes on `func(actions)`. It gets batches of any number of rows.

    If it takes actions of another space, give `single_action_space`; the batched `action_space` follows from that.
    """

    def __init__(
        self,
        env: Env,
        func: Function,
        action_space: Space[Any] | None = None,
        single_action_space: Space[Any] | None = None,
    ) -> None:
        super().__init__(env)
        self.func = _checked(func)
        _set_spaces(self, "action_space", action_space, single_action_space)

    def actions(self, actions: Any) -> Any:
        """What `func` makes of a batch of actions."""
        return self.func(actions)


class TransformReward(Wrapper):
    """Returns `func(rewards)`. It gets batches of any number of rows.

    Of rewards by agent it gets the dict or, if it cannot take one, each agent's batch.
    """

    def __init__(self, env: Env, func: Function) -> None:
        super().__init__(env)
        self.func = _checked(func)

    def rewards(self, rewards: Any) -> Any:
        """What `func` makes of a batch of rewards."""
        if not isinstance(rewards, dict):
            return self.func(rewards)
        with suppress(TypeError, AttributeError):
            if isinstance(result := self.func(rewards), Mapping) or np.ndim(result):
                return result
        return {agent: self.func(own) for agent, own in rewards.items()}


def _checked(func: Function) -> Function:
    if not callable(func):
        raise TypeError(f"`func` must be a function of a batch, got {show(func)}")
    return func


def _set_spaces(wrapper: Wrapper, name: str, batched: Space[Any] | None, single: Space[Any] | None) -> None:
    if single is not None:
        setattr(wrapper, f"single_{name}", single)
    if batched is not None:
        if batched != getattr(wrapper, name):
            message = f"`{name}` is {batched}, but `single_{name}` batches to {getattr(wrapper, name)}."
            warnings.warn(f"{message} Other wrappers go by the single space.", stacklevel=3)
        setattr(wrapper, name, batched)


class FlattenObservation(Wrapper):
    """Gives observations as one `(n, total)` array, as `flatten_batch` does with these `keys` and `one_hot`."""

    def __init__(self, env: Env, keys: Keys = None, one_hot: bool = True) -> None:
        super().__init__(env)
        self._form = FlatForm(self.env.single_observation_space, keys, one_hot)
        self.single_observation_space = self._form.flat_space()

    def observations(self, observations: Any) -> Any:
        """The flat form of a batch, with a row for each environment."""
        return self._form.flatten(observations)
