cimport cython
from libc.stdint cimport int64_t, uint32_t

from spacecodec._os.memory cimport Region
from spacecodec._os.platform cimport publish


cdef struct Count:
    uint32_t value
    uint32_t changed_at  # in microseconds, which wrap around

# Each group of words has 128 bytes to itself, as processors fetch cache lines in pairs.
cdef struct Hub:
    uint32_t bell  # every sleeping worker waits on this word, so that one system call wakes any number
    uint32_t closing
    uint32_t spin_micros  # how long an idle worker looks for work before it sleeps
    uint32_t _parent_writes[29]
    Count finished  # of replies; only a hint of when to look at the desks
    uint32_t wake_at
    uint32_t parent_asleep
    uint32_t stalls  # counts the times that spinning lost a core to some other program
    uint32_t _workers_write[27]

cdef struct Desk:
    Count posted
    uint32_t _parent_writes[30]
    uint32_t answered
    uint32_t asleep
    uint32_t _worker_writes[30]

cdef struct Mailbox:
    int64_t size  # IN_PIPE if the bytes did not fit
    char data[1]

cdef enum:
    IN_PIPE = -1


@cython.final
cdef class Board:
    cdef readonly tuple geometry
    cdef list shares
    cdef Py_ssize_t num_envs
    cdef Py_ssize_t request_bytes
    cdef Py_ssize_t reply_bytes
    cdef readonly Py_ssize_t nbytes
    cdef readonly Region region
    cdef Hub* hub
    cdef Desk* desks
    cdef uint32_t* queues
    cdef char* mailboxes

    cdef double next_spread
    cdef double collected_at  # when the parent last looked for replies, until its next request
    cdef double usual_pause
    cdef uint32_t stalls_seen
    cdef double backoff
    cdef double calm_at

    cdef void adapt_spin(self, double moment) noexcept
    cdef void spin(self, Count* count, uint32_t goal, double since, double limit) noexcept nogil
    cdef void ring(self, uint32_t sleepers) noexcept
    cdef bint await_work(self, Py_ssize_t worker, uint32_t answered) except -1
    cdef void announce(self, uint32_t count) noexcept
    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept


cdef inline void stamp(Count* count, double moment) noexcept nogil:
    publish(&count.changed_at, micros(moment))


cdef inline uint32_t micros(double moment) noexcept nogil:
    return <uint32_t><int64_t>(1e6 * moment)


cdef inline uint32_t bell_bit(Py_ssize_t worker) noexcept nogil:
    return 1u << (worker % 32)


cdef inline Mailbox* request_box(Board board, Py_ssize_t env_id) noexcept:
    return <Mailbox*>(board.mailboxes + env_id * (board.request_bytes + board.reply_bytes))


cdef inline Mailbox* reply_box(Board board, Py_ssize_t env_id) noexcept:
    return <Mailbox*>(<char*>request_box(board, env_id) + board.request_bytes)
