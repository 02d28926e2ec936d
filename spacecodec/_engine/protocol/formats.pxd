cimport cython
from libc.stdint cimport uint8_t

from spacecodec._wire.stream cimport Writer


cdef struct Field:
    Py_ssize_t offset  # in a packed value
    Py_ssize_t size


@cython.final
cdef class RowFormat:
    cdef uint8_t id
    cdef bytes template
    cdef Writer storage  # owns `fields`
    cdef const Field* fields
    cdef Py_ssize_t count
    cdef char* columns
    cdef Py_ssize_t rows

    cdef bint fits(self, const char* packed, Py_ssize_t size) noexcept
    cdef void store(self, Py_ssize_t row, const char* packed) noexcept
    cdef int load(self, Py_ssize_t row, Writer out) except -1


@cython.final
cdef class RowFormats:
    cdef list known  # by id, from 1
    cdef char* templates
    cdef Py_ssize_t used  # bytes of them
    cdef Py_ssize_t room
    cdef Py_ssize_t rows

    cdef RowFormat get(self, uint8_t id)
    cdef RowFormat find(self, const char* packed, Py_ssize_t size)
    cdef RowFormat define(self, const char* packed, Py_ssize_t size)


cdef RowFormat format_like(bytes template)
cdef RowFormats formats_at(char* memory, Py_ssize_t room, Py_ssize_t rows)


cdef inline char* column_at(RowFormat format, Py_ssize_t offset) noexcept:
    """The column of the field at `offset`. No two overlap, since no two fields do."""
    return format.columns + offset * format.rows
