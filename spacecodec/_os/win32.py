"""Windows. posix.py says what each function does.

The system frees a named mapping or event with its last handle, so none is left behind. The names are in the namespace
of the user's own session.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from multiprocessing import connection, context, reduction, resource_sharer, spawn
from multiprocessing.process import BaseProcess
from typing import IO, Any

from spacecodec._os.platform import MemoryFile, die_with, leave_signal_to_owner

assert sys.platform == "win32"

import msvcrt  # noqa: E402

NoteEnd = connection.PipeConnection

SHORTAGE_CURE = "enlarge the paging file"

_PAGE_READWRITE = 0x4
_MAP_ACCESS = 0x6  # FILE_MAP_WRITE and FILE_MAP_READ
_PAGING_FILE = -1
_NAME_BYTES = 64
_SOCKET_BYTES = 4 << 20
_STATUSES = {
    0xC0000005: "access violation",
    0xC0000006: "in-page error",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "DLL not found",
    0xC000013A: "ended by Ctrl-C",
    0xC0000142: "DLL initialization failed",
    0xC0000374: "heap corruption",
    0xC0000409: "abort, or stack buffer overrun",
}

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result_type: Any, *argument_types: Any) -> Callable[..., int]:
    """One of the kernel's that returns zero for a failure."""

    def check(result: Any, *_: Any) -> Any:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    function = _kernel[name]
    function.restype, function.argtypes, function.errcheck = result_type, argument_types, check
    return function


_create_mapping = _function("CreateFileMappingW", HANDLE, HANDLE, LPVOID, DWORD, DWORD, DWORD, LPCWSTR)
_open_mapping = _function("OpenFileMappingW", HANDLE, DWORD, BOOL, LPCWSTR)
_create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
_set_event = _function("SetEvent", BOOL, HANDLE)


def _name(ending: str | None = None) -> str:
    return rf"Local\spacecodec-{ending or os.urandom(16).hex()}"


# Memory.


def new_memory(size: int) -> MemoryFile:
    name = _name()
    return MemoryFile(_create_mapping(_PAGING_FILE, None, _PAGE_READWRITE, *divmod(size, 1 << 32), name), name)


def memory_of(opened: IO[bytes]) -> MemoryFile:
    """Some network drives give all files one number, but a file that is mapped keeps its path."""
    mapping = _create_mapping(msvcrt.get_osfhandle(opened.fileno()), None, _PAGE_READWRITE, 0, 0, None)
    return MemoryFile(mapping, (os.path.realpath(opened.name), os.fstat(opened.fileno()).st_ino))


def hand_over(file: MemoryFile) -> Any:
    return reduction.DupHandle(file.handle, _MAP_ACCESS), file.identity


def open_handed(handed: Any) -> MemoryFile:
    return MemoryFile(handed[0].detach(), handed[1])


def send_memory(sock: socket.socket, file: MemoryFile | None) -> None:
    with contextlib.suppress(ConnectionError):
        sock.sendall(("" if file is None else str(file.identity)).encode().ljust(_NAME_BYTES))


def receive_memory(sock: socket.socket) -> MemoryFile | None:
    name = sock.recv(_NAME_BYTES, socket.MSG_WAITALL).decode().strip()
    return MemoryFile(_open_mapping(_MAP_ACCESS, False, name), name) if name else None


# Sockets, bells and notes.


class _Socket(socket.socket):
    """Goes straight to the process that is being started. Any other socket waits, in a copy, to be fetched."""


_pid_in_parent = os.getpid()


def _share(sock: _Socket) -> tuple[Any, ...]:
    """After `set_executable`, what is being started may be a launcher, and the worker its child."""
    pid, is_ours = vars(context.get_spawning_popen())["pid"], os.fsdecode(spawn.get_executable()) == sys.executable
    return _take_socket, (sock.share(pid) if is_ours else resource_sharer.DupSocket(sock), pid)


def _take_socket(shared: Any, pid: int) -> socket.socket:
    global _pid_in_parent
    _pid_in_parent = pid
    sock: socket.socket = socket.fromshare(shared) if isinstance(shared, bytes) else shared.detach()
    return sock


reduction.register(_Socket, _share)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """A TCP connection on the loopback address."""
    one, other = (_Socket(end.family, end.type, end.proto, end.detach()) for end in socket.socketpair())
    for end in (one, other):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BYTES)
    return one, other


class Bell:
    """A handle of the event of this name, which is made unless it exists. One wait takes each ring."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._owner: MemoryFile | None = MemoryFile(_create_event(None, False, False, name), name)
        """It closes the handle with no Python code, in which a Ctrl-C would be lost."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Bell, (self._name,)

    def fileno(self) -> int:
        return -1 if (owner := self._owner) is None else owner.handle

    def ring(self) -> None:
        _set_event(self.fileno())

    def close(self) -> None:
        self._owner = None


def bell_pair(sockets: tuple[socket.socket, socket.socket] | None = None) -> tuple[Bell, Bell]:
    name = _name()
    return Bell(name), Bell(name)


def note_pair() -> tuple[NoteEnd, NoteEnd]:
    return connection.Pipe(duplex=False)


def send_note(end: NoteEnd, note: bytes) -> None:
    end.send_bytes(note)


def read_notes(end: NoteEnd, size: int) -> Iterator[bytes]:
    while end.poll():
        yield end.recv_bytes(size)


# Processes, as their parent sees them.


def at_fork(**hooks: Callable[[], object]) -> None:
    """Nothing forks."""


def start_helpers(method: str) -> None:
    """`multiprocessing` runs none."""


def shielding_children() -> contextlib.AbstractContextManager[None]:
    """They run none of our handlers anyway. A child ignores Ctrl-C from birth only if we do, and we would lose it."""
    return contextlib.nullcontext()


def start(process: BaseProcess) -> None:
    process.start()


def has_ended(process: BaseProcess) -> bool:
    """Some versions of `multiprocessing` give an exit code as soon as they have asked for the end."""
    if process.exitcode is None:
        return False
    return not vars(process)["_popen"].finalizer.still_active() or bool(connection.wait([process.sentinel], 0))


def exit_code(process: BaseProcess) -> int | None:
    return process.exitcode


def describe_exit(code: int | None) -> str:
    if code is None or code < 0:  # `multiprocessing` reports its own `terminate` and `kill` as -SIGTERM
        return "has exited" if code is None else "was terminated"
    if code < 1 << 30:  # an NTSTATUS has its severity in the top two bits
        return f"exited with code {code}"
    return f"exited with code 0x{code:08X}" + (f" ({_STATUSES[code]})" if code in _STATUSES else "")


def cut_short(pid: int) -> None:
    _cut_short_bell(pid).ring()


def _cut_short_bell(pid: int) -> Bell:
    return Bell(_name(f"cut-short-{pid}"))


# A worker's side.


def pid_in_parent() -> int:
    return _pid_in_parent


def keep_from_programs(ends: Iterable[Any]) -> None:
    for end in ends:
        if isinstance(end, socket.socket):  # the others are not inheritable
            end.set_inheritable(False)


def follow_parent(stop: Callable[[], None], must_close: Callable[[], bool], bell: Bell) -> None:
    """A ring needs no `must_close`, which cannot see a hang-up that waits behind more than the socket holds."""
    parent, cut, was_rung = multiprocessing.parent_process(), _cut_short_bell(_pid_in_parent), threading.Event()
    assert parent is not None
    assert parent.pid is not None

    def interrupt() -> None:
        """It needs the GIL, but so would `stop`."""
        has_parent = True
        while has_parent:
            has_parent = parent.sentinel not in connection.wait([parent.sentinel, cut.fileno()])
            was_rung.set()
            signal.raise_signal(signal.SIGINT)  # which also ends a `time.sleep`
            bell.ring()

    signal.signal(signal.SIGINT, lambda *_: stop() if was_rung.is_set() else None)
    for event in (signal.CTRL_C_EVENT, signal.CTRL_BREAK_EVENT):
        leave_signal_to_owner(event, parent.pid)
    die_with(parent.pid, parent.sentinel)
    threading.Thread(target=interrupt, name="spacecodec-follower", daemon=True).start()
