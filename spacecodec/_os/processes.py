"""Watching and ending the processes of `multiprocessing`. Its private names are used here and nowhere else."""

from __future__ import annotations

import multiprocessing.process
import os
import signal
import time
from collections.abc import Iterable
from multiprocessing.process import BaseProcess

SIGNAL_SECONDS = 0.4
"""How long a process gets to end after SIGTERM, and then after SIGKILL."""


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


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "has exited" if code is None else f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def await_end(processes: list[BaseProcess], deadline: float) -> list[BaseProcess]:
    """Returns those that are still running at the deadline."""
    pause = 0.0005
    while (processes := [process for process in processes if not has_ended(process)]) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return processes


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
    return hasattr(memory, "_wrapper")
