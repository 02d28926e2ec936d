cimport cython

from spacecodec._os.platform cimport Handle


@cython.final
cdef class MemoryFile:
    cdef readonly Handle handle
    cdef readonly object identity


@cython.final
cdef class Region:
    cdef char* data
    cdef readonly Py_ssize_t size
    cdef bint is_mapping
    cdef Py_buffer export
    cdef object __weakref__

    cdef void zero(self, Py_ssize_t start, Py_ssize_t size) noexcept


cdef Region borrow(object memory)
cpdef Region map_file(MemoryFile file, Py_ssize_t size, Py_ssize_t offset=*, bint private=*)
cdef Region map_private(Py_ssize_t size, list parts=*)


cdef inline Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept:
    return (size + unit - 1) // unit * unit
