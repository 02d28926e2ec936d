"""Gymnasium's interface over the engine, whatever the workers are."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from spacecodec._codec.compile import compile_space, snapshot
from spacecodec._codec.messages import show
from spacecodec._engine.parent.backend import Backend
from spacecodec._engine.parent.launch import at_exit, launch, starting
from spacecodec._engine.protocol.batches import check_ids
from spacecodec._engine.protocol.handshake import Setup
from spacecodec.vector import _arguments, _calls, _spaces
from spacecodec.vector._arguments import Ids, Options, Seed
from spacecodec.vector._driver import OUTCOME_SPACE, GymnasiumCollector
from spacecodec.vector._lock_step import LockStep
from spacecodec.vector._overrides import Overridable, overrides

_Self = TypeVar("_Self")
_Result = TypeVar("_Result")


class Steps(NamedTuple):
    """What `recv` returns: the five results of `step`, and whose they are.

    Row `i` of `observations`, `rewards`, `terminations`, `truncations` and `infos` is from environment `env_ids[i]`.
    """

    observations: Any
    rewards: NDArray[np.float64]
    terminations: NDArray[np.bool_]
    truncations: NDArray[np.bool_]
    infos: dict[str, Any]
    env_ids: NDArray[np.int64]


class FrontEnd(LockStep, Overridable, VectorEnv[Any, Any, Any]):
    def _open(
        self,
        backend: Backend,
        copy: bool,
        observation_mode: _spaces.ObservationMode,
        autoreset_mode: str | AutoresetMode,
        max_concurrency: int | None,
        max_restarts: int,
        step_timeout: float | None,
    ) -> None:
        _spaces.check_observation_mode(observation_mode)
        policy = _arguments.restart_policy(max_restarts, step_timeout, backend)
        if max_concurrency is not None:
            _arguments.count("max_concurrency", max_concurrency, 1)
        self.num_envs = len(backend.env_fns)
        self._copy, self._may_restart = copy, max_restarts > 0
        self.observation_mode: Any = observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.max_concurrency = max_concurrency
        with starting(backend) as described:
            setup, collector = self._plan(described)
            engine = launch(backend, setup, collector, copy=copy, max_concurrency=max_concurrency, **policy)
        try:
            self._adopt(engine)
        except BaseException:
            engine.close_unattended()
            raise
        at_exit(self, FrontEnd._close_unattended)

    def _plan(self, described: list[Any]) -> tuple[Setup, Any]:
        """Take the spaces from the environments' descriptions, and return what the engine needs to know."""
        self.metadata = {**described[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = described[0].render_mode
        self.observation_space, self.single_observation_space = _spaces.observation_spaces(
            [each.observation_space for each in described], self.observation_mode
        )
        self._space_error = _spaces.mismatch(described, self.observation_mode, self.single_observation_space)
        self.single_action_space = described[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        actions = snapshot(self.single_action_space, self.action_space)  # `batch_space` may have sorted the keys
        setup = Setup(
            observations=compile_space(self.single_observation_space),
            outcomes=compile_space(OUTCOME_SPACE),
            actions=compile_space(actions),
            driver_options={"autoreset_mode": self.autoreset_mode},
            batch_infos=True,
        )
        return setup, GymnasiumCollector()

    def send(self, actions: Any, env_ids: Ids = None) -> None:
        """Start a step in the environments `env_ids`, or in all. Row `i` of `actions` is for `env_ids[i]`."""
        self._engine.start_steps(actions, check_ids(env_ids, self.num_envs), "send")

    def send_reset(self, env_ids: Ids = None, *, seed: Seed = None, options: Options = None) -> None:
        """Start a reset in the environments `env_ids`, or in all, in place of any autoreset that is due.

        `recv` gives it as a step with the reset's observation and info, a reward of 0 and both flags false. An integer
        `seed` gives environment `i` the seed `seed + i`. A list of seeds or of options has one for each of `env_ids`.
        """
        keywords = _arguments.send_reset_keywords(seed, options, list(check_ids(env_ids, self.num_envs)))
        self._engine.start_resets_as_steps(keywords, "send_reset")

    def recv(self, batch_size: int | None = None, timeout: float | None = None, *, env_ids: Ids = None) -> Steps:
        """The first `batch_size` to finish, in that order; or `env_ids`, in theirs; or all that are pending, by id.

        After a `multiprocessing.TimeoutError`, or one environment's exception, the other results can still be had.
        """
        if env_ids is None:
            results, ids = self._engine.finish_steps(_arguments.batch_size(batch_size), timeout, "recv")
        elif batch_size is None:
            results, ids = self._engine.finish_chosen_steps(check_ids(env_ids, self.num_envs), timeout, "recv")
        else:
            raise ValueError("`recv` takes `batch_size`, for the first to finish, or `env_ids`, but not both")
        return Steps._make((*results, ids))

    @property
    def pending_ids(self) -> NDArray[np.int64]:
        """The environments that have been sent a step or a reset which `recv` has not yet given, in ascending order."""
        return self._engine.pending_ids()

    @property
    def ready_ids(self) -> NDArray[np.int64]:
        """Those of `pending_ids` for which `recv` would not wait, be it to return or to raise. This never waits."""
        return self._engine.ready_ids()

    @property
    def step_seconds(self) -> NDArray[np.float64]:
        """How long each environment's last step took in its worker, or NaN. An autoreset counts as part of a step."""
        return self._engine.step_seconds()

    def apply(self, function: Callable[..., _Result], *args: Any, env_ids: Ids = None) -> tuple[_Result, ...]:
        """The result of `function(env, *args)` for each of `env_ids`, or of all. It runs where the environment is."""
        if not callable(function):
            raise TypeError(f"`apply` needs a function of an environment, got {show(function)}. `call` takes a name.")
        ids = check_ids(env_ids, self.num_envs)
        return self._engine.call(function, [args] * len(ids), ids, "apply")

    def call_each(
        self,
        name: str,
        args_list: Sequence[Sequence[Any]] | None = None,
        kwargs_list: Sequence[Mapping[str, Any]] | None = None,
        *,
        env_ids: Ids = None,
    ) -> tuple[Any, ...]:
        """Like `call`, with a tuple of arguments and a dict of keywords for each of `env_ids`, or of all."""
        ids = check_ids(env_ids, self.num_envs)
        args = [()] * len(ids) if args_list is None else _arguments.one_each("args_list", args_list, len(ids))
        kwargs = [{}] * len(ids) if kwargs_list is None else _arguments.one_each("kwargs_list", kwargs_list, len(ids))
        if not all(isinstance(own, (tuple, list)) for own in args):
            raise TypeError("each entry of `args_list` must be a tuple of arguments, such as (task,)")
        if not all(isinstance(own, Mapping) for own in kwargs):
            raise TypeError("each entry of `kwargs_list` must be a dict of keyword arguments")
        each = [(_calls.allowed(name), *own) for own in zip(args, kwargs, strict=True)]
        return self._engine.call(_calls.call, each, ids, "call_each")

    def get_attr(self, name: str, *, env_ids: Ids = None) -> tuple[Any, ...]:
        """The attribute `name` of each of `env_ids`, or of all. As in Gymnasium, a method is called."""
        return self._call_some(name, env_ids, "get_attr")

    def set_attr(self, name: str, values: Any, *, env_ids: Ids = None) -> None:
        """Set an attribute of each of `env_ids`, or of all. A list or a tuple has one value for each."""
        ids = check_ids(env_ids, self.num_envs)
        if not isinstance(values, (list, tuple)):
            values = [values] * len(ids)
        each = [(name, value) for value in _arguments.one_each("values", values, len(ids))]
        self._engine.call(_calls.set_attr, each, ids, "set_attr")

    def render(self, *, env_ids: Ids = None) -> tuple[Any, ...]:
        """The rendered frame of each of `env_ids`, or of all."""
        return self._call_some("render", env_ids, "render")

    def _call_some(self, name: str, env_ids: Ids, caller: str) -> tuple[Any, ...]:
        if env_ids is None:  # as in Gymnasium, through a subclass's `call`
            return self.call(name)
        ids = check_ids(env_ids, self.num_envs)
        return self._engine.call(_calls.call, [(_calls.allowed(name), (), {})] * len(ids), ids, caller)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's random generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's random generator."""
        return self.get_attr("np_random_seed")

    @property
    def copy(self) -> bool:
        """Whether observations are the caller's to keep. It is read-only, as it decides how the memory is laid out."""
        return self._copy

    @property
    def observations(self) -> Any:
        """A copy of the batch of every environment's last observation."""
        return self._engine.observations()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        """Close the environments and wait for the workers to end.

        They get as long as they need, or `timeout` seconds, or with `terminate` no time at all. Without a timeout, a
        step that you have given up on is cut short after a second.
        """
        if not self.closed:
            try:
                self.close_extras(timeout=timeout, terminate=terminate)
            except BaseException:
                self.closed = self._engine.closed
                raise
            self.closed = True

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """The work of `close`, for a subclass to extend."""
        pending = self._engine.pending()
        self._engine.close(timeout, terminate)
        if pending:
            warnings.warn(f"Calling `close` while waiting for a pending call to `{pending}` to complete.", stacklevel=3)

    def __class_getitem__(cls, parameters: object) -> type[FrontEnd]:
        """Accepts the type parameters of Gymnasium's class, so that annotations survive the change of import."""
        return cls

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        if exc_type is not None:
            self._give_up()
        self.close()

    def _give_up(self) -> None:
        self._engine.give_up()

    @property
    def _survivors(self) -> list[int]:
        return self._engine.survivors

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._close_unattended()

    def _close_unattended(self) -> None:
        """The engine closes itself on collection and at exit, but a subclass's own `close` has to come first."""
        if not self._engine.closed and overrides(self, ["close", "close_extras"]):
            self._install_hooks()  # in a cycle of garbage, their weak reference to us has been cleared
            self._engine.limit_closing()
            self.close()
