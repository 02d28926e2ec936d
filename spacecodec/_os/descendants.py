"""The processes that a worker has started, such as its simulator, which must not outlive one that is forced or lost.

Once a worker is dead, the system no longer says whose its children were. So each worker takes a random *mark*, which
they inherit. On Linux that is the value of an unused resource limit, and elsewhere a variable of the environment.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from spacecodec._os.clock import now, wait_until
from spacecodec._os.platform import SYSTEM, limit_mark, set_limit_mark
from spacecodec._os.system import has_ended

if TYPE_CHECKING:
    from psutil import Process

SIGNAL_SECONDS = 0.25
"""How long they get to end after SIGTERM, and then after SIGKILL."""
_VARIABLE = "SPACECODEC_WORKER"


def new_mark() -> int:
    return 1 << 62 | int.from_bytes(os.urandom(8), "big") >> 2


def take_mark(mark: int) -> None:
    if SYSTEM == "linux":
        set_limit_mark(mark)
    else:
        os.environ[_VARIABLE] = str(mark)


@contextlib.contextmanager
def ending_descendants(marks: Mapping[BaseProcess, int]) -> Iterator[None]:
    """Round the ending of these workers, some of which may be dead already."""
    found: set[Process] = set()
    try:
        with contextlib.suppress(OSError):  # with no descriptor to spare, we cannot look
            found.update(_beneath({worker.pid for worker in marks if not has_ended(worker)}))
        yield
    finally:
        with contextlib.suppress(OSError):
            if marks:
                _end(found, set(marks.values()))


def _beneath(pids: set[int | None]) -> Iterator[Process]:
    """These are found even if they have lost their mark."""
    if pids:
        import psutil

        for process in psutil.Process().children(recursive=True):  # each comes after its parent
            with contextlib.suppress(psutil.Error):
                if process.ppid() in pids:
                    pids.add(process.pid)
                    yield process


def _marked(marks: Collection[int]) -> Iterator[Process]:
    import psutil

    our_birth, spelled = psutil.Process().create_time(), set(map(str, marks))
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if SYSTEM == "linux" and limit_mark(pid) not in marks:
                continue
            process = psutil.Process(pid)  # which will signal no later owner of that id
            if SYSTEM == "linux":
                is_marked = limit_mark(pid) in marks
            else:
                is_marked = process.create_time() >= our_birth and process.environ().get(_VARIABLE) in spelled
            if is_marked:
                yield process


def _end(found: set[Process], marks: Collection[int]) -> None:
    import psutil

    def is_running(process: Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return False

    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        found.update(_marked(marks))
        if not (running := list(filter(is_running, found))):
            return
        for process in running:
            with contextlib.suppress(psutil.Error):
                send_signal(process)
        wait_until(lambda: not any(map(is_running, found)), now() + SIGNAL_SECONDS)
