cimport cython

from spacecodec._codec.layout cimport Layout
from spacecodec._os.memory cimport Region
from spacecodec._codec.node cimport LeafNode


@cython.final
cdef class Frames:
    cdef Layout layout
    cdef Py_ssize_t start
    cdef Py_ssize_t frame_bytes
    cdef readonly Py_ssize_t nbytes
    cdef Region region
    cdef int fd
    cdef int pagemap
    cdef list mappings  # by frame: a private mapping, kept from loan to loan so that reading it takes no page faults
    cdef list loans  # by frame: a weak reference to what the caller's views hold
    cdef int pause
    cdef object __weakref__

    cdef char* row(self, int frame, LeafNode leaf, Py_ssize_t env_id) noexcept
    cdef unsigned int on_loan(self) except? 0
    cdef Region lend(self, int frame)
    cdef Region map_frame(self, int frame)
    cdef bint can_see_writes(self) except -1


cdef enum:
    FRAMES = 5
