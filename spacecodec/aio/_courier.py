"""The thread that alone uses the vector environment: it takes requests to it, and brings their results back.

It sleeps on its queue while nothing is under way, and otherwise in the engine, where an alarm wakes it for a request.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ClosedEnvironmentError

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import with_advice
from spacecodec._codec.take import map_columns, unstack
from spacecodec._engine import Engine, check_ids
from spacecodec.errors import EncodeError
from spacecodec.vector.base.steps import unbatched


class Request(NamedTuple):
    env_id: int
    method: str
    arguments: Any
    future: Any


Outcome = tuple[Any, Any, BaseException | None]
"""A request's future, with its result or its error."""


class Courier:
    def __init__(self, envs: Any, deliver: Callable[[list[Outcome]], object]) -> None:
        self._envs, self._deliver = envs, deliver
        self._actions = compile_space(envs.single_action_space)
        self._observations = compile_space(envs.single_observation_space)
        self._engine: Engine = envs.unwrapped._guard
        self._alarm = self._engine.make_alarm()
        self._batches: SimpleQueue[list[Request]] = SimpleQueue()
        self._under_way: dict[int, Request] = {}
        self._outcomes: list[Outcome] = []

    def post(self, batch: list[Request]) -> None:
        """From any thread. The last request is the one to close."""
        self._batches.put(batch)
        with contextlib.suppress(OSError):  # it is closed already
            self._alarm()

    def run(self) -> None:
        while True:
            batch = [] if self._under_way else self._batches.get()
            while not self._batches.empty():
                batch += self._batches.get()
            for method in ("reset", "step"):
                self._start([request for request in batch if request.method == method])
            for request in batch:
                self._start([request] if request.method == "apply" else [])
            if batch and batch[-1].method == "close":
                return self._close(batch[-1])
            if self._under_way and not self._outcomes and self._batches.empty():  # whose alarm may have been taken
                self._collect()
            if self._outcomes:
                outcomes, self._outcomes = self._outcomes, []
                self._deliver(outcomes)

    def _start(self, requests: list[Request]) -> None:
        """One environment's refusal starts none of them, so then each is tried alone."""
        try:
            if requests:
                self._send(requests)
        except BaseException as error:
            if requests[0].env_id not in self._engine.awaited_ids():  # without workers, it may have begun
                if len(requests) == 1:
                    self._outcomes.append((requests[0].future, None, error))
                for request in requests if len(requests) > 1 else ():
                    self._start([request])
                return
        self._under_way.update({request.env_id: request for request in requests})

    def _send(self, requests: list[Request]) -> None:
        env_ids, (method, *_), arguments, _ = zip(*requests, strict=True)
        if method == "step":
            try:
                actions = map_columns(
                    self._actions, list if self._envs is self._envs.unwrapped else _as_array, arguments
                )
            except EncodeError as error:
                raise with_advice(error, "Pass an action that fits `action_space`") from None
            self._envs.send(actions, env_ids)
        elif method == "reset":
            seeds, options = zip(*arguments, strict=True)
            self._envs.send_reset(env_ids, seed=list(seeds), options=list(options))
        else:
            ((function, *own),) = arguments
            self._engine.start_calls(function, [tuple(own)], check_ids(env_ids, self._envs.num_envs), "apply", False)

    def _collect(self) -> None:
        """An error is that of the environments whose results it has taken the place of, or else that of all."""
        try:
            ready = self._engine.wait_for_any("AwaitableEnvs")
            for env_id in ready:
                self._finish(env_id, self._receive(env_id))
            if not ready and self._under_way.keys() - self._engine.awaited_ids():
                raise RuntimeError("the result was taken by a call that went round the pool")
        except BaseException as error:
            for env_id in self._under_way.keys() - self._engine.awaited_ids() or list(self._under_way):
                self._finish(env_id, None, error)

    def _receive(self, env_id: int) -> Any:
        """Alone, so that neither the types in its info nor a wrapper's error depend on who else has finished."""
        if (method := self._under_way[env_id].method) == "apply":
            return self._engine.finish_calls(None, "apply", check_ids([env_id], self._envs.num_envs))[0]
        observations, *outcomes, infos, _ = self._envs.recv(env_ids=[env_id])
        (observation,), (info,) = unstack(self._observations, observations, 1), unbatched(infos, 1, True)
        return (observation, *map(_only_row, outcomes), info) if method == "step" else (observation, info)

    def _finish(self, env_id: int, result: Any, error: BaseException | None = None) -> None:
        self._outcomes.append((self._under_way.pop(env_id).future, result, error))

    def _close(self, request: Request) -> None:
        closed = ClosedEnvironmentError("the vector environment was closed during a request")
        self._deliver([*self._outcomes, *[(each.future, None, closed) for each in self._under_way.values()]])
        try:
            self._engine.give_up()  # on what is under way, whose results nobody can have
            self._deliver([(request.future, self._envs.close(), None)])
        except BaseException as error:
            self._deliver([(request.future, None, error)])


def _as_array(values: list[Any]) -> Any:
    """As wrappers expect it, unless that would change one environment's action for the sake of another's."""
    kinds = {(type(value), getattr(value, "dtype", None), np.shape(value)) for value in values}
    return np.array(values) if len(kinds) == 1 else values


def _only_row(batch: Any) -> Any:
    """Of rewards or flags, which may be by agent."""
    if isinstance(batch, dict):
        return {agent: _only_row(own) for agent, own in batch.items()}
    return batch.item() if getattr(batch, "ndim", 0) == 1 else batch[0]
