cimport numpy as cnp


cdef enum:
    MAX_NDIM = 32  # of any array that the codec makes; NumPy 1 allows no more

cdef struct Shape:
    # The leading axes of a buffer or a batch.
    Py_ssize_t ndim
    cnp.npy_intp dims[MAX_NDIM]


cdef int set_shape(Shape* shape, object lengths) except -1
cdef tuple as_tuple(const Shape* shape)
cdef bint shapes_agree(
    const cnp.npy_intp* one, Py_ssize_t one_ndim, const cnp.npy_intp* other, Py_ssize_t other_ndim) noexcept


cdef inline Py_ssize_t size_from(const Shape* shape, Py_ssize_t axis) noexcept:
    """How many slots the axes from `axis` on span together."""
    cdef Py_ssize_t size = 1
    for axis in range(axis, shape.ndim):
        size *= shape.dims[axis]
    return size


cdef inline Shape* one_axis(Shape* shape, Py_ssize_t length) noexcept:
    shape.ndim, shape.dims[0] = 1, length
    return shape
