cimport cython
from libc.stdint cimport int32_t, uint8_t

from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._engine.protocol.requests cimport OP_COUNT, Op, Request
from spacecodec._engine.transport.interface cimport Transport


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


@cython.final
cdef class Dispatcher:
    cdef Transport transport
    cdef Batches batches
    cdef LastResults results
    cdef RequestTable table
    cdef object supervisor
    cdef list env_ranges
    cdef Py_ssize_t max_running  # 0 for no limit

    # By environment.
    cdef bytearray storage
    cdef Request* requests  # the last that was asked for
    cdef int32_t* workers
    cdef int32_t* worker_stops  # by worker, the id after its last

    cdef EnvIds held  # and blocked
    cdef EnvIds arrived
    cdef EnvIds answered_steps  # in the order of finishing
    cdef dict lost  # by environment whose replacement has not been revived or reset: whether that is under way
    cdef list timed  # under a step timeout, for each worker the Op and the time of posting by environment; else None
    cdef list progress_at
    cdef double next_check
    cdef bint closed

    cdef int ask(self, EnvIds ids, Op op, bint in_lock_step, int action_format) except -1
    cdef int post_held(self) except -1
    cdef int post(self, EnvIds ids) except -1
    cdef int settle(self, EnvIds ids) except -1
    cdef bint wait(self, Op kind, Py_ssize_t spare, EnvIds chosen, object timeout) except -1
    cdef Py_ssize_t missing(self, Op kind, Py_ssize_t spare, EnvIds chosen) except? -1
    cdef set look(self)
    cdef int collect(self, Py_ssize_t wanted, double timeout) except -1
