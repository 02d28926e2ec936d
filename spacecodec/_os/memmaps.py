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
        self._region, self._place = region, region.place_in_file()
        whole = memory
        while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):  # a slice has the whole's `offset`
            whole = whole.base
        if isinstance(memory, np.ndarray) and isinstance(whole, np.memmap) and whole.filename and whole.mode != "c":
            self.offset = whole.offset + memory.ctypes.data - whole.ctypes.data
            self.named_file = self._open(whole.filename)
        self._file = self.named_file
        if self._file is None and self._place is not None:
            self.offset, self._file = self._place[2], next(filter(None, map(self._open, self._candidates())), None)
        if self._file is not None and sys.platform != "win32" and not stat.S_ISREG(os.fstat(self._file.handle).st_mode):
            self._file = None  # a device has no blocks
        if self._file is not None and sys.platform == "linux":
            os.fsync(self._file.handle)  # some file systems take a page that is not yet on the disk for a hole

    def _open(self, path: Any) -> MemoryFile | None:
        """The file, if it is the one that is mapped. Windows does not say, but lets no other take its name."""
        with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as opened:
            file = memory_of(opened)
            if sys.platform == "win32":
                return file
            place = map_file(file, 1).place_in_file()  # `stat` may give the device another number than a mapping does
            if place is not None and self._place is not None and place[:2] == self._place[:2]:
                return file
        return None

    def _candidates(self) -> Iterator[Path]:
        """A file that is mapped may have no name, or no open descriptor. Python's `mmap` keeps one."""
        maps = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
        names = {os.fsdecode(line.split(None, 5)[-1]) for line in maps if line.split()[1].endswith(b"s")}
        for path in (*Path("/proc/self/fd").glob("*"), *map(Path, names)):
            with contextlib.suppress(OSError):
                status = path.stat()
                if self._place is not None and status.st_ino == self._place[1] and stat.S_ISREG(status.st_mode):
                    yield path

    def room(self) -> float:
        """The bytes that the file has for the memory, and those that are free. On Windows it has them all already."""
        if sys.platform == "win32" or self._file is None:
            return math.inf
        disk = os.fstatvfs(self._file.handle)
        around = [*self._written(0, self.offset), *self._written(self.offset + self._region.size, sys.maxsize)]
        taken = max(self._taken() - sum(stop - first for first, stop in around), 0)
        return taken + disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf

    def zero(self, start: int, size: int) -> None:
        """The file ends up with the blocks that it had, no more and no fewer."""
        if sys.platform != "linux" or self._file is None:
            return self._region.zero(start, size)
        for first, stop in self._written(self.offset + start, self.offset + start + size):
            taken = self._taken()
            self._region.zero(first - self.offset, stop - first)  # which cuts holes, to spare reading the old bytes
            if self._taken() < taken:
                os.posix_fallocate(self._file.handle, first, stop - first)

    def _taken(self) -> int:
        assert self._file is not None
        assert sys.platform != "win32"
        return os.fstat(self._file.handle).st_blocks * 512

    def _written(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The parts that may not be zeros. Blocks that are only reserved count as holes."""
        assert self._file is not None
        assert sys.platform != "win32"
        try:
            while sys.platform == "linux" and (first := os.lseek(self._file.handle, start, os.SEEK_DATA)) < stop:
                start = min(os.lseek(self._file.handle, first, os.SEEK_HOLE), stop)
                yield first, start
        except OSError as error:
            if error.errno != errno.ENXIO:  # no data is left
                raise


def map_part(file: MemoryFile, offset: int, size: int) -> memoryview:
    """`offset` need not be aligned."""
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    mapping: Any = map_file(file, skipped + size, offset - skipped)
    return memoryview(mapping)[skipped:]
