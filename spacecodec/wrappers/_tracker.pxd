cimport cython
cimport numpy as cnp
from libc.stdint cimport uint8_t


cdef cnp.ndarray flags(object given, Py_ssize_t count)


@cython.final
cdef class InferredKinds:
    cdef bytearray row_kinds
    cdef bytearray beneath
    cdef bint is_next_step, is_same_step

    cdef int note_resets(self, object rows) except -1
    cdef int note_steps(self, cnp.ndarray env_ids, terminations, truncations, bint may_have_resets) except -1


@cython.final
cdef class RowTracker:
    cdef object env
    cdef object source  # the nearest vector environment or wrapper of ours beneath, or None
    cdef bytearray source_kinds
    cdef InferredKinds inferred  # None where those of `source` serve as they are
    cdef bytearray kinds
    cdef tuple by_agent  # over a ParallelVectorEnv, its agents and their kinds; else None

    cdef cnp.ndarray counts  # of the rows that each environment has made. Without a `source`, we keep them
    cdef cnp.ndarray seen  # what `counts` were at the wrapper's last rows, or None before its first call
    cdef Py_ssize_t size  # how many of the wrapper's rows are one environment's, as over AgentsAsEnvs
    cdef bint resets_unseen  # the wrapper has a `reset` of its own, which so far has gone round ours

    cdef int connect(self, object wrapper) except -1
    cdef int reconnect_if_stale(self, object wrapper) except -1
    cdef int begin(self) except -1
    cdef int note_arrival(self, object wrapper, cnp.ndarray env_ids) except -1
    cdef int note_seen(self, cnp.ndarray env_ids) except -1
    cdef int note_failure(self, object error, object rows) except -1
    cdef list behind(self, cnp.ndarray env_ids)
    cdef int catch_up(self, object wrapper, object actions, cnp.ndarray env_ids) except -1
    cdef object rows_where(self, cnp.ndarray env_ids, uint8_t bit, bint is_set)


cdef inline object mask_for(object rows, object key):
    """Of what `rows_where` gave, the mask for the part of a batch under `key`."""
    return (<dict>rows).get(key, (<dict>rows)[None]) if type(rows) is dict else rows
