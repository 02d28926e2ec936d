from spacecodec._codec.node cimport Leaf, Tree


cdef class CustomLeaf(Leaf):
    cdef object space  # None unless Gymnasium has batching functions for it


cdef class RegisteredLeaf(CustomLeaf):
    cdef Tree stand_in
    cdef object encode
    cdef object decode
