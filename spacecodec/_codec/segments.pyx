"""The runs of columns that make up a flat batch, one for each leaf."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from spacecodec._wire.arrays cimport cast
from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport Leaf, Tree
from spacecodec._wire.stream cimport Writer, copy

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import located, misfit, show
from spacecodec.errors import EncodeError

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef class Segment:
    cdef readonly tuple path
    cdef readonly Py_ssize_t width
    cdef readonly object dtype
    cdef object space

    def bounds(self):
        flat = spaces.flatten_space(self.space)
        return flat.low, flat.high

    cdef object prepare(self, object batch):
        """Check this leaf's batch, and return it with one row for each value."""
        raise NotImplementedError

    cdef int fill(self, object rows, cnp.ndarray flat, Py_ssize_t start) except -1:
        """Write prepared rows into the zeros of `flat`, from the column `start`."""
        cdef cnp.ndarray source = cast(rows, flat.descr)
        cdef Py_ssize_t row, itemsize = cnp.PyArray_ITEMSIZE(flat), size = self.width * itemsize
        for row in range(flat.shape[0]):
            copy(flat.data + (row * flat.shape[1] + start) * itemsize, source.data + row * size, size)
        return 0

    def restore(self, columns):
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

    cdef object prepare(self, object batch):
        if isinstance(self.tree.root, Leaf) and not (<Leaf>self.tree.root).is_array:
            values = (<Leaf>self.tree.root).unbatch(batch)
        else:
            values = list(utils.iterate(utils.batch_space(self.space), batch))
        if self.is_built_in:
            values = self.tree.stack(values)
        try:
            rows = [spaces.flatten(self.space, value) for value in values]
            if self.is_built_in:
                for value, row in zip(values, rows):
                    if self.packed(spaces.unflatten(self.space, row)) != self.packed(value):
                        raise ValueError(f"{show(value)} is out of range")
        except (LookupError, TypeError, ValueError) as error:
            raise misfit(self.path, f"members of {show(self.space)}", show(batch)) from error
        return self.row.fit_batch(rows, len(rows))

    cdef bytes packed(self, object value):
        cdef Writer out = Writer()
        self.tree.pack(value, out)
        return out.to_bytes()

    def restore(self, columns):
        rows = self.row.fit_batch(columns, len(columns))
        try:
            if self.is_built_in:
                indices = rows if isinstance(self.space, spaces.Text) else rows[:, 0]
                if ((indices < 0) | (indices % 1 != 0) | (indices > self.bounds()[1][0])).any():
                    raise ValueError("an index is out of range")
            values = [spaces.unflatten(self.space, row) for row in rows]
        except (LookupError, ValueError) as error:
            raise EncodeError(located(self.path, f"the columns are not a flat {show(self.space)}: {error}")) from error
        return self.tree.stack(values)


cdef class ArraySegment(Segment):
    """The numbers as they are."""

    cdef ArrayLeaf leaf

    def __init__(self, tuple path, space):
        self.path, self.space, self.dtype = path, space, space.dtype
        self.leaf = array_leaf(path, space)
        self.width = self.leaf.packed_size // space.dtype.itemsize

    def bounds(self):
        if not isinstance(self.space, (spaces.Discrete, spaces.MultiDiscrete)):
            return Segment.bounds(self)
        low = np.ravel(self.space.start)
        return low, low + (sizes_of(self.space) - 1).astype(low.dtype)

    cdef object prepare(self, object batch):
        return self.leaf.fit_batch(batch, -1)

    def restore(self, columns):
        return self.leaf.fit_batch(columns.reshape(len(columns), *self.leaf.shape), len(columns)).copy()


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

    cdef int fill(self, object rows, cnp.ndarray flat, Py_ssize_t start) except -1:
        cdef cnp.ndarray values = cast(rows, INT64), one = np.ones(1, flat.descr)
        cdef Py_ssize_t row, i, column, count = self.sizes.shape[0], itemsize = cnp.PyArray_ITEMSIZE(flat)
        cdef uint64_t hot, size
        for row in range(flat.shape[0]):
            column = row * flat.shape[1] + start
            for i in range(count):
                hot = (<uint64_t*>values.data)[row * count + i] - (<uint64_t*>self.starts.data)[i]
                size = (<int64_t*>self.sizes.data)[i]
                if hot >= size:  # unsigned, so this catches a value below the start too
                    raise misfit(self.path, f"a member of {self.space} to encode as one-hot", show(rows[row].tolist()))
                copy(flat.data + (column + hot) * itemsize, one.data, itemsize)
                column += size
        return 0

    def restore(self, columns):
        values = np.empty((len(columns), len(self.sizes)), np.int64)
        start = 0
        for i, size in enumerate(self.sizes.tolist()):
            hot = columns[:, start:start + size]
            wrong = np.flatnonzero(((hot != 0).sum(axis=1) != 1) | (hot.max(axis=1) != 1))
            if len(wrong):
                raise EncodeError(located(self.path, f"row {wrong[0]} is not one-hot: {show(columns[wrong[0]])}"))
            values[:, i] = hot.argmax(axis=1) + self.starts[i]
            start += size
        return values.astype(self.dtype).reshape(len(columns), *self.leaf.shape)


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


def fill(list segments, dict tuples, object batch, Py_ssize_t width, object dtype):
    """The flat form of `batch`. `width` is the sum of the segments', and `tuples` has the length of each Tuple."""
    cdef Segment segment
    cdef Py_ssize_t start = 0
    for path, length in tuples.items():
        part = part_at(batch, path)
        if not hasattr(part, "__len__") or len(part) != length:
            raise misfit(path, f"a tuple of {length} batches", show(part), "A batch of tuples is a tuple of batches")
    flat = None
    for segment in segments:
        rows = segment.prepare(part_at(batch, segment.path))
        if flat is None:
            flat = np.zeros((len(rows), width), dtype)
        if len(rows) != len(flat):
            raise misfit(segment.path, f"{len(flat)} rows, as in the other leaves", str(len(rows)))
        segment.fill(rows, flat, start)
        start += segment.width
    return flat
