"""The leaves that have no fixed size: those of Text, Sequence, OneOf and Graph, and of custom spaces."""

cimport cython
cimport numpy as cnp

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.values cimport (
    Reader, Writer, corrupt, get_byte, get_count, get_text, pack_value, put_byte, put_int, put_text, reader,
    unpack_value,
)

import operator
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from gymnasium.spaces import GraphInstance
from gymnasium.vector import utils

from spacecodec._codec.messages import misfit, refusal, show, within
from spacecodec._wire.pickling import UnportableError
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import EncodeError

cnp.import_array()

cdef tuple LINK_DTYPES = tuple([np.dtype(code) for code in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")])


cdef int pack_at(tuple path, object key, Tree tree, object value, Writer out) except -1:
    try:
        return tree.pack(value, out)
    except EncodeError as error:
        raise within((*path, key), error)


cdef Py_ssize_t pack_stack_at(tuple path, Tree tree, object batch, Writer out) except -1:
    try:
        return tree.pack_batch(batch, out)
    except EncodeError as error:
        raise within(path, error)


cdef object unpack_stack(Tree tree, Reader* source):
    return tree.unpack_batch(source, get_count(source))


cdef object empty_stack(Tree tree):
    cdef Reader nothing = reader("", 0)
    return tree.unpack_batch(&nothing, 0)


cdef bint take_flag(Reader* source) except -1:
    cdef int flag = get_byte(source)
    if flag > 1:
        corrupt()
    return flag


@cython.final
cdef class TextLeaf(LeafNode):
    def __init__(self):
        self.is_unambiguous = True

    def describe(self):
        return "Text"

    cdef int pack(self, object value, Writer out) except -1:
        if not isinstance(value, str):
            raise misfit(self.path, "a str", show(value))
        return put_text(out, value)

    cdef object unpack(self, Reader* source):
        return get_text(source)

    cdef object blank(self):
        return ""


@cython.final
cdef class SequenceLeaf(LeafNode):
    """Each item follows a 1, and a 0 ends them, so that even items of no size are bounded by the input."""

    cdef Tree item

    def __init__(self, Tree item not None):
        self.item = item

    def describe(self):
        return f"Sequence[{self.item.root.describe()}]"

    cdef int pack(self, object value, Writer out) except -1:
        if not isinstance(value, (tuple, list)):
            if isinstance(value, (str, bytes)) or not (isinstance(value, Sequence) or getattr(value, "ndim", 0)):
                raise misfit(self.path, "a sequence", show(value))
        for position, item in enumerate(value):
            put_byte(out, 1)
            pack_at(self.path, position, self.item, item, out)
        return put_byte(out, 0)

    cdef object unpack(self, Reader* source):
        items = []
        while take_flag(source):
            items.append(self.item.unpack(source))
        return tuple(items)

    cdef object blank(self):
        return ()


@cython.final
cdef class StackLeaf(LeafNode):
    """A Sequence with `stack=True`, whose value is a batch of any length."""

    cdef Tree item

    def __init__(self, Tree item not None):
        self.item = item

    def describe(self):
        return f"Stack[{self.item.root.describe()}]"

    cdef int pack(self, object value, Writer out) except -1:
        pack_stack_at(self.path, self.item, value, out)
        return 0

    cdef object unpack(self, Reader* source):
        return unpack_stack(self.item, source)

    cdef object blank(self):
        return empty_stack(self.item)


@cython.final
cdef class OneOfLeaf(LeafNode):
    cdef tuple options

    def __init__(self, options):
        self.options, self.is_unambiguous = tuple(options), True

    def describe(self):
        return "OneOf[" + ",".join([option.root.describe() for option in self.options]) + "]"

    cdef int pack(self, object value, Writer out) except -1:
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise misfit(self.path, "a pair of an index and a value", show(value))
        try:
            choice = operator.index(value[0])
        except TypeError:
            choice = -1
        if not 0 <= choice < len(self.options):
            raise misfit((*self.path, 0), f"an integer index below {len(self.options)}", show(value[0]))
        put_int(out, choice)
        return pack_at(self.path, 1, self.options[choice], value[1], out)

    cdef object unpack(self, Reader* source):
        cdef Py_ssize_t choice = get_count(source)
        if choice >= len(self.options):
            corrupt()
        return np.int64(choice), (<Tree>self.options[choice]).unpack(source)

    cdef object blank(self):
        return np.int64(0), (<Tree>self.options[0]).blank()


@cython.final
cdef class GraphLeaf(LeafNode):
    cdef Tree node
    cdef Tree edge  # None if the space has no edges
    cdef list links  # a tree for each of LINK_DTYPES

    def __init__(self, Tree node not None, Tree edge):
        self.node, self.edge, self.is_unambiguous = node, edge, True
        self.links = [Tree(ArrayLeaf((2,), dtype, False)) for dtype in LINK_DTYPES]

    def describe(self):
        return f"Graph[{self.node.root.describe()},{self.edge and self.edge.root.describe()}]"

    cdef int pack(self, object value, Writer out) except -1:
        if not isinstance(value, (tuple, list)) or len(value) != 3:
            raise misfit(self.path, "a GraphInstance", show(value))
        nodes, edges, links = value
        if edges is not None and self.edge is None:
            raise misfit((*self.path, "edges"), "None, as the space has no edge space", show(edges))
        pack_stack_at((*self.path, "nodes"), self.node, nodes, out)
        put_byte(out, edges is not None)
        edge_count = None if edges is None else pack_stack_at((*self.path, "edges"), self.edge, edges, out)
        put_byte(out, links is not None)
        link_count = 0 if links is None else self.pack_links(links, out)
        if edge_count is not None and link_count != edge_count:
            raise misfit((*self.path, "edge_links"), f"a link for each of {edge_count} edges", str(link_count))
        return 0

    cdef Py_ssize_t pack_links(self, object links, Writer out) except -1:
        try:
            dtype = (links if cnp.PyArray_Check(links) else to_numpy(links)).dtype.newbyteorder("=")
            code = LINK_DTYPES.index(dtype)
        except (TypeError, ValueError):  # not integers: they may still fit int64, and if not, that leaf says why
            code = LINK_DTYPES.index(np.int64)
        put_byte(out, code)
        return pack_stack_at((*self.path, "edge_links"), self.links[code], links, out)

    cdef object unpack(self, Reader* source):
        cdef int code
        nodes, edges, links = unpack_stack(self.node, source), None, None
        if take_flag(source):
            if self.edge is None:
                corrupt()
            edges = unpack_stack(self.edge, source)
        if take_flag(source):
            code = get_byte(source)
            if code >= len(self.links):
                corrupt()
            links = unpack_stack(self.links[code], source)
        return tuple.__new__(GraphInstance, (nodes, edges, links))

    cdef object blank(self):
        return GraphInstance(empty_stack(self.node), None, None)


cdef class CustomLeaf(LeafNode):
    """Stores any value, as a pickle if need be."""

    def __init__(self, space):
        self.space, self.batches_itself = space, space is not None

    def describe(self):
        return "Any"

    cdef int pack(self, object value, Writer out) except -1:
        try:
            return pack_value(out, value)
        except UnportableError as error:
            raise refusal(self.path, f"{error}. Map its space with spacecodec.register.") from error

    cdef object unpack(self, Reader* source):
        return unpack_value(source)

    cdef object blank(self):
        # The space's own `concatenate` need not accept None. The copy spares the space's random state.
        return None if self.space is None else deepcopy(self.space).sample()

    cdef list unbatch(self, object batch):
        if self.space is None:
            return LeafNode.unbatch(self, batch)
        batched = utils.batch_space(self.space, 1)
        return list(utils.iterate(batched, batch))

    cdef object rebatch(self, list values):
        if self.space is None:
            return tuple(values)
        out = utils.create_empty_array(self.space, len(values))
        if not values:
            return () if out is None else out
        return utils.concatenate(self.space, values, out)


cdef class RegisteredLeaf(CustomLeaf):
    """Stores a value as a member of the built-in space that `register` gave for it."""

    def __init__(self, space, Tree stand_in not None, encode, decode):
        CustomLeaf.__init__(self, space)
        self.stand_in, self.encode, self.decode = stand_in, encode, decode
        if stand_in.packed_size >= 0:
            self.packed_size = 1 + stand_in.packed_size

    def describe(self):
        return f"As[{self.stand_in.root.describe()}]"

    cdef int pack(self, object value, Writer out) except -1:
        put_byte(out, 1)  # no packed value is empty: that marks a slot as never written
        try:
            encoded = self.encode(value)
        except Exception as error:
            raise refusal(self.path, f"the registered `encode` raised {error!r}") from error
        try:
            return self.stand_in.pack(encoded, out)
        except EncodeError as error:
            raise within(self.path, error)

    cdef object unpack(self, Reader* source):
        get_byte(source)
        return self.decode(self.stand_in.unpack(source))


cdef object writable_blank(Tree tree):
    """`tree.blank()`, but for a registered space a value that its `encode` takes."""
    return tree.root.join([
        (<RegisteredLeaf>leaf).decode(writable_blank((<RegisteredLeaf>leaf).stand_in)) if type(leaf) is RegisteredLeaf
        else (<LeafNode>leaf).blank()
        for leaf in tree.leaves
    ])
