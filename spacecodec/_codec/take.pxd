from spacecodec._codec.node cimport Tree


cdef Tree tree_of(object space)


cdef object take_values(object space, object batch, object idx)
cpdef list unstack(Tree tree, object batch, Py_ssize_t count)
