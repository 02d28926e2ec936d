cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.selection cimport Selection
from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.protocol.batches cimport EnvIds, RowFormat, RowFormats
from spacecodec._wire.values cimport Reader, Writer


@cython.final
cdef class SteadyRows:
    cdef Selection selection  # the environments of all rows
    cdef RowFormat format  # None until one of them is added
    cdef bytearray storage
    cdef char* mask
    cdef Py_ssize_t count
    cdef Writer loaded

    cdef int start(self, Selection selection, bint are_all) except -1
    cdef Reader value_in(self, Py_ssize_t row, Reader in_template) except *


@cython.final
cdef class InfoBatch:
    cdef SteadyRows steady
    cdef tuple unbatched_keys
    cdef list columns
    cdef dict by_key

    cdef int add(self, Py_ssize_t row, Reader source) except -1
    cdef int add_steady(self, RowFormat format) except -1
    cdef object column_for(self, Reader key, Py_ssize_t guess)
    cdef dict build(self)


@cython.final
cdef class FormatChooser:
    cdef RowFormats formats
    cdef uint8_t current
    cdef Py_ssize_t misses
    cdef RowFormat candidate

    cdef int observe(self, Py_ssize_t in_columns, Py_ssize_t in_payloads, const Reader* example) except -1


@cython.final
cdef class Rows:
    cdef LastResults results
    cdef EnvIds ids
    cdef EnvIds fresh  # those that have just answered: `ids` itself, or some of all after a partial reset
    cdef bint is_whole
    cdef Selection selection
    cdef int statuses  # the bits of all the fresh ones

    cpdef observations(self)
    cpdef outcomes(self)
    cpdef dict infos(self, tuple unbatched_keys)
    cpdef list final_observations(self)


cdef Rows new_rows(LastResults results, EnvIds ids, EnvIds fresh, bint is_whole)
cdef dict reading_errors(LastResults results, EnvIds ids)
