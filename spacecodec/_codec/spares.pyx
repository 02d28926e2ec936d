"""Batches in memory that their last owner has let go of.

New memory would have its pages faulted in and zeroed, which takes three times as long as to fill them.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.selection cimport Shape
from spacecodec._wire.arrays cimport data_of

import numpy as np

cdef enum:
    IDLE_BYTES = 256 << 20  # of each size
    MAX_IDLE = 1024


@cython.final
@cython.no_gc
cdef class Lease:
    """Owns the memory of a batch, and gives it back for another once the last view has gone."""

    cdef object memory
    cdef dict idle

    def __getbuffer__(self, Py_buffer* view, int flags):  # without one, NumPy would not make a batch writeable again
        PyBuffer_FillInfo(view, self, data_of(self.memory), len(self.memory), False, flags)

    def __dealloc__(self):
        alike = self.idle and self.idle.get(len(self.memory))
        if type(alike) is list and len(alike) < min(IDLE_BYTES // len(self.memory), <Py_ssize_t>MAX_IDLE):
            alike.append(self.memory)


@cython.final
@cython.no_gc
cdef class Spares:
    """For the batches of so many `leaves`. Those of under `least` bytes are left to the allocator."""

    def __init__(self, Py_ssize_t leaves, Py_ssize_t least=64 << 10):
        self.leaves, self.least, self.idle = leaves, least, {}

    def __dealloc__(self):
        if self.idle is not None:
            self.idle.clear()  # a batch that outlives us must not keep the others' memory

    def __reduce__(self):
        return Spares, (self.leaves, self.least)

    cdef object batch(self, ArrayLeaf leaf, const Shape* shape, Py_ssize_t count):
        """An array for `count` values, which is yet to be filled."""
        if not self.least <= <double>count * leaf.packed_size <= IDLE_BYTES:
            return leaf.empty_batch(shape)
        size = count * leaf.packed_size
        if size not in self.idle and len(self.idle) > 2 * self.leaves:  # the sizes that are asked for have changed
            self.idle.clear()
        cdef list alike = self.idle.setdefault(size, [])
        cdef Lease lease = Lease.__new__(Lease)
        lease.memory = alike.pop() if alike else np.empty(size, np.uint8)
        lease.idle = self.idle
        return leaf.view_batch(data_of(lease.memory), shape, NULL, lease)
