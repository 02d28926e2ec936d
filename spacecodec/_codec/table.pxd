cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from spacecodec._codec.node cimport Tree
from spacecodec._codec.spares cimport Spares


cdef struct Field:
    Py_ssize_t offset
    Py_ssize_t size  # 0 for a leaf that is no array


@cython.final
cdef class Columns:
    cdef list parts
    cdef char** data


@cython.final
cdef class Table:
    cdef readonly object space, storage
    cdef readonly Tree tree
    cdef readonly Py_ssize_t usual, size
    cdef Py_ssize_t leaves, width, spare
    cdef Field* fields
    cdef dict values  # by the index of a leaf that is no array, a list with each slot's
    cdef dict stacked  # trees, by the number of frames
    cdef Spares spares
    cdef list roots, blocks
    cdef bytearray addresses
    cdef char** bases

    cpdef int grow(self, Py_ssize_t size) except -1
    cdef Columns stage(self, tuple batches, Py_ssize_t count, bint copy=*)
    cdef int write(self, Columns batch, const int64_t* slots, Py_ssize_t count) except -1
    cdef int write_row(self, Columns batch, Py_ssize_t row, int64_t slot) except -1
    cdef bint holds(self, int64_t slot, Columns batch, Py_ssize_t row) noexcept
    cdef int forget(self, int64_t slot) except -1
    cdef list read(self, cnp.ndarray slots)
    cdef dict join(self, Columns batch, cnp.ndarray slots, bint is_stack)
