cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport Tree
from spacecodec._engine.protocol.formats cimport RowFormats
from spacecodec._os.memory cimport Region


@cython.final
cdef class Batches:
    cdef readonly object geometry
    cdef Py_ssize_t num_envs
    cdef Region memory
    cdef Region observations  # at the start of the memory
    cdef Region outcomes
    cdef RowFormats action_formats
    cdef RowFormats info_formats

    # By environment.
    cdef uint8_t* statuses
    cdef double* finish_times  # only of requests with `report_each`
    cdef double* step_seconds
    cdef list request_payloads
    cdef list reply_payloads


cdef Layout observation_layout(Tree tree, Py_ssize_t num_envs)
cdef Layout outcome_layout(Tree tree, Py_ssize_t num_envs)
