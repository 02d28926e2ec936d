"""The file behind a NumPy memory map."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any

import numpy as np

from spacecodec._os.platform import MemoryFile, map_file
from spacecodec._os.system import memory_of


def open_mapped_file(memory: object) -> tuple[MemoryFile | None, int]:
    """The file that writes to `memory` go to, and where in it `memory` starts; or None and 0.

    It overwrites the first bytes of `memory`, since the file of that name may by now be another.
    """
    whole = memory
    while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):  # a slice keeps the whole's `offset`
        whole = whole.base
    if isinstance(memory, np.ndarray) and isinstance(whole, np.memmap) and whole.filename is not None:
        offset, probe = whole.offset + memory.ctypes.data - whole.ctypes.data, os.urandom(16)
        np.frombuffer(memory, np.uint8, len(probe))[:] = list(probe)
        with contextlib.suppress(OSError), open(whole.filename, "r+b", buffering=0) as opened:
            if os.fstat(opened.fileno()).st_size >= offset + len(probe):
                file = memory_of(opened)
                if map_part(file, offset, len(probe)) == probe:  # only views are sure to agree with each other
                    return file, offset
    return None, 0


def map_part(file: MemoryFile, offset: int, size: int) -> memoryview:
    """`offset` need not be aligned."""
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    mapping: Any = map_file(file, skipped + size, offset - skipped)
    return memoryview(mapping)[skipped:]
