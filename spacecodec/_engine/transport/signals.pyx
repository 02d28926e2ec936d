"""The words in shared memory by which the parent and the workers wait for each other.

Both waits go to sleep in the same way: say so, look once more, and only then sleep. The other side does its work
and then looks for sleepers. With sequentially consistent atomics one of the two sees the other.

A worker's bell may be its socket, where a ring must never fall among the bytes of a message. So the parent rings only
for a worker that has taken all earlier runs, and with them all their messages, and before it sends the next. Whoever
clears `asleep` decides: if that is the parent, there is exactly one ring, and the worker takes it before going on.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uint32_t

from spacecodec._os.platform cimport (
    add, give_way, load, now, publish, sc_ring, sleep, spread, store, swap, swap_if, take_ring, wake,
)


cdef uint32_t ANYONE = 0xFFFFFFFFu

# In seconds.
cdef double SPIN = 0.002
cdef double STALL = 0.0015  # a yield this long gave a whole time slice to something that does not yield back
cdef double SPREAD_INTERVAL = 0.004
cdef double SIGNAL_CHECK = 0.5  # a signal that lands on another thread does not end a sleep


@cython.final
cdef class Signals:
    # The parent's side.

    cdef uint32_t publish_runs(self, Py_ssize_t worker, uint32_t before, uint32_t posted, double moment) noexcept:
        """Returns the bit to pass to `wake_workers` if the worker is asleep, and else 0."""
        cdef WorkerWords* words = self.workers + worker
        publish(&words.posted.changed_at, micros(moment))
        store(&words.posted.value, posted)
        if not load(&words.asleep) or not swap_if(&words.asleep, asleep_after(before), 0):
            return 0
        self.channels.ring(worker)
        return sleeper_bit(worker)

    cdef void wake_workers(self, uint32_t sleepers) noexcept:
        add(&self.common.wake_ups, 1)
        wake(&self.common.wake_ups, sleepers)

    cdef void dismiss(self) noexcept:
        """Tell every worker to stop once it has finished its current request. Their sockets are shut already."""
        cdef Py_ssize_t worker
        store(&self.common.closing, True)
        for worker in range(self.count):
            if load(&self.workers[worker].asleep):  # one that is being started has a greeting to read
                self.channels.ring(worker)
        self.wake_workers(ANYONE)

    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept:
        """Wait until the count of replies reaches `wake_at`. A signal can end the wait early."""
        cdef CommonWords* common = self.common
        cdef double since = now()
        with nogil:
            self.spin(&common.finished, wake_at, since, min(timeout, SPIN))
            if not reached(load(&common.finished.value), wake_at):
                store(&common.wake_at, wake_at)
                store(&common.parent_asleep, True)
                if not reached(load(&common.finished.value), wake_at):
                    sleep(&common.parent_asleep, True, ANYONE, self.parent_bell, max(since + timeout - now(), 0))
                store(&common.parent_asleep, False)

    # A worker's side.

    cdef bint await_work(self, Py_ssize_t worker, uint32_t taken) except -1:
        """Wait until more than `taken` runs have been posted. Returns False if the worker should stop instead."""
        cdef CommonWords* common = self.common
        cdef WorkerWords* words = self.workers + worker
        cdef double since = now()
        with nogil:
            self.spin(&words.posted, taken + 1, since, SPIN)
        while load(&words.posted.value) == taken and not load(&common.closing):
            with nogil:
                self.sleep_until_work(worker, taken)
            PyErr_CheckSignals()
        # Only with a request in hand, when the caller is waiting for us and cannot be pinning us.
        if since > self.next_spread and load(&common.may_spin):
            self.next_spread = since + SPREAD_INTERVAL
            spread(worker, self.count)
        return not load(&common.closing)

    cdef void sleep_until_work(self, Py_ssize_t worker, uint32_t taken) noexcept nogil:
        cdef WorkerWords* words = self.workers + worker
        cdef uint32_t wake_ups = load(&self.common.wake_ups)
        cdef bint has_ring = False
        store(&words.asleep, asleep_after(taken))
        if load(&words.posted.value) == taken and not load(&self.common.closing):
            has_ring = sleep(&self.common.wake_ups, wake_ups, sleeper_bit(worker), self.own_bell, SIGNAL_CHECK)
        if not swap(&words.asleep, 0) and not has_ring:
            take_ring(self.own_bell)

    cdef void announce(self, uint32_t count) noexcept:
        """Count `count` more replies, and wake the parent if that is all that it waits for."""
        cdef CommonWords* common = self.common
        publish(&common.finished.changed_at, micros(now()))
        cdef uint32_t finished = add(&common.finished.value, count)
        if load(&common.parent_asleep) and reached(finished, load(&common.wake_at)):
            if swap(&common.parent_asleep, False):
                sc_ring(self.parent_bell)
                wake(&common.parent_asleep, ANYONE)

    cdef void spin(self, Counter* counter, uint32_t goal, double since, double limit) noexcept nogil:
        """Wait for a while for `counter` to reach `goal`, and report a stall if spinning made us late for it."""
        cdef double before = since, moment = since
        while not reached(load(&counter.value), goal):
            if moment - since >= limit or not load(&self.common.may_spin):
                return
            give_way()  # with more processes than cores, a bare spin would starve those that have work
            before, moment = moment, now()
        if moment - before > STALL and <int32_t>(micros(moment) - load(&counter.changed_at)) > 1e6 * STALL:
            add(&self.common.stalls, 1)


cdef inline bint reached(uint32_t count, uint32_t goal) noexcept nogil:
    return <int32_t>(count - goal) >= 0  # the count wraps around


cdef inline uint32_t micros(double moment) noexcept nogil:
    return <uint32_t><int64_t>(1e6 * moment)


cdef inline uint32_t asleep_after(uint32_t runs) noexcept nogil:
    return 2 * runs + 1  # never 0


cdef inline uint32_t sleeper_bit(Py_ssize_t worker) noexcept nogil:
    return 1u << (worker % 32)
