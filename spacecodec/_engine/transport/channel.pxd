cimport cython
from libc.stdint cimport int64_t

from spacecodec._wire.stream cimport Writer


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
    cdef bytes incoming  # None while the size is being read
    cdef Py_ssize_t received

    cdef Py_ssize_t moved(self, Py_ssize_t count, int error) except -1
    cdef bint write(self, int64_t* words, Py_ssize_t head_size, const char* data, Py_ssize_t size) except -1
    cdef bint read(self, char* data, Py_ssize_t size) except -1
    cdef int send_now(self, Writer message) except -1
    cdef int send_record(self, Py_ssize_t env_id, Writer body) except -1
    cdef bint flush(self) except -1
    cpdef bytes receive(self)
