"""Worker processes: starting, watching, replacing and stopping them."""

from __future__ import annotations

import contextlib
import errno
import multiprocessing
import pickle
import socket
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from gymnasium.vector.utils import clear_mpi_env_vars

from spacecodec._engine.backends import stopping
from spacecodec._engine.parent.backend import Backend, Loss, uninterrupted
from spacecodec._engine.protocol.batches import plan
from spacecodec._engine.protocol.exit_reports import ExitReports
from spacecodec._engine.protocol.global_seeds import GlobalSeeds
from spacecodec._engine.protocol.handshake import EnvFn, Replacement, Setup, ShippedEnvFns, WorkerConfig
from spacecodec._engine.protocol.serializers import Serializer
from spacecodec._engine.transport.channels import Channels
from spacecodec._engine.transport.interface import Transport
from spacecodec._engine.transport.messages import MessageTransport
from spacecodec._engine.transport.shared import SharedTransport
from spacecodec._engine.worker.process import Assignment, Ends, run
from spacecodec._engine.worker.server import Driver
from spacecodec._os import cores, processes, system
from spacecodec._os.clock import now
from spacecodec._os.descendants import ending_descendants, new_mark
from spacecodec._os.pools import ThreadLimits, limiting_threads
from spacecodec._wire.pickling import dumps, prepare_to_fork

SHORTAGE_ADVICE = (
    "if descriptors or memory ran out, pack the environments into fewer workers with `num_workers`, "
    f"or {system.SHORTAGE_CURE}"
)
IMPORT_ADVICE = f'see its traceback. A script needs `if __name__ == "__main__":` round its work, and {SHORTAGE_ADVICE}'

_backends: weakref.WeakSet[ProcessBackend] = weakref.WeakSet()
_in_use: set[Channels | ExitReports | system.Bell] = set()
"""Keeps sockets out of a cycle of garbage, where they could be closed before the engine has stopped its workers."""
_this_thread = threading.local()


class ProcessBackend(Backend):
    serializer = Serializer(is_local=True)

    def __init__(
        self,
        driver_class: type[Driver],
        env_fns: Sequence[EnvFn],
        count: int,
        context: str | None,
        daemon: bool,
        shared_memory: bool,
    ) -> None:
        super().__init__(driver_class, env_fns, count)
        self.shared_memory = shared_memory
        self._method = processes.start_method(context)
        self._context: Any = multiprocessing.get_context(self._method)
        self._daemon, self._seeds = daemon, GlobalSeeds.from_states()
        self._marks: dict[BaseProcess, int] = {}
        """Of the workers whose descendants have not been ended."""
        self._living: dict[int, BaseProcess] = {}
        self._leaving: dict[int, BaseProcess] = {}
        self._channels = Channels()
        self._exit_reports = ExitReports()
        self._their_bell, self._bell = system.bell_pair()
        """The ends of the bell that wakes us."""
        self._ends = self._channels, self._exit_reports, self._their_bell, self._bell
        self._transport: Transport | None = None
        self._pickled_setup = b""
        _backends.add(self)

    def start(self) -> list[Any]:
        _in_use.update(self._ends)
        self._launch_all(range(len(self.env_ranges)), 0, {})
        described: dict[int, list[Any]] = {}
        next_check = 0.0
        while len(described) < len(self.env_ranges):
            self._channels.exchange(0.05, 1)
            while self._channels.inbox:
                worker, message = self._channels.inbox.popleft()
                described[worker] = self.read_descriptions(worker, pickle.loads(message))
            if now() > next_check:
                next_check = now() + 0.05
                self.require_no_losses()
        return [description for worker in sorted(described) for description in described[worker]]

    def connect(self, setup: Setup) -> Transport:
        geometry, self._pickled_setup = plan(setup, self.env_ranges), dumps(setup)
        if self.shared_memory:
            try:
                self._transport = SharedTransport(self._channels, geometry, self._bell, self._their_bell)
            except OSError as error:
                self.shared_memory = False
                warnings.warn(
                    f"Shared memory cannot be had ({error}), so pipes are used.", RuntimeWarning, stacklevel=4
                )
        self._transport = self._transport or MessageTransport(self._channels, geometry, one_reply=False)
        for worker in range(len(self.env_ranges)):
            self._send_config(worker, {})
        return self._transport

    def losses(self) -> dict[int, Loss]:
        self._exit_reports.make_room_for(process.pid for process in self._living.values())
        ended = {worker: process for worker, process in self._living.items() if system.has_ended(process)}
        return {worker: self._loss(process) for worker, process in ended.items()}

    def _loss(self, process: BaseProcess) -> Loss:
        code, report = system.exit_code(process), self._exit_reports.by_pid().get(process.pid)
        if report is not None and report.failure is not None:
            return Loss(f"failed with {report.failure}", code, SHORTAGE_ADVICE)
        has_not_begun = code == 1 and report is None and self._transport is None
        return Loss(system.describe_exit(code), code, IMPORT_ADVICE if has_not_begun else "")

    def last_traffic(self, worker: int) -> float:
        return self._channels[worker].last_traffic

    def kill(self, worker: int) -> None:
        self._end([self._living.pop(worker)], processes.kill)
        self._exit_reports.by_pid().pop(self.processes[worker].pid, None)
        self._channels.disconnect(worker)

    def replace(self, worker: int, restart: int, replacements: dict[int, Replacement]) -> None:
        processes.close_descriptors(self.processes[worker])
        self._launch_all([worker], restart, replacements)

    def ask_to_close(self) -> None:
        living = self._stop_watching()
        for worker in living:
            with contextlib.suppress(OSError):
                # Unlike closing, this reaches the worker even if some forked process has a copy of our end.
                self._channels[worker].socket.shutdown(socket.SHUT_RDWR)
        if isinstance(self._transport, SharedTransport):  # second, as a worker then looks at its socket
            self._transport.ask_to_close()

    def wait_for_close(self, stuck: set[int], is_overdue: Callable[[], bool]) -> set[int]:
        return stopping.wait_for_close(self._leaving, self.env_ranges, self._exit_reports, stuck, is_overdue, self._end)

    def force(self) -> None:
        self._end([process for process in self._stop_watching().values() if not self._has_closed(process)])

    def _has_closed(self, process: BaseProcess) -> bool:
        """Whether it has ended as it should, so that what it has left running is meant to run."""
        if not system.has_ended(process) or system.exit_code(process):
            return False
        report = self._exit_reports.by_pid().get(process.pid)
        return report is not None and report.interrupted is None

    def _end(self, workers: list[BaseProcess], end: Callable[[list[BaseProcess]], None] = processes.terminate) -> None:
        with (
            uninterrupted(),
            ending_descendants({each: self._marks.pop(each) for each in self._marks.keys() & workers}),
        ):
            end(workers)

    def _stop_watching(self) -> dict[int, BaseProcess]:
        """Their ends are no longer losses."""
        self._leaving, self._living = self._leaving | self._living, {}
        return self._leaving

    def release(self) -> None:
        self._end([process for process in self.processes if not system.has_ended(process)], processes.kill)
        for process in self.processes:
            processes.close_descriptors(process)
        self._close_sockets()
        self._transport, self.env_fns = None, []
        _backends.discard(self)

    def _close_sockets(self) -> None:
        for end in self._ends:
            end.close()
            _in_use.discard(end)

    @contextlib.contextmanager
    def _launching(self) -> Iterator[ThreadLimits]:
        """Ctrl-C is put off, since Python would swallow one that struck in a hook of a fork."""
        try:
            with uninterrupted(), clear_mpi_env_vars(), processes.allowing_children(self._method):
                if self._method == "fork":
                    prepare_to_fork()
                else:  # multiprocessing's own helpers must not be shielded
                    system.start_helpers(self._method)
                with limiting_threads(len(self.env_ranges), self._method) as limits, system.shielding_children():
                    try:
                        _this_thread.is_launching = True
                        yield limits
                    finally:
                        _this_thread.is_launching = False
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            raise OSError(
                error.errno,
                f"Too many open files: {len(self.env_ranges)} workers need three descriptors each. "
                'Pack the environments into fewer with num_workers="auto" or num_workers=k, or raise `ulimit -n`',
            ) from error

    def _launch_all(self, workers: Sequence[int], restart: int, replacements: dict[int, Replacement]) -> None:
        """The assignments are made first, since after each fork every page that we touch is copied again."""
        with self._launching() as limits:
            for assignment in [self._assignment(worker, limits, restart) for worker in workers]:
                self._launch(assignment, replacements)

    def _assignment(self, worker: int, limits: ThreadLimits, restart: int) -> Assignment:
        env_ids, seeds = self.env_ranges[worker], self._seeds.for_worker(worker, restart)
        affinity = cores.affinity() if self._method == "forkserver" else None
        return Assignment(worker, self.driver_class, env_ids, restart > 0, affinity, limits, seeds, new_mark())

    def _launch(self, assignment: Assignment, replacements: dict[int, Replacement]) -> None:
        worker, env_ids = assignment.worker, assignment.env_ids
        ours, theirs = system.socket_pair()
        our_bell, their_bell = system.bell_pair((ours, theirs))
        with theirs, contextlib.closing(their_bell):
            self._channels.connect(worker, ours, our_bell)
            env_fns = ShippedEnvFns(self.env_fns[env_ids.start : env_ids.stop])
            process: BaseProcess = self._context.Process(
                target=run,
                name=f"Worker<AsyncVectorEnv>-{worker}",
                args=(assignment, env_fns, Ends(theirs, their_bell, self._their_bell, self._exit_reports.theirs)),
                daemon=self._daemon,
            )
            system.start(process)
        self._living[worker], self._marks[process] = process, assignment.mark
        self.processes[worker : worker + 1] = [process]
        if assignment.is_replacement:
            self._send_config(worker, replacements)
        if env_fns.message is not None:
            self._channels.send(worker, env_fns.message)

    def _send_config(self, worker: int, replacements: dict[int, Replacement]) -> None:
        assert self._transport is not None
        config = WorkerConfig(self._pickled_setup, self._transport.batches.geometry, replacements)
        system.send_memory(self._channels[worker].socket, self._transport.file if self.shared_memory else None)
        self._channels.send(worker, pickle.dumps(config))

    def disown(self) -> None:
        """In a forked child: let go of the parent's workers."""
        processes.disown(self.processes)
        self._close_sockets()
        self._living, self.processes, self._transport = {}, [], None


def _disown_workers() -> None:
    # A worker needs none of this, as multiprocessing clears its list of children. It would only slow the start.
    if not getattr(_this_thread, "is_launching", False):
        for backend in _backends:
            backend.disown()
    _this_thread.is_launching = False


system.at_fork(after_in_child=_disown_workers)
