cimport cython
from libc.stdint cimport int64_t

from spacecodec._wire.values cimport Reader, Writer


cdef struct Piece:
    # Bytes that are ready to be copied into a slot.
    const char* data
    Py_ssize_t size
    int64_t scratch  # holds a converted scalar


cdef class Node:
    cdef tuple arguments
    cdef readonly tuple path

    cdef int bind(self, tuple path, list leaves) except -1
    cdef int split(self, object value, list parts) except -1
    cdef object join(self, list parts)
    cdef bint point(self, object value, Piece* pieces) noexcept


cdef class LeafNode(Node):
    cdef Py_ssize_t index
    cdef bint is_array
    cdef bint is_unambiguous  # a value is never mistaken for a batch of one
    cdef bint batches_itself  # by functions that are registered with Gymnasium
    cdef readonly Py_ssize_t packed_size  # -1 where it depends on the value

    cdef int pack(self, object value, Writer out) except -1
    cdef object unpack(self, Reader* source)
    cdef object blank(self)

    cdef list unbatch(self, object batch)
    cdef object rebatch(self, list values)
    cdef Py_ssize_t pack_batch(self, object batch, Writer out) except -1
    cdef object unpack_batch(self, Reader* source, Py_ssize_t count)


@cython.final
cdef class Tree:
    cdef readonly Node root
    cdef readonly list leaves
    cdef readonly bytes fingerprint
    cdef readonly Py_ssize_t array_bytes
    cdef readonly Py_ssize_t packed_size

    cdef list split(self, object value)
    cdef int pack(self, object value, Writer out) except -1
    cdef object unpack(self, Reader* source)
    cdef object blank(self)
    cdef Py_ssize_t pack_batch(self, object batch, Writer out) except -1
    cdef object unpack_batch(self, Reader* source, Py_ssize_t count)


cdef bint has_members(object batch) except -1


cpdef tuple normalize_keys(object keys)
cdef Tree prune(Tree tree, tuple keys)
