from spacecodec._codec.node cimport Tree


cdef Tree tree_of(object space)
