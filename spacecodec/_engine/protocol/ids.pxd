cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memcmp

from spacecodec._codec.selection cimport Selection


cdef struct Span:
    Py_ssize_t start
    Py_ssize_t stop


@cython.final
cdef class EnvIds:
    cdef Span* spans
    cdef Py_ssize_t length  # of `spans`
    cdef Py_ssize_t capacity
    cdef Py_ssize_t count  # of environments

    cdef int append(self, Py_ssize_t start, Py_ssize_t stop) except -1
    cdef int extend(self, EnvIds others) except -1
    cdef void clear(self) noexcept
    cdef EnvIds head(self, Py_ssize_t count)
    cdef Selection select(self)
    cdef object to_array(self)


cpdef EnvIds ids_of(object items)


cdef inline Py_ssize_t alike(const void* items, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t size) noexcept:
    """Where the items that equal the one at `start` end, or `stop`. Each has `size` bytes."""
    cdef const char* first = <const char*>items + start * size
    cdef Py_ssize_t count = 1
    if stop - start > 1 and memcmp(first, first + size, (stop - start - 1) * size) == 0:
        return stop
    while start + count < stop and memcmp(first, first + count * size, size) == 0:
        count += 1
    return start + count


cdef inline uint8_t bits_in(const uint8_t* flags, Py_ssize_t start, Py_ssize_t stop) noexcept:
    cdef uint8_t bits = 0
    while start < stop:
        bits, start = bits | flags[start], alike(flags, start, stop, 1)
    return bits
