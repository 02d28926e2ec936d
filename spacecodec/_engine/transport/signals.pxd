cimport cython
from libc.stdint cimport uint32_t

from spacecodec._engine.transport.channel cimport Channels
from spacecodec._os.platform cimport Handle


cdef struct Counter:
    uint32_t value
    uint32_t changed_at  # in microseconds, which wrap around

# Each group of words has 128 bytes to itself, as processors fetch cache lines in pairs.
cdef struct CommonWords:
    uint32_t wake_ups  # every worker that sleeps on a word takes this one, so that one system call wakes any number
    uint32_t closing
    uint32_t may_spin
    uint32_t _parent_writes[29]
    Counter finished  # of replies; only a hint of when to look at the workers' own counts
    uint32_t wake_at
    uint32_t parent_asleep
    uint32_t stalls  # counts the times that spinning lost a core to some other program
    uint32_t _workers_write[27]

cdef struct WorkerWords:
    Counter posted  # runs
    uint32_t _parent_writes[30]
    uint32_t answered  # environments
    uint32_t asleep  # 0, or `asleep_after` the runs that it has taken
    uint32_t _worker_writes[30]


@cython.final
cdef class Signals:
    cdef CommonWords* common
    cdef WorkerWords* workers
    cdef Py_ssize_t count
    cdef double next_spread
    cdef Handle parent_bell
    cdef Handle own_bell  # in a worker
    cdef Channels channels  # in the parent, with the workers' bells

    cdef uint32_t publish_runs(self, Py_ssize_t worker, uint32_t before, uint32_t posted, double moment) noexcept
    cdef void wake_workers(self, uint32_t sleepers) noexcept
    cdef void dismiss(self) noexcept
    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept
    cdef bint await_work(self, Py_ssize_t worker, uint32_t taken) except -1
    cdef void sleep_until_work(self, Py_ssize_t worker, uint32_t taken) noexcept nogil
    cdef void announce(self, uint32_t count) noexcept
    cdef void spin(self, Counter* counter, uint32_t goal, double since, double limit) noexcept nogil
