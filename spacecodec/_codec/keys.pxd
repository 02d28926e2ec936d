from spacecodec._codec.node cimport Tree


cpdef tuple normalize_keys(object keys)
cdef Tree prune(Tree tree, tuple keys)
