"""The file behind a caller's memory, such as a NumPy memory map, and its blocks on the disk."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from spacecodec._os.platform import MemoryFile, Region, map_file
from spacecodec._os.system import memory_of


class MappedFile:
    """Finding it writes nothing. Memory that is no file's, or whose file cannot be found, has room without end."""

    named_file: MemoryFile | None = None
    """For other processes to map: that of an `np.memmap` whose writes go to the file that has its name."""
    offset = 0
    """Where in the file the memory starts."""

    def __init__(self, memory: object, region: Region) -> None:
        self._region, place, whole = region, region.place_in_file(), memory
        while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):  # a slice has the whole's `offset`
            whole = whole.base
        if isinstance(memory, np.ndarray) and isinstance(whole, np.memmap) and whole.filename and whole.mode != "c":
            self.offset = whole.offset + memory.ctypes.data - whole.ctypes.data
            self.named_file = _open_if_mapped(whole.filename, place)
        file = self.named_file
        if file is None and place is not None:
            files = (_open_if_mapped(path, place) for path in _paths_to(inode=place[1]))
            self.offset, file = place[2], next(filter(None, files), None)
        # A device has no blocks, and on Windows a file that is mapped has them all.
        has_blocks = file is not None and sys.platform != "win32" and stat.S_ISREG(os.fstat(file.handle).st_mode)
        self._file = file if has_blocks else None
        if self._file is not None and sys.platform == "linux":
            os.fsync(self._file.handle)  # some file systems take a page that is not yet on the disk for a hole

    def room(self) -> float:
        """The bytes that the file has for the memory, and those that are free."""
        if sys.platform == "win32" or self._file is None:
            return math.inf
        fd, end = self._file.handle, self.offset + self._region.size
        disk, around = os.fstatvfs(fd), [*_written(fd, 0, self.offset), *_written(fd, end, sys.maxsize)]
        taken = max(os.fstat(fd).st_blocks * 512 - sum(stop - first for first, stop in around), 0)
        return taken + disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf

    def zero(self, start: int, size: int) -> None:
        """The file ends up with the blocks that it had, no more and no fewer."""
        if sys.platform != "linux" or self._file is None:
            return self._region.zero(start, size)
        fd = self._file.handle
        for first, stop in _written(fd, self.offset + start, self.offset + start + size):
            blocks = os.fstat(fd).st_blocks
            self._region.zero(first - self.offset, stop - first)  # which cuts holes, to spare reading the old bytes
            if os.fstat(fd).st_blocks < blocks:
                os.posix_fallocate(fd, first, stop - first)


def _open_if_mapped(path: Any, place: tuple[int, int, int] | None) -> MemoryFile | None:
    """The file, if it is the one at `place`. Windows does not say, but lets no other take a mapped file's name."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as opened:
        file = memory_of(opened)
        if sys.platform == "win32":
            return file
        own = map_file(file, 1).place_in_file()  # `stat` may give the device another number than a mapping does
        if own is not None and place is not None and own[:2] == place[:2]:
            return file
    return None


def _paths_to(inode: int) -> Iterator[Path]:
    """A file that is mapped may have no name, or no open descriptor. Python's `mmap` keeps one."""
    maps = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
    names = {os.fsdecode(line.split(None, 5)[-1]) for line in maps if line.split()[1].endswith(b"s")}
    for path in (*Path("/proc/self/fd").glob("*"), *map(Path, names)):
        with contextlib.suppress(OSError):
            if (status := path.stat()).st_ino == inode and stat.S_ISREG(status.st_mode):
                yield path


def _written(fd: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """On Linux, the parts of a file that may not be zeros. Blocks that are only reserved count as holes."""
    if sys.platform != "linux":
        return
    try:
        while (first := os.lseek(fd, start, os.SEEK_DATA)) < stop:
            start = min(os.lseek(fd, first, os.SEEK_HOLE), stop)
            yield first, start
    except OSError as error:
        if error.errno != errno.ENXIO:  # no data is left
            raise


def map_part(file: MemoryFile, offset: int, size: int) -> memoryview:
    """`offset` need not be aligned."""
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    mapping: Any = map_file(file, skipped + size, offset - skipped)
    return memoryview(mapping)[skipped:]
