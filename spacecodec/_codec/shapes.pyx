"""The leading axes of a buffer or a batch, which count slots. A leaf's own axes follow them."""

cimport numpy as cnp

import math
import sys

from spacecodec.errors import LayoutError


cdef int set_shape(Shape* shape, object lengths) except -1:
    """Afterwards no product of the lengths overflows."""
    if len(lengths) > MAX_NDIM:
        raise LayoutError(f"{len(lengths)} leading axes are too many; the limit is {MAX_NDIM}")
    if math.prod(filter(None, lengths)) > sys.maxsize:
        raise LayoutError(f"the shape {tuple(lengths)} is too large to address")
    shape.ndim = len(lengths)
    for axis in range(shape.ndim):
        shape.dims[axis] = lengths[axis]
    return 0


cdef tuple as_tuple(const Shape* shape):
    return tuple([shape.dims[axis] for axis in range(shape.ndim)])


cdef bint shapes_agree(
    const cnp.npy_intp* one, Py_ssize_t one_ndim, const cnp.npy_intp* other, Py_ssize_t other_ndim
) noexcept:
    """Whether two shapes are the same apart from axes of length 1."""
    cdef Py_ssize_t i = 0, j = 0
    while True:
        while i < one_ndim and one[i] == 1:
            i += 1
        while j < other_ndim and other[j] == 1:
            j += 1
        if i == one_ndim or j == other_ndim:
            return i == one_ndim and j == other_ndim
        if one[i] != other[j]:
            return False
        i, j = i + 1, j + 1
