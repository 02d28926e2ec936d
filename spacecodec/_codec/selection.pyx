"""The slots that an index picks, by NumPy's rules, and the copying of those slots.

A Shape is the leading axes of a buffer or a batch, which count slots. An index is parsed into the five kinds of item
that NumPy knows, and worked out once for all leaves. Its positions are checked as they are copied into the selection's
own memory, so nothing that happens to an index array afterwards can lead outside the buffer.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.slice cimport PySlice_GetIndicesEx

from spacecodec._os.platform cimport prefetch
from spacecodec._wire.arrays cimport cast, new_array
from spacecodec._wire.values cimport copy

import math
import sys

import numpy as np

from spacecodec._codec.messages import show
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import LayoutError

cnp.import_array()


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


cdef enum:
    AHEAD = 24  # random rows of a large buffer miss the cache and the TLB, so this many are asked for in advance

cdef cnp.dtype INTP = np.dtype(np.intp)


@cython.final
@cython.freelist(4)
cdef class Selection:
    def __dealloc__(self):
        if self.starts != &self.first:
            PyMem_Free(self.starts)

    cdef int list_runs(self) except -1:
        if self.starts == NULL:
            spread(self, 0, make_room(self, 0, 1), 1)
        return 0

    cdef void gather(self, char* batch, const char* column, Py_ssize_t size) noexcept:
        """Copy the slots out of `column`, which has `size` bytes for each."""
        cdef Py_ssize_t run, runs = self.runs, length = self.run_length * size
        cdef const Py_ssize_t* starts = self.starts
        for run in range(runs):
            if run + AHEAD < runs:
                prefetch(column + starts[run + AHEAD] * size)
            copy(batch + run * length, column + starts[run] * size, length)

    cdef void scatter(self, char* column, const char* batch, Py_ssize_t size) noexcept:
        cdef Py_ssize_t run, runs = self.runs, length = self.run_length * size
        cdef const Py_ssize_t* starts = self.starts
        for run in range(runs):
            if run + AHEAD < runs:
                prefetch(column + starts[run + AHEAD] * size)
            copy(column + starts[run] * size, batch + run * length, length)


cdef Py_ssize_t select_one(object idx, const Shape* within) except -1:
    """The slot that `idx` picks, which must be a single one."""
    cdef Selection selection
    cdef Py_ssize_t axis, slot = 0
    if type(idx) is int and within.ndim == 1:
        return checked(idx, within, 0)
    if type(idx) is tuple and len(<tuple>idx) == within.ndim:
        for axis in range(within.ndim):
            if type((<tuple>idx)[axis]) is not int:
                break
            slot = slot * within.dims[axis] + checked((<tuple>idx)[axis], within, axis)
        else:
            return slot
    selection = select(idx, within)
    if selection.shape.ndim:
        raise IndexError(
            f"`write` takes one slot, and this index picks {as_tuple(&selection.shape)} of {as_tuple(within)}. "
            "Give an integer for each axis, or use write_batch"
        )
    return selection.first


cdef Selection select_range(Py_ssize_t first, Py_ssize_t count):
    """A batch of neighbouring slots that are known to exist, with its one run listed."""
    cdef Selection selection = Selection.__new__(Selection)
    selection.count, selection.first, selection.is_view = 1, first, True
    add_axis(selection, count, 1)
    selection.list_runs()
    return selection


cdef Selection select_listed(Py_ssize_t count):
    """A batch of slots that the caller is to list in `starts`."""
    cdef Selection selection = Selection.__new__(Selection)
    selection.count = 1
    make_room(selection, 0, count)
    add_axis(selection, count, 0)
    return selection


cdef Selection select(object idx, const Shape* within):
    """What `idx` picks of an array of the shape `within`. None picks everything."""
    cdef Selection selection = Selection.__new__(Selection)
    selection.count, selection.is_view = 1, True
    if type(idx) is int and within.ndim:
        selection.first = checked(idx, within, 0) * size_from(within, 1)
        keep_axes(selection, within, 1, within.ndim)
    else:
        apply_items(selection, parse(idx, within.ndim), within)
    return selection


cdef int apply_items(Selection selection, tuple items, const Shape* within) except -1:
    cdef Py_ssize_t axis = 0, unnamed = within.ndim - named_axes(items), end, start, stop, step, length
    cdef Py_ssize_t place = -1  # where in the result the axes of the index arrays go
    cdef bint is_pick, follows_pick = False, has_ellipsis = False
    cdef list arrays = None
    for item in items:
        if item is Ellipsis and has_ellipsis:
            raise IndexError("an index can have only one `...`")
        has_ellipsis |= item is Ellipsis
        end = axis + (max(unnamed, 0) if item is Ellipsis else axes_of(item))
        if end > within.ndim:
            raise IndexError(
                f"too many indices: the leading shape is {as_tuple(within)}, and a leaf's own axes are never indexed"
            )
        is_pick = type(item) is int or cnp.PyArray_Check(item)
        if is_pick and not follows_pick:  # picks that stand apart put their axes first
            place = selection.shape.ndim if place < 0 else 0
        if type(item) is int:
            selection.first += checked(item, within, axis) * size_from(within, end)
        elif type(item) is slice:
            PySlice_GetIndicesEx(item, within.dims[axis], &start, &stop, &step, &length)
            selection.first += (start if length else 0) * size_from(within, end)
            add_axis(selection, length, (step if length > 1 else 1) * size_from(within, end))
        elif item is None:
            add_axis(selection, 1, 0)
        elif item is Ellipsis:
            keep_axes(selection, within, axis, end)
        else:
            if arrays is None:
                arrays = []
            arrays.append((positions_in(item, within, axis) if is_mask(item) else item, axis, end))
        axis, follows_pick = end, is_pick
    keep_axes(selection, within, axis, within.ndim)
    return 0 if arrays is None else apply_arrays(selection, arrays, within, place)


cdef inline int add_axis(Selection selection, Py_ssize_t length, Py_ssize_t stride) except -1:
    if selection.shape.ndim == MAX_NDIM:
        raise too_many_axes()
    selection.shape.dims[selection.shape.ndim], selection.strides[selection.shape.ndim] = length, stride
    selection.shape.ndim += 1
    selection.count *= length
    return 0


cdef inline int keep_axes(Selection selection, const Shape* within, Py_ssize_t start, Py_ssize_t end) except -1:
    cdef Py_ssize_t axis
    for axis in range(start, end):
        add_axis(selection, within.dims[axis], size_from(within, axis + 1))
    return 0


cdef object too_many_axes():
    return IndexError(f"the index gives more than {MAX_NDIM} axes")


cdef object positions_in(cnp.ndarray mask, const Shape* within, Py_ssize_t axis):
    """The positions of the true entries, with the axes that the mask covers taken as one."""
    cdef Py_ssize_t i
    for i in range(mask.ndim):
        if mask.shape[i] not in (within.dims[axis + i], 0):
            raise IndexError(
                f"a mask of shape {(<object>mask).shape} does not fit the shape {as_tuple(within)} from axis {axis}"
            )
    return cnp.PyArray_Nonzero(cnp.PyArray_Ravel(mask, cnp.NPY_CORDER))[0]


cdef int apply_arrays(Selection selection, list arrays, const Shape* within, Py_ssize_t place) except -1:
    """Each entry of `arrays` has an index array, and the start and the end of the axes that it indexes."""
    cdef Shape picks
    cdef Py_ssize_t count = broadcast_shape(arrays, &picks), i
    if selection.shape.ndim + picks.ndim > MAX_NDIM:
        raise too_many_axes()
    cdef Py_ssize_t end = make_room(selection, place, count)
    for i in range(count):
        selection.starts[i] = selection.first
    for array, axis, next_axis in arrays:
        add_positions(selection.starts, broadcast(array, &picks), within, axis, next_axis, array)
    spread(selection, place, end, count)
    for i in range(selection.shape.ndim - 1, place - 1, -1):
        selection.shape.dims[i + picks.ndim] = selection.shape.dims[i]
    for i in range(picks.ndim):
        selection.shape.dims[place + i] = picks.dims[i]
    selection.shape.ndim += picks.ndim
    selection.count, selection.is_view = selection.count * count, False
    return 0


cdef Py_ssize_t broadcast_shape(list arrays, Shape* shape) except -1:
    """Returns the size of the shape."""
    cdef cnp.ndarray array
    cdef Py_ssize_t i, axis, size = 1, bound = 1
    shape.ndim = 0
    for array, _, _ in arrays:
        shape.ndim = max(shape.ndim, array.ndim)
    if shape.ndim > MAX_NDIM:
        raise too_many_axes()
    for axis in range(shape.ndim):
        shape.dims[axis] = 1
        for array, _, _ in arrays:
            i = axis - (shape.ndim - array.ndim)
            if i < 0 or array.shape[i] == 1:
                continue
            if shape.dims[axis] not in (1, array.shape[i]):
                raise IndexError(f"index arrays of the shapes {[entry[0].shape for entry in arrays]} do not broadcast")
            shape.dims[axis] = array.shape[i]
        bound = product(bound, max(shape.dims[axis], 1))
        size *= shape.dims[axis]
    return size


cdef inline Py_ssize_t product(Py_ssize_t one, Py_ssize_t other) except -1:
    if <double>one * <double>other * sizeof(Py_ssize_t) >= <double>PY_SSIZE_T_MAX:
        raise MemoryError("the index picks more slots than can be listed")
    return one * other


cdef cnp.ndarray broadcast(cnp.ndarray array, const Shape* shape):
    if cnp.PyArray_SIZE(array) == size_from(shape, 0):
        return cast(array, INTP)
    cdef cnp.ndarray result = new_array(INTP, shape.ndim, shape.dims)
    cnp.PyArray_CopyInto(result, array)
    return result


cdef int add_positions(
    Py_ssize_t* slots, cnp.ndarray positions, const Shape* within, Py_ssize_t axis, Py_ssize_t end, object original
) except -1:
    cdef const size_t* data = <const size_t*>positions.data
    cdef size_t position, length = 1, stride = size_from(within, end)
    cdef Py_ssize_t i
    for i in range(axis, end):
        length *= within.dims[i]
    for i in range(cnp.PyArray_SIZE(positions)):
        position = data[i]
        if position >= length:  # unsigned, so this catches a negative one too
            is_signed = cnp.PyArray_ISSIGNED(<cnp.ndarray>original)
            raise out_of_range(<object><Py_ssize_t>position if is_signed else <object>position, within, axis)
        slots[i] += position * stride
    return 0


cdef Py_ssize_t make_room(Selection selection, Py_ssize_t place, Py_ssize_t picks) except -1:
    """Find how many runs there are, and allocate `starts`. Returns the first of the axes that lie within a run."""
    cdef Py_ssize_t end = selection.shape.ndim, length = 1
    while end > place and (selection.strides[end - 1] == length or selection.shape.dims[end - 1] == 1):
        end -= 1
        length *= selection.shape.dims[end]
    selection.run_length = length
    selection.runs = product(selection.count // length, picks) if selection.count else 0
    if selection.runs <= 1 and picks <= 1:
        selection.starts = &selection.first
        return end
    selection.starts = <Py_ssize_t*>PyMem_Malloc(max(selection.runs, picks) * sizeof(Py_ssize_t))
    if selection.starts == NULL:
        raise MemoryError(f"the index picks {selection.count * picks} slots, which are too many to list")
    selection.starts[0] = selection.first
    return end


cdef void spread(Selection selection, Py_ssize_t place, Py_ssize_t end, Py_ssize_t count) noexcept:
    """Repeat the first `count` starts along the axes before `end`: those from `place` on inside, the others outside."""
    cdef Py_ssize_t* starts = selection.starts
    cdef Py_ssize_t axis, length, stride, i, j
    if selection.runs <= 1:
        return
    for axis in range(place, end):
        length, stride = selection.shape.dims[axis], selection.strides[axis]
        for i in range(count - 1, -1, -1):  # backwards, as it spreads in place
            for j in range(length - 1, -1, -1):
                starts[i * length + j] = starts[i] + j * stride
        count *= length
    for axis in range(place - 1, -1, -1):
        length, stride = selection.shape.dims[axis], selection.strides[axis]
        for j in range(1, length):
            for i in range(count):
                starts[j * count + i] = starts[i] + j * stride
        count *= length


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
