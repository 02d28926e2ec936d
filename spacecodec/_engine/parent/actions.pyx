"""Actions. The space gives only their nesting: each leaf arrives with the type, dtype and shape that it was given."""

cimport numpy as cnp

from spacecodec._codec.custom cimport RegisteredLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.stream cimport Reader
from spacecodec._wire.values cimport is_plain_array, pack_row, pack_value, unpack_value
from spacecodec._engine.parent.slot cimport Slot

from spacecodec._wire.tensors import is_torch
from spacecodec._codec.messages import located, misfit, show
from spacecodec._wire.pickling import UnportableError
from spacecodec.errors import EncodeError

cnp.import_array()

cdef str ADVICE = "Pass one action for each environment"


cdef int pack_actions(Tree tree, object actions, list slots) except -1:
    """Append row `i` of the batch `actions` to the request of `slots[i]`."""
    cdef LeafNode leaf
    cdef Py_ssize_t i
    cdef list parts = tree.split(actions)
    for leaf in tree.leaves:
        batch = parts[leaf.index]
        if leaf.is_array and is_plain_array(batch) and (<cnp.ndarray>batch).ndim:
            check_count(leaf, (<cnp.ndarray>batch).shape[0], len(slots))
            if not cnp.PyArray_IS_C_CONTIGUOUS(batch):
                batch = cnp.PyArray_NewCopy(batch, cnp.NPY_CORDER)
            for i in range(len(slots)):
                pack_row((<Slot>slots[i]).request, <cnp.ndarray>batch, i)
        else:
            pack_each(leaf, batch, slots)
    return 0


cdef int pack_each(LeafNode leaf, object batch, list slots) except -1:
    cdef Slot slot
    cdef list values
    try:
        values = leaf.unbatch(batch)
    except (TypeError, EncodeError) as error:
        if hasattr(batch, "__len__") and getattr(batch, "ndim", 1):
            raise misfit(leaf.path, f"a batch of {len(slots)} actions", show(batch), ADVICE) from error
        raise TypeError(located(leaf.path, f"expected a batch of {len(slots)} actions, got {show(batch)}")) from None
    check_count(leaf, len(values), len(slots))
    if is_torch(batch):  # the pickle of a row would hold the storage of them all
        values = [value.clone() for value in values]
    for slot, value in zip(slots, values):
        if isinstance(leaf, RegisteredLeaf):
            leaf.pack(value, slot.request)
            continue
        try:
            pack_value(slot.request, value)
        except UnportableError as error:
            raise EncodeError(located(leaf.path, f"the action for environment {slot.id}: {error}")) from error
    return 0


cdef inline int check_count(LeafNode leaf, Py_ssize_t count, Py_ssize_t expected) except -1:
    if count != expected:
        raise misfit(leaf.path, f"{expected} actions", str(count), ADVICE)
    return 0


cdef object unpack_action(Tree tree, Reader* source):
    if type(tree.root) is not RegisteredLeaf and isinstance(tree.root, LeafNode):
        return unpack_value(source)
    return tree.root.join([
        (<LeafNode>leaf).unpack(source) if type(leaf) is RegisteredLeaf else unpack_value(source)
        for leaf in tree.leaves
    ])
