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
    cdef bint keeps_misfits

    # Of the reply that is being written.
    cdef Py_ssize_t env_id
    cdef Request request
    cdef uint8_t status
    cdef Writer payload

    cdef int write(self, observation, outcome, extra, info, uint8_t kind) except -1
    cdef int write_row(self, observation, extra, info) except -1
    cdef int write_final(self, observation, info) except -1
    cdef int pack_info(self, info, extra) except -1


cdef class Driver:
    cdef public object env
    cdef readonly object setup
    cdef ResultWriter result
    cdef bint resets_next_step
    cdef bint resets_same_step

    cdef uint8_t kind  # of the row that is being made, as far as that is known
    cdef bint has_ended  # its episode has, and it has not been reset since
    cdef bint is_written  # the result of its latest reset or step is
    cdef bint is_replacement  # of a lost environment, and has not been reset
    cdef object seed  # for the first reset of a replacement

    cpdef tuple reset(self, dict keywords)
    cpdef step(self, action)
    cpdef truncate(self, observation)
    cpdef bint step_after_end(self) except -1
    cpdef blank_outcome(self)
    cpdef finish_step(self, observation, outcome, info, bint has_ended, extra=*)

    cdef int answer_reset(self, dict keywords, uint8_t kind) except -1
    cdef int answer_step(self, action) except -1
    cdef int answer_restart(self, observation, uint8_t last_kind) except -1
    cdef tuple start_episode(self, dict keywords)
