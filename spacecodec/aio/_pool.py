"""What runs in the event loop. It only queues requests and awaits futures."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec._codec.messages import show
from spacecodec._wire.copies import copy_data
from spacecodec.aio._courier import Courier, Outcome, Request
from spacecodec.vector.base.front_end import FrontEnd
from spacecodec.vector.base.layer import Env, autoreset_mode, layers, obstacle
from spacecodec.vector.base.overrides import overrides

_Result = TypeVar("_Result")


class AwaitableEnvs:
    """Within `async with`, `pool[i]` is environment `i` of `envs`, whose methods are awaited. Leaving closes `envs`.

    `envs` is one of our vector environments with autoreset_mode="Disabled", or a stack of our wrappers over one.
    Use it only through the pool meanwhile.
    """

    def __init__(self, envs: Env) -> None:
        self._layers: list[Any] = list(layers(envs))
        if not isinstance(base := self._layers[-1], FrontEnd) or len(base.env_fns) != base.num_envs:
            raise TypeError(f"AwaitableEnvs needs one of ours whose environments can each step alone, got {show(base)}")
        if reason := next(filter(None, [obstacle(envs, name) for name in ("send", "send_reset", "recv")]), None):
            raise TypeError(reason)
        if (mode := autoreset_mode(envs)) is not AutoresetMode.DISABLED:
            raise ValueError(f'A coroutine resets its own environment, so pass autoreset_mode="Disabled", not {mode}.')
        self._envs = [AwaitableEnv()._joining(self, env_id) for env_id in range(envs.num_envs)]
        self._batch: list[Request] = []
        self._courier: Courier | None = None

    def __len__(self) -> int:
        return len(self._envs)

    def __iter__(self) -> Iterator[AwaitableEnv]:
        return iter(self._envs)

    def __getitem__(self, env_id: int) -> AwaitableEnv:
        return self._envs[env_id]

    async def __aenter__(self) -> AwaitableEnvs:
        if len(self._layers[-1].pending_ids) or vars(self._layers[-1]).get("_has_pool"):
            raise AlreadyPendingCallError("The environments are in use, by `send` or by a pool.", "step")
        self._loop, self._courier = asyncio.get_running_loop(), Courier(self._layers[0], self._deliver)
        self._layers[-1]._has_pool = True
        threading.Thread(
            None, contextvars.copy_context().run, "AwaitableEnvs", [self._courier.run], daemon=True
        ).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        closing = self._submit(-1, "close", None)
        self._flush()
        self._courier = None
        await _result_of(closing)

    def _submit(self, env_id: int, method: str, arguments: Any) -> asyncio.Future[Any]:
        if self._courier is None:
            raise ClosedEnvironmentError(f"Trying to use `{method}` outside of `async with AwaitableEnvs(envs)`.")
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("a pool works only in the event loop that entered it")
        if not self._batch:
            self._loop.call_soon(self._flush)
        self._batch.append(Request(env_id, method, arguments, self._loop.create_future()))
        return self._batch[-1].future  # type: ignore[no-any-return]

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch and self._courier is not None:
            self._courier.post(batch)

    def _deliver(self, outcomes: list[Outcome]) -> None:
        """From the courier's thread."""
        with contextlib.suppress(RuntimeError):  # the loop has ended without waiting for us
            self._loop.call_soon_threadsafe(lambda: [future.set_result(rest) for future, *rest in outcomes])


class AwaitableEnv:
    """One environment of an `AwaitableEnvs`, with its `observation_space` and `action_space`.

    It takes one request at a time. If one is cancelled once it has begun, the next waits for it and drops its result.
    """

    def _joining(self, pool: AwaitableEnvs, env_id: int) -> AwaitableEnv:
        self._pool, self._env_id, envs = pool, env_id, pool._layers[0]
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self._last: asyncio.Future[Any] | None = None
        self._is_in_use = self._needs_reset = False
        return self

    async def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """Start an episode with that `seed` and those `options`, and return its observation and its info."""
        result: tuple[Any, Any] = await self._request("reset", copy_data((seed, options)))
        self._needs_reset = False
        return result

    async def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take `action`, and return the observation, the reward, terminated, truncated and the info."""
        if self._needs_reset and not self._is_in_use:
            raise ResetNeeded(f"Reset environment {self._env_id}: its last step or reset was cancelled.")
        return await self._request("step", copy_data(action))  # type: ignore[no-any-return]

    async def apply(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """The result of `function(env, *args)`, which runs where the environment is."""
        if own := [type(layer).__name__ for layer in self._pool._layers if overrides(layer, ["apply"])]:
            raise TypeError(f"{own[0]} has an `apply` of its own, which would hold up all other environments")
        return await self._request("apply", (function, *copy_data(args)))  # type: ignore[no-any-return]

    async def _request(self, method: str, arguments: Any) -> Any:
        if self._is_in_use:
            message = f"Calling `{method}` while another request to environment {self._env_id} is awaited."
            raise AlreadyPendingCallError(message, method)
        self._is_in_use = True
        try:
            if self._last is not None:
                await asyncio.shield(self._last)
            self._last = self._pool._submit(self._env_id, method, arguments)
            return await _result_of(self._last)
        except asyncio.CancelledError:
            self._needs_reset |= method != "apply"
            raise
        finally:
            self._is_in_use, self._last = False, None if self._last is None or self._last.done() else self._last


async def _result_of(future: asyncio.Future[Any]) -> Any:
    """The future itself never fails, so nobody is told off for a late error that was not awaited."""
    result, error = await asyncio.shield(future)
    if error is not None:
        raise error
    return result
