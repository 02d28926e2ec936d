"""Linux, macOS and other POSIX systems. The docstrings here hold for win32.py too."""

from __future__ import annotations

import contextlib
import errno
import math
import multiprocessing
import os
import signal
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection, forkserver, popen_forkserver, reduction, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import IO, Any

from spacecodec._os.clock import now, wait_until
from spacecodec._os.platform import MemoryFile, die_with, is_orphaned, leave_signal_to_owner, memory_file

assert sys.platform != "win32"

Bell = socket.socket
NoteEnd = socket.socket

SHORTAGE_CURE = "raise `ulimit -n`, `ulimit -v` or the job's memory"

_JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
"""A scheduler or a terminal sends these to a whole job. Whether that ends it is for the parent to decide."""
_CUT_SHORT = signal.SIGURG
"""Unlike SIGINT, it cannot be a Ctrl-C that is handled late."""
_WORKER_SIGNALS = (signal.SIGINT, _CUT_SHORT, *_JOB_SIGNALS)
_SO_NOSIGPIPE = 0x1022  # of macOS, where the socket module lacks it
_SOCKET_BYTES = 4 << 20
_SEND_TIMEOUT = struct.pack("ll", 0, 250_000)
"""A timeval, after which a blocked sender looks whether its peer is still there."""


# Memory.


def new_memory(size: int) -> MemoryFile:
    """Zeros that other processes can map. Nothing of them outlives their last user."""
    try:
        file = _own(memory_file())
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        with tempfile.TemporaryFile() as temporary:
            file = memory_of(temporary)
    os.ftruncate(file.handle, size)
    os.lseek(file.handle, int.from_bytes(os.urandom(4), "big") >> 1, os.SEEK_SET)  # for `_mark`
    return file


def memory_of(opened: IO[bytes]) -> MemoryFile:
    """That of an open file, which the caller may then close."""
    return _own(os.dup(opened.fileno()))


def _own(fd: int) -> MemoryFile:
    os.set_inheritable(fd, False)
    status = os.fstat(fd)
    return MemoryFile(fd, (status.st_dev, status.st_ino))


def hand_over(file: MemoryFile) -> Any:
    """What one process on this machine can unpickle and pass to `open_handed`."""
    return reduction.DupFd(file.handle), _mark(file)


def open_handed(handed: Any) -> MemoryFile:
    file = _own(handed[0].detach())
    if _mark(file) != handed[1]:  # a process that is being started gets whatever has the number by then
        raise OSError(errno.EBADF, "the buffer was closed while this process was being started with it")
    return file


def _mark(file: MemoryFile) -> object:
    """A new file may get the identity of one that was closed. Its position, which nothing else uses, is its own."""
    is_file = stat.S_ISREG(os.fstat(file.handle).st_mode)
    return file.identity, os.lseek(file.handle, 0, os.SEEK_CUR) if is_file else None


def send_memory(sock: socket.socket, file: MemoryFile | None) -> None:
    """The socket has nothing else on its way, and the file stays open until it has been received."""
    try:
        socket.send_fds(sock, [b"m"], [file.handle]) if file is not None else sock.send(b"m")
    except OSError as error:  # the next wait reports a worker that is dead already
        if not isinstance(error, ConnectionError) and error.errno not in (errno.ENOTCONN, errno.EPROTOTYPE):
            raise


def receive_memory(sock: socket.socket) -> MemoryFile | None:
    _, fds, flags, _ = socket.recv_fds(sock, 1, 1)
    if flags & socket.MSG_CTRUNC:  # there was no room for the descriptor
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return _own(fds[0]) if fds else None


# Sockets, bells and notes. Of each pair, either end can be an argument of a new process.


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):  # Linux goes by the first, and macOS by the second
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BYTES)
        if kind == socket.SOCK_STREAM:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        if sys.platform == "darwin":
            end.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
    return pair


def bell_pair(sockets: tuple[socket.socket, socket.socket] | None = None) -> tuple[Bell, Bell]:
    """One end to ring and one to sleep on.

    `sockets` may serve, if they will be idle whenever it rings. That saves a descriptor for each worker.
    """
    pair = sockets or socket_pair()
    for end in () if sockets else pair:
        end.setblocking(False)
    return pair


def note_pair() -> tuple[NoteEnd, NoteEnd]:
    """One end to read, and one that any number of processes write short, whole messages to."""
    ours, theirs = socket_pair(socket.SOCK_DGRAM)
    ours.setblocking(False)
    theirs.setblocking(True)
    return ours, theirs


def send_note(end: NoteEnd, note: bytes) -> None:
    def is_sent() -> bool:
        try:
            return end.send(note) > 0
        except OSError as error:
            if error.errno != errno.ENOBUFS:  # which macOS says in place of waiting for room
                raise
            return False

    wait_until(is_sent)


def read_notes(end: NoteEnd, size: int) -> Iterator[bytes]:
    """Those that have come. None is longer than `size`."""
    with contextlib.suppress(BlockingIOError):
        while True:
            yield end.recv(size)


# Processes, as their parent sees them.


def at_fork(**hooks: Callable[[], object]) -> None:
    os.register_at_fork(**hooks)


def start_helpers(method: str) -> None:
    """The processes that `multiprocessing` runs for "spawn" or for "forkserver"."""
    try:
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    except ChildProcessError:  # we are a fork, and the server that it knows of is our parent's
        vars(vars(forkserver)["_forkserver"])["_forkserver_pid"] = None
        forkserver.ensure_running()


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Processes that start in this block run none of our handlers, and survive signals until `follow_parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _WORKER_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def start(process: BaseProcess) -> None:
    process.start()
    popen = vars(process)["_popen"]
    if type(popen) is popen_forkserver.Popen:
        vars(popen)["birth"], popen.__class__ = _birth(popen.pid), _ServedPopen


class _ServedPopen(popen_forkserver.Popen):
    """The original takes a process for dead when the fork server is, since that is what reports its exit code."""

    birth: str | None
    has_no_code = False

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and connection.wait([self.sentinel], 0):
            try:
                self.returncode = forkserver.read_signed(self.sentinel)
            except (OSError, EOFError):
                if self.birth is None or _birth(self.pid) != self.birth:
                    self.returncode, self.has_no_code = 255, True
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        wait_until(lambda: self.poll() is not None, now() + (math.inf if timeout is None else timeout))
        return self.returncode


def _birth(pid: int) -> str | None:
    """What tells a running process from a later one with its id, or None if it has ended."""
    try:
        if Path("/proc/self/stat").exists():
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
            return None if state in "ZX" else fields[18]
        os.kill(pid, 0)
    except (FileNotFoundError, ProcessLookupError):
        return None
    return ""


def has_ended(process: BaseProcess) -> bool:
    """The process's sentinel is no guide, as a process that it started can hold that open."""
    if process.exitcode is not None:
        return True
    try:
        os.kill(process.pid or 0, 0)
    except ProcessLookupError:  # reaped by another: the fork server, a SIGCHLD handler or the kernel
        process.join(0.1)
        return True
    return False


def exit_code(process: BaseProcess) -> int | None:
    return None if getattr(vars(process)["_popen"], "has_no_code", False) else process.exitcode


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "has exited" if code is None else f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def cut_short(pid: int) -> None:
    """Make a closing worker drop what it is doing."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _CUT_SHORT)


# A worker's side.


def pid_in_parent() -> int:
    """The id by which the parent knows this process."""
    return os.getpid()


def keep_from_programs(ends: Iterable[Any]) -> None:
    """The ends that this process was given are not for the programs that it starts."""
    for end in ends:
        end.set_inheritable(False)


def follow_parent(stop: Callable[[], None], must_close: Callable[[], bool], bell: Bell) -> None:
    """Leave signals to the parent. `stop` is called in the main thread when that is gone, or cuts us short."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    # Unlike SIG_IGN, a handler is not passed on to programs that we start.
    signal.signal(signal.SIGINT, lambda *_: stop() if is_orphaned() else None)
    signal.signal(_CUT_SHORT, lambda *_: stop() if must_close() else None)
    for number in _JOB_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)  # what Python is to report, and to restore
            leave_signal_to_owner(number, parent.pid)
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WORKER_SIGNALS)
    die_with(parent.pid, parent.sentinel)
