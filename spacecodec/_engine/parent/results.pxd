cimport cython
from libc.stdint cimport uint8_t

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.selection cimport Selection
from spacecodec._engine.parent.rows cimport FormatChooser, InfoBatch
from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._engine.protocol.requests cimport Request
from spacecodec._os.platform cimport Handle, MemoryFile, Region
from spacecodec._wire.values cimport Reader


@cython.final
cdef class Loans:
    cdef MemoryFile file
    cdef Handle pagemap
    cdef Py_ssize_t size
    cdef list pages  # by buffer: the offset and size of the pages of each leaf that is lent
    cdef list mappings  # by buffer: a private mapping, kept from loan to loan so that reading it takes no page faults
    cdef list loans  # by buffer: a weak reference to what the caller's views hold
    cdef int pause
    cdef object __weakref__

    cdef unsigned int on_loan(self) except? 0
    cdef Region loan_of(self, int buffer)
    cdef Region lend(self, int buffer)
    cdef Region new_mapping(self)
    cdef bint can_see_writes(self) except -1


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
    cdef Loans loans
    cdef FormatChooser info_chooser
    cdef InfoBatch steady_infos  # kept from the last batch whose infos all had one format
    cdef list reused  # with `copy=False`, the arrays that each whole batch is copied into; else None
    cdef bint in_place

    # By environment.
    cdef bytearray storage
    cdef uint8_t* last_buffers  # the buffer that holds the observation
    cdef uint8_t* statuses
    cdef uint8_t* info_formats  # 0 unless the info is in columns
    cdef list payloads
    cdef EnvIds slots  # scratch

    cdef int choose_buffers(self, EnvIds ids, Request request, Request* requests) except -1
    cdef dict accept(self, EnvIds ids, const Request* requests)
    cdef int blank_if_torn(self, Py_ssize_t env_id) except -1
    cdef Sections sections(self, Py_ssize_t env_id) except *
    cdef object value_at(self, Py_ssize_t buffer, Py_ssize_t env_id, Reader* rest)
    cdef object observation(self, Py_ssize_t env_id)
    cdef object batch(self, EnvIds ids, bint is_whole)
    cdef Selection select_rows(self, EnvIds ids)
