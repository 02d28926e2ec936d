"""The file behind a NumPy memory map."""

from __future__ import annotations

import contextlib
import os

import numpy as np


def open_mapped_file(memory: object) -> tuple[int, int]:
    """A new descriptor of the file that writes to `memory` go to, and where in it `memory` starts; or -1 and 0.

    It overwrites the first bytes of `memory`, since the file of that name may by now be another.
    """
    whole = memory
    while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):  # a slice keeps the whole's `offset`
        whole = whole.base
    if isinstance(memory, np.ndarray) and isinstance(whole, np.memmap) and whole.filename is not None:
        offset, probe = whole.offset + memory.ctypes.data - whole.ctypes.data, os.urandom(16)
        np.frombuffer(memory, np.uint8, len(probe))[:] = list(probe)
        with contextlib.suppress(OSError), open(whole.filename, "r+b", buffering=0) as file:
            if os.pread(file.fileno(), len(probe), offset) == probe:
                return os.dup(file.fileno()), offset
    return -1, 0
