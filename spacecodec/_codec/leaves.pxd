cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from spacecodec._codec.node cimport LeafNode, Piece
from spacecodec._codec.selection cimport MAX_NDIM, Shape


@cython.final
cdef class ArrayLeaf(LeafNode):
    cdef readonly cnp.dtype dtype
    cdef readonly tuple shape
    cdef bint reads_as_scalar
    cdef object scalar_type  # None unless the leaf has just one element
    cdef int typenum
    cdef char kind
    cdef bint is_native
    cdef int ndim
    cdef cnp.npy_intp[MAX_NDIM] dims
    cdef int64_t low
    cdef uint64_t high

    cdef object stage(self, object value, Piece* piece)
    cdef bint stage_number(self, object value, Piece* piece) noexcept
    cdef cnp.ndarray numbers_of(self, object value)
    cdef cnp.ndarray convert(self, cnp.ndarray array)
    cdef cnp.ndarray fit(self, object value)
    cdef cnp.ndarray reshape_batch(self, cnp.ndarray array, const Shape* leading)
    cdef cnp.ndarray fit_batch(self, object batch, const Shape* leading)

    cdef object view(self, char* data, object owner)
    cdef object detached(self, const char* data)
    cdef object view_batch(self, char* data, const Shape* leading, const cnp.npy_intp* strides, object owner)
    cdef object empty_batch(self, const Shape* leading)


cdef inline bint is_clean_batch(ArrayLeaf leaf, object batch, const Shape* leading) noexcept:
    return is_clean(leaf, batch, leading.ndim) and has_axes(<cnp.ndarray>batch, 0, leading.dims, leading.ndim)


cdef inline bint is_clean(ArrayLeaf leaf, object value, Py_ssize_t leading_ndim) noexcept:
    return (
        cnp.PyArray_Check(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == leaf.typenum
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == leading_ndim + leaf.ndim
        and leaf.is_native and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)  # contiguous, and not byte-swapped
        and has_axes(<cnp.ndarray>value, leading_ndim, leaf.dims, leaf.ndim)
    )


cdef inline bint has_axes(cnp.ndarray array, Py_ssize_t start, const cnp.npy_intp* dims, Py_ssize_t count) noexcept:
    cdef Py_ssize_t i
    for i in range(count):
        if cnp.PyArray_DIM(array, start + i) != dims[i]:
            return False
    return True


cdef list split_rows(LeafNode leaf, object batch, const Shape* shape)
cdef object batch_of(LeafNode leaf, list rows, const Shape* shape)
cdef cnp.ndarray fit_rows(ArrayLeaf leaf, object batch, const Shape* shape)
cdef int find_shape(LeafNode leaf, object batch, Py_ssize_t ndim, Shape* shape) except -1
