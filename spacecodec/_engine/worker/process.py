"""The life of a worker process."""

from __future__ import annotations

import pickle
import socket
import sys
import threading
from typing import Any, NamedTuple

from gymnasium.vector.utils import clear_mpi_env_vars

from spacecodec._engine.protocol import exit_reports
from spacecodec._engine.protocol.global_seeds import GlobalSeeds
from spacecodec._engine.protocol.handshake import EnvFn, receive, receive_config
from spacecodec._engine.protocol.serializers import Serializer
from spacecodec._engine.transport.channels import Channel
from spacecodec._engine.transport.messages import MessageEnd
from spacecodec._engine.transport.shared import SharedEnd
from spacecodec._engine.worker.server import Driver, Server
from spacecodec._os.cores import set_affinity
from spacecodec._os.descendants import take_mark
from spacecodec._os.platform import die_in, has_hung_up, is_orphaned, kill_marked
from spacecodec._os.pools import ThreadLimits
from spacecodec._os.processes import join_threads_since
from spacecodec._os.system import Bell, NoteEnd, follow_parent, keep_from_programs
from spacecodec._wire.pickling import unship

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
    limits: ThreadLimits
    seeds: GlobalSeeds
    mark: int


class Ends(NamedTuple):
    """A worker's ends of all that connects it with its parent."""

    sock: socket.socket
    bell: Bell
    parent_bell: Bell
    exit_reports: NoteEnd


def run(assignment: Assignment, env_fns: list[EnvFn] | tuple[Any, ...], ends: Ends) -> None:
    """`env_fns` is what a ShippedEnvFns has become."""
    server = Server(assignment.driver_class, assignment.env_ids, Serializer(is_local=True))
    is_serving, is_dismissed, failure = True, False, None

    def stop() -> None:
        nonlocal is_dismissed
        if is_serving:
            is_dismissed = True
            sys.exit()

    with clear_mpi_env_vars():  # a fork server may have had them
        try:
            try:
                keep_from_programs(ends)
                take_mark(assignment.mark)
                follow_parent(stop, lambda: has_hung_up(ends.sock), ends.bell)
                exit_reports.send_start_note(ends.exit_reports)
                _set_up(server, assignment, env_fns, ends)
                server.serve()
                is_dismissed = True  # it may have heard so before its socket has
            finally:
                is_serving = False
        except (OSError, MemoryError) as error:
            failure = f"{type(error).__name__}: {error}".removesuffix(": ")
            sys.exit(1)
        finally:
            if not is_orphaned():
                exit_reports.send_exit_report(ends.exit_reports, server.busy_id, failure)
            _close(server, must_close=is_dismissed or has_hung_up(ends.sock))


def _set_up(server: Server, assignment: Assignment, env_fns: list[EnvFn] | tuple[Any, ...], ends: Ends) -> None:
    set_affinity(assignment.affinity)
    channel = Channel(ends.sock, ends.bell, blocking=True)
    received = receive_config(channel) if assignment.is_replacement else None
    assignment.limits.impose()
    functions = env_fns if isinstance(env_fns, list) else unship(receive(channel), env_fns)
    assignment.seeds.seed_generators()  # once the functions have imported what they use
    server.build(functions)
    if received is None:
        channel.send(pickle.dumps(server.describe()))
    config, file = received or receive_config(channel)
    if file is None:
        server.configure(config, MessageEnd(config.geometry, channel, assignment.env_ids))
    else:
        server.configure(config, SharedEnd(config.geometry, file, channel, ends.parent_bell, assignment.worker))


def _close(server: Server, must_close: bool) -> None:
    if must_close and server.busy_id is not None:
        earlier = set(threading.enumerate())
        has_neighbours = server.close(spare=server.busy_id) > 0
        join_threads_since(earlier)
        die_in(LINGER_SECONDS if has_neighbours else CUT_SHORT_SECONDS)  # the older threads may be theirs too
        server.close()
        if is_orphaned():  # so nobody else will end its descendants
            kill_marked()
    else:
        server.close()
        if not must_close:
            die_in(LINGER_SECONDS)
