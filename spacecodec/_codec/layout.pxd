cimport cython
from libc.stdint cimport int64_t

from spacecodec._os.memory cimport Region
from spacecodec._codec.node cimport Leaf, Piece, Tree


cdef struct Header:
    char magic[8]
    int64_t version
    int64_t n
    int64_t ragged_bytes
    char fingerprint[16]

cdef struct Column:
    Py_ssize_t offset
    Py_ssize_t stride


@cython.final
cdef class Layout:
    cdef Tree tree
    cdef Header header
    cdef Column* columns
    cdef Py_ssize_t alignment
    cdef readonly Py_ssize_t nbytes

    cdef int check_memory(self, Region region) except -1
    cdef int lay_out(self, Region region, bint is_zeroed) except -1
    cdef int check_index(self, Py_ssize_t index) except -1
    cdef object stage(self, Leaf leaf, object value, Piece* piece, Region region)
    cdef int write(self, Region region, object value, Py_ssize_t index) except -1
    cdef int write_batch(self, Region region, object batch) except -1
    cdef object decode(self, Leaf leaf, Region region, Py_ssize_t index)
    cdef object read(self, Region region, Py_ssize_t index, bint copy)
    cdef object read_batch(self, Region region, bint copy)


cdef Header read_header(Region region) except *
cdef Layout layout_for(object space, Header* header)
