cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.layout cimport Layout
from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.requests cimport Request
from spacecodec._wire.values cimport Writer


@cython.final
cdef class ResultWriter:
    cdef Batches batches
    cdef Layout observations
    cdef Layout outcomes
    cdef bint batch_infos

    # Of the reply that is being written.
    cdef Py_ssize_t env_id
    cdef Request request
    cdef uint8_t status
    cdef Writer payload

    cpdef write(self, observation, outcome, info)
    cpdef write_final(self, observation, info)
    cdef int pack_info(self, object info) except -1
    cdef int pack_as_given(self, object value) except -1


cdef class Driver:
    cdef public object env

    cpdef reset(self, dict keywords, ResultWriter result)
    cpdef reset_as_step(self, dict keywords, ResultWriter result)
    cpdef step(self, action, ResultWriter result)
    cpdef revive(self, observation, ResultWriter result)
