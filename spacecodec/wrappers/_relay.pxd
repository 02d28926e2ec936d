cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf


cdef cnp.ndarray as_array_batch(ArrayLeaf leaf, object batch)


@cython.final
cdef class Results:
    cdef public object observations
    cdef public object rewards
    cdef public object infos
    cdef object terminations
    cdef object truncations
    cdef Py_ssize_t count
    cdef Py_ssize_t num_envs
    cdef readonly cnp.ndarray env_ids
    cdef readonly cnp.ndarray kinds  # a RowKind for each row, or 0 for one that a partial reset has left alone
    cdef uint8_t all_kinds
    cdef cnp.ndarray terminated  # `terminations` as a plain array
    cdef dict agent_kinds  # where results are by agent, the kinds of each one's rows; else None

    cdef cnp.ndarray rows_with(self, uint8_t among, uint8_t kind)
    cdef object pick(self, object space, object batch, cnp.ndarray rows)
    cdef object final_rows(self)
    cdef object read_finals(self, object space, cnp.ndarray rows)
    cdef int write_finals(self, object space, cnp.ndarray rows, object finals) except -1


cdef inline int64_t id_at(Results results, Py_ssize_t row) noexcept:
    return (<int64_t*>results.env_ids.data)[row]


cdef inline uint8_t kind_at(Results results, Py_ssize_t row) noexcept:
    return (<uint8_t*>results.kinds.data)[row]
