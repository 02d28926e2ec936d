"""The shared memory of a vector environment, and the ways to wait on it.

It holds a Hub, a Desk for each worker, each worker's queue of the environments that it must serve, and a request
and a reply Mailbox for each environment. Frames may follow.

Both waits go to sleep in the same way: say so, look once more, and only then sleep. The other side does its work
and then looks for sleepers. With sequentially consistent atomics one of the two sees the other.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint32_t

from spacecodec._os.memory cimport map_file, round_up
from spacecodec._os.platform cimport add, load, now, sched_yield, sleep, spread, store, swap, wake

import mmap


cdef uint32_t ANYONE = 0xFFFFFFFFu
cdef uint32_t SPIN_MICROS = 2000

# In seconds.
cdef double LONG_PAUSE = 200e-6
cdef double MIN_BACKOFF = 0.001, MAX_BACKOFF = 1, RELAPSE = 0.015
cdef double STALL = 0.0015  # a yield this long gave a whole time slice to something that does not yield back
cdef double SPREAD_INTERVAL = 0.004
cdef double SIGNAL_CHECK = 0.5  # a signal that lands on another thread does not end a sleep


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

    cdef void adapt_spin(self, double moment) noexcept:
        """In the parent: allow spinning only while nothing else wants the cores.

        The caller may, if its turns between steps are long. So does another program, if yields have stalled: there
        a sleeper is given the core back at once, while a spinner waits for a time slice to end.
        """
        cdef uint32_t stalls = load(&self.hub.stalls)
        if stalls != self.stalls_seen and moment > self.calm_at:
            self.backoff = min(4 * self.backoff, MAX_BACKOFF) if moment < self.calm_at + RELAPSE else MIN_BACKOFF
            self.calm_at = moment + self.backoff
        self.stalls_seen = stalls
        if self.collected_at:
            self.usual_pause += (min(moment - self.collected_at, 4 * LONG_PAUSE) - self.usual_pause) / 8
            self.collected_at = 0
        cdef uint32_t allowed = SPIN_MICROS if self.usual_pause < LONG_PAUSE and moment > self.calm_at else 0
        if load(&self.hub.spin_micros) != allowed:
            store(&self.hub.spin_micros, allowed)

    cdef void spin(self, Count* count, uint32_t goal, double since, double limit) noexcept nogil:
        """Wait for a while for `count` to reach `goal`, and report a stall if spinning made us late for it."""
        cdef double before = since, moment = since
        while not reached(load(&count.value), goal):
            if moment - since >= min(limit, 1e-6 * load(&self.hub.spin_micros)):
                return
            sched_yield()  # with more processes than cores, a bare spin would starve those that have work
            before, moment = moment, now()
        if moment - before > STALL and <int32_t>(micros(moment) - load(&count.changed_at)) > 1e6 * STALL:
            add(&self.hub.stalls, 1)

    cdef void ring(self, uint32_t sleepers) noexcept:
        add(&self.hub.bell, 1)
        wake(&self.hub.bell, sleepers)

    cdef bint await_work(self, Py_ssize_t worker, uint32_t answered) except -1:
        """In a worker: wait for a request. Returns False if it should stop instead."""
        cdef Hub* hub = self.hub
        cdef Desk* desk = self.desks + worker
        cdef double since = now()
        cdef uint32_t bell
        if since > self.next_spread and load(&hub.spin_micros):
            self.next_spread = since + SPREAD_INTERVAL
            spread(worker, len(self.shares))
        with nogil:
            self.spin(&desk.posted, answered + 1, since, INFINITY)
        while load(&desk.posted.value) == answered and not load(&hub.closing):
            with nogil:
                bell = load(&hub.bell)
                store(&desk.asleep, True)
                if load(&desk.posted.value) == answered and not load(&hub.closing):
                    sleep(&hub.bell, bell, bell_bit(worker), since, now() + SIGNAL_CHECK)
                store(&desk.asleep, False)
            PyErr_CheckSignals()
        return not load(&hub.closing)

    cdef void announce(self, uint32_t count) noexcept:
        """In a worker: count `count` more replies, and wake the parent if that is all that it waits for."""
        cdef Hub* hub = self.hub
        stamp(&hub.finished, now())
        cdef uint32_t finished = add(&hub.finished.value, count)
        if load(&hub.parent_asleep) and reached(finished, load(&hub.wake_at)) and swap(&hub.parent_asleep, False):
            wake(&hub.parent_asleep, ANYONE)

    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept:
        """In the parent: wait until the count of replies reaches `wake_at`. A signal can end the wait early."""
        cdef Hub* hub = self.hub
        cdef double since = now()
        with nogil:
            self.spin(&hub.finished, wake_at, since, timeout)
            store(&hub.wake_at, wake_at)
            store(&hub.parent_asleep, True)
            if not reached(load(&hub.finished.value), wake_at):
                sleep(&hub.parent_asleep, True, ANYONE, since, since + timeout)
            store(&hub.parent_asleep, False)


cdef inline bint reached(uint32_t count, uint32_t goal) noexcept nogil:
    return <int32_t>(count - goal) >= 0  # the count wraps around


cdef Py_ssize_t mailboxes_offset(Py_ssize_t workers, Py_ssize_t num_envs) noexcept:
    return round_up(sizeof(Hub) + workers * sizeof(Desk) + num_envs * sizeof(uint32_t), 128)
