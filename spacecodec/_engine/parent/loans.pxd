cimport cython

from spacecodec._codec.layout cimport Layout
from spacecodec._codec.node cimport LeafNode
from spacecodec._os.memory cimport MemoryFile, Region
from spacecodec._os.platform cimport Handle


cdef enum:
    MIN_LOAN_BYTES = 1 << 18  # below this, copying a leaf's batch is faster than lending it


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


cdef Loans loans_for(Layout layout, MemoryFile file)


cdef inline bint is_lent(LeafNode leaf, Py_ssize_t num_envs) noexcept:
    return leaf.is_array and num_envs * leaf.packed_size >= MIN_LOAN_BYTES
