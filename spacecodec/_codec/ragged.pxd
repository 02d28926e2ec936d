from spacecodec._codec.node cimport LeafNode, Tree


cdef class CustomLeaf(LeafNode):
    cdef object space  # None unless Gymnasium has batching functions for it


cdef class RegisteredLeaf(CustomLeaf):
    cdef Tree stand_in
    cdef object encode
    cdef object decode


cdef object writable_blank(Tree tree)
