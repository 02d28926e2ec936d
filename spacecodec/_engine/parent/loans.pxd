cimport cython
from libc.stdint cimport int32_t

from spacecodec._codec.layout cimport Layout
from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._os.platform cimport Handle, MemoryFile, Region


@cython.final
cdef class Loans:
    cdef Layout layout
    cdef Batches batches
    cdef MemoryFile file
    cdef Handle pagemap
    cdef list leaves  # those that are large enough in a whole batch
    cdef Region mapping  # kept from loan to loan, so that reading it takes no page faults
    cdef list loans
    cdef int pause
    cdef bytearray storage
    cdef int32_t* anchors  # by environment, the oldest place in the ring that it may be using, or -1
    cdef object __weakref__

    cdef list current(self)
    cdef unsigned int on_loan(self) except? 0
    cdef Region lend(self, Py_ssize_t first, Py_ssize_t count)
    cdef bint suits_ring(self, Py_ssize_t count) except -1
    cdef bint reserve_places(self, EnvIds ids) except -1
    cdef void note_places(self, Py_ssize_t start, Py_ssize_t stop, bint in_ring) noexcept


cdef Loans loans_for(Layout layout, Batches batches, MemoryFile file)
