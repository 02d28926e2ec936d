"""The vector environment of PettingZoo's parallel environments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import show
from spacecodec._engine.protocol.handshake import Setup
from spacecodec.pettingzoo._collector import ParallelCollector
from spacecodec.pettingzoo._driver import ParallelDriver
from spacecodec.pettingzoo._layout import INFO_KEYS, by_agent, observation_layout, outcome_layout
from spacecodec.vector._arguments import Ids, refuse_worker
from spacecodec.vector._front_end import FrontEnd
from spacecodec.vector._kinds import check_env_fns
from spacecodec.vector._overrides import overrides
from spacecodec.vector._spaces import ObservationMode
from spacecodec.vector._workers import NumWorkers, choose_backend

if TYPE_CHECKING:
    _Rewards = dict[Any, NDArray[np.float64]]
    _Flags = dict[Any, NDArray[np.bool_]]
    _Step = tuple[dict[Any, Any], _Rewards, _Flags, _Flags, dict[Any, Any]]

    class _Steps(NamedTuple):
        observations: dict[Any, Any]
        rewards: _Rewards
        terminations: _Flags
        truncations: _Flags
        infos: dict[Any, Any]
        env_ids: NDArray[np.int64]


class ParallelVectorEnv(FrontEnd):
    """`spacecodec.vector.AsyncVectorEnv` for PettingZoo's `ParallelEnv`s.

    Actions, observations, rewards, terminations and truncations are dicts by agent, of batches with a row for each
    environment. `infos["present"][agent]` says whose rows are real, `infos["acting"][agent]` whose action the next step
    will use, and `infos["done"]` whose episode has ended. `infos[agent]` has that agent's own infos.

    Args:
        env_fns: Functions that make the environments. They run only where the environments will.
        state: Whether `infos["state"]` is to have the batch of `env.state()`.

    The other arguments are those of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        *,
        state: bool = False,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        num_workers: NumWorkers = None,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        refuse_worker(worker)
        check_env_fns(env_fns)
        self.env_fns, self.context, self.daemon, self._has_state = env_fns, context, daemon, bool(state)
        backend = choose_backend(ParallelDriver, env_fns, num_workers, context, daemon, shared_memory)
        self._open(backend, copy, observation_mode, autoreset_mode, max_concurrency, max_restarts, step_timeout)
        self.shared_memory = backend.shared_memory
        self.processes: list[Any] = backend.processes

    def _plan(self, described: list[Any]) -> tuple[Setup, ParallelCollector]:
        setup, _ = super()._plan([each.common for each in described])
        agents = self.possible_agents = list(described[0].common.action_space)
        for name in ("single_observation_space", "observation_space", "action_space"):  # batching may sort the keys
            setattr(self, name, by_agent(agents, getattr(self, name).__getitem__))
        self._state_space = described[0].state_space
        # With no space to go by, a state crosses as it is.
        state = gymnasium.Space[Any]() if self._state_space is None else self._state_space
        observations: Any = self.single_observation_space
        is_used = {"state": self._has_state, "restarted": self._may_restart}
        own_keys = frozenset(key for key in INFO_KEYS if is_used.get(key, True))
        setup = setup._replace(
            observations=compile_space(observation_layout(observations, state if self._has_state else None)),
            outcomes=compile_space(outcome_layout(len(agents))),
            driver_options={**setup.driver_options, "agents": agents, "state": self._has_state, "own_keys": own_keys},
        )
        self._collector = ParallelCollector(agents, compile_space(state) if self._has_state else None, self.copy)
        return setup, self._collector

    def step_async(self, actions: Any) -> None:
        """Start a `step` and return at once. `actions` has a batch for every agent, absent ones included."""
        super().step_async(self._checked(actions))

    def send(self, actions: Any, env_ids: Ids = None) -> None:
        """Start a step in the environments `env_ids`, or in all. Row `i` of each agent's batch is for `env_ids[i]`."""
        super().send(self._checked(actions), env_ids)

    if TYPE_CHECKING:  # the inherited methods, whose results are by agent here

        def step(self, actions: Any) -> _Step: ...  # type: ignore[override]

        def step_wait(self, timeout: float | None = None) -> _Step: ...  # type: ignore[override]

        def recv(  # type: ignore[override]
            self, batch_size: int | None = None, timeout: float | None = None, *, env_ids: Ids = None
        ) -> _Steps: ...

    def _checked(self, actions: Any) -> Any:
        agents = self.possible_agents
        if type(actions) is dict and list(actions) == agents:
            return actions
        if not isinstance(actions, Mapping):
            raise TypeError(f"The actions must be a dict of batches by agent, for {show(agents)}; got {show(actions)}.")
        if missing := [agent for agent in agents if agent not in actions]:
            raise ValueError(
                f"The actions are missing for {show(missing)}. Every agent needs a batch: the rows of the environments "
                "in which it is not acting are not used."
            )
        if len(actions) > len(agents):
            unknown = [agent for agent in actions if agent not in agents]
            raise ValueError(f"There are actions for {show(unknown)}, which are not in `possible_agents`.")
        return actions

    @property
    def observations(self) -> Any:
        """A copy of the batch of every environment's last observation."""
        batch = self._engine.observations()
        return {agent: batch[agent] for agent in self.possible_agents}

    def _install_hooks(self) -> None:
        if overrides(self, ["_add_info"]):
            raise TypeError("ParallelVectorEnv batches the infos itself, so an `_add_info` would never be called.")
        super()._install_hooks()
