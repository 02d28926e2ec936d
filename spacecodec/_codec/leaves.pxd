cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from spacecodec._wire.arrays cimport scalar_data
from spacecodec._codec.node cimport Leaf, Piece


@cython.final
cdef class ArrayLeaf(Leaf):
    cdef readonly cnp.dtype dtype
    cdef readonly tuple shape
    cdef bint reads_as_scalar
    cdef object scalar_type  # None unless the leaf has just one element
    cdef int typenum
    cdef char kind
    cdef bint is_native
    cdef int ndim
    cdef cnp.npy_intp[32] dims  # the shape, from index 1; index 0 is scratch for the length of a batch
    cdef int64_t low
    cdef uint64_t high

    cdef bint stage_number(self, object value, Piece* piece) except -1
    cdef cnp.ndarray numbers_of(self, object value)
    cdef cnp.ndarray convert(self, cnp.ndarray array)
    cdef cnp.ndarray fit(self, object value)
    cpdef cnp.ndarray fit_batch(self, object batch, Py_ssize_t count)

    cdef object view(self, char* data, object owner)
    cdef object detached(self, const char* data)
    cdef object view_batch(self, char* data, Py_ssize_t count, object owner)
    cdef object empty_batch(self, Py_ssize_t count)


cdef inline const char* clean_data(ArrayLeaf leaf, object value) noexcept:
    """The bytes of `value` if they need no conversion, and otherwise NULL."""
    cdef int axis
    if type(value) is leaf.scalar_type:
        return scalar_data(value)
    if not cnp.PyArray_Check(value):
        return NULL
    if cnp.PyArray_TYPE(<cnp.ndarray>value) != leaf.typenum or cnp.PyArray_NDIM(<cnp.ndarray>value) != leaf.ndim:
        return NULL
    if not (leaf.is_native and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)):  # contiguous, and not byte-swapped
        return NULL
    for axis in range(leaf.ndim):
        if cnp.PyArray_DIM(<cnp.ndarray>value, axis) != leaf.dims[axis + 1]:
            return NULL
    return cnp.PyArray_BYTES(<cnp.ndarray>value)
