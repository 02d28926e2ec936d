"""The leaf of Box, Discrete, MultiDiscrete and MultiBinary, and any leaf's batch with any leading shape.

A leaf that is not an array batches its last leading axis as it would a single one, and has a tuple for each other.
"""

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from libc.math cimport fabs, floor
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint64_t
from libc.string cimport memcpy

from spacecodec._codec.node cimport LeafNode, Piece, has_members
from spacecodec._codec.selection cimport MAX_NDIM, Shape, as_tuple, one_axis, set_shape, shapes_agree
from spacecodec._wire.arrays cimport cast, data_of, new_array, new_scalar, new_view, scalar_data
from spacecodec._wire.values cimport Reader, Writer, copy, corrupt, get_bytes, put

import math
import sys

import numpy as np
from numpy import broadcast_to

from spacecodec._codec.exact import exact_array
from spacecodec._codec.messages import in_row, located, misfit, show, wrong_number
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import EncodeError, LayoutError

cnp.import_array()

cdef extern from "Python.h":
    int64_t as_int64 "PyLong_AsLongLongAndOverflow"(object number, int* overflow)  # cannot fail for an int


cdef cnp.dtype INT64 = np.dtype(np.int64), UINT64 = np.dtype(np.uint64), FLOAT64 = np.dtype(np.float64)


@cython.final
cdef class ArrayLeaf(LeafNode):
    def __init__(self, shape, dtype, bint reads_as_scalar):
        self.shape = tuple([int(length) for length in shape])
        self.dtype = np.dtype(dtype)
        if self.dtype.kind not in "biuf":
            raise LayoutError(f"the dtype {self.dtype} is not boolean, integer or floating")
        if len(self.shape) >= MAX_NDIM:
            raise LayoutError(f"{len(self.shape)} axes are too many; the limit is {MAX_NDIM - 1}")
        if min(self.shape, default=0) < 0 or math.prod(filter(None, self.shape)) * self.dtype.itemsize > sys.maxsize:
            raise LayoutError(f"the shape {self.shape} is negative or too large to address")
        self.is_array, self.is_unambiguous, self.reads_as_scalar = True, True, reads_as_scalar
        self.typenum, self.kind, self.ndim = self.dtype.num, ord(self.dtype.kind), len(self.shape)
        self.is_native = self.dtype.isnative
        self.packed_size = math.prod(self.shape) * self.dtype.itemsize
        self.scalar_type = np.dtype(dtype).type if math.prod(self.shape) == 1 and self.is_native else None
        for axis, length in enumerate(self.shape):
            self.dims[axis] = length
        if self.kind != c"f":
            self.low, self.high = (0, 1) if self.kind == c"b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def describe(self):
        return f"{self.dtype.str}{self.shape}"

    cdef bint point(self, object value, Piece* pieces) noexcept:
        cdef Piece* piece = pieces + self.index
        piece.data, piece.size = clean_data(self, value), self.packed_size
        return piece.data != NULL or self.scalar_type is not None and self.stage_number(value, piece)

    cdef object stage(self, object value, Piece* piece):
        """Check `value` and point `piece` at the bytes of its slot. Returns the object that owns them."""
        cdef cnp.ndarray array
        piece.data, piece.size = clean_data(self, value), self.packed_size
        if piece.data != NULL:
            return value
        if self.scalar_type is not None and self.stage_number(value, piece):
            return None
        array = self.fit(value)
        piece.data = array.data
        return array

    cdef bint stage_number(self, object value, Piece* piece) noexcept:
        """Convert a Python number in the common cases. `fit` takes the others, and words the errors."""
        cdef int64_t whole
        cdef int overflow
        cdef float single
        cdef double real
        piece.data = <const char*>&piece.scratch
        if self.kind != c"f" and (type(value) is int or type(value) is bool):
            whole = as_int64(value, &overflow)
            if overflow or not in_range(whole, self):
                return False
            store_integer(&piece.scratch, whole, self.packed_size)
        elif isinstance(value, float) and self.typenum == cnp.NPY_FLOAT64:
            real = PyFloat_AS_DOUBLE(value)
            memcpy(&piece.scratch, &real, 8)
        elif isinstance(value, float) and self.typenum == cnp.NPY_FLOAT32:
            single = <float>PyFloat_AS_DOUBLE(value)
            memcpy(&piece.scratch, &single, 4)
        else:
            return False
        return True

    cdef cnp.ndarray fit(self, object value):
        """`value` as a C-contiguous array of this leaf's dtype and size."""
        cdef cnp.ndarray array = self.numbers_of(value)
        if not shapes_agree(array.shape, array.ndim, self.dims, self.ndim):
            raise misfit(self.path, f"shape {self.shape}", str((<object>array).shape))
        return self.convert(array)

    cdef cnp.ndarray fit_batch(self, object batch, const Shape* leading):
        """The same for a batch with the leading axes given."""
        if is_clean_batch(self, batch, leading):
            return <cnp.ndarray>batch
        return self.convert(self.reshape_batch(self.numbers_of(batch), leading))

    cdef cnp.ndarray reshape_batch(self, cnp.ndarray array, const Shape* leading):
        """`array` with just the axes of a batch, from which it may differ by axes of length 1."""
        cdef Shape shape
        batch_shape(self, leading, &shape)
        if array.ndim == shape.ndim and has_axes(array, 0, shape.dims, shape.ndim):
            return array
        if not shapes_agree(array.shape, array.ndim, shape.dims, shape.ndim) and not is_empty_list(array, leading):
            raise misfit(self.path, f"shape {as_tuple(&shape)}", str((<object>array).shape))
        return array.reshape(as_tuple(&shape))

    cdef cnp.ndarray numbers_of(self, object value):
        """`value` as an array of booleans, integers or floats, with no number changed."""
        cdef cnp.ndarray array
        try:
            array = cnp.PyArray_FROM_OF(value, cnp.NPY_ARRAY_ENSUREARRAY)
        except (TypeError, ValueError, RuntimeError):
            try:
                array = to_numpy(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise misfit(self.path, f"an array of shape {self.shape}", show(value)) from error
        if cnp.PyArray_ISUSERDEF(array):
            array = to_numpy(array)
        if cnp.PyArray_ISOBJECT(array) or (cnp.PyArray_TYPE(array) == cnp.NPY_LONGDOUBLE and self.kind != c"f"):
            return exact_array(array, self.dtype, self.path)
        if cnp.PyArray_ISFLOAT(array):
            if self.kind != c"f" and not hasattr(value, "__array__") and may_be_rounded(array):
                return exact_array(value, self.dtype, self.path)
        elif not (cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array)):
            raise misfit(self.path, f"real numbers for {self.dtype}", show(value))
        return array

    cdef cnp.ndarray convert(self, cnp.ndarray array):
        cdef Py_ssize_t position
        if self.kind != c"f" and not cnp.PyArray_CanCastSafely(cnp.PyArray_TYPE(array), self.typenum):
            position = first_misfit(array, self)
            if position >= 0:
                raise wrong_number(self.path, self.dtype, (<object>array).flat[position].item())
        is_narrow = array.ndim == 2 and 1 < array.shape[1] <= 16 and array.strides[0] == 4 == array.itemsize
        return cast(transposed(array) if is_narrow else array, self.dtype)

    cdef object view(self, char* data, object owner):
        if self.reads_as_scalar:
            return self.detached(data)
        return new_view(self.dtype, self.ndim, self.dims, NULL, data, owner)

    cdef object detached(self, const char* data):
        cdef int64_t aligned
        if self.reads_as_scalar:
            memcpy(&aligned, data, self.packed_size)
            return new_scalar(&aligned, self.dtype, NULL)
        array = new_array(self.dtype, self.ndim, self.dims)
        copy(data_of(array), data, self.packed_size)
        return array

    cdef object view_batch(self, char* data, const Shape* leading, const cnp.npy_intp* strides, object owner):
        """`strides` are those of the leading axes, in slots, or NULL for slots that follow one another."""
        cdef Shape shape
        cdef cnp.npy_intp[MAX_NDIM] byte_strides
        cdef Py_ssize_t axis, size = cnp.PyDataType_ELSIZE(self.dtype)
        batch_shape(self, leading, &shape)
        if strides == NULL:
            return new_view(self.dtype, shape.ndim, shape.dims, NULL, data, owner)
        for axis in range(shape.ndim - 1, leading.ndim - 1, -1):
            byte_strides[axis] = size
            size *= shape.dims[axis]
        for axis in range(leading.ndim):
            byte_strides[axis] = strides[axis] * size
        return new_view(self.dtype, shape.ndim, shape.dims, byte_strides, data, owner)

    cdef object empty_batch(self, const Shape* leading):
        cdef Shape shape
        batch_shape(self, leading, &shape)
        return new_array(self.dtype, shape.ndim, shape.dims)

    cdef int pack(self, object value, Writer out) except -1:
        cdef Piece piece
        _owner = self.stage(value, &piece)
        return put(out, piece.data, piece.size)

    cdef object unpack(self, Reader* source):
        return self.detached(get_bytes(source, self.packed_size))

    cdef object blank(self):
        return self.scalar_type(0) if self.reads_as_scalar else np.zeros(self.shape, self.dtype)

    cdef Py_ssize_t pack_batch(self, object batch, Writer out) except -1:
        cdef Shape rows
        cdef cnp.ndarray array = self.numbers_of(batch)
        if array.ndim == 0:
            raise misfit(self.path, f"a batch of values of shape {self.shape}", show(batch))
        array = self.fit_batch(array, one_axis(&rows, array.shape[0]))
        put(out, array.data, rows.dims[0] * self.packed_size)
        return rows.dims[0]

    cdef object unpack_batch(self, Reader* source, Py_ssize_t count):
        cdef Shape rows
        if count > ((source.end - source.at) // self.packed_size if self.packed_size else 1 << 30):
            corrupt()
        array = self.empty_batch(one_axis(&rows, count))
        memcpy(data_of(array), get_bytes(source, count * self.packed_size), count * self.packed_size)
        return array


cdef inline int batch_shape(ArrayLeaf leaf, const Shape* leading, Shape* shape) except -1:
    cdef Py_ssize_t axis
    shape.ndim = leading.ndim + leaf.ndim
    if shape.ndim > MAX_NDIM:
        raise LayoutError(located(leaf.path, f"a batch would have {shape.ndim} axes; the limit is {MAX_NDIM}"))
    for axis in range(shape.ndim):
        shape.dims[axis] = leading.dims[axis] if axis < leading.ndim else leaf.dims[axis - leading.ndim]
    return 0


cdef cnp.ndarray transposed(cnp.ndarray array):
    """A contiguous copy of a simulator's `state.T`, which NumPy would make by one slow call for each row."""
    cdef cnp.ndarray result = new_array(array.descr, 2, array.shape)
    cdef Py_ssize_t row, column, width = array.shape[1], stride = array.strides[1]
    cdef int32_t[2] pair
    for column in range(0, width, 2):
        column = min(column, width - 2)
        source, target = array.data + column * stride, result.data + 4 * column
        for row in range(array.shape[0]):
            memcpy(&pair[0], source + 4 * row, 4)
            memcpy(&pair[1], source + stride + 4 * row, 4)
            memcpy(target + 4 * width * row, pair, 8)
    return result


cdef bint is_empty_list(cnp.ndarray array, const Shape* leading) noexcept:
    """Whether `array` can be an empty batch given as lists, which show no axis beyond the first empty one."""
    return (
        0 < array.ndim <= leading.ndim and array.shape[array.ndim - 1] == 0
        and has_axes(array, 0, leading.dims, array.ndim)
    )


cdef inline bint in_range(int64_t value, ArrayLeaf leaf) noexcept:
    return value >= leaf.low and (value < 0 or <uint64_t>value <= leaf.high)


cdef inline void store_integer(void* target, int64_t value, Py_ssize_t size) noexcept:
    cdef int32_t word = <int32_t>value
    cdef int16_t half = <int16_t>value
    cdef int8_t byte = <int8_t>value
    if size == 8:
        memcpy(target, &value, 8)
    elif size == 4:
        memcpy(target, &word, 4)
    elif size == 2:
        memcpy(target, &half, 2)
    else:
        memcpy(target, &byte, 1)


cdef bint may_be_rounded(cnp.ndarray array) except -1:
    """Whether NumPy can have changed an integer when it made floats of a mixed list."""
    cdef cnp.ndarray wide = cast(array, FLOAT64)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(wide)):
        if fabs((<double*>wide.data)[i]) >= 2.0 ** 53:
            return True
    return False


cdef Py_ssize_t first_misfit(cnp.ndarray array, ArrayLeaf leaf) except -2:
    """The flat position of the first number that the leaf's boolean or integer dtype cannot hold, or -1."""
    cdef bint is_float = cnp.PyArray_ISFLOAT(array), is_signed = cnp.PyArray_ISSIGNED(array), fits
    cdef cnp.ndarray wide = cast(array, FLOAT64 if is_float else INT64 if is_signed else UINT64)
    cdef double real, beyond = 2.0 * <double>(leaf.high // 2 + 1)  # a power of two, so it is exact
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(wide)):
        if is_float:
            real = (<double*>wide.data)[i]
            fits = <double>leaf.low <= real < beyond and real == floor(real)
        elif is_signed:
            fits = in_range((<int64_t*>wide.data)[i], leaf)
        else:
            fits = (<uint64_t*>wide.data)[i] <= leaf.high
        if not fits:
            return i
    return -1


cdef list split_rows(LeafNode leaf, object batch, const Shape* shape):
    """The values of a batch, in order. Axes of length 1 are forgiven wherever they cannot be part of a value."""
    cdef list rows = [batch], outer
    cdef Py_ssize_t axis, length
    for axis in range(shape.ndim):
        outer, rows, length = rows, [], shape.dims[axis]
        for part in outer:
            if leaf.is_unambiguous and length != 1:
                part = unwrapped(part)
            members = members_of(leaf, part, axis == shape.ndim - 1)
            if members is not None and len(members) == length:
                rows += members
            elif length == 1 and (leaf.is_unambiguous or has_long_axis(shape, axis)):
                rows.append(part)
            else:
                wanted = f"a batch of {length} values" + (f" along axis {axis}" if shape.ndim > 1 else "")
                raise misfit(leaf.path, wanted, show(part) if members is None else str(len(members)))
    return [unwrapped(row) for row in rows] if leaf.is_unambiguous else rows


cdef object members_of(LeafNode leaf, object part, bint is_last_axis):
    """The list of what lies along an axis of a batch, or None if `part` has no axis."""
    if leaf.batches_itself:
        if is_last_axis:
            return leaf.unbatch(part)
        return list(part) if isinstance(part, (tuple, list)) else None
    return list(part) if has_members(part) else None


cdef inline object unwrapped(object part):
    while (type(part) is tuple or type(part) is list or cnp.PyArray_CheckExact(part) and part.ndim) and len(part) == 1:
        part = part[0]
    return part


cdef bint has_long_axis(const Shape* shape, Py_ssize_t start) noexcept:
    return not shapes_agree(shape.dims + start, shape.ndim - start, NULL, 0)


cdef object batch_of(LeafNode leaf, list rows, const Shape* shape):
    return nest(leaf, rows, shape, 0) if shape.ndim else rows[0]


cdef object nest(LeafNode leaf, list rows, const Shape* shape, Py_ssize_t axis):
    if axis == shape.ndim - 1:
        return leaf.rebatch(rows)
    cdef Py_ssize_t i, size = len(rows) // max(shape.dims[axis], 1)
    return tuple([nest(leaf, rows[i * size:(i + 1) * size], shape, axis + 1) for i in range(shape.dims[axis])])


cdef cnp.ndarray fit_rows(ArrayLeaf leaf, object batch, const Shape* shape):
    """`ArrayLeaf.fit_batch`, with an error that names the row at fault if there is one."""
    try:
        return leaf.fit_batch(batch, shape)
    except EncodeError as error:
        raise error_of_row(leaf, batch, shape) or error from error.__cause__


cdef object error_of_row(ArrayLeaf leaf, object batch, const Shape* shape):
    try:
        if hasattr(batch, "shape"):  # all its rows have one shape, so a wrong one is not the fault of any
            leaf.reshape_batch(broadcast_to(False, batch.shape), shape)
        rows = split_rows(leaf, batch, shape)
    except EncodeError:
        return None
    for row, value in enumerate(rows):
        try:
            leaf.fit(value)
        except EncodeError as error:
            return in_row(error, row, as_tuple(shape))
    return None


cdef int find_shape(LeafNode leaf, object batch, Py_ssize_t ndim, Shape* shape) except -1:
    """The first `ndim` axes of a batch, which is an array for an array leaf. Those that an empty axis hides are 0."""
    cdef list lengths = []
    cdef Py_ssize_t axis
    part = batch
    if leaf.is_array and ndim <= cnp.PyArray_NDIM(<cnp.ndarray>batch):
        shape.ndim = ndim
        for axis in range(ndim):
            shape.dims[axis] = cnp.PyArray_DIM(<cnp.ndarray>batch, axis)
        return 0
    while len(lengths) < ndim and 0 not in lengths:
        members = members_of(leaf, part, len(lengths) == ndim - 1)
        if members is None:
            raise misfit(leaf.path, f"a batch with {ndim} leading {'axis' if ndim == 1 else 'axes'}", show(batch))
        lengths.append(len(members))
        part = members[0] if members else None
    return set_shape(shape, lengths + [0] * (ndim - len(lengths)))


cdef inline const char* clean_data(ArrayLeaf leaf, object value) noexcept:
    """The bytes of `value` if they need no conversion, and otherwise NULL."""
    if type(value) is leaf.scalar_type:
        return scalar_data(value)
    return cnp.PyArray_BYTES(<cnp.ndarray>value) if is_clean(leaf, value, 0) else NULL
