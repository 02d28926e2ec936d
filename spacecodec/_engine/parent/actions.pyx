"""Actions. The space gives only their nesting: each leaf arrives with the type, dtype and shape that it was given."""

cimport numpy as cnp

from spacecodec._codec.custom cimport RegisteredLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport Selection
from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.formats cimport Field, RowFormat, column_at
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.stream cimport Writer
from spacecodec._wire.values cimport is_plain_array, pack_row, pack_value

from spacecodec._codec.messages import located, misfit, show
from spacecodec._wire.pickling import UnportableError
from spacecodec._wire.tensors import is_torch
from spacecodec.errors import EncodeError

cnp.import_array()

cdef str ADVICE = "Pass one action for each environment"


cdef int write_actions(Tree tree, object actions, EnvIds ids, Batches batches, Writer packed) except -1:
    """Write row `i` of a batch for the `i`th of `ids`, of which there is at least one.

    Returns the format whose columns hold the rows, or 0 if they went into payloads. `packed` is scratch.
    """
    cdef list parts = tree.split(actions)
    cdef RowFormat format = None
    cdef LeafNode leaf
    cdef bint are_arrays = True
    cdef Py_ssize_t i
    for leaf in tree.leaves:
        parts[leaf.index] = rows_in(leaf, parts[leaf.index], ids.count)
        are_arrays &= type(parts[leaf.index]) is not list
    if are_arrays:
        pack_action(tree, parts, 0, ids.spans[0].start, packed)
        format = batches.action_formats.find(packed.data, packed.size)
        if format is None:
            format = batches.action_formats.define(packed.data, packed.size)
    if format is None:
        for i, env_id in enumerate(ids):
            pack_action(tree, parts, i, env_id, packed)
            batches.request_payloads[env_id] = packed.to_payload()
        return 0
    cdef Selection selection = ids.select()
    cdef Field field
    for i in range(format.count):
        field = format.fields[i]
        selection.scatter(column_at(format, field.offset), data_of(parts[i]), field.size)
    return format.id


cdef object rows_in(LeafNode leaf, object batch, Py_ssize_t count):
    """One leaf's actions, as a contiguous array of numbers or else as a list."""
    if leaf.is_array and is_plain_array(batch) and (<cnp.ndarray>batch).ndim:
        rows = batch if cnp.PyArray_IS_C_CONTIGUOUS(batch) else cnp.PyArray_NewCopy(batch, cnp.NPY_CORDER)
    else:
        try:
            rows = leaf.unbatch(batch)
        except (TypeError, EncodeError) as error:
            if hasattr(batch, "__len__") and getattr(batch, "ndim", 1):
                raise misfit(leaf.path, f"a batch of {count} actions", show(batch), ADVICE) from error
            raise TypeError(located(leaf.path, f"expected a batch of {count} actions, got {show(batch)}")) from None
        if is_torch(batch):  # the pickle of a row would hold the storage of them all
            rows = [row.clone() for row in rows]
    if (len(<list>rows) if type(rows) is list else (<cnp.ndarray>rows).shape[0]) != count:
        raise misfit(leaf.path, f"{count} actions", str(len(rows)), ADVICE)
    return rows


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
                raise EncodeError(located(leaf.path, f"the action for environment {env_id}: {error}")) from error
    return 0
