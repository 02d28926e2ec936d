"""The private methods that Gymnasium's class calls on itself, for a subclass that overrides them.

They are named here and nowhere else. A vector environment that overrides none keeps the bare engine, and pays nothing.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.error import ClosedEnvironmentError

from spacecodec._engine import Engine
from spacecodec.vector.base.steps import pick_rows

HOOKS = ("_add_info", "_assert_is_running", "_poll_pipe_envs", "_raise_if_errors")


class Overridable:
    """What `super()` finds for each of those methods, except `_add_info`, which is Gymnasium's own."""

    closed: bool
    _engine: Engine
    _guard: Engine
    _space_error: str | None

    def _install_hooks(self) -> None:
        if self._engine is not self._guard or overrides(self, HOOKS):
            self._engine = HookedEngine(self._guard, self)  # type: ignore[assignment]

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in HOOKS and hasattr(self, "_guard"):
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
    modules = [getattr(method, "__globals__", {}).get("__name__", "") for method in found]
    return not all(module.startswith(("gymnasium.vector.", "spacecodec.")) for module in modules)


class HookedEngine:
    """Stands in for the engine, and calls the hooks round it."""

    def __init__(self, engine: Engine, envs: Any) -> None:
        self._engine, self._envs = engine, weakref.proxy(envs)
        self.error: BaseException | None = None
        if overrides(envs, ["_add_info"]):
            engine.collector.lists_infos = True

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._engine, name)
        return functools.partial(self._run, name) if name.startswith(("start_", "finish_", "call")) else attribute

    def _run(self, name: str, *arguments: Any) -> Any:
        self._envs._assert_is_running()
        if name.startswith("start_"):
            return getattr(self._engine, name)(*arguments)
        if name in ("finish_lock_step", "finish_resets", "finish_calls"):  # Gymnasium's three waits
            timeout, caller = arguments
            if not self._envs._poll_pipe_envs(timeout):
                raise self._engine.time_out(timeout, caller)
            arguments = None, caller
        result = self._report_errors(getattr(self._engine, name), *arguments)
        if "call" in name or not getattr(self._engine.collector, "lists_infos", False):
            return result
        return (self._add_infos(*result), result[1]) if name == "finish_steps" else self._add_infos(result)

    def _report_errors(self, finish: Callable[..., Any], *arguments: Any) -> Any:
        """There is no result to return after a failure, so it is raised even if the hook lets it pass."""
        try:
            result = finish(*arguments)
        except Exception as error:
            if failed := self._engine.failed_ids():
                self.error = error
                try:
                    self._envs._raise_if_errors([env_id not in failed for env_id in range(self._envs.num_envs)])
                finally:
                    self.error = None
            raise
        self._envs._raise_if_errors([True] * self._envs.num_envs)
        return result

    def _add_infos(self, results: tuple[Any, ...], env_ids: Any = None) -> tuple[Any, ...]:
        infos: dict[str, Any] = {}
        for row, info in enumerate(results[-1]):
            infos = self._envs._add_info(infos, info, row if env_ids is None else int(env_ids[row]))
        return *results[:-1], infos if env_ids is None else pick_rows(infos, env_ids, self._envs.num_envs)
