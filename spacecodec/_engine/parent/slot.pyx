"""The engine's record of one environment."""

cimport cython

from spacecodec._wire.stream cimport Writer, put
from spacecodec._engine.protocol.protocol cimport Op, Request


@cython.final
cdef class Slot:
    def __init__(self, Py_ssize_t id, Py_ssize_t worker, Py_ssize_t rank):
        self.id, self.worker, self.rank = id, worker, rank
        self.request, self.reply, self.last = Writer(), Writer(), Writer()

    cdef int begin_request(self, Op op) except -1:
        cdef Request request = Request(op, 0, False)
        self.request.clear()
        return put(self.request, &request, sizeof(Request))

    cdef void accept_reply(self) noexcept:
        self.last, self.reply = self.reply, self.last
