"""The base of all wrappers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space
from numpy.typing import DTypeLike, NDArray

from spacecodec._codec.compile import check_size
from spacecodec.vector import Steps
from spacecodec.vector.base.arguments import Ids
from spacecodec.vector.base.layer import Env, Layer, autoreset_mode, obstacle
from spacecodec.wrappers import _state
from spacecodec.wrappers._relay import Results, WrapperRelay

_HOOKS = ("actions", "observations", "rewards", "infos", "on_reset", "on_step", "_update")


class Wrapper(Layer, VectorWrapper):
    """Passes on every call of a vector environment. A subclass overrides only what it changes.

    `actions`, `observations`, `rewards` and `infos` each take a batch and return a new one. The batch may have any
    number of rows, and `self.env_ids` says whose they are. State belongs in `on_reset` and `on_step`, which see each
    reset and each step once, in every autoreset mode.

    A subclass that changes a space sets `single_observation_space` or `single_action_space`; the batched one follows.
    """

    _relay: WrapperRelay

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        mode = autoreset_mode(env)
        self.autoreset_mode = mode or AutoresetMode.NEXT_STEP
        overridden = [name for name in _HOOKS if getattr(type(self), name) is not getattr(Wrapper, name)]
        self._relay = WrapperRelay(self, overridden)
        if mode is None and (self._relay.follows_episodes or "rewards" in overridden):
            message = f"{env} has no `autoreset_mode` in its metadata, so {type(self).__name__} takes it for next-step."
            warnings.warn(message, stacklevel=3)

    def actions(self, actions: Any) -> Any:
        """Override this to change the actions. It takes the caller's batch, and returns the one to pass on."""
        return actions

    def observations(self, observations: Any) -> Any:
        """Override this to return another batch of observations. Final observations come through here too."""
        return observations

    def rewards(self, rewards: Any) -> Any:
        """Override this to change the rewards. The 0 of a row that is no transition stays 0, whatever it returns."""
        return rewards

    def infos(self, infos: dict[str, Any]) -> dict[str, Any]:
        """Override this to change the infos of resets and steps. It returns those that the caller gets."""
        return infos

    def on_reset(self, observations: Any, env_ids: NDArray[np.int64]) -> None:
        """Episodes have begun in `env_ids`, by any kind of reset. It is called before `observations` gets those."""

    def on_step(self, steps: Steps) -> None:
        """These environments took a step, and none of the rows is a reset. It is called before any is transformed.

        Where a step ended an episode, the observation and the infos are its last, under same-step autoreset too.
        """

    def _update(self, results: Results) -> None:
        """For the wrappers whose state is compiled. It sees every row, before the methods above do."""

    def _for_each_agent(self, make: Callable[[Any], Any]) -> Any:
        agents = self._relay.agents
        return make(None) if agents is None else {agent: make(agent) for agent in agents}

    @property
    def env_ids(self) -> NDArray[np.int64]:
        """The environment of each row of the batch that `actions`, `observations`, `rewards` or `infos` has got."""
        return self._relay.env_ids

    @property
    def single_observation_space(self) -> Space[Any]:
        """The space of one environment's observations. To set it sets `observation_space` too."""
        return super().single_observation_space

    @single_observation_space.setter
    def single_observation_space(self, space: Space[Any]) -> None:
        check_size(space)
        self.observation_space = batch_space(space, self.num_envs)
        vars(VectorWrapper)["single_observation_space"].fset(self, space)

    @property
    def single_action_space(self) -> Space[Any]:
        """The space of one environment's actions. To set it sets `action_space` too."""
        return super().single_action_space

    @single_action_space.setter
    def single_action_space(self, space: Space[Any]) -> None:
        check_size(space)
        self.action_space = batch_space(space, self.num_envs)
        vars(VectorWrapper)["single_action_space"].fset(self, space)

    def state_dict(self) -> dict[str, Any]:
        """The running statistics of this wrapper and all beneath it, as a flat dict of numbers, strings and lists."""
        with self._relay.enter("state_dict"):
            return _state.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the statistics of a `state_dict`. If a policy would see something else here, raise ValueError."""
        with self._relay.enter("load_state_dict"):
            _state.load(self, state)

    def render(self, *, env_ids: Ids = None) -> Any:
        """The rendered frame of each of `env_ids`, or of all."""
        if env_ids is not None and (reason := obstacle(self, "apply")):
            raise AttributeError(f"`render` takes `env_ids` only where `apply` works. {reason}")
        return super().render(env_ids=env_ids)


class PerEnvironment:
    """A wrapper's array with a row for each environment, which compiled code updates. What is assigned is copied.

    Where results are by agent, it is a dict of such arrays.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = dtype

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, wrapper: Wrapper, value: Any) -> None:
        vars(wrapper)[self._name] = wrapper._for_each_agent(
            lambda agent: np.array(value[agent] if isinstance(value, dict) else value, self._dtype, order="C")
        )

    if TYPE_CHECKING:  # without it, a read goes straight to the wrapper's dict

        def __get__(self, wrapper: Wrapper, owner: type) -> Any: ...
