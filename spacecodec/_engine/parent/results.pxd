cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.spares cimport Spares
from spacecodec._engine.parent.loans cimport Loans
from spacecodec._engine.protocol.batches cimport Batches, EnvIds, RowFormat, RowFormats
from spacecodec._engine.protocol.requests cimport Request
from spacecodec._wire.values cimport Reader


@cython.final
cdef class FormatChooser:
    cdef RowFormats formats
    cdef uint8_t current
    cdef Py_ssize_t misses
    cdef RowFormat candidate

    cdef int observe(self, Py_ssize_t in_columns, Py_ssize_t in_payloads, const Reader* example) except -1


cdef struct Sections:
    # Of a payload. The bytes of the observation are NULL for an environment that has none yet.
    Reader final_info
    Reader final_observation
    Reader info
    Reader observation


@cython.final
cdef class LastResults:
    cdef Batches batches
    cdef Layout observations
    cdef Layout outcomes
    cdef Loans loans  # or None
    cdef bint wants_ring  # the last batch was a part, and could have been lent from there
    cdef Spares spares
    cdef FormatChooser info_chooser
    cdef object steady_infos  # the InfoBatch that is kept from the last batch whose infos all had one format
    cdef list reused  # with `copy=False`, the arrays that each whole batch is copied into; else None
    cdef bint is_shared  # the workers write these very batches
    cdef bint in_place

    # By environment.
    cdef bytearray storage
    cdef uint8_t* last_buffers  # the buffer that holds the observation
    cdef uint8_t* statuses
    cdef uint8_t* info_formats  # 0 unless the info is in columns
    cdef uint8_t* row_kinds  # by row
    cdef list payloads
    cdef EnvIds slots  # scratch

    cdef int choose_buffers(self, EnvIds ids, Request request, Request* requests, bint any_abandoned) except -1
    cdef dict accept(self, EnvIds ids, const Request* requests)
    cdef int blank_if_torn(self, Py_ssize_t env_id) except -1
    cdef Sections sections(self, Py_ssize_t env_id) except *
    cdef object value_at(self, Py_ssize_t slot, Reader* rest)
    cdef bytes packed(self, Py_ssize_t env_id)
    cdef object batch(self, EnvIds ids, bint is_whole)
    cdef EnvIds last_slots(self, EnvIds ids)
    cdef Py_ssize_t last_slot(self, Py_ssize_t env_id) noexcept
