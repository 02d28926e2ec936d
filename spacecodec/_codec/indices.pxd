cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow

from spacecodec._codec.shapes cimport Shape


cdef tuple parse(object idx, Py_ssize_t ndim)
cdef Py_ssize_t named_axes(tuple items) noexcept
cdef bint has_ellipsis(tuple items) noexcept
cdef object out_of_range(object position, const Shape* shape, Py_ssize_t axis)


cdef inline bint is_mask(object item) noexcept:
    return cnp.PyArray_Check(item) and cnp.PyArray_ISBOOL(<cnp.ndarray>item)


cdef inline Py_ssize_t axes_of(object item) noexcept:
    return cnp.PyArray_NDIM(<cnp.ndarray>item) if is_mask(item) else item is not None and item is not Ellipsis


cdef inline Py_ssize_t checked(object position, const Shape* shape, Py_ssize_t axis) except -1:
    """A Python integer as a position along `axis`."""
    cdef int overflow
    cdef long long value = PyLong_AsLongLongAndOverflow(position, &overflow)  # -1 if it overflows
    if not 0 <= value < shape.dims[axis]:
        raise out_of_range(position, shape, axis)
    return value
