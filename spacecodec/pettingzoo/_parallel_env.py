"""The vector environment of PettingZoo's parallel environments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import show
from spacecodec._engine import NumWorkers, Options, Setup
from spacecodec.pettingzoo._collector import ParallelCollector
from spacecodec.pettingzoo._driver import ParallelDriver, generator_of, seed_of
from spacecodec.pettingzoo._layout import INFO_KEYS, by_agent, observation_layout, outcome_layout
from spacecodec.vector.base.arguments import Ids, refuse_worker
from spacecodec.vector.base.front_end import FrontEnd
from spacecodec.vector.base.overrides import overrides
from spacecodec.vector.base.spaces import ObservationMode

if TYPE_CHECKING:
    from spacecodec.pettingzoo._collector import ResultsByAgent as _Base
else:
    _Base = FrontEnd


class ParallelVectorEnv(_Base):
    """`spacecodec.vector.AsyncVectorEnv` for PettingZoo's `ParallelEnv`s.

    Actions, observations, rewards, terminations and truncations are dicts by agent, of batches with a row for each
    environment. `infos["present"][agent]` says whose rows are real, `infos["acting"][agent]` whose action the next step
    will use, and `infos["done"]` whose episode has ended. `infos[agent]` has that agent's own infos.

    Args:
        env_fns: Functions that make the environments. They run only where the environments will.
        state: Whether `infos["state"]` is to have the batch of `env.state()`. If the environment has a
            `state_space`, that is then `single_state_space`, and `state_space` is the batch's.

    The other arguments are those of `AsyncVectorEnv`.
    """

    _driver_class = ParallelDriver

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
        threads: bool = False,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        refuse_worker(worker)
        self._has_state = bool(state)
        self._open(Options.among(locals()), observation_mode, autoreset_mode)

    def _plan(self, options: Options, described: list[Any]) -> tuple[Setup, ParallelCollector]:
        setup, _ = super()._plan(options, described)
        agents = self.possible_agents = list(described[0].action_space)
        for name in ("single_observation_space", "observation_space", "action_space"):  # batching may sort the keys
            setattr(self, name, by_agent(agents, getattr(self, name).__getitem__))
        # With no space to go by, a state crosses as it is.
        state = gymnasium.Space[Any]() if described[0].state_space is None else described[0].state_space
        self._states = compile_space(state) if self._has_state else None
        self._has_state_space = described[0].state_space is not None
        if self._has_state and self._has_state_space:
            self.single_state_space = self._single_state_space = state
            self.state_space = batch_space(state, self.num_envs)
        observations: Any = self.single_observation_space
        is_used = {"state": self._has_state, "restarted": options.max_restarts}
        own_keys = frozenset(key for key in INFO_KEYS if is_used.get(key, True))
        setup = setup._replace(
            observations=compile_space(observation_layout(observations, state if self._has_state else None)),
            outcomes=compile_space(outcome_layout(len(agents))),
            driver_options=(agents, own_keys),
        )
        trees = {agent: compile_space(observations[agent]) for agent in agents}
        self._collector = ParallelCollector(trees, self.num_envs, self._states, self.copy)
        self._kinds_by_agent = agents, self._collector.agent_kinds
        return setup, self._collector

    def step_async(self, actions: Any) -> None:
        """Start a `step` and return at once. `actions` has a batch for every agent, absent ones included."""
        super().step_async(self._checked(actions))

    def send(self, actions: Any, env_ids: Ids = None) -> None:
        """Start a step in the environments `env_ids`, or in all. Row `i` of each agent's batch is for `env_ids[i]`."""
        super().send(self._checked(actions), env_ids)

    def _check_step(self, actions: Any, env_ids: Ids) -> None:
        super()._check_step(self._checked(actions), env_ids)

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

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        """A copy of each environment's random generator `np_random`, or None where it has none."""
        return self.apply(generator_of)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's latest seeded reset, or else that of its generator, or -1."""
        return self.apply(seed_of)

    @property
    def observations(self) -> Any:
        """A copy of the batch of every environment's last observation."""
        batch = self._engine.observations()
        return {agent: batch[agent] for agent in self.possible_agents}

    def _install_hooks(self) -> None:
        if overrides(self, ["_add_info"]):
            raise TypeError("ParallelVectorEnv batches the infos itself, so an `_add_info` would never be called.")
        super()._install_hooks()
