"""The private methods that Gymnasium's class calls on itself, for a subclass that overrides them.

They are named here and nowhere else. A vector environment that overrides none keeps the bare engine, and pays nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium.error import ClosedEnvironmentError

from spacecodec._engine.parent.engine import Engine
from spacecodec._engine.protocol.batches import EnvIds
from spacecodec.vector._driver import ListingCollector

HOOKS = ("_add_info", "_assert_is_running", "_poll_pipe_envs", "_raise_if_errors")


class Overridable:
    """What `super()` finds for each of those methods, except `_add_info`, which is Gymnasium's own."""

    closed: bool
    _engine: Engine
    _space_error: str | None

    def _adopt(self, engine: Engine) -> None:
        self._engine = engine
        self._install_hooks()
        self._check_spaces()

    def _install_hooks(self) -> None:
        bare = getattr(self._engine, "bare", self._engine)
        if bare is not self._engine or overrides(self, HOOKS):
            self._engine = HookedEngine(bare, self)  # type: ignore[assignment]

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in HOOKS and hasattr(self, "_engine"):
            self._install_hooks()

    def _check_spaces(self) -> None:
        if self._space_error is not None:
            raise RuntimeError(self._space_error)

    def _assert_is_running(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"Trying to use `{type(self).__name__}` after a call to `close()`.")

    def _poll_pipe_envs(self, timeout: float | None = None) -> bool:
        return self._engine.poll(timeout, "_poll_pipe_envs")

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        if not all(successes) and isinstance(self._engine, HookedEngine) and self._engine.error is not None:
            raise self._engine.error


def overrides(envs: object, names: Iterable[str]) -> bool:
    """Whether any of these methods comes from somewhere other than Gymnasium or this package."""
    owners = (envs, *type(envs).__mro__)
    found = [next(vars(owner)[name] for owner in owners if name in vars(owner)) for name in names]
    last_buffers = [getattr(method, "__globals__", {}).get("__name__", "") for method in found]
    return not all(home.startswith(("gymnasium.vector.", "spacecodec.")) for home in last_buffers)


class HookedEngine:
    """Stands in for the engine, and calls the hooks round it."""

    def __init__(self, bare: Engine, envs: Any) -> None:
        self.bare, self._envs = bare, weakref.proxy(envs)
        self.error: BaseException | None = None
        self._lists_infos = isinstance(bare.collector, ListingCollector) or overrides(envs, ["_add_info"])
        if self._lists_infos:
            bare.collector = ListingCollector(bare.collector.rewards)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.bare, name)
        return functools.partial(self._start, attribute) if name.startswith("start_") else attribute

    def finish_lock_step(self, timeout: float | None, caller: str) -> tuple[Any, ...]:
        return self._add_infos(self._finish(self.bare.finish_lock_step, timeout, caller))

    def finish_resets(self, timeout: float | None, caller: str) -> tuple[Any, ...]:
        return self._add_infos(self._finish(self.bare.finish_resets, timeout, caller))

    def finish_calls(self, timeout: float | None, caller: str) -> Any:
        return self._finish(self.bare.finish_calls, timeout, caller)

    def finish_steps(self, count: int | None, timeout: float | None, caller: str) -> tuple[Any, Any]:
        return self._receive(self.bare.finish_steps, count, timeout, caller)

    def finish_chosen_steps(self, ids: EnvIds, timeout: float | None, caller: str) -> tuple[Any, Any]:
        return self._receive(self.bare.finish_chosen_steps, ids, timeout, caller)

    def call(self, *arguments: Any) -> Any:
        return self._checked(self.bare.call, *arguments)

    def _start(self, start: Callable[..., None], *arguments: Any) -> None:
        self._envs._assert_is_running()
        start(*arguments)

    def _finish(self, finish: Callable[..., Any], timeout: float | None, caller: str) -> Any:
        self._envs._assert_is_running()
        if not self._envs._poll_pipe_envs(timeout):
            raise self.bare.time_out(timeout, caller)
        return self._report(finish, None, caller)

    def _receive(self, finish: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
        results, env_ids = self._checked(finish, *arguments)
        return self._add_infos(results, env_ids), env_ids

    def _checked(self, finish: Callable[..., Any], *arguments: Any) -> Any:
        self._envs._assert_is_running()
        return self._report(finish, *arguments)

    def _report(self, finish: Callable[..., Any], *arguments: Any) -> Any:
        """There is no result to return after a failure, so it is raised even if the hook lets it pass."""
        try:
            result = finish(*arguments)
        except Exception as error:
            if failed := self.bare.failed_ids:
                self.error = error
                try:
                    self._envs._raise_if_errors([env_id not in failed for env_id in range(self._envs.num_envs)])
                finally:
                    self.error = None
            raise
        self._envs._raise_if_errors([True] * self._envs.num_envs)
        return result

    def _add_infos(self, results: tuple[Any, ...], env_ids: Any = None) -> tuple[Any, ...]:
        if not self._lists_infos:
            return results
        infos: dict[str, Any] = {}
        for row, info in enumerate(results[-1]):
            infos = self._envs._add_info(infos, info, row if env_ids is None else int(env_ids[row]))
        return *results[:-1], infos if env_ids is None else _pick(infos, env_ids, self._envs.num_envs)


def _pick(batch: Any, env_ids: Any, num_envs: int) -> Any:
    """The rows of `env_ids`, from infos that have a row for every environment."""
    if isinstance(batch, dict):
        return {key: _pick(value, env_ids, num_envs) for key, value in batch.items()}
    if isinstance(batch, np.ndarray) and batch.shape[:1] == (num_envs,):
        return batch[env_ids]
    return [batch[env_id] for env_id in env_ids] if isinstance(batch, list) and len(batch) == num_envs else batch
