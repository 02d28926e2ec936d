"""The transport to threads of this process. All see the same batches, so only runs move, in queues.

A queue orders the rows as well, and whoever waits on one sleeps and does not hold the GIL.
"""

cimport cython
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._engine.protocol.requests cimport Run
from spacecodec._engine.transport.interface cimport Transport, WorkerEnd
from spacecodec._os.platform cimport load, now, store

from queue import Empty, SimpleQueue


@cython.final
cdef class ThreadTransport(Transport):
    cdef readonly list ends
    cdef object replies

    def __init__(self, geometry, list inboxes):
        self.keep_in_process(geometry)
        self.replies = SimpleQueue()
        self.ends = [ThreadEnd(self.batches, inbox, self.replies) for inbox in inboxes]

    def forget(self, Py_ssize_t worker):
        (<ThreadEnd>self.ends[worker]).is_forgotten = True

    def make_alarm(self):
        return lambda: self.replies.put((None, 0, 0))

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        cdef Py_ssize_t stop = run.first + (run.count if run.request.has_payload else 0)
        payloads = self.batches.request_payloads[run.first:stop]  # the next request may replace them before this starts
        self.batches.request_payloads[run.first:stop] = [None] * len(payloads)
        (<ThreadEnd>self.ends[worker]).inbox.put(((<const char*>run)[:sizeof(Run)], payloads))
        return 0

    cdef int flush(self) except -1:
        return 0

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        cdef double deadline = now() + timeout
        cdef ThreadEnd end
        while wanted > 0 or not self.replies.empty():
            try:
                end, start, stop = self.replies.get(True, max(deadline - now(), 0))
            except Empty:
                break
            wanted = 0 if end is None else wanted - (stop - start)
            if end is not None and not end.is_forgotten:
                answered.append(start, stop)
        return 0


@cython.final
cdef class ThreadEnd(WorkerEnd):
    cdef object inbox  # of runs with their payloads, and then None
    cdef object replies
    cdef uint32_t must_close
    cdef bint is_forgotten
    cdef Py_ssize_t unreported  # the first environment of the run that is in no reply yet

    def __init__(self, Batches parents, inbox, replies):
        self.batches = Batches(parents.geometry, parents.memory)  # its own, as it learns formats while it runs
        self.batches.reply_payloads = parents.reply_payloads
        self.inbox, self.replies = inbox, replies

    def skip_the_rest(self):
        store(&self.must_close, True)

    cdef bint next_run(self, Run* run) except -1:
        cdef tuple item = self.inbox.get()
        if item is None or load(&self.must_close):
            return False
        memcpy(run, <const char*>item[0], sizeof(Run))
        self.batches.request_payloads[run.first:run.first + len(item[1])] = item[1]
        self.unreported, self.lap_start = run.first, now()
        return True

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        if run.request.report_each or env_id + 1 == run.first + run.count:
            self.replies.put((self, self.unreported, env_id + 1))
            self.unreported = env_id + 1
        return not load(&self.must_close)
