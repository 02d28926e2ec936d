cimport cython
from libc.stdint cimport int64_t, uint32_t

from spacecodec._memory cimport Region


# Each group of words has 128 bytes to itself, as processors fetch cache lines in pairs.
cdef struct Hub:
    uint32_t bell  # every sleeping worker waits on this word, so that one system call wakes any number
    uint32_t closing
    uint32_t spin_micros  # how long an idle worker looks for work before it sleeps
    uint32_t _parent_writes[29]
    uint32_t finished  # counts replies; only a hint of when to look at the desks
    uint32_t wake_at
    uint32_t parent_asleep
    uint32_t stalls  # counts the times that spinning lost a core to some other program
    uint32_t _workers_write[28]

cdef struct Desk:
    uint32_t posted
    uint32_t _parent_writes[31]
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

    cdef void adapt_spin(self) noexcept
    cdef void spin(self, uint32_t* count, uint32_t goal, double since, double limit) noexcept nogil
    cdef void ring(self, uint32_t sleepers) noexcept
    cdef bint await_work(self, Py_ssize_t worker, uint32_t answered) except -1
    cdef void announce(self, uint32_t count) noexcept
    cdef void await_replies(self, uint32_t wake_at, double timeout) noexcept


cdef inline uint32_t bell_bit(Py_ssize_t worker) noexcept nogil:
    return 1u << (worker % 32)


cdef inline Mailbox* request_box(Board board, Py_ssize_t env_id) noexcept:
    return <Mailbox*>(board.mailboxes + env_id * (board.request_bytes + board.reply_bytes))


cdef inline Mailbox* reply_box(Board board, Py_ssize_t env_id) noexcept:
    return <Mailbox*>(<char*>request_box(board, env_id) + board.request_bytes)
