cimport cython
from libc.stdint cimport uint8_t

from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._engine.protocol.requests cimport OP_COUNT


cpdef enum State:
    IDLE
    HELD  # asked for, and not yet posted
    RUNNING
    ANSWERED  # and not yet given to the caller
    ABANDONED  # running, but its reply will be dropped
    BLOCKED  # asked for, behind one that was abandoned

cpdef enum Event:
    ASK
    POST
    ANSWER
    SETTLE  # the caller has had the reply, or no longer wants it
    LOSE  # the worker is gone

cdef enum:
    STATE_COUNT = BLOCKED + 1
    EVENT_COUNT = LOSE + 1

    # Sets of states.
    AWAITED = 1 << HELD | 1 << RUNNING | 1 << ANSWERED | 1 << BLOCKED
    UNANSWERED = 1 << HELD | 1 << RUNNING | 1 << BLOCKED
    WITH_WORKER = 1 << RUNNING | 1 << ABANDONED | 1 << BLOCKED


@cython.final
cdef class RequestTable:
    cdef bytearray storage
    cdef uint8_t* states
    cdef uint8_t* kinds  # the Op that the caller last asked for
    cdef Py_ssize_t size
    cdef Py_ssize_t counts[<int>OP_COUNT][<int>STATE_COUNT]

    cpdef int fire(self, EnvIds ids, Event event, int kind=*) except -1
    cdef EnvIds pick(self, EnvIds ids, int states, int kind=*)
    cpdef Py_ssize_t awaited(self, int kind) noexcept
    cpdef Py_ssize_t unanswered(self, int kind) noexcept
    cpdef Py_ssize_t running(self) noexcept
