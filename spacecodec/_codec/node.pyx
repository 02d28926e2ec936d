"""The compiled form of a space: containers over leaves, of which `keys` may choose some.

A container only takes a value apart and puts one together. A batch nests as a value does, so those two operations
serve both, and all other work is a flat loop over the leaves.
"""

cimport cython
from cpython.dict cimport PyDict_GetItem, PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.string cimport memcpy

from spacecodec._wire.values cimport Reader, Writer, put_int, reader

import dataclasses
import sys
from collections.abc import Mapping, Sequence, Set
from enum import Enum
from hashlib import blake2b
from numbers import Integral, Real
from operator import methodcaller

from spacecodec._codec.messages import in_row, located, misfit, show
from spacecodec.errors import EncodeError, LayoutError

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
        cdef list rows = []
        cdef Writer out = Writer()
        cdef LeafNode leaf
        cdef Py_ssize_t row = 0
        try:
            for row in range(len(values)):
                rows.append(self.split(values[row]))
            for leaf in self.leaves:
                for row in range(len(rows)):
                    leaf.pack((<list>rows[row])[leaf.index], out)
        except EncodeError as error:
            raise in_row(error, row, (len(values),))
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


cdef extern from *:
    bint FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"


cpdef str spelling(object key):
    """The same text for equal keys, in any process. Where it is not, a buffer's fingerprint refuses the space.

    A wrapper's saved state holds it, so it must not change.
    """
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, tuple):
        return f"({','.join([spelling(item) for item in key])})"
    if isinstance(key, frozenset):  # its own order follows the hashes, which differ between processes
        return f"{{{','.join(sorted([spelling(item) for item in key]))}}}"
    if isinstance(key, Real):
        return repr(int(key) if isinstance(key, Integral) or float(key).is_integer() else float(key))
    if isinstance(key, Enum) and key.name:
        return f"{type(key).__qualname__}.{key.name}"
    if dataclasses.is_dataclass(type(key)):
        parts = [getattr(key, field.name) for field in dataclasses.fields(key) if field.compare]
        return type(key).__qualname__ + spelling(tuple(parts))
    return repr(key)


@cython.final
cdef class DictNode(Node):
    cdef tuple keys
    cdef dict positions  # of the keys that are plain strings
    cdef tuple children
    cdef list stored_order  # each key's spelling and position

    def __init__(self, keys, children, stored_order=None):
        # An environment's keys are mostly literals, and a lookup of the very same string skips the comparison.
        self.keys = tuple([sys.intern(key) if type(key) is str else key for key in keys])
        self.positions = {key: i for i, key in enumerate(self.keys) if type(key) is str}
        self.children = tuple(children)
        # Equal Dicts can differ in the order of their keys, and must still share a buffer.
        self.stored_order = stored_order or sorted([(spelling(key), i) for i, key in enumerate(self.keys)])

    def __reduce__(self):
        """The order goes along, since a key's own `repr` may be another in another process."""
        return DictNode, (self.keys, self.children, self.stored_order)

    def describe(self):
        return "{" + ",".join([f"{name}:{self.children[i].describe()}" for name, i in self.stored_order]) + "}"

    def members(self):
        return dict(zip(self.keys, self.children))

    cdef int bind(self, tuple path, list leaves) except -1:
        self.path = path
        for _, i in self.stored_order:
            (<Node?>self.children[i]).bind((*path, self.keys[i]), leaves)
        return 0

    cdef int split(self, object value, list parts) except -1:
        cdef Py_ssize_t i, position = 0
        cdef PyObject* key
        cdef PyObject* item
        cdef dict entries = <dict>value if type(value) is dict else self.entries_of(value)
        if FREE_THREADED:  # another thread could free an item before it is ours
            entries = entries.copy()
        for i in range(len(self.keys)):
            # The keys mostly come in the space's own order, and walking the dict is faster than looking them up.
            if not PyDict_Next(entries, &position, &key, &item) or key != <PyObject*>self.keys[i]:
                item = PyDict_GetItemWithError(entries, self.keys[i])
            if item == NULL:
                raise misfit((*self.path, self.keys[i]), "this key", f"a mapping with the keys {show(list(value))}")
            child = <object>item  # owned from here on: splitting it can run code that changes `entries`
            (<Node>self.children[i]).split(child, parts)
        return 0

    cdef bint point(self, object value, Piece* pieces) noexcept:
        cdef Py_ssize_t i, found = 0, position = 0
        cdef PyObject* key
        cdef PyObject* item
        cdef PyObject* index
        if type(value) is not dict or FREE_THREADED:  # only the GIL keeps a dict's items alive until they are copied
            return False
        while found < len(self.keys) and PyDict_Next(value, &position, &key, &item):
            i = found
            if key != <PyObject*>self.keys[i]:
                index = PyDict_GetItem(self.positions, <object>key) if type(<object>key) is str else NULL
                if index == NULL:
                    return False
                i = <object>index
            if not (<Node>self.children[i]).point(<object>item, pieces):
                return False
            found += 1
        return found == len(self.keys)

    cdef dict entries_of(self, object value):
        if not isinstance(value, dict) and not isinstance(value, Mapping):
            raise misfit(self.path, f"a mapping with the keys {show(list(self.keys))}", show(value))
        return {key: value[key] for key in self.keys if key in value}  # `in`, lest a defaultdict invent a value

    cdef object join(self, list parts):
        cdef Py_ssize_t i
        return {self.keys[i]: (<Node>self.children[i]).join(parts) for i in range(len(self.keys))}


@cython.final
cdef class TupleNode(Node):
    cdef tuple children

    def __init__(self, children):
        self.children = tuple(children)

    def describe(self):
        return "(" + ",".join([child.describe() for child in self.children]) + ")"

    def members(self):
        return dict(enumerate(self.children))

    cdef int bind(self, tuple path, list leaves) except -1:
        self.path = path
        for i, child in enumerate(self.children):
            (<Node?>child).bind((*path, i), leaves)
        return 0

    cdef int split(self, object value, list parts) except -1:
        cdef Py_ssize_t i
        cdef tuple items = <tuple>value if type(value) is tuple else self.items_of(value)
        if len(items) != len(self.children):
            raise misfit(self.path, f"{len(self.children)} items", str(len(items)))
        for i in range(len(items)):
            (<Node>self.children[i]).split(items[i], parts)
        return 0

    cdef bint point(self, object value, Piece* pieces) noexcept:
        cdef Py_ssize_t i
        if type(value) is not tuple or len(<tuple>value) != len(self.children):
            return False
        for i in range(len(self.children)):
            if not (<Node>self.children[i]).point((<tuple>value)[i], pieces):
                return False
        return True

    cdef tuple items_of(self, object value):
        if isinstance(value, (tuple, list)):
            return tuple(value)
        if isinstance(value, Sequence) and not isinstance(value, (str, bytes)) or getattr(value, "ndim", 0):
            return tuple(value)
        raise misfit(self.path, f"a tuple of {len(self.children)} items", show(value))

    cdef object join(self, list parts):
        cdef tuple joined = PyTuple_New(len(self.children))  # and not from a list, as every step makes one
        cdef Py_ssize_t i
        for i in range(len(self.children)):
            member = (<Node>self.children[i]).join(parts)
            Py_INCREF(member)
            PyTuple_SET_ITEM(joined, i, member)
        return joined


cdef tuple SINGLE_KEYS = (str, Integral)


cpdef tuple normalize_keys(object keys):
    """`keys` as a hashable tuple, or None."""
    if keys is None:
        return None
    if isinstance(keys, (set, frozenset)):
        raise TypeError("`keys` gives the order of flat columns, so it cannot be a set")
    if type(keys) is not list and isinstance(keys, SINGLE_KEYS):
        return (keys,)
    return tuple([tuple(key) if isinstance(key, list) else key for key in keys])


def resolve(root, tuple keys, members_of):
    """The path and the part of `root` that each key picks. `members_of` gives a container's parts by key."""
    picked = []
    for key in keys:
        path, part = key if isinstance(key, tuple) and key not in (members_of(root) or ()) else (key,), root
        for depth, step in enumerate(path):
            known = members_of(part) or {}
            if step not in known:
                raise LayoutError(located(path[:depth], f"unknown key {step!r}; the known keys are {list(known)}"))
            part = known[step]
        picked.append((path, part))
    return picked


@cython.final
cdef class Gap(Node):
    """A member of a Tuple that was left out."""

    def describe(self):
        return ""

    cdef int bind(self, tuple path, list leaves) except -1:
        return 0

    cdef object join(self, list parts):
        return None


cdef Tree prune(Tree tree, tuple keys):
    """A tree of the parts that `keys` pick, at the same paths."""
    if not keys:
        raise LayoutError("there is nothing to read: `keys` is empty")
    paths = [path for path, _ in resolve(tree.root, keys, methodcaller("members"))]
    return Tree(pruned(tree.root, paths, keys))


cdef Node pruned(Node node, list paths, tuple keys):
    """A copy of `node` with only what lies at `paths` from it. A tree binds its nodes, so two cannot share one."""
    members = node.members()
    if () in paths and len(paths) > 1:
        raise LayoutError(f"the keys {list(keys)} pick a part of the space twice")
    if members is None:
        return type(node)(*node.arguments)
    below = {key: [()] for key in members} if () in paths else {}
    for path in filter(None, paths):
        below.setdefault(path[0], []).append(path[1:])
    kept = {key: pruned(member, below[key], keys) for key, member in members.items() if key in below}
    if type(node) is DictNode:
        return DictNode(list(kept), list(kept.values()))
    return TupleNode([kept.get(key) or Gap() for key in members])
