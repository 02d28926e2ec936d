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
from spacecodec._codec.take import map_leaves, unstack
from spacecodec._engine import Engine, check_ids
from spacecodec.vector.base.overrides import overrides
from spacecodec.vector.base.steps import unbatched


class Request(NamedTuple):
    env_id: int
    method: str
    arguments: Any
    future: Any


Outcome = tuple[Any, Any, BaseException | None]
"""A request's future, with its result or its error."""


class Courier:
    def __init__(self, envs: Any, layers: list[Any], deliver: Callable[[list[Outcome]], object]) -> None:
        self._envs, self._deliver, self._is_wrapped = envs, deliver, len(layers) > 1
        self._has_own_apply = any(overrides(layer, ["apply"]) for layer in layers)
        self._actions, self._observations = map(
            compile_space, (envs.single_action_space, envs.single_observation_space)
        )
        self._engine: Engine = layers[-1]._guard
        self._alarm = self._engine.make_alarm()
        self._batches: SimpleQueue[list[Request]] = SimpleQueue()
        self._under_way: dict[int, Request] = {}
        self._outcomes: list[Outcome] = []

    def post(self, batch: list[Request]) -> None:
        """From any thread. The last batch is a request to close."""
        self._batches.put(batch)
        with contextlib.suppress(OSError):  # it is closed already
            self._alarm()

    def run(self) -> None:
        while True:
            batch = [] if self._under_way and self._batches.empty() else self._batches.get()
            if batch and batch[0].method == "close":
                return self._close(batch[0])
            for method in ("reset", "step"):
                self._start([request for request in batch if request.method == method])
            for request in batch:
                self._start([request] * (request.method == "apply"))
            if self._under_way and not self._outcomes:
                self._collect()
            if self._outcomes:
                outcomes, self._outcomes = self._outcomes, []
                self._deliver(outcomes)

    def _start(self, requests: list[Request]) -> None:
        """One environment's refusal starts none of them, so then each is tried alone."""
        try:
            if requests and self._send(requests):
                self._under_way.update({request.env_id: request for request in requests})
        except BaseException as error:
            if len(requests) == 1:
                return self._outcomes.append((requests[0].future, None, error))
        else:
            return
        for request in requests:
            self._start([request])

    def _send(self, requests: list[Request]) -> bool:
        """Returns whether there is anything to wait for."""
        env_ids, (method, *_), arguments, futures = zip(*requests, strict=True)
        if method == "step":
            self._envs.send(map_leaves(self._actions, _as_array if self._is_wrapped else list, arguments), env_ids)
        elif method == "reset":
            seeds, options = zip(*arguments, strict=True)
            self._envs.send_reset(env_ids, seed=list(seeds), options=list(options))
        elif self._has_own_apply:  # which can only wait for its result
            self._outcomes.append((futures[0], self._envs.apply(*arguments[0], env_ids=env_ids)[0], None))
        else:
            ids = check_ids(env_ids, self._envs.num_envs)
            self._engine.start_calls(arguments[0][0], [arguments[0][1:]], ids, "apply", False)
        return not (method == "apply" and self._has_own_apply)

    def _collect(self) -> None:
        """An error is that of the environments whose results it has taken the place of, or else that of all."""
        try:
            stepped, called = self._engine.wait_for_any("AwaitableEnvs")
            for env_id in called:
                self._finish(
                    env_id, *self._engine.finish_calls(None, "apply", check_ids([env_id], self._envs.num_envs))
                )
            if len(stepped):
                self._finish_steps(self._envs.recv(env_ids=stepped))
            elif self._under_way.keys() - self._engine.awaited_ids():
                raise RuntimeError("the result was taken by a call that went round the pool")
        except BaseException as error:
            for env_id in self._under_way.keys() - self._engine.awaited_ids() or list(self._under_way):
                self._finish(env_id, None, error)

    def _finish_steps(self, steps: Any) -> None:
        count = len(steps.env_ids)
        observations = unstack(self._observations, steps.observations, count)
        rows = zip(observations, *map(_rows_of, steps[1:4]), unbatched(steps.infos, count, True), strict=True)
        for env_id, row in zip(steps.env_ids.tolist(), rows, strict=True):
            self._finish(env_id, row if self._under_way[env_id].method == "step" else (row[0], row[4]))

    def _finish(self, env_id: int, result: Any, error: BaseException | None = None) -> None:
        self._outcomes.append((self._under_way.pop(env_id).future, result, error))

    def _close(self, request: Request) -> None:
        closed = ClosedEnvironmentError("the vector environment was closed during a request")
        self._deliver([(each.future, None, closed) for each in self._under_way.values()])
        try:
            self._engine.give_up()  # on what is under way, whose results nobody can have
            self._deliver([(request.future, self._envs.close(), None)])
        except BaseException as error:
            self._deliver([(request.future, None, error)])


def _as_array(values: list[Any]) -> Any:
    """As wrappers expect it, unless that would change one environment's action for the sake of another's."""
    kinds = {(type(value), getattr(value, "dtype", None), np.shape(value)) for value in values}
    return np.array(values) if len(kinds) == 1 else values


def _rows_of(batch: Any) -> Any:
    """Of rewards or flags, which may be by agent."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(_rows_of, batch.values()), strict=True)]
    return batch.tolist() if getattr(batch, "ndim", 0) == 1 else batch
