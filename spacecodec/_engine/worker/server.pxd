cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.layout cimport Layout
from spacecodec._engine.protocol.batches cimport Batches, Span
from spacecodec._engine.protocol.requests cimport Request
from spacecodec._wire.values cimport Reader, Writer


@cython.final
cdef class ResultWriter:
    cdef Batches batches
    cdef Layout observations
    cdef Layout outcomes
    cdef bint batch_infos
    cdef bint keeps_misfits

    # Of the reply that is being written.
    cdef Py_ssize_t env_id
    cdef Py_ssize_t slot  # of the observation, or -1 until it has taken a place in the ring
    cdef Span rows
    cdef Request request
    cdef uint8_t status
    cdef bint has_result  # the environment has given one, even if it cannot be written
    cdef Writer payload

    cdef int write(self, observation, outcome, extra, info, uint8_t kind) except -1
    cdef object write_outcomes(self, outcomes)
    cdef void write_kinds(self, const char* kinds) noexcept
    cdef int write_row(self, observation, extra, info) except -1
    cdef int write_final(self, observation, info) except -1
    cdef int pack_info(self, info, extra) except -1


cdef class Driver:
    cdef public object env
    cdef readonly object setup
    cdef dict before_autoreset  # functions of the environment for a same-step autoreset to call, with their results
    cdef ResultWriter writer
    cdef bint resets_next_step
    cdef bint resets_same_step

    cdef uint8_t kind  # of the row that is being made, as far as that is known
    cdef bint has_ended  # the episode has ended, and no reset has followed
    cdef bint has_unwritten_reset  # the environment was reset, and no row has shown that yet
    cdef bint is_replacement  # it stands in for a lost environment, and has not been reset
    cdef object seed  # for the first reset of a replacement

    cpdef tuple reset(self, dict keywords)
    cpdef step(self, action)
    cpdef write_restart(self, observation)
    cpdef bint step_after_end(self) except -1
    cpdef blank_outcome(self)
    cpdef write_step(self, observation, outcome, info, bint has_ended, extra=*)

    cdef int set_again(self, str name, function, arguments) except -1
    cdef int answer_reset(self, dict keywords, uint8_t kind) except -1
    cdef int answer_step(self, action) except -1
    cdef int answer_restart(self, Reader* last) except -1
    cdef tuple start_episode(self, dict keywords)
    cdef int write(self, observation, outcome, extra, info) except -1
