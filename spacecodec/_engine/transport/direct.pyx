"""The transport within one process. Both ends have the same Batches, and requests are served as they are flushed."""

cimport cython
from libc.stdint cimport uint8_t

from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._engine.protocol.requests cimport Run, Status
from spacecodec._engine.transport.interface cimport Transport, WorkerEnd
from spacecodec._os.memory cimport map_file, map_private
from spacecodec._wire.stream cimport Writer, put

from contextlib import suppress
from threading import get_ident

from spacecodec._engine.protocol.couriers import INTERRUPTED
from spacecodec._os.system import new_memory


@cython.final
cdef class DirectEnd(WorkerEnd):
    cdef Writer runs
    cdef Py_ssize_t taken  # of the runs
    cdef Py_ssize_t replies  # to those
    cdef public bint is_dismissed
    cdef readonly size_t thread  # the one that is serving, or 0

    def __init__(self, Batches batches):
        self.batches, self.runs = batches, Writer()

    cdef bint next_run(self, Run* run) except -1:
        if self.is_dismissed or self.taken * <Py_ssize_t>sizeof(Run) == self.runs.size:
            return False
        run[0], self.taken = (<Run*>self.runs.data)[self.taken], self.taken + 1
        return True

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        self.replies += 1
        return not self.is_dismissed


@cython.final
cdef class DirectTransport(Transport):
    """`serve` answers the requests that `end` has."""

    cdef readonly DirectEnd end
    cdef object serve
    cdef EnvIds posted

    def __init__(self, geometry, serve):
        cdef Py_ssize_t nbytes = max(geometry.ends)
        with suppress(OSError):  # without a file, large batches are copied instead of lent
            self.file = new_memory(nbytes)
        self.batches = Batches(geometry, map_private(nbytes) if self.file is None else map_file(self.file, nbytes))
        self.end, self.serve, self.posted = DirectEnd(self.batches), serve, EnvIds()
        self.answers_at_once = True

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        put(self.end.runs, run, sizeof(Run))
        return self.posted.append(run.first, run.first + run.count)

    cdef int flush(self) except -1:
        self.end.thread = get_ident()
        try:
            self.serve()
        finally:
            self.end.thread = 0
            self.conclude()
        return 0

    cdef int conclude(self) except -1:
        """Fail the requests that an interruption has left. No Python code runs here, so no second one can strike."""
        cdef Py_ssize_t env_id, replies = self.end.replies
        cdef uint8_t status = Status.FAILED | Status.HAS_PAYLOAD
        for span in self.posted.spans[:self.posted.length]:
            for env_id in range(span.start + max(replies, 0), span.stop):
                self.batches.statuses[env_id], self.batches.reply_payloads[env_id] = status, INTERRUPTED
            replies -= span.stop - span.start
        self.end.taken = self.end.replies = 0
        return self.end.runs.clear()

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        answered.extend(self.posted)
        self.posted.clear()
        return 0
