"""Files in NumPy's .npy format that are written and checked a chunk at a time, and never hold a pickle."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

CHUNK_BYTES = 1 << 20


def write_rows(file: IO[bytes], dtype: DTypeLike, row_shape: tuple[int, ...], chunks: Iterable[NDArray[Any]]) -> int:
    """Write the array that the chunks make together. Returns the file's CRC-32."""
    header, rows = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (0, *row_shape)}, 0
    npy.write_array_header_1_0(file, header)  # which leaves room for the first axis to grow
    for chunk in chunks:
        rows += len(chunk)
        file.write(np.ascontiguousarray(chunk, dtype).reshape(-1).view(np.uint8).data)
    file.seek(0)
    npy.write_array_header_1_0(file, {**header, "shape": (rows, *row_shape)})
    return _checksum(file)


def find_data(file: IO[bytes], crc32: int, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> int:
    """Where the data starts, or a ValueError that says what the file is. Without a `shape` it is any run of bytes."""
    if _checksum(file) != crc32:
        raise ValueError("cut short or altered")
    end = file.tell()
    file.seek(0)
    header = npy.read_array_header_1_0(file) if npy.read_magic(file) == (1, 0) else None
    shape = shape or (end - file.tell(),)
    if header != (shape, False, dtype) or end - file.tell() != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"not an array of {dtype} with the shape {shape}")
    return file.tell()


def _checksum(file: IO[bytes]) -> int:
    file.seek(0)
    checksum = 0
    while chunk := file.read(CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
