"""Each agent of each environment as an environment of its own."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import show
from spacecodec._codec.take import map_rows
from spacecodec.pettingzoo._collector import infos_by_row, interleave, split_by_agent
from spacecodec.pettingzoo._parallel_env import ParallelVectorEnv
from spacecodec.vector.base import arguments
from spacecodec.vector.base.layer import Layer, obstacle
from spacecodec.vector.base.spaces import are_equal
from spacecodec.vector.base.stepping import Relay

_CALLS = ("apply", "call", "call_each", "call_wait", "get_attr", "render", "set_attr")


class AgentsAsEnvs(Layer, VectorEnv[Any, Any, Any]):
    """A `ParallelVectorEnv` as an ordinary vector environment, for one policy that all agents share.

    The agent `possible_agents[a]` of environment `e` is row `e * num_agents + a`, and every id here is a row's. All of
    an environment's rows end together, each with its agent's own last flags. `infos["present"]` marks the real rows.

    A step or a reset takes all of an environment's rows, in order. Given a seed or options for each row, an environment
    takes its first row's. A call runs once in each environment, and its result stands for each of its rows.
    """

    np_random, np_random_seed = ParallelVectorEnv.np_random, ParallelVectorEnv.np_random_seed  # type: ignore[assignment]

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        base = getattr(envs, "unwrapped", None)
        if not isinstance(base, ParallelVectorEnv):
            raise TypeError(f"AgentsAsEnvs needs a ParallelVectorEnv, got {show(envs)}")
        if obstacle(envs, "recv"):  # its rows' flags come straight from the ParallelVectorEnv
            raise TypeError(f"{envs} has a wrapper that may change the flags. Put that outside AgentsAsEnvs.")
        self.envs: Any = envs
        self._row_counts, base._collector.repeats_last = base._row_counts, True
        self._base, self.possible_agents = base, base.possible_agents
        self.num_agents, self.num_envs = len(self.possible_agents), envs.num_envs * len(self.possible_agents)
        self.single_observation_space = self._common(envs.single_observation_space, "observation")
        self.single_action_space = self._common(envs.single_action_space, "action")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata, self.render_mode, self.autoreset_mode = envs.metadata, envs.render_mode, base.autoreset_mode
        self._relay, self._row_kinds = _AgentsRelay(self, base), base._collector.agent_kinds
        self._own_flags = base._collector.own_flags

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

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the `ParallelVectorEnv` has been closed."""
        return self._base.closed


class _AgentsRelay(Relay):
    """Turns the ids, arguments and actions of rows into those of their environments, and the results back."""

    def __init__(self, layer: AgentsAsEnvs, base: ParallelVectorEnv) -> None:
        super().__init__(layer.num_envs)
        self._agents, self._size = layer.possible_agents, layer.num_agents
        self._observations = compile_space(layer.single_observation_space)
        self._actions = compile_space(layer.single_action_space)
        self._collector, self._states = base._collector, base._states if base._has_state_space else None

    def beneath(self, layer: AgentsAsEnvs, name: str) -> Any:
        found = getattr(layer.envs, name)
        if name in ("pending_ids", "ready_ids"):
            return self._rows(found)
        if name == "step_seconds":
            return np.repeat(found, self._size)
        return partial(self._call, found) if name in _CALLS else found

    def start_reset(self, method: Any, seed: Any, options: Any) -> Any:
        return method(**self._reset_arguments(seed, options, len(self.everyone)))

    def send_reset(self, method: Any, env_ids: NDArray[np.int64], seed: Any, options: Any) -> None:
        method(self._owners(env_ids), **self._reset_arguments(seed, options, len(env_ids)))

    def send(self, layer: Any, method: Any, actions: Any, env_ids: NDArray[np.int64]) -> None:
        owners = self._owners(env_ids)
        method(self.pass_actions_down(layer, actions, env_ids), owners)

    def recv(self, method: Any, batch_size: Any, timeout: float | None, env_ids: Any) -> tuple[Any, ...]:
        count = arguments.batch_size(batch_size)
        if count is not None and count % self._size:
            raise ValueError(f"`batch_size` must be a multiple of the {self._size} agents, got {count}")
        owners = None if env_ids is None else self._owners(self.checked_ids(env_ids))
        steps = method(count and count // self._size, timeout, env_ids=owners)
        return *steps[:5], self._rows(steps.env_ids)

    def pass_actions_down(self, layer: Any, actions: Any, env_ids: NDArray[np.int64]) -> Any:
        return split_by_agent(self._actions, actions, self._agents, len(env_ids))

    def pass_resets_up(self, layer: Any, given: Any) -> tuple[Any, dict[str, Any]]:
        observations, infos = given
        batch = map_rows(self._observations, interleave, *[observations[agent] for agent in self._agents])
        return batch, infos_by_row(infos, self._agents, self._states, np.ones_like(infos["done"]))

    def pass_steps_up(self, layer: Any, given: Any, env_ids: NDArray[np.int64]) -> tuple[Any, ...]:
        observations, infos = self.pass_resets_up(layer, (given[0], given[4]))
        rewards = interleave(*[given[1][agent] for agent in self._agents])
        flags = self._collector.agent_flags
        flags = flags if env_ids is self.everyone else flags[env_ids[:: self._size] // self._size]
        return observations, rewards, flags[:, 0].flatten(), flags[:, 1].flatten(), infos

    def _rows(self, env_ids: ArrayLike) -> NDArray[np.int64]:
        return (np.asarray(env_ids, np.int64)[:, None] * self._size + np.arange(self._size)).ravel()

    def _owners(self, rows: NDArray[np.int64]) -> list[int]:
        """The environments of `rows`, which must be all of theirs."""
        owners = list(dict.fromkeys((rows // self._size).tolist()))
        if not np.array_equal(self._rows(owners), rows):
            raise ValueError(
                f"An environment's {self._size} agents step and reset together, so its rows must all be there, "
                f"in order. Got the rows {show(rows.tolist())}."
            )
        return owners

    def _call(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a call once in each environment of its rows, and return a result for each row."""
        call = inspect.signature(method).bind(*args, **kwargs)
        given, owners = call.arguments, (self.checked_ids(call.arguments.get("env_ids")) // self._size).tolist()
        distinct = list(dict.fromkeys(owners))
        for name in ("args_list", "kwargs_list", "values"):
            if isinstance(given.get(name), (list, tuple)) or (name != "values" and given.get(name) is not None):
                given[name] = _one_for_each_owner(name, given[name], owners)
        if given.get("env_ids") is not None:
            given["env_ids"] = distinct
        if (results := method(*call.args, **call.kwargs)) is None:
            return None
        by_owner = dict(zip(distinct, results, strict=True))
        return tuple(by_owner[owner] for owner in owners)

    def _reset_arguments(self, seed: Any, options: Any, count: int) -> dict[str, Any]:
        """For a reset of `count` rows. An integer seed, or one dict of options, is for the environments as it is."""
        if arguments.is_one_each(options):
            options = list(arguments.one_each("options", options, count))[:: self._size]
        elif isinstance(options, Mapping) and "reset_mask" in options:
            self._owners(np.flatnonzero(arguments.checked_mask(options["reset_mask"], len(self.everyone))))
            options = {**options, "reset_mask": options["reset_mask"][:: self._size]}
        if np.iterable(seed) and not isinstance(seed, str):
            seed = arguments.one_each("seed", seed, count)[:: self._size]  # type: ignore[arg-type]
        return {"seed": seed, "options": options}


def _one_for_each_owner(name: str, values: Sequence[Any], owners: list[int]) -> list[Any]:
    found: dict[int, Any] = {}
    for owner, value in zip(owners, arguments.one_each(name, values, len(owners)), strict=True):
        first = found.setdefault(owner, value)
        if first is not value and not data_equivalence(first, value, exact=True):
            raise ValueError(f"`{name}` has both {show(first)} and {show(value)} for the rows of one environment")
    return list(found.values())
