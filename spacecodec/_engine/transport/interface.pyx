"""What a transport does: it makes the rows and the payload of a request or a reply appear on the other side."""

from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._engine.protocol.requests cimport Run

from collections import deque


cdef class Messenger:
    """A backend's way to move whole messages. Each is queued with the number of the worker that it is for, or from."""

    def __cinit__(self):
        self.outbox, self.inbox = deque(), deque()

    cpdef exchange(self, double timeout, Py_ssize_t wanted):
        """Send `outbox`. Unless `timeout` is negative, wait up to that long for messages, and add them to `inbox`.

        `wanted` is how many replies the engine needs; returning with fewer is allowed. `is_sending` then says whether
        something is still on its way out. Ctrl-C must neither lose a message nor repeat one.
        """
        raise NotImplementedError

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

    cdef int post(self, Py_ssize_t worker, const Run* run) except -1:
        raise NotImplementedError

    cdef int flush(self) except -1:
        """Start the posted requests on their way, without waiting for a worker."""
        raise NotImplementedError

    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1:
        """Add the environments whose replies have come. Waits at most `timeout` seconds for `wanted` ones."""
        raise NotImplementedError


cdef class WorkerEnd:
    cdef bint next_run(self, Run* run) except -1:
        """Wait for a request. Returns False if there will be no more."""
        raise NotImplementedError

    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1:
        """Pass on the reply that lies in the batches. Returns False if the worker should stop.

        If that may have taken time, it moves `lap_start` on.
        """
        raise NotImplementedError
