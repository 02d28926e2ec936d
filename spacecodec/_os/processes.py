"""Watching and ending the processes of `multiprocessing`. Its private names are used here and nowhere else."""

from __future__ import annotations

import contextlib
import math
import multiprocessing.process
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection, forkserver, heap, popen_forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

SIGNAL_SECONDS = 0.4
"""How long a process gets to end after SIGTERM, and then after SIGKILL."""

_HANDLE_MODULES = {f"multiprocessing.{name}" for name in ("connection", "queues", "sharedctypes", "synchronize")}


def start_method(asked: str | None) -> str:
    """In a worker of joblib the default is a method of its own, which we take as no choice."""
    choices = multiprocessing.get_start_method(allow_none=True), *multiprocessing.get_all_start_methods()
    return asked or next(method for method in choices if method in ("fork", "spawn", "forkserver"))


@contextlib.contextmanager
def allowing_children(method: str) -> Iterator[None]:
    """Start processes from a worker of a pool, too.

    A daemon may have no children, lest they be orphaned, but ours end with their parent. And a new interpreter is
    told our default start method, which it does not know if that is joblib's.
    """
    me, default = multiprocessing.current_process(), multiprocessing.get_start_method(allow_none=True)
    with contextlib.ExitStack() as undo:
        if me.daemon:
            undo.callback(setattr, me, "daemon", True)
            me.daemon = False
        if default not in (None, start_method(None)):
            undo.callback(multiprocessing.set_start_method, default, force=True)
            multiprocessing.set_start_method(method, force=True)
        yield


def start_helpers(method: str) -> None:
    """The processes that `multiprocessing` runs for "spawn" or for "forkserver"."""
    try:
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    except ChildProcessError:  # we are a fork, and the server that it knows of is our parent's
        vars(vars(forkserver)["_forkserver"])["_forkserver_pid"] = None
        forkserver.ensure_running()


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
        wait_until(lambda: self.poll() is not None, time.monotonic() + (math.inf if timeout is None else timeout))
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


def wait_until(condition: Callable[[], bool], deadline: float = math.inf) -> None:
    pause = 0.0005
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)


def await_end(processes: list[BaseProcess], deadline: float) -> list[BaseProcess]:
    """Returns those that are still running at the deadline."""
    wait_until(lambda: all(map(has_ended, processes)), deadline)
    return [process for process in processes if not has_ended(process)]


def join_threads_since(earlier: set[threading.Thread]) -> None:
    """Wait for the newer threads of this process, as it would on its way out."""
    for thread in set(threading.enumerate()) - earlier:
        if not thread.daemon:
            thread.join()


def terminate(processes: list[BaseProcess]) -> None:
    try:
        for process in processes:
            process.terminate()
        processes = await_end(processes, time.monotonic() + SIGNAL_SECONDS)
    finally:
        kill(processes)


def kill(processes: list[BaseProcess]) -> None:
    """A driver or a debugger can hold a killed process for ever. It runs no more code, so the wait is bounded."""
    for process in processes:
        process.kill()
    await_end(processes, time.monotonic() + SIGNAL_SECONDS)


def close_descriptors(process: BaseProcess) -> None:
    """Of a process that has ended. `Process.close` would also put its exit code out of reach."""
    if process.exitcode is not None:
        process.join()
        vars(process)["_popen"].close()


def disown(processes: Iterable[BaseProcess]) -> None:
    """In a forked child: keep `multiprocessing` from ending the parent's processes when this one exits."""
    vars(multiprocessing.process)["_children"].difference_update(processes)


def is_shared_array(memory: object) -> bool:
    """Whether it is a `RawArray`, which `multiprocessing` shares with a new process and does not copy."""
    return isinstance(getattr(memory, "__dict__", {}).get("_wrapper"), heap.BufferWrapper)


def is_handle(value: object) -> bool:
    """Whether it reaches a new process only among the arguments of `multiprocessing`, as a Queue or a Lock does."""
    return type(value).__module__ in _HANDLE_MODULES or isinstance(value, socket.socket) or is_shared_array(value)
