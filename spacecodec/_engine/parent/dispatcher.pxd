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
    WITHDRAWN  # taken back from a lost worker, and not yet given to a replacement

cpdef enum Mark:
    # What is known beside the State, in the bits above it.
    OUTLASTED = 8  # a wait has ended without it, so a reset may replace it
    GIVEN_UP = 16  # the latest wait ended in Ctrl-C, an error or a timeout above zero, so `close` need not wait for it
    KEPT = 32  # its step succeeded beside one that failed: `recv` can have that result, but need not
    RAISED = 64  # the engine's latest call raised this environment's error

cpdef enum Event:
    ASK
    POST
    ANSWER
    SETTLE  # the caller has had the reply, or no longer wants it
    WITHDRAW
    LOSE  # the worker is gone
    # These change only the marks.
    POLL  # a wait with a timeout of zero has run out
    GIVE_UP
    RESUME  # a wait has finished
    KEEP
    DROP
    FAIL
    FORGET_FAILURE

cdef enum:
    STATE_COUNT = WITHDRAWN + 1
    STATE_BITS = 7
    EVENT_COUNT = FORGET_FAILURE + 1

    # Sets of states.
    AWAITED = 1 << HELD | 1 << RUNNING | 1 << ANSWERED | 1 << BLOCKED
    UNANSWERED = 1 << HELD | 1 << RUNNING | 1 << BLOCKED
    WITH_WORKER = 1 << RUNNING | 1 << ABANDONED | 1 << BLOCKED


@cython.final
cdef class RequestTable:
    cdef bytearray storage
    cdef uint8_t* states  # a State and its marks
    cdef uint8_t* ops  # what the last request is awaited as
    cdef EnvIds everyone
    cdef Py_ssize_t counts[<int>OP_COUNT][<int>STATE_COUNT]
    cdef Py_ssize_t marked  # how many have any mark

    cpdef int fire(self, EnvIds ids, Event event, int op=*) except -1
    cdef EnvIds pick(self, EnvIds ids, int states, int op=*, int marks=*)
    cpdef EnvIds with_marks(self, int marks, int op=*)
    cpdef Py_ssize_t awaited(self, int op) noexcept
    cpdef Py_ssize_t unanswered(self, int op) noexcept
    cpdef Py_ssize_t running(self) noexcept
    cdef Py_ssize_t abandoned(self) noexcept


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
    cdef dict lost  # for each environment that has yet to report its restart or be reset: whether that is under way
    cdef list timed  # under a step timeout, for each worker the Op and the time of posting by environment; else None
    cdef list progress_at
    cdef double next_check
    cdef bint closed

    cdef int ask(self, EnvIds ids, Op op, bint in_lock_step, int action_format) except -1
    cdef int post_held(self) except -1
    cdef int post(self, EnvIds ids) except -1
    cdef int settle(self, EnvIds ids) except -1
    cdef bint wait(self, Op op, Py_ssize_t spare, EnvIds chosen, object timeout) except -1
    cdef Py_ssize_t missing(self, Op op, Py_ssize_t spare, EnvIds chosen) except? -1
    cdef set poll_once(self)
    cdef int wait_once(self, bint may_sleep) except -1
    cdef int collect(self, Py_ssize_t wanted, double timeout) except -1
