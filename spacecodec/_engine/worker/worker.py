"""The life of a worker process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import sys
from typing import Any

from spacecodec._engine.parent.workers import EnvFn
from spacecodec._engine.transport import shared as _shared
from spacecodec._engine.transport import transport as _transport
from spacecodec._engine.transport.board import Board
from spacecodec._engine.transport.channel import Channel
from spacecodec._engine.worker.stepper import Stepper
from spacecodec._os.platform import die_with, is_orphaned

EXIT_SECONDS = 5


def run(worker: int, env_fns: list[EnvFn] | None, first_id: int, sock: socket.socket, is_first: bool) -> None:
    """A first worker describes its environments and is then greeted. A replacement is greeted at once."""
    _take_over_signals()
    sock.set_inheritable(False)
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    die_with(parent.pid, parent.sentinel)
    channel = Channel(sock, blocking=True)
    greeting = None if is_first else _receive_greeting(channel)
    stepper = Stepper(env_fns or _receive(channel), first_id)
    try:
        if is_first:
            channel.send(pickle.dumps(stepper.describe()))
        _serve(worker, stepper, channel, *(greeting or _receive_greeting(channel)))
    finally:
        signal.signal(signal.SIGINT, lambda *_: None)
        stepper.close()
        # A thread or a child process that an environment left running would keep us, and so `close`, waiting.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(EXIT_SECONDS)


def _take_over_signals() -> None:
    # Ctrl-C is for the parent to handle. Unlike SIG_IGN, a handler is not passed on to programs that we start.
    signal.signal(signal.SIGINT, lambda *_: sys.exit() if is_orphaned() else None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _receive(channel: Channel) -> Any:
    message = channel.receive()
    if message is None:  # closed before we were needed
        sys.exit()
    return pickle.loads(message)


def _receive_greeting(channel: Channel) -> tuple[Any, ...]:
    try:
        _, fds, _, _ = socket.recv_fds(channel.socket, 1, 1)
    except ConnectionError:
        sys.exit()
    return fds, *_receive(channel)


def _serve(
    worker: int, stepper: Stepper, channel: Channel, fds: list[int], setup: bytes, geometry: Any, size: int
) -> None:
    stepper.configure(setup)
    if geometry is None:
        _transport.serve(stepper, channel)
        return
    board = Board(*geometry)
    board.attach(fds[0], size)
    os.close(fds[0])
    _shared.serve(stepper, channel, board, worker)
