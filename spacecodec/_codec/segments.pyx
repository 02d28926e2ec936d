"""The runs of columns that make up a flat batch, one for each leaf."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from spacecodec._codec.leaves cimport ArrayLeaf, batch_of, find_shape, fit_rows, split_rows
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport MAX_NDIM, Shape, as_tuple, one_axis, set_shape, size_from
from spacecodec._wire.arrays cimport cast
from spacecodec._wire.values cimport Writer, copy

import operator
from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import in_row, misfit, refusal, show

cnp.import_array()

cdef tuple DISCRETES = (spaces.Discrete, spaces.MultiDiscrete)

cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef class Segment:
    cdef readonly tuple path
    cdef readonly Py_ssize_t width
    cdef readonly object dtype
    cdef object space

    def bounds(self):
        flat = spaces.flatten_space(self.space)
        return flat.low, flat.high

    cdef cnp.ndarray prepare(self, object batch, Py_ssize_t ndim, Shape* shape):
        """Check this leaf's batch, find its `ndim` leading axes, and return its rows as a contiguous array."""
        raise NotImplementedError

    cdef int fill(self, cnp.ndarray rows, cnp.ndarray flat, Py_ssize_t start, const Shape* shape) except -1:
        """Write prepared rows into the zeros of `flat`, from the column `start`."""
        cdef cnp.ndarray source = cast(rows, flat.descr)
        cdef Py_ssize_t row, itemsize = cnp.PyArray_ITEMSIZE(flat), size = self.width * itemsize
        cdef Py_ssize_t total = flat.shape[shape.ndim]
        for row in range(size_from(shape, 0)):
            copy(flat.data + (row * total + start) * itemsize, source.data + row * size, size)
        return 0

    def restore(self, columns, tuple leading):
        """The batch that `columns`, of the shape `(*leading, width)`, stand for."""
        raise NotImplementedError


@cython.final
cdef class RowSegment(Segment):
    """Gymnasium's own flat form, made a row at a time, for Text, OneOf and spaces that have registered one.

    Gymnasium lets a negative index count from the end. For its own two, only what comes back unchanged is taken.
    """

    cdef Tree tree
    cdef ArrayLeaf row
    cdef bint is_built_in

    def __init__(self, tuple path, space):
        flat = spaces.flatten_space(space)
        self.path, self.space, self.width, self.dtype = path, space, flat.shape[0], flat.dtype
        self.tree, self.row = compile_space(space), array_leaf(path, flat)
        self.tree.root.bind(path, [])
        self.is_built_in = type(space) in (spaces.Text, spaces.OneOf)

    cdef cnp.ndarray prepare(self, object batch, Py_ssize_t ndim, Shape* shape):
        cdef Shape count
        cdef list values = self.values_of(tuple(batch) if isinstance(batch, Iterator) else batch, ndim, shape)
        if self.is_built_in:
            values = list(self.tree.stack(values))
        try:
            rows = [spaces.flatten(self.space, value) for value in values]
            if self.is_built_in:
                for value, row in zip(values, rows):
                    if self.packed(spaces.unflatten(self.space, row)) != self.packed(value):
                        raise ValueError(f"{show(value)} is out of range")
        except (LookupError, TypeError, ValueError) as error:
            raise misfit(self.path, f"members of {show(self.space)}", show(batch)) from error
        return self.row.fit_batch(rows, one_axis(&count, len(rows)))

    cdef list values_of(self, object batch, Py_ssize_t ndim, Shape* shape):
        cdef LeafNode leaf
        cdef list parts = self.tree.split(batch)
        if not parts:
            set_shape(shape, (0,) * ndim)
        for leaf in self.tree.leaves:
            part = (<ArrayLeaf>leaf).numbers_of(parts[leaf.index]) if leaf.is_array else parts[leaf.index]
            if leaf.index == 0:
                find_shape(leaf, part, ndim, shape)
            if leaf.is_array:
                part = (<ArrayLeaf>leaf).reshape_batch(part, shape)
                parts[leaf.index] = part.reshape(size_from(shape, 0), *(<ArrayLeaf>leaf).shape)
            else:
                parts[leaf.index] = split_rows(leaf, part, shape)
        return [self.tree.root.join(list(row)) for row in zip(*parts)]

    cdef bytes packed(self, object value):
        cdef Writer out = Writer()
        self.tree.pack(value, out)
        return out.to_bytes()

    def restore(self, columns, tuple leading):
        cdef Shape shape
        cdef LeafNode leaf
        set_shape(&shape, leading)
        rows = fit_rows(self.row, columns, &shape).reshape(size_from(&shape, 0), self.width)
        try:
            if self.is_built_in:
                indices = rows if isinstance(self.space, spaces.Text) else rows[:, 0]
                if ((indices < 0) | (indices % 1 != 0) | (indices > self.bounds()[1][0])).any():
                    raise ValueError("an index is out of range")
            values = [spaces.unflatten(self.space, row) for row in rows]
        except (LookupError, ValueError) as error:
            raise refusal(self.path, f"the columns are not a flat {show(self.space)}: {error}") from error
        cdef list parts = self.tree.split(self.tree.stack(values))
        for leaf in self.tree.leaves:
            if leaf.is_array:
                parts[leaf.index] = parts[leaf.index].reshape(leading + (<ArrayLeaf>leaf).shape)
            elif shape.ndim > 1:
                parts[leaf.index] = batch_of(leaf, leaf.unbatch(parts[leaf.index]), &shape)
        return self.tree.root.join(parts)


cdef class ArraySegment(Segment):
    """The numbers as they are."""

    cdef ArrayLeaf leaf

    def __init__(self, tuple path, space):
        self.path, self.space, self.dtype = path, space, space.dtype
        self.leaf = array_leaf(path, space)
        self.width = self.leaf.packed_size // space.dtype.itemsize

    def bounds(self):
        if not isinstance(self.space, DISCRETES):
            return Segment.bounds(self)
        low = np.ravel(self.space.start)
        return low, low + (sizes_of(self.space) - 1).astype(low.dtype)

    cdef cnp.ndarray prepare(self, object batch, Py_ssize_t ndim, Shape* shape):
        array = self.leaf.numbers_of(batch)
        find_shape(self.leaf, array, ndim, shape)
        return fit_rows(self.leaf, array, shape)

    def restore(self, columns, tuple leading):
        cdef Shape shape
        set_shape(&shape, leading)
        return fit_rows(self.leaf, columns.reshape(leading + self.leaf.shape), &shape).copy()


@cython.final
cdef class OneHotSegment(ArraySegment):
    cdef cnp.ndarray starts
    cdef cnp.ndarray sizes

    def __init__(self, tuple path, space):
        ArraySegment.__init__(self, path, space)
        self.starts, self.sizes = np.ravel(space.start).astype(np.int64), sizes_of(space)
        self.width = sum(self.sizes.tolist())

    def bounds(self):
        return Segment.bounds(self)

    cdef int fill(self, cnp.ndarray rows, cnp.ndarray flat, Py_ssize_t start, const Shape* shape) except -1:
        cdef cnp.ndarray values = cast(rows, INT64), one = np.ones(1, flat.descr)
        cdef Py_ssize_t row, i, column, count = self.sizes.shape[0], itemsize = cnp.PyArray_ITEMSIZE(flat)
        cdef uint64_t hot, size
        for row in range(size_from(shape, 0)):
            column = row * flat.shape[shape.ndim] + start
            for i in range(count):
                hot = (<uint64_t*>values.data)[row * count + i] - (<uint64_t*>self.starts.data)[i]
                size = (<int64_t*>self.sizes.data)[i]
                if hot >= size:  # unsigned, so this catches a value below the start too
                    value = show(rows.reshape(-1, *self.leaf.shape)[row].tolist())
                    error = misfit(self.path, f"a member of {self.space} to encode as one-hot", value)
                    raise in_row(error, row, as_tuple(shape))
                copy(flat.data + (column + hot) * itemsize, one.data, itemsize)
                column += size
        return 0

    def restore(self, columns, tuple leading):
        values = np.empty((*leading, len(self.sizes)), np.int64)
        start = 0
        for i, size in enumerate(self.sizes.tolist()):
            hot = columns[..., start:start + size]
            wrong = np.flatnonzero(((hot != 0).sum(axis=-1) != 1) | (hot.max(axis=-1) != 1))
            if len(wrong):
                value = show(columns[np.unravel_index(wrong[0], leading)])
                raise in_row(refusal(self.path, f"{value} is not one-hot."), int(wrong[0]), leading)
            values[..., i] = hot.argmax(axis=-1) + self.starts[i]
            start += size
        return values.astype(self.dtype).reshape(leading + self.leaf.shape)


cdef ArrayLeaf array_leaf(tuple path, object space):
    cdef ArrayLeaf leaf = ArrayLeaf(space.shape, space.dtype, False)
    leaf.bind(path, [])
    return leaf


cdef object sizes_of(object space):
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


cdef object part_at(object batch, tuple path):
    cdef Py_ssize_t depth
    for depth in range(len(path)):
        key = path[depth]
        try:
            if type(batch) is not dict and isinstance(batch, Mapping) and key not in batch:
                raise KeyError(key)
            batch = batch[key]
        except (LookupError, TypeError):
            raise misfit(path[:depth + 1], "this key", show(batch)) from None
    return batch


def fill(list segments, dict tuples, object batch, object batch_dims, Py_ssize_t width, object dtype):
    """The flat form of `batch`. `width` is the sum of the segments', and `tuples` has the length of each Tuple."""
    cdef Segment segment
    cdef Shape shape, own
    cdef Py_ssize_t start = 0
    if not 0 <= operator.index(batch_dims) < MAX_NDIM:
        raise ValueError(f"batch_dims counts the leading axes, from 0 to {MAX_NDIM - 1}; it cannot be {batch_dims}")
    for path, length in tuples.items():
        part = part_at(batch, path)
        if not hasattr(part, "__len__") or len(part) != length:
            raise misfit(path, f"a tuple of {length} batches", show(part), "A batch of tuples is a tuple of batches")
    flat = None
    for segment in segments:
        rows = segment.prepare(part_at(batch, segment.path), batch_dims, &own)
        if flat is not None and not are_alike(&own, &shape):
            raise misfit(segment.path, f"the leading shape {as_tuple(&shape)} of the other leaves", str(as_tuple(&own)))
        if flat is None or size_from(&own, 0) == 0 and as_tuple(&own) > as_tuple(&shape):
            shape = own
            flat = np.zeros((*as_tuple(&shape), width), dtype)
        segment.fill(rows, flat, start, &shape)
        start += segment.width
    return flat


cdef bint are_alike(const Shape* one, const Shape* other) noexcept:
    """Whether two shapes are equal as far as tuples can show them, which is up to the first empty axis."""
    for axis in range(one.ndim):
        if one.dims[axis] != other.dims[axis]:
            return False
        if one.dims[axis] == 0:
            break
    return True
