"""An index as users give it, turned into a tuple of the five kinds of item that NumPy knows."""

cimport numpy as cnp
from cpython.number cimport PyIndex_Check, PyNumber_Index

from spacecodec._codec.shapes cimport Shape, as_tuple

import numpy as np

from spacecodec._codec.messages import show
from spacecodec._wire.tensors import to_numpy

cnp.import_array()

cdef object INTEGER = np.integer


class IndexTypeError(IndexError, TypeError):
    """Something is no index at all: an IndexError as in NumPy, and a TypeError as for any other wrong argument."""


cdef tuple parse(object idx, Py_ssize_t ndim):
    """Each item is an int, a slice, None, `...`, or an array: of booleans, or of integers and with an axis."""
    if idx is None:
        return ()
    if type(idx) is bool and ndim == 1:  # a flag that chooses between two slots, where NumPy would see a mask
        return (int(idx),)
    if not isinstance(idx, tuple):
        return (parse_item(idx),)
    if type(idx) is tuple and are_parsed(<tuple>idx):
        return <tuple>idx
    return tuple([parse_item(item) for item in idx])


cdef inline bint are_parsed(tuple items) noexcept:
    for item in items:
        if not is_parsed(item):
            return False
    return True


cdef inline bint is_parsed(object item) noexcept:
    if cnp.PyArray_CheckExact(item):
        return is_mask(item) or cnp.PyArray_ISINTEGER(<cnp.ndarray>item) and cnp.PyArray_NDIM(<cnp.ndarray>item) > 0
    return type(item) is int or type(item) is slice or item is None or item is Ellipsis


cdef object parse_item(object item):
    if is_parsed(item):
        return item
    if isinstance(item, INTEGER) or type(item) is not bool and PyIndex_Check(item) and not is_array(item):
        try:
            return int(PyNumber_Index(item))
        except TypeError as error:
            raise no_index(item) from error
    try:
        array = as_array(item)
    except (TypeError, ValueError, RuntimeError) as error:
        raise no_index(item) from error
    if array.size == 0 and array.dtype.kind == "f" and not cnp.PyArray_Check(item):  # as an empty list gives
        return array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise no_index(item)
    return array if is_parsed(array) else array.item()


cdef inline bint is_array(object item) except -1:
    """A tensor of one element has __index__ too, but a batch of one must keep its axis, and a mask stay one."""
    return getattr(item, "ndim", 0) > 0 or "bool" in str(getattr(item, "dtype", ""))


cdef object as_array(object item):
    try:
        return cnp.PyArray_FROM_OF(item, cnp.NPY_ARRAY_ENSUREARRAY)
    except (TypeError, RuntimeError):
        return to_numpy(item)


cdef object no_index(object item):
    return IndexTypeError(
        f"an index is made of integers, slices, `...`, None and arrays of integers or booleans, not {show(item)}"
    )


cdef Py_ssize_t named_axes(tuple items) noexcept:
    """How many axes the items use up, leaving `...` aside."""
    cdef Py_ssize_t count = 0
    for item in items:
        count += axes_of(item)
    return count


cdef bint has_ellipsis(tuple items) noexcept:
    for item in items:
        if item is Ellipsis:
            return True
    return False


cdef object out_of_range(object position, const Shape* shape, Py_ssize_t axis):
    where = f"{shape.dims[0]} slots" if shape.ndim == 1 else f"axis {axis} of the shape {as_tuple(shape)}"
    advice = f". It does not count from the end: write `i % {shape.dims[axis]}` for that" if position < 0 else ""
    return IndexError(f"the index {show(position)} is out of range for {where}{advice}")
