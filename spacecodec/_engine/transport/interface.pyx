"""What a transport does: it makes the rows and the payload of a request or a reply appear on the other side.

The simplest is here too: within one process both ends have the same Batches, and `flush` serves the requests.
"""

cimport cython
from libc.string cimport memset

from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._engine.protocol.requests cimport Run, Status
from spacecodec._os.platform cimport map_file, map_private, now
from spacecodec._wire.values cimport Writer, put

from collections import deque
from contextlib import suppress
from threading import get_ident

from spacecodec._os.system import new_memory


cdef class MessageQueues:
    """A backend's way to move whole messages. Each is queued with the number of the worker that it is for, or from."""

    def __cinit__(self):
        self.outbox, self.inbox = deque(), deque()

    cpdef exchange(self, double timeout, Py_ssize_t wanted):
        """Send `outbox`. Unless `timeout` is negative, wait up to that long for messages, and add them to `inbox`.

        `wanted` is how many replies the engine needs; returning with fewer is allowed. `is_sending` then says whether
        something is still on its way out. Ctrl-C must neither lose a message nor repeat one.
        """
        raise NotImplementedError

    cdef void ring(self, Py_ssize_t worker) noexcept:
        """Ring the bell of a worker that sleeps, where it has one."""

    def send(self, Py_ssize_t worker, bytes message):
        self.outbox.append((worker, message))
        self.exchange(-1, 0)

    def forget(self, Py_ssize_t worker):
        """Drop all traffic with a worker that is gone."""
        for queue in (self.outbox, self.inbox):
            others = [entry for entry in queue if entry[0] != worker]
            queue.clear()
            queue.extend(others)


cdef class Transport:
    """The parent's end. An environment has at most one request with its worker, which takes them as posted."""

    def forget(self, Py_ssize_t worker):
        """Start afresh with a worker that is gone, for its replacement."""
        raise NotImplementedError

    def make_alarm(self):
        """A function by which any thread can end the current `collect`, or else the next."""
        return lambda: None

    cdef int keep_in_process(self, geometry) except -1:
        cdef Py_ssize_t nbytes = max(geometry.ends)
        with suppress(OSError):  # without a file, large batches are copied instead of lent
            self.file = new_memory(nbytes)
        self.batches = Batches(geometry, map_private(nbytes) if self.file is None else map_file(self.file, nbytes))
        return 0

    cdef void note_turn(self, bint is_callers) noexcept:
        """The caller's turn begins, or ends. Copying its results and actions is not a part of it."""

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        raise NotImplementedError

    cdef int flush(self) except -1:
        """Start the posted requests on their way, without waiting for a worker."""
        raise NotImplementedError

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        """Add the environments whose replies have come. Waits at most `timeout` seconds for `wanted` ones."""
        raise NotImplementedError


cdef class WorkerEnd:
    """Whichever of its methods may have taken time moves `lap_start` on."""

    cdef bint next_run(self, Run* run) except -1:
        """Wait for a request. Returns False if there will be no more."""
        raise NotImplementedError

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        """Pass on the reply that lies in the batches. Returns False if the worker should stop."""
        raise NotImplementedError


@cython.final
cdef class DirectEnd(WorkerEnd):
    cdef Writer runs
    cdef Py_ssize_t taken  # of the runs
    cdef public bint must_close
    cdef readonly size_t thread  # the one that is serving, or 0

    def __init__(self, Batches batches):
        self.batches, self.runs = batches, Writer()

    cdef bint next_run(self, Run* run) except -1:
        if self.must_close or self.taken * <Py_ssize_t>sizeof(Run) == self.runs.size:
            return False
        run[0], self.taken, self.lap_start = (<Run*>self.runs.data)[self.taken], self.taken + 1, now()
        return True

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        return not self.must_close


@cython.final
cdef class DirectTransport(Transport):
    """`serve` answers the requests that `end` has. Until then each counts as failed, in case that is interrupted."""

    cdef readonly DirectEnd end
    cdef object serve

    def __init__(self, geometry, serve):
        self.keep_in_process(geometry)
        self.end, self.serve, self.answers_at_once = DirectEnd(self.batches), serve, True

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        memset(self.batches.statuses + run.first, Status.FAILED, run.count)
        return put(self.end.runs, run, sizeof(Run))

    cdef int flush(self) except -1:
        self.end.thread = get_ident()
        try:
            self.serve()
        finally:
            self.end.thread = 0
        return 0

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        for run in (<Run*>self.end.runs.data)[:self.end.runs.size // sizeof(Run)]:
            answered.append(run.first, run.first + run.count)
        self.end.taken = 0
        return self.end.runs.clear()
