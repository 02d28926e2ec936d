"""The caller's batch of actions, checked and written into the columns of a format, or else into payloads."""

cimport numpy as cnp

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.ragged cimport RegisteredLeaf
from spacecodec._codec.selection cimport Selection
from spacecodec._engine.protocol.batches cimport Batches, EnvIds, Field, RowFormat, column_at
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.values cimport Writer, is_plain_array, pack_row, pack_value

from numbers import Number

from gymnasium.spaces import GraphInstance

from spacecodec._codec.messages import located, misfit, refusal, show
from spacecodec._codec.ragged import GraphLeaf, OneOfLeaf, StackLeaf
from spacecodec._wire.pickling import UnportableError
from spacecodec._wire.tensors import is_torch, to_numpy
from spacecodec.errors import EncodeError

cnp.import_array()

cdef str ADVICE = "Pass one action for each environment"
cdef str SAMPLE_ADVICE = f"{ADVICE}, as `action_space.sample()` does and `single_action_space.sample()` does not"


cdef int write_actions(Tree tree, object actions, EnvIds ids, Batches batches, Writer packed) except -1:
    """Write a batch with the rows of `ids`, of which there is at least one.

    The space gives only the nesting: each leaf arrives with the type, dtype and shape that it was given.
    Returns the format whose columns hold the rows, or 0 if they went into payloads. `packed` is scratch.
    """
    cdef list parts = tree.split(actions)
    cdef RowFormat format = None
    cdef LeafNode leaf
    cdef bint are_arrays = True, has_shards = batches.row_starts is not None
    cdef EnvIds rows = batches.rows_of(ids)
    cdef Py_ssize_t i = 0
    for leaf in tree.leaves:
        parts[leaf.index] = action_rows(leaf, parts[leaf.index], rows.count, has_shards)
        are_arrays &= is_plain_array(parts[leaf.index])
    if are_arrays:
        pack_action(tree, parts, 0, ids.spans[0].start, packed)
        format = batches.action_formats.find(packed.data, packed.size)
        if format is None:
            format = batches.action_formats.define(packed.data, packed.size)
    if format is None:
        for env_id in ids:
            size = len(batches.geometry.shards[env_id]) if has_shards else 1
            pack_slices(tree, parts, i, i + size, packed) if has_shards else pack_action(tree, parts, i, env_id, packed)
            batches.request_payloads[env_id], i = packed.to_payload(), i + size
        return 0
    cdef Selection selection = rows.select()
    cdef Field field
    for i in range(format.count):
        field = format.fields[i]
        selection.scatter(column_at(format, field.offset), data_of(parts[i]), field.size)
    return format.id


cdef object action_rows(LeafNode leaf, object batch, Py_ssize_t count, bint has_shards):
    """One leaf's actions, as a contiguous array of numbers or else as a list. A shard's may be any array or tensor."""
    refuse_one_action(leaf, batch, count)
    if has_shards and leaf.is_array and not hasattr(batch, "ndim"):
        batch = to_numpy(batch)
    if leaf.is_array and is_plain_array(batch) and (<cnp.ndarray>batch).ndim:
        rows = batch if cnp.PyArray_IS_C_CONTIGUOUS(batch) else cnp.PyArray_NewCopy(batch, cnp.NPY_CORDER)
    elif has_shards and leaf.is_array and batch.ndim:
        rows = batch
    else:
        try:
            rows = leaf.unbatch(batch)
        except (TypeError, EncodeError) as error:
            if hasattr(batch, "__len__") and getattr(batch, "ndim", 1):
                raise misfit(leaf.path, f"a batch of {count} actions", show(batch), ADVICE) from error
            raise TypeError(located(leaf.path, f"expected a batch of {count} actions, got {show(batch)}")) from None
        if is_torch(batch):  # the pickle of a row would hold the storage of them all
            rows = [row.clone() for row in rows]
    if len(rows) != count:
        raise misfit(leaf.path, f"{count} actions", str(len(rows)), ADVICE)
    return rows


cdef int refuse_one_action(LeafNode leaf, object batch, Py_ssize_t count) except -1:
    """One action of several parts has as many rows as a batch, if there happen to be as many environments."""
    if not leaf.is_array:
        if is_one_value(leaf, batch):
            raise misfit(leaf.path, f"a batch of {count} actions", f"one action, {show(batch)}", SAMPLE_ADVICE)
    elif has_shape_of_one(<ArrayLeaf>leaf, batch):
        shape = (<ArrayLeaf>leaf).shape
        raise misfit(leaf.path, f"a batch of shape {(count, *shape)}", f"one action of shape {shape}", SAMPLE_ADVICE)
    return 0


cdef bint has_shape_of_one(ArrayLeaf leaf, object batch) except -1:
    if cnp.PyArray_Check(batch) and cnp.PyArray_NDIM(batch) != leaf.ndim or leaf.packed_size <= leaf.dtype.itemsize:
        return False
    for length in leaf.shape:
        if not (isinstance(batch, (list, tuple)) or getattr(batch, "ndim", 0)) or len(batch) != length:
            return False
        batch = batch[0]
    return isinstance(batch, Number) or getattr(batch, "ndim", None) == 0


cdef bint is_one_value(LeafNode leaf, object batch) except -1:
    if type(leaf) is OneOfLeaf:
        return isinstance(batch, tuple) and len(batch) == 2 and isinstance(batch[0], Number)
    if type(leaf) is StackLeaf and isinstance(feature := (<Tree>leaf.arguments[0]).root, ArrayLeaf):
        return getattr(batch, "ndim", 0) == 1 + (<ArrayLeaf>feature).ndim and batch.dtype != object
    return type(leaf) is GraphLeaf and isinstance(batch, GraphInstance)


cdef int pack_action(Tree tree, list parts, Py_ssize_t row, Py_ssize_t env_id, Writer out) except -1:
    cdef LeafNode leaf
    out.clear()
    for leaf in tree.leaves:
        rows = parts[leaf.index]
        if type(rows) is not list:
            pack_row(out, <cnp.ndarray>rows, row)
        elif type(leaf) is RegisteredLeaf:
            leaf.pack(rows[row], out)
        else:
            try:
                pack_value(out, rows[row])
            except UnportableError as error:
                raise refusal(leaf.path, f"the action for environment {env_id}: {error}") from error
    return 0


cdef int pack_slices(Tree tree, list parts, Py_ssize_t start, Py_ssize_t stop, Writer out) except -1:
    cdef LeafNode leaf
    out.clear()
    for leaf in tree.leaves:
        rows = parts[leaf.index][start:stop]
        pack_value(out, leaf.rebatch(rows) if type(rows) is list else rows.clone() if is_torch(rows) else rows)
    return 0
