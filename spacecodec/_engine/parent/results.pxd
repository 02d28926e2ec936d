cimport cython

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.stream cimport Reader
from spacecodec._engine.transport.frames cimport Frames
from spacecodec._engine.parent.slot cimport Slot


@cython.final
cdef class Observations:
    cdef Tree tree
    cdef Frames frames  # None if observations come in the replies
    cdef bint in_place
    cdef list kept  # by leaf, the arrays that are used again
    cdef Reader* cursors  # scratch, by row: the rest of a packed observation, or NULL if there is none yet

    cdef int choose_frames(self, list slots) except -1
    cdef object batch(self, list slots, bint is_whole)
    cdef object hand_over(self, list slots)
    cdef object stack(self, ArrayLeaf leaf, list slots, object out)
    cdef char* row_in_frame(self, LeafNode leaf, Slot slot) noexcept
    cdef object single(self, Slot slot)


cdef tuple outcomes(list slots)
cdef dict batched_infos(list slots, Py_ssize_t rows, bint by_id)
cdef list separate_infos(list slots)
