cimport numpy as cnp

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport Tree


cdef object stack(Tree tree, list values, object model)
cdef list unstack(Tree tree, object batch, Py_ssize_t count)
cdef object pick(Tree tree, object batch, cnp.ndarray rows)
cdef object replace(Tree tree, object batch, cnp.ndarray rows, object others)
cdef cnp.ndarray rows_in(ArrayLeaf leaf, object batch)
