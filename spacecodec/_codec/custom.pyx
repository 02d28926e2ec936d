"""The leaves of spaces that Gymnasium does not define."""

from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.stream cimport Reader, Writer, put_byte, take_byte
from spacecodec._wire.values cimport pack_value, unpack_value

from copy import deepcopy

from gymnasium.vector import utils

from spacecodec._codec.messages import located, within
from spacecodec._wire.pickling import UnportableError
from spacecodec.errors import EncodeError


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
            raise EncodeError(located(self.path, f"{error}. Map its space with spacecodec.register.")) from error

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
            raise EncodeError(located(self.path, f"the registered `encode` raised {error!r}")) from error
        try:
            return self.stand_in.pack(encoded, out)
        except EncodeError as error:
            raise within(self.path, error)

    cdef object unpack(self, Reader* source):
        take_byte(source)
        return self.decode(self.stand_in.unpack(source))


cdef object writable_blank(Tree tree):
    """`tree.blank()`, but for a registered space a value that its `encode` takes."""
    return tree.root.join([
        (<RegisteredLeaf>leaf).decode(writable_blank((<RegisteredLeaf>leaf).stand_in)) if type(leaf) is RegisteredLeaf
        else (<LeafNode>leaf).blank()
        for leaf in tree.leaves
    ])
