cimport cython
from libc.stdint cimport uint64_t

from spacecodec._engine.protocol.protocol cimport Op
from spacecodec._engine.parent.results cimport Observations
from spacecodec._engine.parent.slot cimport Slot
from spacecodec._engine.transport.transport cimport Transport


@cython.final
cdef class Dispatcher:
    cdef Transport transport
    cdef Observations observations
    cdef object supervisor
    cdef list slots
    cdef Py_ssize_t max_running  # 0 for no limit
    cdef bint times_steps

    cdef Py_ssize_t[4] awaited  # by Op
    cdef Py_ssize_t[4] unfinished
    cdef Py_ssize_t running
    cdef list backlog
    cdef list arrived
    cdef list finished_steps  # in the order of finishing
    cdef uint64_t serial
    cdef double[::1] progress_at  # by worker
    cdef double next_check
    cdef bint closed

    cdef int begin(self, list slots, Op op, bint in_lock_step) except -1
    cdef int ask_for_revival(self, Slot slot) except -1
    cdef int release(self) except -1
    cdef int settle(self, list slots) except -1
    cdef bint wait(self, Op op, Py_ssize_t spare, object timeout) except -1
    cdef int file_replies(self) except -1
