"""Room for what is large and lasts: in RAM, in files that have no name, and in a directory of checkpoints."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from spacecodec._os.cgroups import memory_limits
from spacecodec._os.platform import map_file
from spacecodec._os.system import memory_of

_SMALL_BYTES = 128  # about what an array takes to refer to a value
_SHARED_BYTES = 64 << 20
_HUGE_PAGE = 2 << 20


class Storage:
    """Gives out memory of this process: RAM or, with a `directory`, files there that end with their last user."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self._unused, self._lock = np.empty(0, np.uint8), threading.RLock()
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)

    def room(self) -> int:
        """The bytes that are free."""
        if self.directory is not None:
            return shutil.disk_usage(self.directory).free
        own = psutil.Process().memory_info()
        used = own.rss - getattr(own, "shared", 0)
        return min([psutil.virtual_memory().available, *[max(limit - used, 0) for limit in memory_limits()]])

    def empty(self, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """In RAM it lies on huge pages, which NumPy asks for from 4 MiB on. They speed up filling and random reads."""
        size = count * np.dtype(dtype).itemsize
        if size == 0 or (self.directory is None and size < _HUGE_PAGE):
            return np.empty(count, dtype)
        if self.directory is None:
            pages = np.empty(size + _HUGE_PAGE, np.uint8)
            return pages[-pages.ctypes.data % _HUGE_PAGE :][:size].view(dtype)
        self.directory.mkdir(parents=True, exist_ok=True)  # it looks empty, so it may have been removed
        with tempfile.TemporaryFile(dir=self.directory) as file:
            if hasattr(os, "posix_fallocate"):  # so that a full disk is an error now, and no SIGBUS later
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            mapping: Any = map_file(memory_of(file), size)
        return np.frombuffer(mapping, dtype)

    def keep(self, data: bytes) -> bytes | NDArray[np.uint8]:
        """`data`, or a copy in a file. Copies share their files, which suits those that are dropped oldest first."""
        if self.directory is None or len(data) <= _SMALL_BYTES:
            return data
        with self._lock:
            if len(data) > len(self._unused):
                self._unused = self.empty(max(len(data), _SHARED_BYTES))
            kept, self._unused = self._unused[: len(data)], self._unused[len(data) :]
        kept[:] = np.frombuffer(data, np.uint8)
        return kept


@contextlib.contextmanager
def sole_writer(directory: Path) -> Iterator[None]:
    """Raises BlockingIOError while another process or thread is inside, where the file system can tell."""
    with contextlib.ExitStack() as stack:
        try:
            if sys.platform == "win32":
                stack.callback(os.close, os.open(directory / ".lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
            else:
                import fcntl

                stack.callback(os.close, fd := os.open(directory, os.O_RDONLY))
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # as a process that is forked meanwhile shares the lock
        except (BlockingIOError, FileExistsError):
            advice = " If none is, delete the file .lock there." if sys.platform == "win32" else ""
            raise BlockingIOError(f"Another save is writing to {directory}.{advice}") from None
        except OSError:  # some network file systems have no locks
            pass
        yield


def sync_names(directory: Path) -> None:
    """Have the names in a directory outlast a loss of power, where the system lets us ask for that."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(directory, os.O_RDONLY))
        os.fsync(fd)
