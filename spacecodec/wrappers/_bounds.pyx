"""Clipping, and functions of the Boxes in a batch of actions."""

cimport cython
cimport numpy as cnp
from cython cimport floating

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.arrays cimport cast, new_array
from spacecodec.wrappers._batches cimport rows_in

import numpy as np

from spacecodec._codec.compile import compile_space

cnp.import_array()

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)


@cython.final
@cython.auto_pickle(True)
cdef class Clip:
    """`np.clip` of a batch, without its overhead. The bounds have the shape of a row, or are one number each."""

    cdef cnp.ndarray low
    cdef cnp.ndarray high

    def __init__(self, low, high):
        low, high = np.broadcast_arrays(low, high)
        self.low, self.high = [np.array(bound.reshape(()) if bound.size == 1 else bound) for bound in (low, high)]

    def __call__(self, cnp.ndarray rows not None):
        cdef cnp.ndarray low = self.low, high = self.high, clipped
        if low.ndim and (<object>rows).shape[1:] != (<object>low).shape:
            raise ValueError(f"bounds of shape {(<object>low).shape} cannot clip values of shape {np.shape(rows)[1:]}")
        if not (is_single_or_double(rows) and is_single_or_double(low) and is_single_or_double(high)):
            return np.clip(rows, low, high)
        cdef bint is_single = cnp.PyArray_TYPE(rows) == cnp.PyArray_TYPE(low) == cnp.NPY_FLOAT32
        cdef cnp.dtype dtype = FLOAT32 if is_single else FLOAT64
        rows, low, high = cast(rows, dtype), cast(low, dtype), cast(high, dtype)
        clipped = new_array(dtype, rows.ndim, rows.shape)
        if is_single:
            clip_rows(<float*>clipped.data, rows, low, high)
        else:
            clip_rows(<double*>clipped.data, rows, low, high)
        return clipped


cdef inline bint is_single_or_double(cnp.ndarray array) noexcept:
    return cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)


cdef void clip_rows(floating* out, cnp.ndarray rows, cnp.ndarray low, cnp.ndarray high) noexcept:
    cdef Py_ssize_t i, column = 0, width = cnp.PyArray_SIZE(low)
    cdef floating value, least, most
    for i in range(cnp.PyArray_SIZE(rows)):
        value, least, most = (<floating*>rows.data)[i], (<floating*>low.data)[column], (<floating*>high.data)[column]
        out[i] = least if value < least else most if value > most else value  # NaN stays NaN
        column = column + 1 if column + 1 < width else 0


@cython.final
@cython.auto_pickle(True)
cdef class BoxActions:
    """Applies each of `functions` to the batch of the leaf at its path, and leaves the others as they are.

    A result has its space's dtype, or with `keeps_dtype` that of the floats which came.
    """

    cdef Tree tree
    cdef list functions
    cdef bint keeps_dtype

    def __init__(self, space, functions, bint keeps_dtype):
        self.tree, self.keeps_dtype = compile_space(space), keeps_dtype
        self.functions = [functions.get((<LeafNode>leaf).path) for leaf in self.tree.leaves]

    def __call__(self, actions):
        cdef list parts = self.tree.split(actions)
        cdef ArrayLeaf leaf
        cdef Py_ssize_t i
        for i in range(len(parts)):
            if self.functions[i] is not None:
                leaf = self.tree.leaves[i]
                rows = rows_in(leaf, parts[i])
                keeps_dtype = self.keeps_dtype and cnp.PyArray_ISFLOAT(rows) and cnp.PyArray_Check(parts[i])
                result = self.functions[i](rows)
                parts[i] = cast(result, rows.descr) if keeps_dtype else leaf.convert(result)
        return self.tree.root.join(parts)
