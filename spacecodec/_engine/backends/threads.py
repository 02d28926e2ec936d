"""Worker threads. Each makes, calls and closes its own environments, and none can be stopped from outside."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

from spacecodec._engine.parent.backend import GRACE, Backend, Loss, uninterrupted
from spacecodec._engine.protocol.batches import plan
from spacecodec._engine.protocol.handshake import EnvFn, Setup, WorkerConfig
from spacecodec._engine.protocol.serializers import ThreadCopier
from spacecodec._engine.transport.interface import Transport
from spacecodec._engine.transport.threads import ThreadEnd, ThreadTransport
from spacecodec._engine.worker.server import Server
from spacecodec._os.clock import now, wait_until

MOMENT = 0.1
"""Seconds that even the shortest timeout leaves for idle threads to wake and close."""


class ThreadBackend(Backend):
    serializer, can_force = ThreadCopier(), False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._threads: dict[int, tuple[threading.Thread, Server]] = {}
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in self.env_ranges]
        self._ends: list[ThreadEnd] = []
        self._is_closing = False

    def start(self) -> list[Any]:
        outbox, makers = SimpleQueue[Any](), dict[int, int]()
        with uninterrupted():
            for worker, ids in enumerate(self.env_ranges):
                server = Server(self.driver_class, ids, self.serializer, makers)
                life = _live, worker, server, self.env_fns[ids.start : ids.stop], self._inboxes[worker], outbox
                thread = threading.Thread(None, copy_context().run, f"spacecodec-{worker}", life, daemon=True)
                thread.start()
                self._threads[worker] = thread, server
        described = {}
        while self.starting:
            try:
                worker, descriptions = outbox.get(timeout=0.05)
            except Empty:
                self.require_no_losses()
            else:
                described[worker] = self.read_descriptions(worker, descriptions)
        return [description for worker in sorted(described) for description in described[worker]]

    def connect(self, setup: Setup) -> Transport:
        transport = ThreadTransport(plan(setup, self.env_ranges), self._inboxes)
        self._ends = transport.ends
        for inbox, end in zip(self._inboxes, self._ends, strict=True):
            inbox.put((WorkerConfig(setup, transport.batches.geometry, {}), end))
        return transport

    def losses(self) -> dict[int, Loss]:
        ended = [worker for worker, (thread, _) in self._threads.items() if not thread.is_alive()]
        return {} if self._is_closing else dict.fromkeys(ended, Loss("has exited"))

    def kill(self, worker: int) -> None:
        self._threads = {other: pair for other, pair in self._threads.items() if other != worker}

    def ask_to_close(self) -> None:
        self._is_closing = True
        for end in self._ends:
            end.skip_the_rest()
        for inbox in self._inboxes:
            inbox.put(None)

    def wait_for_close(self, stuck: set[int], is_overdue: Callable[[], bool]) -> set[int]:
        """The garbage collector, or an environment, may be closing from one of these very threads."""
        start, me = now(), threading.current_thread()
        left = {worker: pair for worker, pair in self._threads.items() if pair[0] is not me}

        def is_over() -> bool:
            for worker in [worker for worker, (thread, _) in left.items() if not thread.is_alive()]:
                del left[worker]
            are_stuck = stuck >= left.keys() and all(server.busy_id is not None for _, server in left.values())
            return not left or (now() > start + MOMENT and is_overdue()) or (now() > start + GRACE and are_stuck)

        wait_until(is_over)
        return {env_id for worker in left for env_id in self.env_ranges[worker]}

    force = ask_to_close

    def release(self) -> None:
        self._threads, self._ends, self._inboxes, self.env_fns = {}, [], [], []


def _live(worker: int, server: Server, env_fns: list[EnvFn], inbox: SimpleQueue[Any], outbox: SimpleQueue[Any]) -> None:
    """It holds nothing that leads to the vector environment, which could then never be collected."""
    try:
        server.build(env_fns)
        env_fns.clear()
        outbox.put((worker, server.describe()))
        if (arguments := inbox.get()) is not None:
            server.configure(*arguments)
            server.serve()
    except SystemExit:  # an environment's, which makes this a lost worker
        pass
    finally:
        server.close()
