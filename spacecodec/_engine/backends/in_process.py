"""No workers: the environments are in the caller's process, and run in the thread that asks."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

from spacecodec._engine.parent.backend import GRACE, Backend
from spacecodec._engine.protocol.batches import plan
from spacecodec._engine.protocol.handshake import Setup, WorkerConfig
from spacecodec._engine.protocol.serializers import Copier
from spacecodec._engine.transport.interface import DirectEnd, DirectTransport, Transport
from spacecodec._engine.worker.server import Server
from spacecodec._os.clock import now, wait_until


class InProcessBackend(Backend):
    serializer = Copier()
    _server: Server | None = None
    _end: DirectEnd | None = None
    _closes_late = False

    def start(self) -> list[Any]:
        self._server = Server(self.driver_class, self.env_ranges[0], self.serializer)
        self._server.build(self.env_fns)
        return self.read_descriptions(0, self._server.describe())

    def connect(self, setup: Setup) -> Transport:
        assert self._server is not None
        transport = DirectTransport(plan(setup, self.env_ranges), self._server.serve)
        self._end = transport.end
        self._server.configure(WorkerConfig(setup, transport.batches.geometry, {}), self._end)
        return transport

    def ask_to_close(self) -> None:
        self.force()

    def wait_for_close(self, stuck: set[int], is_overdue: Callable[[], bool]) -> set[int]:
        """A request that is under way cannot be cut short. What it keeps us from closing is left to `release`."""
        server, end, busy_id = self._server, self._end, None
        if end is not None and end.thread == threading.get_ident():  # in a signal handler, or in the request itself
            self._closes_late = True
        elif server is not None:
            if end is not None:
                wait_until(lambda: not end.thread or is_overdue(), now() + GRACE if stuck else math.inf)
                busy_id = server.busy_id if end.thread else None
                self._closes_late = busy_id is not None
            server.close(spare=busy_id)
        return set() if busy_id is None else {busy_id}

    def force(self) -> None:
        """No further request is begun."""
        if self._end is not None:
            self._end.must_close = True

    def release(self) -> None:
        server, self._server, self._end, self.env_fns = self._server, None, None, []
        if server is not None and self._closes_late:
            server.close()
