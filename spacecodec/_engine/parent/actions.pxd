from spacecodec._codec.node cimport Tree
from spacecodec._wire.stream cimport Reader


cdef int pack_actions(Tree tree, object actions, list slots) except -1
cdef object unpack_action(Tree tree, Reader* source)
