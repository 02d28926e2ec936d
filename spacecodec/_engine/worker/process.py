"""The life of a worker process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.vector.utils import clear_mpi_env_vars

from spacecodec._engine.protocol import farewells
from spacecodec._engine.protocol.couriers import PicklingCourier
from spacecodec._engine.protocol.handshake import EnvFn, receive, receive_greeting
from spacecodec._engine.transport.channel import Channel, has_hung_up
from spacecodec._engine.transport.messages import MessageEnd
from spacecodec._engine.transport.shared import SharedEnd
from spacecodec._engine.worker.driver import Driver
from spacecodec._engine.worker.server import Server
from spacecodec._os.cores import set_affinity
from spacecodec._os.owner import die_with, is_orphaned, leave_signal_to_owner
from spacecodec._os.processes import join_threads_since
from spacecodec._wire.pickling import unship

JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
"""A scheduler or a terminal sends these to a whole job. Whether that ends it is for the parent to decide."""
CUT_SHORT = signal.SIGURG
"""Makes a dismissed worker drop what it is doing. Unlike SIGINT, it cannot be a Ctrl-C that is handled late."""
CUT_SHORT_SECONDS = 1
"""How long an environment that was cut short gets to close, since its `close` may wait for the same thing."""
LINGER_SECONDS = 5
"""How long threads may keep a worker that was cut short, or has quit by itself. They may never end."""


class Assignment(NamedTuple):
    worker: int
    driver_class: type[Driver]
    env_ids: range
    is_replacement: bool
    affinity: set[int] | None
    """The parent's, for a worker that does not inherit it."""


def run(
    assignment: Assignment, env_fns: list[EnvFn] | tuple[Any, ...], sock: socket.socket, farewell: socket.socket
) -> None:
    """`env_fns` is what a ShippedEnvFns has become."""
    server = Server(assignment.driver_class, assignment.env_ids, PicklingCourier(is_local=True))
    is_serving, failure = True, None
    with clear_mpi_env_vars():  # a fork server may have had them
        try:
            try:
                farewell.set_inheritable(False)
                _follow_parent(sock, lambda: is_serving)
                _set_up(server, assignment, env_fns, sock)
                server.serve()
            finally:
                is_serving = False
        except (OSError, MemoryError) as error:
            failure = f"{type(error).__name__}: {error}".removesuffix(": ")
            sys.exit(1)
        finally:
            if not is_orphaned():
                farewells.bid(farewell, server.busy_id, failure)
            _close(server, is_dismissed=has_hung_up(sock))


def _follow_parent(sock: socket.socket, is_serving: Callable[[], bool]) -> None:
    """Leave signals to the parent, and stop serving when it is gone or says so."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    # Unlike SIG_IGN, a handler is not passed on to programs that we start.
    signal.signal(signal.SIGINT, lambda *_: sys.exit() if is_serving() and is_orphaned() else None)
    signal.signal(CUT_SHORT, lambda *_: sys.exit() if is_serving() and has_hung_up(sock) else None)
    for number in JOB_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)  # what Python is to report, and to restore
            leave_signal_to_owner(number, parent.pid)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, CUT_SHORT, *JOB_SIGNALS])
    die_with(parent.pid, parent.sentinel)


def _set_up(
    server: Server, assignment: Assignment, env_fns: list[EnvFn] | tuple[Any, ...], sock: socket.socket
) -> None:
    set_affinity(assignment.affinity)
    sock.set_inheritable(False)
    channel = Channel(sock, blocking=True)
    greeted = receive_greeting(channel) if assignment.is_replacement else None
    server.build(env_fns if isinstance(env_fns, list) else unship(receive(channel), env_fns))
    if greeted is None:
        channel.send(pickle.dumps(server.describe()))
    greeting, fd = greeted or receive_greeting(channel)
    if fd is None:
        server.configure(greeting, MessageEnd(greeting.geometry, channel))
    else:
        server.configure(greeting, SharedEnd(greeting.geometry, fd, channel, assignment.worker))
        os.close(fd)


def _close(server: Server, is_dismissed: bool) -> None:
    if is_dismissed and server.busy_id is not None:
        earlier = set(threading.enumerate())
        has_neighbours = server.close(spare=server.busy_id) > 0
        join_threads_since(earlier)
        _die_in(LINGER_SECONDS if has_neighbours else CUT_SHORT_SECONDS)  # the older threads may be theirs too
        server.close()
    else:
        server.close()
        if not is_dismissed:
            _die_in(LINGER_SECONDS)


def _die_in(seconds: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
