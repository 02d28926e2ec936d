"""Tianshou's interface over the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.context import BaseContext
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tianshou import env as original
from tianshou.env.venvs import GYM_RESERVED_KEYS

from spacecodec._engine import EnvIds, NumWorkers, Options, check_ids, open_engine, sets_attribute
from spacecodec._wire.tensors import is_tensor
from spacecodec.tianshou._driver import TianshouDriver, plan
from spacecodec.vector.base.arguments import seeds_for

Id = int | Sequence[int] | NDArray[Any] | None


# The original is a base so that Tianshou recognises this class. Hardly any of its code runs.
class SubprocVectorEnv(original.SubprocVectorEnv):
    """A faster replacement for Tianshou's class of this name, with its arguments and its kinds of results.

    With `wait_num`, a step returns once that many environments have finished.
    `share_memory=True` casts observations to the dtypes of their space, as it does there. The transport is chosen by
    `shared_memory`. That and the other keyword-only arguments are those of `spacecodec.vector.AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: str | BaseContext | None = None,
        *,
        shared_memory: bool = True,
        daemon: bool = True,
        num_workers: NumWorkers = None,
        max_concurrency: int | None = None,
        max_restarts: int = 0,
        step_timeout: float | None = None,
    ) -> None:
        method = context.get_start_method() if isinstance(context, BaseContext) else context
        options = Options.among(locals(), context=method)
        self.env_num, self.wait_num, self.timeout = len(env_fns), wait_num or len(env_fns), timeout
        _require(1 <= self.wait_num <= self.env_num, f"wait_num should be in [1, {self.env_num}], but got {wait_num}")
        _require(timeout is None or timeout > 0, f"timeout is {timeout}, it should be positive if provided!")
        self.is_async, self.is_closed = self.wait_num != self.env_num or timeout is not None, False
        self._engine = open_engine(options, TianshouDriver, partial(plan, share_memory))
        self.processes = self._engine.backend.processes

    # The original's runs Python code for every attribute.
    __getattribute__: Any = object.__getattribute__

    def __getattr__(self, key: str) -> list[Any]:
        """`action_space`, `metadata` and their like are lists with each environment's."""
        if key not in GYM_RESERVED_KEYS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")
        return self.get_env_attr(key)

    @property
    def waiting_id(self) -> list[int]:  # type: ignore[override]
        """The environments whose steps have been started and not yet returned."""
        return [] if self.is_closed else [*self._engine.pending_ids().tolist()]

    @property
    def ready_id(self) -> list[int]:  # type: ignore[override]
        """The environments that may be given an action: those that are not in `waiting_id`."""
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    def reset(self, env_id: Id = None, **kwargs: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Reset the environments `env_id`, or all, with the same `kwargs`. Returns their observations and infos."""
        ids = self._ids(env_id)
        if not self.is_async:  # so any step that is pending was interrupted
            self._engine.give_up()
        self._engine.discard_outlasted(ids, "reset")
        self._engine.start_resets(dict.fromkeys(self._idle(ids), kwargs), "reset", as_steps=True)
        results, _ = self._engine.finish_steps(None, ids, None, "reset")
        if results and isinstance(results[0][0], tuple):
            raise TypeError("Tianshou takes no Tuple observation space. Change it to an array or a Dict.")
        return _stacked([observation for observation, _ in results]), _stacked([info for _, info in results])

    def step(self, action: Any, id: Id = None) -> tuple[NDArray[Any], ...]:  # type: ignore[override]
        """Step the environments `id`, or all. Each info has its `env_id`.

        With `wait_num` or `timeout` it returns the environments that have finished, and `action` may be None.
        """
        if action is None and not self.is_async:
            raise ValueError("action must be not-None for non-async")
        ids = self._ids(id)
        if not self.is_async:
            results, env_ids = self._step_all(action, ids)
        elif action is None and id is not None and sorted(ids) == self.waiting_id:
            results, env_ids = self._engine.finish_steps(None, None, None, "step")  # as AsyncCollector asks to reset
        else:
            if action is not None:
                self._engine.start_steps(_rows(action, ids), self._idle(ids), "step")
            results, env_ids = self._finish_enough()
        for result, env_id in zip(results, env_ids.tolist(), strict=True):
            result[-1]["env_id"] = env_id
        return tuple(map(_stacked, zip(*results, strict=True) if results else [()] * 5))

    def _step_all(self, action: Any, ids: EnvIds) -> tuple[Any, NDArray[np.int64]]:
        if list(ids) == list(range(self.env_num)):
            self._engine.start_steps(_rows(action, ids), None, "step")
            return self._engine.finish_lock_step(None, "step"), np.arange(self.env_num)
        self._engine.start_steps(_rows(action, ids), ids, "step")
        return self._engine.finish_steps(None, ids, None, "step")

    def _finish_enough(self) -> tuple[Any, NDArray[np.int64]]:
        """`wait_num` of the steps, or fewer after `timeout`, but at least one and all that have finished."""
        waiting = len(self.waiting_id)
        wanted = max(min(self.wait_num, waiting), len(self._engine.ready_ids()), 1)
        if not self._engine.poll(self.timeout, "step", spare=waiting - wanted):
            wanted = max(len(self._engine.ready_ids()), 1)
        return self._engine.finish_steps(wanted, None, None, "step")

    def seed(self, seed: int | Sequence[int | None] | None = None) -> list[Any]:
        """Seed environment `i` with `seed + i`, or with `seed[i]`."""
        return self._run(self._ids(None), _seed, [(own,) for own in seeds_for(seed, range(self.env_num), "num_envs")])

    def get_env_attr(self, key: str, id: Id = None) -> list[Any]:
        """The attribute `key` of the environments `id`, or of all; None where there is none."""
        return self._run(ids := self._ids(id), getattr, [(key, None)] * len(ids))

    def set_env_attr(self, key: str, value: Any, id: Id = None) -> None:
        """Set the attribute `key` of the unwrapped environments `id`, or of all."""
        self._run(ids := self._ids(id), _set_attr, [(key, value)] * len(ids))

    def render(self, **kwargs: Any) -> list[Any]:
        """What each environment's `render` returns."""
        if self.is_async and self.waiting_id:
            raise RuntimeError(f"Environments {self.waiting_id} are still stepping, cannot render them now.")
        return self._run(self._ids(None), _render, [(kwargs,)] * self.env_num)

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the environments. Workers get the time they need, or `timeout` seconds, or with `terminate` none."""
        try:
            self._engine.close(timeout, terminate)
        finally:
            self.is_closed = self._engine.closed

    def _run(self, ids: EnvIds, function: Callable[..., Any], arguments: list[tuple[Any, ...]]) -> list[Any]:
        return list(self._engine.call(function, arguments, self._idle(ids), function.__name__.lstrip("_")))

    def _ids(self, id: Any) -> EnvIds:
        self._assert_is_not_closed()
        given: Any = [id] if isinstance(id, Integral) else id
        if given is not None and not (isinstance(given, np.ndarray) and given.min(initial=0) >= 0):
            given = [each + self.env_num if -self.env_num <= each < 0 else each for each in given]
        return check_ids(given, self.env_num)

    def _idle(self, ids: EnvIds) -> EnvIds:
        if self.is_async and (busy := set(self.waiting_id).intersection(ids)):
            raise AssertionError(f"Cannot interact with environment {min(busy)} which is stepping now.")
        return ids


def _require(condition: bool, message: str) -> None:
    """The original asserts these."""
    if not condition:
        raise AssertionError(message)


def _rows(action: Any, ids: EnvIds) -> Any:
    """Tianshou's `Batch`, which holds nested actions, gives its rows by index."""
    _require(len(action) == len(ids), f"Got {len(action)} actions for {len(ids)} environments.")
    return action if isinstance(action, np.ndarray) or is_tensor(action) else [action[row] for row in range(len(ids))]


def _stacked(values: Sequence[Any]) -> NDArray[Any]:
    try:
        return np.array(values)
    except ValueError:  # their shapes differ
        return np.fromiter(values, object, len(values))


def _seed(env: Any, seed: int | None) -> Any:
    if hasattr(env, "seed"):
        return env.seed(seed)
    env.action_space.seed(seed)
    env.reset(seed=seed)
    return None


@sets_attribute(lambda key, value: key)
def _set_attr(env: Any, key: str, value: Any) -> None:
    setattr(env.unwrapped, key, value)


def _render(env: Any, kwargs: dict[str, Any]) -> Any:
    return env.render(**kwargs) if hasattr(env, "render") else None
