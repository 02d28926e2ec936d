"""Ray actors as workers. Each runs the same Server as a process does, and takes one message a step."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from spacecodec._engine.parent.backend import GRACE, Backend, Loss, uninterrupted
from spacecodec._engine.protocol.batches import plan
from spacecodec._engine.protocol.global_seeds import GlobalSeeds
from spacecodec._engine.protocol.handshake import Descriptions, EnvFn, Replacement, Setup, WorkerConfig
from spacecodec._engine.protocol.serializers import Serializer
from spacecodec._engine.transport.interface import MessageQueues, Transport
from spacecodec._engine.transport.messages import MessageEnd, MessageTransport
from spacecodec._engine.worker.server import Driver, Server
from spacecodec._os.clock import now
from spacecodec._os.processes import join_threads_since
from spacecodec._wire.pickling import dumps, ship, unship
from spacecodec.errors import WorkerError

WARN_SECONDS = 10
HANDLES = (ray.ObjectRef, ActorHandle)
IN_ORDER = {"max_concurrency": 1, "allow_out_of_order_execution": False}


class EnvActor:
    """Its constructor does nothing, so that a lack of room can be told from slow environments."""

    def ping(self) -> None:
        pass

    def build(
        self,
        driver_class: type[Driver],
        env_ids: range,
        seeds: GlobalSeeds,
        pickles: list[bytes],
        handles: tuple[Any, ...],
    ) -> Descriptions:
        self._rays_threads, self._env_ids = set(threading.enumerate()), env_ids
        self._server = Server(driver_class, env_ids, ActorBackend.serializer)
        env_fns = unship(pickles, handles)
        seeds.seed_generators()
        self._server.build(env_fns)
        return self._server.describe()

    def configure(self, config: WorkerConfig) -> None:
        self._end = MessageEnd(config.geometry, None, self._env_ids)
        self._server.configure(config, self._end)

    def answer(self, message: bytes) -> bytes:
        self._end.open(message)
        self._server.serve()
        return self._end.pop_replies()

    def close(self) -> None:
        self._server.close()
        join_threads_since(self._rays_threads)


class ActorBackend(Backend, MessageQueues):
    serializer = Serializer(is_local=False)
    _news: threading.Event | None = None

    def __init__(
        self,
        driver_class: type[Driver],
        env_fns: Sequence[EnvFn],
        count: int,
        options: dict[str, Any],
        timeout: float | None,
    ) -> None:
        super().__init__(driver_class, env_fns, count)
        if not ray.is_initialized():
            raise RuntimeError("RayVectorEnv uses the Ray session that you have started: call ray.init() first")
        for name, value in IN_ORDER.items():
            if options.get(name, value) not in (value, None):
                raise ValueError(f"`actor_options` cannot set {name}: an actor must take its requests in order")
        self._class: Any = ray.remote(EnvActor)
        try:
            self._class.options(**IN_ORDER)
            options = {**options, **IN_ORDER}
        except ValueError:  # a Ray without the second option always keeps the order
            pass
        self._options, self._seeds = options, GlobalSeeds.from_states()
        self._patience = math.inf if timeout is None else timeout
        self._actors: dict[int, Any] = {}
        self._pings: dict[Any, int] = {}
        """For each actor that Ray has not yet placed."""
        self._waiting_since = 0.0
        self._has_warned = False
        self._answers: dict[Any, int] = {}
        self._losses: dict[int, Loss] = {}
        self._closings: dict[int, tuple[Any, Any]] = {}
        """For each closing actor, a call that says it has done its other work, and the one that closes it."""

    def start(self) -> list[Any]:
        builds = {self._launch(worker, 0): worker for worker in range(len(self.env_ranges))}
        described = {}
        while builds:
            for ready in ray.wait(list(builds), num_returns=len(builds), timeout=0.2)[0]:
                worker = builds.pop(ready)
                if (answers := self._get(ready, worker)) is not None:
                    described[worker] = self.read_descriptions(worker, answers)
            self.require_no_losses()
        return [description for worker in sorted(described) for description in described[worker]]

    def connect(self, setup: Setup) -> Transport:
        self._config = WorkerConfig(dumps(setup), plan(setup, self.env_ranges), {})
        for actor in self._actors.values():
            actor.configure.remote(self._config)
        return MessageTransport(self, self._config.geometry, one_reply=True)

    def exchange(self, timeout: float, wanted: int) -> None:
        if not ray.is_initialized():  # any call would start a new session
            self._losses = dict.fromkeys(self._actors, Loss("ended with the Ray session"))
            return
        with uninterrupted():
            while self.outbox:
                worker, message = self.outbox.popleft()
                self._answers[answer := self._actors[worker].answer.remote(message)] = worker
                if (news := self._news) is not None:
                    answer.future().add_done_callback(lambda _, news=news: news.set())
            if self._news is not None and timeout > 0 and wanted > 0:  # since nothing can end Ray's own wait
                self._news.wait(timeout)
                self._news.clear()
                timeout = 0
            if timeout >= 0 and self._answers:
                self._receive(timeout, wanted)
            elif timeout > 0 and wanted > 0:
                time.sleep(timeout)

    def make_alarm(self) -> Callable[[], None]:
        self._news = threading.Event()
        return self._news.set

    def _receive(self, timeout: float, wanted: int) -> None:
        refs = list(self._answers)
        ready, rest = ray.wait(refs, num_returns=min(max(wanted, 1), len(refs)), timeout=timeout if wanted > 0 else 0)
        if ready and rest:  # Ray picks by position among those that are ready, which would starve the last
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        try:
            messages = ray.get(ready)
        except RayError:
            messages = [self._get(ref, self._answers[ref]) for ref in ready]
        for ref, message in zip(ready, messages, strict=True):
            worker = self._answers.pop(ref)
            if message is not None:
                self.inbox.append((worker, message))

    def losses(self) -> dict[int, Loss]:
        if self._pings and ray.is_initialized():
            self._check_placement()
        return dict(self._losses)

    def kill(self, worker: int) -> None:
        self._losses.pop(worker, None)
        self._answers = {ref: owner for ref, owner in self._answers.items() if owner != worker}
        self._pings = {ref: owner for ref, owner in self._pings.items() if owner != worker}
        actor = self._actors.pop(worker)
        if ray.is_initialized():
            ray.kill(actor)

    def replace(self, worker: int, restart: int, replacements: dict[int, Replacement]) -> None:
        if not ray.is_initialized():
            raise WorkerError("The Ray session has been shut down.", range(len(self.env_fns)))
        self._launch(worker, restart)
        self._actors[worker].configure.remote(self._config._replace(replacements=replacements))

    def ask_to_close(self) -> None:
        for worker, actor in self._actors.items() if ray.is_initialized() else ():
            self._closings[worker] = actor.ping.remote(), actor.close.remote()

    def wait_for_close(self, stuck: set[int], is_overdue: Callable[[], bool]) -> set[int]:
        grace_ends = now() + GRACE
        stuck = stuck | set(self._pings.values())
        pings = {ping: worker for worker, (ping, _) in self._closings.items() if worker in stuck}
        late = _unanswered(pings, lambda: is_overdue() or now() > grace_ends)
        closes = {close: worker for worker, (_, close) in self._closings.items() if worker not in late}
        late |= _unanswered(closes, is_overdue)
        late -= set(self._pings.values())  # an actor that was never placed has nothing to lose
        return {env_id for worker in late for env_id in self.env_ranges[worker]}

    def force(self) -> None:
        actors, self._actors, self._answers = self._actors, {}, {}
        for actor in actors.values() if ray.is_initialized() else ():
            with contextlib.suppress(RayError, ValueError):  # it may belong to a session that has ended
                ray.kill(actor)

    def release(self) -> None:
        self.force()
        self.env_fns, self._closings = [], {}

    def _launch(self, worker: int, restart: int) -> Any:
        env_ids = self.env_ranges[worker]
        # Ray counts only the references that it pickles itself.
        shipped = ship(self.env_fns[env_ids.start : env_ids.stop], lambda value: isinstance(value, HANDLES))
        actor = self._actors[worker] = self._class.options(**self._options).remote()
        self._pings[actor.ping.remote()] = worker
        self._waiting_since, self._has_warned = now(), False
        return actor.build.remote(self.driver_class, env_ids, self._seeds.for_worker(worker, restart), *shipped)

    def _get(self, ref: Any, worker: int) -> Any:
        try:
            return ray.get(ref)
        except RayError as error:
            reason = " ".join(str(error).split())
            self._losses.setdefault(worker, Loss(f"was lost ({type(error).__name__}: {reason})"))
            return None

    def _check_placement(self) -> None:
        for ref in ray.wait(list(self._pings), num_returns=len(self._pings), timeout=0)[0]:
            self._get(ref, self._pings.pop(ref))
            self._waiting_since = now()
        waited = now() - self._waiting_since
        if self._pings and waited > self._patience:
            cause = f"found no room within placement_timeout={self._patience} seconds ({self._shortage()})"
            self._losses.update(dict.fromkeys(self._pings.values(), Loss(cause)))
        elif self._pings and waited > WARN_SECONDS and not self._has_warned:
            self._has_warned = True
            message = f"Waiting for Ray to start {len(self._pings)} actors: {self._shortage()}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _shortage(self) -> str:
        options = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        needs = {name: self._options[option] for name, option in options.items() if self._options.get(option)}
        needs = {**needs, **(self._options.get("resources") or {})} or {"CPU": 1}
        cluster: Any = ray
        free, total = cluster.available_resources(), cluster.cluster_resources()
        have = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in needs)
        return f"each needs {needs} on one node, and the cluster has {have} free"


def _unanswered(workers: dict[Any, int], is_overdue: Callable[[], bool]) -> set[int]:
    """Wait for some calls, and return the workers of those that are not done when it is overdue."""
    refs = list(workers)
    while refs and (refs := ray.wait(refs, num_returns=len(refs), timeout=0.05)[1]) and not is_overdue():
        pass
    return {workers[ref] for ref in refs}
