"""Starting and ending the processes of `multiprocessing`. Its private names are used in this folder alone."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import socket
import threading
from collections.abc import Iterable, Iterator
from multiprocessing import heap
from multiprocessing.process import BaseProcess

from spacecodec._os.clock import now, wait_until
from spacecodec._os.system import has_ended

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
        processes = await_end(processes, now() + SIGNAL_SECONDS)
    finally:
        kill(processes)


def kill(processes: list[BaseProcess]) -> None:
    """A driver or a debugger can hold a killed process for ever. It runs no more code, so the wait is bounded."""
    for process in processes:
        process.kill()
    await_end(processes, now() + SIGNAL_SECONDS)


def close_descriptors(process: BaseProcess) -> None:
    """Of a process that has ended. `Process.close` would also put its exit code out of reach."""
    if process.exitcode is not None:
        process.join()
        vars(process)["_popen"].close()
    vars(multiprocessing.process)["_dangling"].discard(process)  # whose callback, in Python, would swallow a Ctrl-C


def disown(processes: Iterable[BaseProcess]) -> None:
    """In a forked child: keep `multiprocessing` from ending the parent's processes when this one exits."""
    vars(multiprocessing.process)["_children"].difference_update(processes)


def is_shared_array(memory: object) -> bool:
    """Whether it is a `RawArray`, which `multiprocessing` shares with a new process and does not copy."""
    return isinstance(getattr(memory, "__dict__", {}).get("_wrapper"), heap.BufferWrapper)


def is_handle(value: object) -> bool:
    """Whether it reaches a new process only among the arguments of `multiprocessing`, as a Queue or a Lock does."""
    return type(value).__module__ in _HANDLE_MODULES or isinstance(value, socket.socket) or is_shared_array(value)
