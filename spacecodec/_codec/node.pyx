"""The compiled form of a space: containers over leaves.

A container only takes a value apart and puts one together. A batch nests as a value does, so those two operations
serve both, and all other work is a flat loop over the leaves.
"""

cimport cython
from libc.string cimport memcpy

from spacecodec._wire.stream cimport Reader, Writer, put_int, reader

import sys
from collections.abc import Mapping, Set
from hashlib import blake2b

from spacecodec._codec.messages import misfit, show
from spacecodec.errors import LayoutError

cdef tuple WHOLES = (str, bytes, Mapping, Set)


cdef class Node:
    def __cinit__(self, *arguments):
        self.arguments = arguments
        self.path = ()

    def __reduce__(self):
        return type(self), self.arguments

    def describe(self):
        """A string that is the same for two nodes just when they store values alike."""
        raise NotImplementedError

    def members(self):
        """A container's nodes by key, or None."""
        return None

    cdef int bind(self, tuple path, list leaves) except -1:
        """Learn this node's path, and append its leaves to `leaves`."""
        raise NotImplementedError

    cdef int split(self, object value, list parts) except -1:
        """Put each leaf's part of `value` at that leaf's index in `parts`."""
        raise NotImplementedError

    cdef object join(self, list parts):
        raise NotImplementedError

    cdef bint point(self, object value, Piece* pieces) noexcept:
        """Point each leaf's piece at its bytes in `value`, if all are arrays or numbers in their clean form.

        It must run no Python code, since the pieces hold no references.
        """
        return False


cdef class LeafNode(Node):
    """The defaults suit a leaf whose batch is a tuple of values, and whose slot holds packed bytes."""

    def __cinit__(self, *arguments):
        self.packed_size = -1

    cdef int bind(self, tuple path, list leaves) except -1:
        self.path, self.index = path, len(leaves)
        leaves.append(self)
        return 0

    cdef int split(self, object value, list parts) except -1:
        parts[self.index] = value
        return 0

    cdef object join(self, list parts):
        return parts[self.index]

    cdef int pack(self, object value, Writer out) except -1:
        raise NotImplementedError

    cdef object unpack(self, Reader* source):
        raise NotImplementedError

    cdef object blank(self):
        """What a slot holds until it is written."""
        return None

    cdef list unbatch(self, object batch):
        if not has_members(batch):
            raise misfit(self.path, "a batch of values", show(batch))
        return list(batch)

    cdef object rebatch(self, list values):
        return tuple(values)

    cdef Py_ssize_t pack_batch(self, object batch, Writer out) except -1:
        """Pack a batch of any length, and return that length."""
        cdef list values = self.unbatch(batch)
        for value in values:
            self.pack(value, out)
        return len(values)

    cdef object unpack_batch(self, Reader* source, Py_ssize_t count):
        # Each value takes at least a byte, so a corrupt count soon runs out of input.
        return self.rebatch([self.unpack(source) for _ in range(count)])


@cython.final
cdef class Tree:
    """A root node and its leaves, which are in the same order for all equal spaces."""

    def __init__(self, Node root not None):
        cdef LeafNode leaf
        self.root, self.leaves = root, []
        root.bind((), self.leaves)
        self.fingerprint = blake2b(root.describe().encode(errors="backslashreplace"), digest_size=16).digest()
        sizes = [leaf.packed_size for leaf in self.leaves]
        if sum(sizes) > sys.maxsize // 2:
            raise LayoutError(f"one value of the space takes {sum(sizes)} bytes, which is too large to address")
        self.array_bytes = sum([leaf.packed_size for leaf in self.leaves if leaf.is_array])
        self.packed_size = -1 if -1 in sizes else sum(sizes)

    def __reduce__(self):
        return Tree, (self.root,)

    def stack(self, list values):
        """The batch of `values`."""
        cdef list rows = [self.split(value) for value in values]
        cdef Writer out = Writer()
        cdef LeafNode leaf
        for leaf in self.leaves:
            for row in rows:
                leaf.pack(row[leaf.index], out)
        cdef Reader source = reader(out.data, out.size)
        return self.unpack_batch(&source, len(rows))

    cdef list split(self, object value):
        cdef list parts = [None] * len(self.leaves)
        self.root.split(value, parts)
        return parts

    cdef int pack(self, object value, Writer out) except -1:
        cdef list parts = self.split(value)
        cdef Py_ssize_t i
        for i in range(len(parts)):
            (<LeafNode>self.leaves[i]).pack(parts[i], out)
        return 0

    cdef object unpack(self, Reader* source):
        return self.root.join([(<LeafNode>leaf).unpack(source) for leaf in self.leaves])

    cdef object blank(self):
        return self.root.join([(<LeafNode>leaf).blank() for leaf in self.leaves])

    cdef Py_ssize_t pack_batch(self, object batch, Writer out) except -1:
        """Pack the length of `batch`, then its leaves. Returns the length."""
        cdef list parts = self.split(batch)
        cdef Py_ssize_t start = out.size
        cdef int64_t count = 0, length
        cdef LeafNode leaf
        put_int(out, 0)
        for leaf in self.leaves:
            length = leaf.pack_batch(parts[leaf.index], out)
            if leaf.index and length != count:
                raise misfit(leaf.path, f"{count} items, as in the other leaves", str(length))
            count = length
        memcpy(out.data + start, &count, 8)
        return count

    cdef object unpack_batch(self, Reader* source, Py_ssize_t count):
        return self.root.join([(<LeafNode>leaf).unpack_batch(source, count) for leaf in self.leaves])


cdef bint has_members(object batch) except -1:
    """Whether `batch` can be an axis of a batch."""
    if type(batch) is tuple or type(batch) is list:
        return True
    return not isinstance(batch, WHOLES) and hasattr(batch, "__iter__") and getattr(batch, "ndim", 1) != 0
