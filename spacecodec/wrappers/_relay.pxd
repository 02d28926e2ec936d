cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport Tree


cdef list unstack(Tree tree, object batch, Py_ssize_t count)
cdef cnp.ndarray as_array_batch(ArrayLeaf leaf, object batch)


cdef enum Mark:
    # What a row is. The rows that a partial reset leaves alone have no mark.
    NEW = 1  # its observation has not been given before, as a restart's has
    RESET = 2  # the caller asked for this reset
    STEPPED = 4  # it is neither such a reset nor a next-step autoreset
    FIRST = 8  # its observation begins an episode
    AFTER_END = 16  # the environment's row before it ended an episode, and no reset came between
    TERMINATED = 32
    ENDED = 64
    RESTARTED = 128


@cython.final
cdef class Results:
    cdef public object observations
    cdef public object rewards
    cdef public object infos
    cdef object terminations
    cdef object truncations
    cdef Py_ssize_t count
    cdef Py_ssize_t num_envs
    cdef cnp.ndarray env_ids
    cdef cnp.ndarray marks
    cdef uint8_t all_marks

    cdef cnp.ndarray rows_marked(self, uint8_t among, uint8_t marks)
    cdef object final_rows(self)
    cdef object read_finals(self, object space, cnp.ndarray rows)
    cdef int write_finals(self, object space, cnp.ndarray rows, object finals) except -1


cdef inline int64_t id_at(Results results, Py_ssize_t row) noexcept:
    return (<int64_t*>results.env_ids.data)[row]


cdef inline uint8_t mark_at(Results results, Py_ssize_t row) noexcept:
    return (<uint8_t*>results.marks.data)[row]
