"""The life of a worker process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import socket
import sys

from spacecodec._engine.protocol.handshake import EnvFn, receive, receive_greeting
from spacecodec._engine.transport.channel import Channel
from spacecodec._engine.transport.messages import MessageEnd
from spacecodec._engine.transport.shared import SharedEnd
from spacecodec._engine.worker.driver import Driver
from spacecodec._engine.worker.server import Server
from spacecodec._os.platform import die_with, is_orphaned

EXIT_SECONDS = 5


def run(
    worker: int,
    driver_class: type[Driver],
    env_fns: list[EnvFn] | None,
    first_id: int,
    sock: socket.socket,
    is_replacement: bool,
) -> None:
    _take_over_signals()
    sock.set_inheritable(False)
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    die_with(parent.pid, parent.sentinel)
    channel = Channel(sock, blocking=True)
    greeted = receive_greeting(channel) if is_replacement else None
    server = Server(driver_class, env_fns or receive(channel), first_id, is_local=True)
    try:
        if greeted is None:
            channel.send(pickle.dumps(server.describe()))
        greeting, fd = greeted or receive_greeting(channel)
        if fd is None:
            server.configure(greeting, MessageEnd(greeting.geometry, channel))
        else:
            server.configure(greeting, SharedEnd(greeting.geometry, fd, channel, worker))
            os.close(fd)
        server.serve()
    finally:
        signal.signal(signal.SIGINT, lambda *_: None)
        server.close()
        # A thread or a child process that an environment left running would keep us, and so `close`, waiting.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(EXIT_SECONDS)


def _take_over_signals() -> None:
    # Ctrl-C is for the parent to handle. Unlike SIG_IGN, a handler is not passed on to programs that we start.
    signal.signal(signal.SIGINT, lambda *_: sys.exit() if is_orphaned() else None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
