cimport cython
from libc.stdint cimport int64_t
from posix.uio cimport iovec


@cython.final
cdef class Channel:
    cdef readonly object socket
    cdef int fd
    cdef int flags
    cdef readonly bint is_open
    cdef readonly double last_traffic

    cdef object queue
    cdef Py_ssize_t sent

    cdef int64_t incoming_size
    cdef object incoming  # None while the size is being read
    cdef char* incoming_data
    cdef bytearray spare
    cdef Py_ssize_t received

    cdef Py_ssize_t moved(self, Py_ssize_t count, int error) except -1
    cdef bint send_now(self, const char* data, Py_ssize_t size) except -1
    cdef bint send_parts(self, const iovec* parts, Py_ssize_t count) except -1
    cdef bint flush(self) except -1
    cdef bint read(self, char* data, Py_ssize_t size) except -1
    cpdef object receive(self)
    cdef object room_for(self, Py_ssize_t size)
