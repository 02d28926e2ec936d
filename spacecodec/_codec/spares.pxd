cimport cython

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.selection cimport Shape


@cython.final
cdef class Spares:
    cdef Py_ssize_t leaves, least
    cdef dict idle  # lists of memory, by its size

    cdef object batch(self, ArrayLeaf leaf, const Shape* shape, Py_ssize_t count)
