cimport cython

from spacecodec._leaves cimport ArrayLeaf
from spacecodec._node cimport Tree
from spacecodec.vector._frames cimport Frames
from spacecodec.vector._slot cimport Slot


@cython.final
cdef class Observations:
    cdef Tree tree
    cdef Frames frames  # None if observations come in the replies
    cdef bint in_place
    cdef list kept

    cdef int choose_frames(self, list slots) except -1
    cdef object batch(self, list slots, bint is_whole)
    cdef object hand_over(self, list slots)
    cdef object stack(self, ArrayLeaf leaf, list slots, object out)
    cdef object single(self, Slot slot)


cdef tuple outcomes(list slots)
cdef dict batched_infos(list slots, Py_ssize_t rows, bint by_id)
cdef list separate_infos(list slots)
