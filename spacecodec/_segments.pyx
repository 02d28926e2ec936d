"""The runs of columns that make up a flat batch, one for each leaf."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from spacecodec._arrays cimport cast
from spacecodec._leaves cimport ArrayLeaf
from spacecodec._node cimport Leaf, Tree
from spacecodec._stream cimport copy

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from spacecodec._compile import compile_space
from spacecodec._messages import located, misfit, show
from spacecodec.errors import EncodeError

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef class Segment:
    """The default is Gymnasium's own flat form, made a row at a time, for leaves that are not arrays."""

    cdef readonly tuple path
    cdef readonly Py_ssize_t width
    cdef readonly object dtype
    cdef object space
    cdef Leaf leaf

    def __init__(self, tuple path, space):
        self.path, self.space = path, space
        self.leaf = (<Tree>compile_space(space)).root
        self.leaf.bind(path, [])
        flat = spaces.flatten_space(space)
        self.width, self.dtype = flat.shape[0], flat.dtype

    def bounds(self):
        flat = spaces.flatten_space(self.space)
        return flat.low, flat.high

    cdef object prepare(self, object batch):
        """Check this leaf's batch, and return it with one row for each value."""
        values = list(batch) if self.leaf.is_array else self.leaf.unbatch(batch)
        try:
            rows = [spaces.flatten(self.space, value) for value in values]
        except (LookupError, TypeError, ValueError) as error:
            raise misfit(self.path, f"members of {show(self.space)}", show(batch)) from error
        return np.array(rows, self.dtype).reshape(len(rows), self.width)

    cdef int fill(self, object rows, cnp.ndarray flat, Py_ssize_t start) except -1:
        """Write prepared rows into the zeros of `flat`, from the column `start`."""
        cdef cnp.ndarray source = cast(rows, flat.descr)
        cdef Py_ssize_t row, itemsize = cnp.PyArray_ITEMSIZE(flat), size = self.width * itemsize
        for row in range(flat.shape[0]):
            copy(flat.data + (row * flat.shape[1] + start) * itemsize, source.data + row * size, size)
        return 0

    def restore(self, columns):
        values = [spaces.unflatten(self.space, row) for row in columns.astype(self.dtype)]
        return np.array(values) if self.leaf.is_array else self.leaf.rebatch(values)


cdef class ArraySegment(Segment):
    """The numbers as they are."""

    def __init__(self, tuple path, space):
        self.path, self.space, self.dtype = path, space, space.dtype
        self.leaf = ArrayLeaf(space.shape, space.dtype, False)
        self.leaf.bind(path, [])
        self.width = self.leaf.packed_size // space.dtype.itemsize

    def bounds(self):
        if not isinstance(self.space, (spaces.Discrete, spaces.MultiDiscrete)):
            return Segment.bounds(self)
        low = np.ravel(self.space.start)
        return low, low + (sizes_of(self.space) - 1).astype(low.dtype)

    cdef object prepare(self, object batch):
        return (<ArrayLeaf>self.leaf).fit_batch(batch, -1)

    def restore(self, columns):
        cdef ArrayLeaf leaf = <ArrayLeaf>self.leaf
        return leaf.fit_batch(columns.reshape(len(columns), *leaf.shape), len(columns)).copy()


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
        cdef ArrayLeaf leaf = <ArrayLeaf>self.leaf
        values = np.empty((len(columns), len(self.sizes)), np.int64)
        start = 0
        for i, size in enumerate(self.sizes.tolist()):
            hot = columns[:, start:start + size] != 0
            wrong = np.flatnonzero(hot.sum(axis=1) != 1)
            if len(wrong):
                raise EncodeError(located(self.path, f"row {wrong[0]} is not one-hot: {show(columns[wrong[0]])}"))
            values[:, i] = hot.argmax(axis=1) + self.starts[i]
            start += size
        return values.astype(leaf.dtype).reshape(len(columns), *leaf.shape)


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


def fill(list segments, object batch, Py_ssize_t width, object dtype):
    """The flat form of `batch`. There is at least one segment, and `width` is the sum of theirs."""
    cdef Segment segment
    cdef Py_ssize_t start = 0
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
