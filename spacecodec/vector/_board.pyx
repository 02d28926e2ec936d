"""The shared memory of a vector environment, and the ways to wait on it.

It holds a Hub, a Desk for each worker, each worker's queue of the environments that it must serve, and a request
and a reply Mailbox for each environment. Frames may follow.

Both waits go to sleep in the same way: say so, look once more, and only then sleep. The other side does its work
and then looks for sleepers. With sequentially consistent atomics one of the two sees the other.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, uint32_t

from spacecodec._memory cimport map_file
from spacecodec._platform cimport add, load, now, sleep, store, swap, wake

import mmap


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef uint32_t ANYONE = 0xFFFFFFFFu
cdef double PARENT_SPIN = 0
import os
PARENT_SPIN = float(os.environ.get("PS", 0))
cdef double SIGNAL_CHECK = 0.5  # a signal that lands on another thread does not end a sleep


cdef Py_ssize_t round_up(Py_ssize_t size, Py_ssize_t unit) noexcept:
    return (size + unit - 1) // unit * unit


@cython.final
cdef class Board:
    def __init__(self, list shares, Py_ssize_t request_bytes, Py_ssize_t reply_bytes):
        self.geometry, self.shares = (shares, request_bytes, reply_bytes), shares
        # An odd number of lines from one mailbox to the next spreads them over the cache's sets.
        self.request_bytes, self.reply_bytes = round_up(request_bytes, 256), round_up(reply_bytes, 256) + 128
        self.num_envs = sum(map(len, shares))
        self.nbytes = round_up(
            mailboxes_offset(len(shares), self.num_envs) + self.num_envs * (self.request_bytes + self.reply_bytes),
            mmap.ALLOCATIONGRANULARITY,
        )

    def attach(self, int fd, Py_ssize_t size):
        cdef Py_ssize_t workers = len(self.shares)
        self.region = map_file(fd, size)
        self.hub = <Hub*>self.region.data
        self.desks = <Desk*>(self.hub + 1)
        self.queues = <uint32_t*>(self.desks + workers)
        self.mailboxes = self.region.data + mailboxes_offset(workers, self.num_envs)

    def dismiss(self):
        """Tell every worker to stop once it has finished its current request."""
        store(&self.hub.closing, True)
        self.ring(ANYONE)

    cdef void ring(self, uint32_t sleepers) noexcept:
        add(&self.hub.bell, 1)
        wake(&self.hub.bell, sleepers)

    cdef bint await_work(self, Py_ssize_t worker, uint32_t answered) except -1:
        """In a worker: wait for a request. Returns False if it should stop instead."""
        cdef Hub* hub = self.hub
        cdef Desk* desk = self.desks + worker
        cdef double since = now()
        cdef uint32_t bell
        with nogil:
            # Yielding matters: with more processes than cores, a bare spin starves those that have work.
            while load(&desk.posted) == answered and now() - since < 1e-6 * load(&hub.spin_micros):
                sched_yield()
        while load(&desk.posted) == answered and not load(&hub.closing):
            with nogil:
                bell = load(&hub.bell)
                store(&desk.asleep, True)
                if load(&desk.posted) == answered and not load(&hub.closing):
                    sleep(&hub.bell, bell, bell_bit(worker), since, now() + SIGNAL_CHECK)
                store(&desk.asleep, False)
            PyErr_CheckSignals()
        return not load(&hub.closing)

    cdef void announce(self, uint32_t count) noexcept:
        """In a worker: count `count` more replies, and wake the parent if that is all that it waits for."""
        cdef Hub* hub = self.hub
        cdef uint32_t finished = add(&hub.finished, count)
        if load(&hub.parent_asleep) and reached(finished, load(&hub.wake_at)) and swap(&hub.parent_asleep, False):
            wake(&hub.parent_asleep, ANYONE)

    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept:
        """In the parent: wait until the count of replies reaches `wake_at`. A signal can end the wait early."""
        cdef Hub* hub = self.hub
        cdef double since = now()
        with nogil:
            while not reached(load(&hub.finished), wake_at) and now() - since < min(PARENT_SPIN, timeout):
                sched_yield()
            store(&hub.wake_at, wake_at)
            store(&hub.parent_asleep, True)
            if not reached(load(&hub.finished), wake_at):
                sleep(&hub.parent_asleep, True, ANYONE, since, since + timeout)
            store(&hub.parent_asleep, False)


cdef inline bint reached(uint32_t count, uint32_t goal) noexcept nogil:
    return <int32_t>(count - goal) >= 0  # the count wraps around


cdef Py_ssize_t mailboxes_offset(Py_ssize_t workers, Py_ssize_t num_envs) noexcept:
    return round_up(sizeof(Hub) + workers * sizeof(Desk) + num_envs * sizeof(uint32_t), 128)
