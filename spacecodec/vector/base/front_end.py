"""What every vector environment and wrapper of ours has, and Gymnasium's vector environment over an engine."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from spacecodec._codec.compile import compile_space, snapshot
from spacecodec._codec.messages import show
from spacecodec._engine import Driver, Engine, EnvIds, Options, RowKind, Setup, check_ids, open_engine
from spacecodec.vector.base import arguments, calls, spaces
from spacecodec.vector.base.arguments import Ids
from spacecodec.vector.base.driver import OUTCOME_SPACE, GymnasiumCollector, GymnasiumDriver
from spacecodec.vector.base.overrides import HOOKS, Overridable, overrides
from spacecodec.vector.base.stepping import EngineMethods
from spacecodec.vector.base.steps import has_kind

_Self = TypeVar("_Self")
_Result = TypeVar("_Result")


class _Flag:
    """Like a property, but a user's subclass that keeps an attribute of the same name may still set its own."""

    def __init__(self, kind: RowKind, doc: str) -> None:
        self._kind, self.__doc__ = kind, doc

    def __get__(self, envs: CommonMethods | None, owner: type | None = None) -> NDArray[np.bool_]:
        return self if envs is None else has_kind(envs._row_kinds, self._kind)  # type: ignore[return-value]


class CommonMethods(EngineMethods):
    """As written here it runs on an engine. A Layer passes it on instead."""

    num_envs: int
    autoreset_mode: AutoresetMode
    close: Callable[..., None]
    _engine: Engine
    _row_kinds: bytearray
    """For each environment, the RowKind of its last row. A wrapper mostly shares the one beneath it."""
    _row_counts: NDArray[np.uint32]
    """For each environment at the bottom, how many rows it has made, by which a wrapper knows if it has missed one."""

    is_first = _Flag(RowKind.IS_FIRST, "For each environment, whether the last row you received opens an episode.")
    is_transition = _Flag(RowKind.IS_TRANSITION, "For each environment, whether the last row you received was a step.")

    @property
    def pending_ids(self) -> NDArray[np.int64]:
        """The environments that have been sent a step or a reset which `recv` has not yet given, in ascending order."""
        return np.asarray(self._look_up("pending_ids"))

    @property
    def ready_ids(self) -> NDArray[np.int64]:
        """Those of `pending_ids` for which `recv` would not wait, be it to return or to raise. This never waits."""
        return np.asarray(self._look_up("ready_ids"))

    @property
    def step_seconds(self) -> NDArray[np.float64]:
        """How long each environment's last step took in its worker, or NaN. An autoreset counts as part of a step."""
        return np.asarray(self._look_up("step_seconds"))

    def apply(self, function: Callable[..., _Result], *args: Any, env_ids: Ids = None) -> tuple[_Result, ...]:
        """The result of `function(env, *args)` for each of `env_ids`, or of all. It runs where the environment is.

        A `ConcatVectorEnv` runs it once for each shard.
        """
        if not callable(function):
            raise TypeError(f"`apply` needs a function of an environment, got {show(function)}. `call` takes a name.")
        ids = self._engine.owners_of(check_ids(env_ids, self.num_envs), "apply")
        return self._engine.call(function, [args] * len(ids), ids, "apply")

    def call_each(
        self,
        name: str,
        args_list: Sequence[Sequence[Any]] | None = None,
        kwargs_list: Sequence[Mapping[str, Any]] | None = None,
        *,
        env_ids: Ids = None,
    ) -> tuple[Any, ...]:
        """Like `call`, with a tuple from `args_list` and a dict from `kwargs_list` for each of `env_ids`, or of all."""
        ids = check_ids(env_ids, self.num_envs)
        args = [()] * len(ids) if args_list is None else arguments.one_each("args_list", args_list, len(ids))
        kwargs = [{}] * len(ids) if kwargs_list is None else arguments.one_each("kwargs_list", kwargs_list, len(ids))
        if not all(isinstance(own, (tuple, list)) for own in args):
            raise TypeError("each entry of `args_list` must be a tuple of arguments, such as (task,)")
        if not all(isinstance(own, Mapping) for own in kwargs):
            raise TypeError("each entry of `kwargs_list` must be a dict of keyword arguments")
        each = [(calls.allowed(name), *own) for own in zip(args, kwargs, strict=True)]
        return self._call_each(calls.call, each, ids, "call_each")

    def get_attr(self, name: str, *, env_ids: Ids = None) -> tuple[Any, ...]:
        """The attribute `name` of each of `env_ids`, or of all. As in Gymnasium, a method is called."""
        return self._call_some(name, env_ids, "get_attr")

    def set_attr(self, name: str, values: Any, *, env_ids: Ids = None) -> None:
        """Set an attribute of each of `env_ids`, or of all. A list or a tuple has one value for each."""
        ids = check_ids(env_ids, self.num_envs)
        if not isinstance(values, (list, tuple)):
            values = [values] * len(ids)
        each = [(name, value) for value in arguments.one_each("values", values, len(ids))]
        self._call_each(calls.set_attr, each, ids, "set_attr")

    def render(self, *, env_ids: Ids = None) -> tuple[Any, ...]:
        """The rendered frame of each of `env_ids`, or of all."""
        return self._call_some("render", env_ids, "render")

    def get_wrapper_attr(self, name: str) -> Any:
        """The attribute `name` of the outermost layer that has one. For those of the environments, use `get_attr`."""
        return getattr(self, name)

    def _changes_steps(self) -> bool:
        """Whether a subclass has a say in the rows that come out, which `_row_kinds` then need not describe."""
        return overrides(self, ["step", "step_wait", "recv", *[name for name in HOOKS if hasattr(type(self), name)]])

    def _look_up(self, name: str) -> Any:
        return getattr(self._engine, name)()

    def _call_each(self, function: Any, each: list[Any], ids: EnvIds, caller: str) -> tuple[Any, ...]:
        return self._engine.call(function, each, ids, caller)

    def _call_some(self, name: str, env_ids: Ids, caller: str) -> tuple[Any, ...]:
        if env_ids is None:  # as in Gymnasium, through a subclass's `call`
            return self.call(name)
        ids = check_ids(env_ids, self.num_envs)
        return self._engine.call(calls.call, [(calls.allowed(name), (), {})] * len(ids), ids, caller)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        if exc_type is not None:
            self._give_up()
        self.close()

    def _give_up(self) -> None:
        """Let `close` cut short what is pending."""
        self._engine.give_up()


class FrontEnd(CommonMethods, Overridable, VectorEnv[Any, Any, Any]):
    worker: Any
    _driver_class: type[Driver] = GymnasiumDriver

    def _open(
        self, options: Options, observation_mode: spaces.ObservationMode, autoreset_mode: str | AutoresetMode
    ) -> None:
        spaces.check_observation_mode(observation_mode)
        self.env_fns, self.num_envs, self._copy = options.env_fns, len(options.env_fns), options.copy
        self.observation_mode: Any = observation_mode
        self.autoreset_mode, self.max_concurrency = AutoresetMode(autoreset_mode), options.max_concurrency
        engine = open_engine(options, self._driver_class, partial(self._plan, options), self._close_as_subclass)
        try:
            self._engine, self._guard, self._row_kinds = engine, engine, engine.row_kinds
            self._row_counts = engine.row_counts
            self._install_hooks()
            self._check_spaces()
        except BaseException:
            engine.close_unattended()
            raise
        if options.actor_options is None:
            self.context, self.daemon, self.worker = options.context, options.daemon, None
            self.shared_memory, self.processes = engine.backend.shared_memory, engine.backend.processes

    def _plan(self, options: Options, described: list[Any]) -> tuple[Setup, Any]:
        """Take the spaces from the environments' descriptions, and return what the engine needs to know."""
        self.metadata = {**described[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = described[0].render_mode
        self.observation_space, self.single_observation_space = spaces.observation_spaces(
            [each.observation_space for each in described], self.observation_mode, self.num_envs
        )
        self._space_error = spaces.mismatch(described, self.observation_mode, self.single_observation_space)
        self.single_action_space = described[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        actions = snapshot(self.single_action_space, self.action_space)  # `batch_space` may have sorted the keys
        setup = Setup(
            observations=compile_space(self.single_observation_space),
            outcomes=compile_space(OUTCOME_SPACE),
            actions=compile_space(actions),
            autoreset_mode=self.autoreset_mode,
            batch_infos=True,
        )
        return setup, GymnasiumCollector()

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

    def _close_as_subclass(self) -> None:
        """On collection and at exit, a subclass's own `close` has to come before the engine's."""
        if overrides(self, ["close", "close_extras"]):
            self._install_hooks()  # in a cycle of garbage, their weak reference to us has been cleared
            self.close()
