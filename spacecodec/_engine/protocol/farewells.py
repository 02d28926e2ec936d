"""What a worker process tells its parent as it stops serving, before it closes its environments.

This goes round the worker's own channel, which by then is shut, or may be in the middle of a message.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
from typing import NamedTuple

MAX_BYTES = 2048


class Farewell(NamedTuple):
    interrupted: int | None
    """The environment that was cut short, if one was."""
    failure: str | None
    """What went wrong outside the environments, such as a lack of descriptors or memory."""


def bid(sock: socket.socket, interrupted: int | None, failure: str | None) -> None:
    with contextlib.suppress(OSError):  # nobody is listening any more
        sock.send(pickle.dumps((os.getpid(), interrupted, failure and failure[: MAX_BYTES // 8])))


class Farewells:
    """The parent's end. All workers share `theirs`."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._ours.setblocking(False)
        self.theirs.setblocking(True)
        self._by_pid: dict[int | None, Farewell] = {}

    def by_pid(self) -> dict[int | None, Farewell]:
        with contextlib.suppress(BlockingIOError):
            while True:
                pid, *rest = pickle.loads(self._ours.recv(MAX_BYTES))
                self._by_pid[pid] = Farewell(*rest)
        return self._by_pid

    def close(self) -> None:
        self._ours.close()
        self.theirs.close()

    def __del__(self) -> None:
        if hasattr(self, "theirs"):
            self.close()
