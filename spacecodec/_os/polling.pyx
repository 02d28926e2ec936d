"""Waiting for sockets. Python's own means are missing on some systems, and on Windows take only 512."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from spacecodec._os.platform cimport (
    POLLERR, POLLHUP, POLLIN, SC_HAS_EPOLL, Polled, Trouble, last_socket_error, raise_error, sc_poll, trouble_of,
)

import select
import time


def make_poller():
    return select.epoll() if SC_HAS_EPOLL else Poller()


def has_hung_up(socket):
    """Whether the other end has shut it, even if there are messages left to read."""
    cdef Polled entry = Polled(socket.fileno(), POLLIN, 0)
    return socket.fileno() < 0 or sc_poll(&entry, 1, 0) > 0 and entry.revents & (POLLHUP | POLLERR) != 0


@cython.final
cdef class Poller:
    """The methods of `select.epoll` that we use."""

    cdef dict watched  # the events, by socket

    def __init__(self):
        self.watched = {}

    def register(self, socket, events):
        self.watched[socket] = events

    def modify(self, socket, events):
        self.watched[socket] = events

    def unregister(self, socket):
        del self.watched[socket]

    def close(self):
        self.watched.clear()

    def poll(self, double timeout):
        cdef bytearray storage = bytearray(len(self.watched) * sizeof(Polled))
        cdef Polled* entries = <Polled*><char*>storage
        cdef int count = 0, result, error
        for socket, events in self.watched.items():
            entries[count], count = Polled(socket, events, 0), count + 1
        if count == 0:  # which Windows refuses
            time.sleep(timeout)
            return []
        with nogil:
            result = sc_poll(entries, count, timeout)
            error = last_socket_error()
        if result >= 0:
            return [(entry.fd, entry.revents) for entry in entries[:count] if entry.revents]
        if trouble_of(error) == Trouble.FAILED:
            raise_error(error)
        PyErr_CheckSignals()
        return []
