"""Worker processes: starting, watching, replacing and stopping them."""

from __future__ import annotations

import contextlib
import errno
import math
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing import forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from gymnasium.vector.utils import clear_mpi_env_vars

from spacecodec._engine.parent.workers import GRACE, EnvFn, Loss, Messages, Workers
from spacecodec._engine.protocol.setup import Description, Setup
from spacecodec._engine.transport.channel import Switchboard
from spacecodec._engine.transport.shared import SharedTransport
from spacecodec._engine.transport.transport import Transport
from spacecodec._engine.worker import worker as _worker
from spacecodec._wire.pickling import dumps, prepare_to_fork, ship

SIGTERM_SECONDS = 0.4
SOCKET_BYTES = 4 << 20

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_this_thread = threading.local()


class _Parcel(list[EnvFn]):
    """A worker's `env_fns`. A fork inherits them; otherwise it gets None, and they follow through its channel.

    They are pickled while the process is being started, the one time that a `multiprocessing` lock allows it. But a
    large argument would block `Process.start` for ever if the child died before reading it.
    """

    shipped: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        self.shipped = pickle.dumps([ship(env_fn) for env_fn in self])
        return pickle.loads, (pickle.dumps(None),)


class Pool(Workers):
    is_local = True

    def __init__(
        self, env_fns: Sequence[EnvFn], count: int, context: str | None, daemon: bool, shared_memory: bool
    ) -> None:
        super().__init__(env_fns, count)
        self.processes: list[BaseProcess] = []
        self.shared_memory = shared_memory
        self._context: Any = multiprocessing.get_context(context)
        self._daemon = daemon
        self._living: dict[int, BaseProcess] = {}
        self._switchboard = Switchboard()
        self._transport: Transport | None = None
        _pools.add(self)

    def exchange(self, outbox: Messages, inbox: Messages, timeout: float, wanted: int) -> bool:
        return self._switchboard.exchange(outbox, inbox, timeout)

    def start(self) -> list[Description]:
        with self._launching():
            for worker in range(len(self.shares)):
                self._launch(worker, None)
        described: dict[int, list[Description]] = {}
        inbox: Messages = deque()
        next_check = 0.0
        while len(described) < len(self.shares):
            self.exchange(deque(), inbox, 0.05, 1)
            while inbox:
                worker, message = inbox.popleft()
                described[worker] = self.read_descriptions(worker, pickle.loads(message))
            if time.monotonic() > next_check:
                next_check = time.monotonic() + 0.05
                self.require_no_losses()
        return [description for worker in sorted(described) for description in described[worker]]

    def connect(self, setup: Setup) -> Transport:
        if self.shared_memory:
            try:
                self._transport = SharedTransport(self, setup.observations, setup.actions)
            except OSError as error:
                self.shared_memory = False
                warnings.warn(
                    f"Shared memory cannot be had ({error}), so pipes are used.", RuntimeWarning, stacklevel=4
                )
        self._transport = self._transport or Transport(self)
        pickled = dumps(setup)
        for worker in range(len(self.shares)):
            self._greet(worker, pickled)
        return self._transport

    def losses(self) -> dict[int, Loss]:
        return {worker: _loss(process) for worker, process in self._living.items() if _has_ended(process)}

    def last_traffic(self, worker: int) -> float:
        return self._switchboard[worker].last_traffic

    def kill(self, worker: int) -> None:
        process = self._living.pop(worker)
        process.kill()
        _await_end([process], math.inf)
        self._switchboard.disconnect(worker)

    def replace(self, worker: int, setup: Setup) -> None:
        _release(self.processes[worker])
        with self._launching():
            self._launch(worker, dumps(setup))

    def close(self, timeout: float | None, stuck: set[int]) -> None:
        started = time.monotonic()
        deadline = math.inf if timeout is None else started + timeout
        living, self._living = self._living, {}
        try:
            if timeout != 0:
                self._dismiss(living)
                if deadline > started + GRACE + SIGTERM_SECONDS:
                    _end(_await_end([living[worker] for worker in stuck & living.keys()], started + GRACE))
                _await_end(list(living.values()), deadline)
        finally:
            _end(list(living.values()))
            for process in self.processes:
                _release(process)
            self._switchboard.close()
            self._transport, self.env_fns = None, []

    def _dismiss(self, living: dict[int, BaseProcess]) -> None:
        if living and isinstance(self._transport, SharedTransport):
            self._transport.board.dismiss()
        for worker in living:
            with contextlib.suppress(OSError):
                # Unlike closing, this reaches the worker even if some forked process has a copy of our end.
                self._switchboard[worker].socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _launching(self) -> Iterator[None]:
        """Workers are born with Ctrl-C blocked, so that one which is still importing prints no traceback."""
        try:
            method = self._context.get_start_method()
            if method == "fork":
                prepare_to_fork()
            else:  # multiprocessing's own helpers must not inherit the mask
                (forkserver if method == "forkserver" else resource_tracker).ensure_running()
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                _this_thread.is_launching = True
                with clear_mpi_env_vars():
                    yield
            finally:
                _this_thread.is_launching = False
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            raise OSError(
                error.errno,
                f"Too many open files: {len(self.shares)} workers need three descriptors each. "
                'Pack the environments into fewer with num_workers="auto" or num_workers=k, or raise `ulimit -n`',
            ) from error

    def _launch(self, worker: int, setup: bytes | None) -> None:
        """`setup` is known only for a replacement."""
        share = self.shares[worker]
        ours, theirs = socket.socketpair()
        with theirs:
            self._switchboard.connect(worker, ours)
            for end in (ours, theirs):
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
            parcel = _Parcel(self.env_fns[share.start : share.stop])
            process: BaseProcess = self._context.Process(
                target=_worker.run,
                name=f"Worker<AsyncVectorEnv>-{worker}",
                args=(worker, parcel, share.start, theirs, setup is None),
                daemon=self._daemon,
            )
            process.start()
        self._living[worker] = process
        self.processes[worker : worker + 1] = [process]
        if setup is not None:
            self._greet(worker, setup)
        if parcel.shipped is not None and self._transport is not None:
            self._transport.greet(worker, parcel.shipped)
        elif parcel.shipped is not None:
            self.exchange(deque([(worker, parcel.shipped)]), deque(), -1, 0)

    def _greet(self, worker: int, setup: bytes) -> None:
        transport = self._transport
        assert transport is not None
        sock = self._switchboard[worker].socket
        with contextlib.suppress(ConnectionError):  # the next wait reports a worker that is dead already
            if isinstance(transport, SharedTransport):
                socket.send_fds(sock, [b"m"], [transport.fd])
                transport.greet(worker, pickle.dumps((setup, transport.board.geometry, transport.nbytes)))
            else:
                sock.send(b"p")
                transport.greet(worker, pickle.dumps((setup, None, 0)))

    def disown(self) -> None:
        """In a forked child: let go of the parent's workers, which multiprocessing would end at our exit."""
        vars(multiprocessing.process)["_children"].difference_update(self.processes)
        self._switchboard.close()
        self._living, self.processes, self._transport = {}, [], None


def _has_ended(process: BaseProcess) -> bool:
    """The process's sentinel is no guide, as a process that it started can hold that open."""
    if process.exitcode is not None:
        return True
    try:
        os.kill(process.pid or 0, 0)
    except ProcessLookupError:  # reaped by another: the fork server, a SIGCHLD handler or the kernel
        process.join(0.1)
        return True
    return False


def _loss(process: BaseProcess) -> Loss:
    code = process.exitcode
    if code is None or code >= 0:
        return Loss("has exited" if code is None else f"exited with code {code}", code)
    names = {member.value: member.name for member in signal.Signals}
    return Loss(f"was killed by {names.get(-code, f'signal {-code}')}", code)


def _await_end(processes: list[BaseProcess], deadline: float) -> list[BaseProcess]:
    """Returns those that are still running at the deadline."""
    pause = 0.0005
    while (processes := [process for process in processes if not _has_ended(process)]) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return processes


def _end(processes: list[BaseProcess]) -> None:
    try:
        for process in processes:
            process.terminate()
        processes = _await_end(processes, time.monotonic() + SIGTERM_SECONDS)
    finally:
        for process in processes:
            process.kill()
    _await_end(processes, time.monotonic() + SIGTERM_SECONDS)


def _release(process: BaseProcess) -> None:
    """Close the descriptors of an ended process. `Process.close` would also put its exit code out of reach."""
    if process.exitcode is not None:
        process.join()
        vars(process)["_popen"].close()


def _disown_pools() -> None:
    # A worker needs none of this, as multiprocessing clears its list of children. It would only slow the start.
    if not getattr(_this_thread, "is_launching", False):
        for pool in _pools:
            pool.disown()
    _this_thread.is_launching = False


os.register_at_fork(after_in_child=_disown_pools)
