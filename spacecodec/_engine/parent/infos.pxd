cimport cython

from spacecodec._wire.stream cimport Reader


@cython.final
cdef class InfoBatch:
    cdef Py_ssize_t rows
    cdef list columns
    cdef dict by_key

    cdef int add(self, Py_ssize_t row, Reader source) except -1
    cdef object column_for(self, Reader key, Py_ssize_t guess)
    cdef dict build(self)
