"""The nodes of Dict and Tuple."""

cimport cython
from cpython.dict cimport PyDict_GetItem, PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject

from spacecodec._codec.node cimport Node, Piece

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from numbers import Integral, Real

from spacecodec._codec.messages import misfit, show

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
        return tuple([(<Node>child).join(parts) for child in self.children])
