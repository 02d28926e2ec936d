cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint32_t, uint8_t

from spacecodec._codec.table cimport Columns, Table


cdef enum:
    # In place of the position of a neighbour.
    NONE = -1  # the episode has no such transition
    LOST = -2  # it had earlier ones, which have been overwritten or were never seen
    RUNNING = -2  # less an environment's id: its next transition will follow

cdef packed struct Link:
    uint32_t observation, next_observation  # slots
    int32_t previous, following  # positions
    uint8_t terminated, truncated

cdef struct Cursor:
    # Where an environment stands.
    int64_t observation  # its slot, or NONE
    int64_t writer  # which recorder opened the episode, or 0
    int32_t previous
    bint has_ended


@cython.final
cdef class Ring:
    cdef readonly Table observations, choices
    cdef public Table rewards
    cdef list extras
    cdef readonly Py_ssize_t capacity, num_envs, count
    cdef readonly int64_t added
    cdef readonly cnp.ndarray links, sums
    cdef readonly double highest
    cdef public object bits
    cdef Py_ssize_t head, fresh, freed
    cdef cnp.ndarray cursors, free, everyone, scratch
    cdef int64_t* slots  # two lists in `scratch`, for the rows that are being written
    cdef int64_t* others
    cdef object acquire, release
    cdef bint is_busy, is_wanted

    cdef int enter(self) except -1
    cdef object checked(self, extras)
    cdef Columns stage_rewards(self, rewards, Py_ssize_t count)
    cdef int reserve(self, Py_ssize_t count) except -1
    cdef int64_t open(self, Py_ssize_t env_id, int32_t previous, int64_t writer) except -1
    cdef int64_t append(self, Py_ssize_t env_id) except -1
    cdef void end(self, Py_ssize_t env_id, bint terminated, bint truncated) noexcept
    cdef double* priorities(self) except NULL


cdef cnp.ndarray as_flags(str name, flags, Py_ssize_t count)


cdef inline Link* link_at(Ring ring, Py_ssize_t position) noexcept:
    return <Link*>ring.links.data + position


cdef inline Cursor* cursor_of(Ring ring, Py_ssize_t env_id) noexcept:
    return <Cursor*>ring.cursors.data + env_id


cdef inline Py_ssize_t position_of(Ring ring, Py_ssize_t rank) noexcept:
    """Of the transition that has `rank` older ones."""
    rank += ring.head - ring.count
    return rank + ring.capacity * (rank < 0)


cdef inline int64_t id_of(Ring ring, Py_ssize_t position) noexcept:
    return ring.added + position - ring.head - ring.capacity * (position >= ring.head)
