cimport cython
from libc.stdint cimport int32_t

from spacecodec._engine.parent.results cimport LastResults
from spacecodec._engine.parent.table cimport RequestTable
from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._engine.protocol.requests cimport Op, Request
from spacecodec._engine.transport.interface cimport Transport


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
    cdef int release(self) except -1
    cdef int post(self, EnvIds ids) except -1
    cdef int settle(self, EnvIds ids) except -1
    cdef bint wait(self, Op kind, Py_ssize_t spare, EnvIds chosen, object timeout) except -1
    cdef Py_ssize_t missing(self, Op kind, Py_ssize_t spare, EnvIds chosen) except? -1
    cdef set look(self)
    cdef int collect(self, Py_ssize_t wanted, double timeout) except -1
