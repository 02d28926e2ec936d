"""The file behind a NumPy memory map."""

from __future__ import annotations

import contextlib
import os

import numpy as np


def open_mapped_file(memory: object) -> tuple[int, int]:
    """A new descriptor of the file that writes to `memory` go to, and where in it `memory` starts; or -1 and 0."""
    if isinstance(memory, np.ndarray):
        whole = memory
        while isinstance(whole.base, np.ndarray):  # a slice of a memmap keeps the `offset` of the whole
            whole = whole.base
        if isinstance(whole, np.memmap) and whole.filename is not None and whole.mode in ("r+", "w+"):
            with contextlib.suppress(OSError):  # it has lost its name
                return os.open(whole.filename, os.O_RDWR), whole.offset + memory.ctypes.data - whole.ctypes.data
    return -1, 0
