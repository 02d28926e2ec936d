"""Each agent of each environment as an environment of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import show
from spacecodec.pettingzoo._collector import deal, infos_by_row, interleave, interleave_arrays
from spacecodec.pettingzoo._parallel_env import ParallelVectorEnv
from spacecodec.pettingzoo._row_ids import RowIds
from spacecodec.vector import Steps, _arguments
from spacecodec.vector._arguments import Ids, Options, Seed
from spacecodec.vector._spaces import are_equal
from spacecodec.wrappers._chain import obstacle

_Self = TypeVar("_Self")
_Result = TypeVar("_Result")


class AgentsAsEnvs(VectorEnv[Any, Any, Any]):
    """A `ParallelVectorEnv` as an ordinary vector environment, for one policy that all agents share.

    The agent `possible_agents[a]` of environment `e` is row `e * num_agents + a`, and every id here is a row's. All of
    an environment's rows end together, each with its agent's own last flags. `infos["present"]` marks the real rows.

    A step or a reset takes all of an environment's rows, in order. Given a seed or options for each row, an environment
    takes its first row's. A call runs once in each environment, and its result stands for each of its rows.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        base = getattr(envs, "unwrapped", None)
        if not isinstance(base, ParallelVectorEnv):
            raise TypeError(f"AgentsAsEnvs needs a ParallelVectorEnv, got {show(envs)}")
        if obstacle(envs, "recv"):  # its rows' flags come straight from the ParallelVectorEnv
            raise TypeError(f"{envs} has a wrapper that may change the flags. Put that outside AgentsAsEnvs.")
        self.envs: Any = envs
        self._base, self.possible_agents = base, base.possible_agents
        self.num_agents, self.num_envs = len(self.possible_agents), envs.num_envs * len(self.possible_agents)
        self.single_observation_space = self._common(envs.single_observation_space, "observation")
        self.single_action_space = self._common(envs.single_action_space, "action")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata, self.render_mode, self.autoreset_mode = envs.metadata, envs.render_mode, base.autoreset_mode
        self._observations = compile_space(self.single_observation_space)
        self._actions = compile_space(self.single_action_space)
        state_space = base._state_space if base._has_state else None
        self._states = None if state_space is None else compile_space(state_space)
        self._ids, self._may_restart = RowIds(envs.num_envs, self.num_agents), base._may_restart

    def _common(self, spaces: Any, role: str) -> Space[Any]:
        first, *others = self.possible_agents
        for agent in others:
            if not are_equal(spaces[first], spaces[agent]):
                raise ValueError(
                    f"One policy needs the same {role} space for all agents, but {first!r} has {spaces[first]} and "
                    f"{agent!r} has {spaces[agent]}. Pad them to one space, or use the ParallelVectorEnv itself."
                )
        space: Space[Any] = spaces[first]
        return space

    def reset(self, *, seed: Seed = None, options: Options = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environments, or those whose rows are in `options["reset_mask"]`."""
        return self._resets(*self.envs.reset(**self._ids.reset_arguments(seed, options, self.num_envs)))

    def reset_async(self, seed: Seed = None, options: Options = None) -> None:
        """Start a `reset` and return at once. `reset_wait` gives its result."""
        self.envs.reset_async(**self._ids.reset_arguments(seed, options, self.num_envs))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The result of `reset_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._resets(*self.envs.reset_wait(timeout))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step every environment, with an action for each row. Those of absent agents are not used."""
        return self._steps(self.envs.step(deal(self._actions, actions, self.possible_agents, self.num_envs)))

    def step_async(self, actions: Any) -> None:
        """Start a `step` and return at once. `step_wait` gives its result."""
        self.envs.step_async(deal(self._actions, actions, self.possible_agents, self.num_envs))

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """The result of `step_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._steps(self.envs.step_wait(timeout))

    def send(self, actions: Any, env_ids: Ids = None) -> None:
        """Start a step in the rows `env_ids`, or in all."""
        ids = self._ids.whole(env_ids)
        self.envs.send(deal(self._actions, actions, self.possible_agents, len(ids) * self.num_agents), ids)

    def send_reset(self, env_ids: Ids = None, *, seed: Seed = None, options: Options = None) -> None:
        """Start a reset in the rows `env_ids`, or in all. `recv` gives it among the steps."""
        ids = self._ids.whole(env_ids)
        self.envs.send_reset(ids, **self._ids.reset_arguments(seed, options, len(ids) * self.num_agents))

    def recv(self, batch_size: int | None = None, timeout: float | None = None, *, env_ids: Ids = None) -> Steps:
        """The first `batch_size` rows to finish, which is a multiple of `num_agents`; or `env_ids`; or all pending."""
        count = _arguments.batch_size(batch_size)
        if count is not None and count % self.num_agents:
            raise ValueError(f"`batch_size` must be a multiple of the {self.num_agents} agents, got {count}")
        ids = None if env_ids is None else self._ids.whole(env_ids)
        steps = self.envs.recv(count and count // self.num_agents, timeout, env_ids=ids)
        return Steps(*self._steps(steps[:5]), self._ids.rows(steps.env_ids))

    def _resets(self, observations: Any, infos: dict[Any, Any]) -> tuple[Any, dict[str, Any]]:
        batch = interleave(self._observations, [observations[agent] for agent in self.possible_agents])
        return batch, infos_by_row(infos, self.possible_agents, self._states, np.ones_like(infos["done"]))

    def _steps(self, results: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, infos = self._resets(results[0], results[4])
        rewards = interleave_arrays([results[1][agent] for agent in self.possible_agents])
        terminations, truncations = self._base._collector.endings
        return observations, rewards, terminations.flatten(), truncations.flatten(), infos

    @property
    def pending_ids(self) -> NDArray[np.int64]:
        """The rows that have been sent a step or a reset which `recv` has not yet given, in ascending order."""
        return self._ids.rows(self.envs.pending_ids)

    @property
    def ready_ids(self) -> NDArray[np.int64]:
        """Those of `pending_ids` for which `recv` would not wait."""
        return self._ids.rows(self.envs.ready_ids)

    @property
    def step_seconds(self) -> NDArray[np.float64]:
        """For each row, how long its environment's last step took."""
        return np.repeat(self.envs.step_seconds, self.num_agents)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """For each row, a copy of its environment's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """For each row, the seed of its environment's generator."""
        return self.get_attr("np_random_seed")

    def apply(self, function: Callable[..., _Result], *args: Any, env_ids: Ids = None) -> tuple[_Result, ...]:
        """For each of the rows `env_ids`, or of all, the result of `function(env, *args)` in its environment."""
        return self._ids.spread(env_ids, lambda ids: self.envs.apply(function, *args, env_ids=ids))

    def call(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call(name, *args, **kwargs)` calls the method `name` of every environment, or gets that attribute."""
        return self._ids.spread(None, lambda _: self.envs.call(*args, **kwargs))

    def call_async(self, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call` and return at once. `call_wait` gives its result."""
        self.envs.call_async(*args, **kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The result of `call_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        return self._ids.spread(None, lambda _: self.envs.call_wait(timeout))

    def call_each(
        self,
        name: str,
        args_list: Sequence[Sequence[Any]] | None = None,
        kwargs_list: Sequence[Mapping[str, Any]] | None = None,
        *,
        env_ids: Ids = None,
    ) -> tuple[Any, ...]:
        """Like `call`, with arguments for each row. The rows of one environment must have the same."""
        rows = self._ids.checked(env_ids)
        args = None if args_list is None else self._ids.gather("args_list", args_list, rows)
        kwargs = None if kwargs_list is None else self._ids.gather("kwargs_list", kwargs_list, rows)
        return self._ids.spread(rows, lambda ids: self.envs.call_each(name, args, kwargs, env_ids=ids))

    def get_attr(self, name: str, *, env_ids: Ids = None) -> tuple[Any, ...]:
        """For each of the rows `env_ids`, or of all, the attribute `name` of its environment."""
        return self._ids.spread(env_ids, lambda ids: self.envs.get_attr(name, env_ids=ids))

    def set_attr(self, name: str, values: Any, *, env_ids: Ids = None) -> None:
        """Set an attribute of the rows' environments. A list or a tuple has a value for each row."""
        rows = self._ids.checked(env_ids)
        each = self._ids.gather("values", values, rows) if isinstance(values, (list, tuple)) else values
        self.envs.set_attr(name, each, env_ids=self._ids.owners(rows))

    def render(self, *, env_ids: Ids = None) -> tuple[Any, ...]:
        """For each of the rows `env_ids`, or of all, its environment's frame."""
        if env_ids is None:
            return self._ids.spread(None, lambda _: self.envs.render())
        return self._ids.spread(env_ids, lambda ids: self.envs.render(env_ids=ids))

    def close(self, *args: Any, **kwargs: Any) -> None:
        """Close the `ParallelVectorEnv`, with its arguments."""
        self.envs.close(*args, **kwargs)

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the `ParallelVectorEnv` has been closed."""
        return self._base.closed

    @property
    def _survivors(self) -> list[int]:
        return [*self._ids.rows(self._base._survivors).tolist()]

    def _give_up(self) -> None:
        self._base._give_up()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        if exc_type is not None:
            self._give_up()
        self.close()

    def __del__(self) -> None:
        """Under Gymnasium 1.1 one that is dropped would close what it shows."""
