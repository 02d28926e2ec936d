cimport numpy as cnp

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode
from spacecodec._codec.shapes cimport Shape


cdef list rows_of(LeafNode leaf, object batch, const Shape* shape)
cdef object batch_of(LeafNode leaf, list rows, const Shape* shape)
cdef cnp.ndarray fit_rows(ArrayLeaf leaf, object batch, const Shape* shape)
cdef int find_shape(LeafNode leaf, object batch, Py_ssize_t ndim, Shape* shape) except -1
