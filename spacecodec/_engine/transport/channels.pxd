cimport cython
from libc.stdint cimport int64_t

from spacecodec._os.platform cimport Handle, Part


@cython.final
cdef class Channel:
    cdef readonly object socket
    cdef Handle fd
    cdef readonly object bell
    cdef Handle bell_handle  # -1 once closed
    cdef bint is_blocking
    cdef readonly bint is_open
    cdef readonly double last_traffic

    cdef object queue
    cdef Py_ssize_t sent

    cdef int64_t incoming_size
    cdef object incoming  # None while the size is being read
    cdef char* incoming_data
    cdef bytearray spare
    cdef Py_ssize_t received

    cdef void ring(self) noexcept
    cdef Py_ssize_t moved(self, Py_ssize_t count, int error) except -1
    cdef bint send_parts(self, const Part* parts, Py_ssize_t count) except -1
    cdef bint flush(self) except -1
    cdef bint read(self, char* data, Py_ssize_t size) except -1
    cpdef object receive(self)
    cdef object room_for(self, Py_ssize_t size)
