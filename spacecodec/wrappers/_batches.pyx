"""Rows of a batch, taken out and put in.

A space gives only the nesting. An array keeps the dtype and shape that it has, since a user's function may change
those without declaring a new space.
"""

cimport numpy as cnp

from spacecodec._codec.leaves cimport ArrayLeaf, has_axes
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.shapes cimport Shape, one_axis

import numpy as np

from spacecodec._codec.messages import misfit, show

cnp.import_array()


cdef object stack(Tree tree, list values, object model):
    """The batch of `values`, with arrays like those of the batch `model`."""
    cdef list parts = tree.split(model), rows = [tree.split(value) for value in values]
    cdef LeafNode leaf
    cdef Shape shape
    for leaf in tree.leaves:
        column = [row[leaf.index] for row in rows]
        if leaf.is_array:
            parts[leaf.index] = like(<ArrayLeaf>leaf, parts[leaf.index]).fit_batch(column, one_axis(&shape, len(rows)))
        else:
            parts[leaf.index] = leaf.rebatch(column)
    return tree.root.join(parts)


cdef ArrayLeaf like(ArrayLeaf leaf, object model):
    if not cnp.PyArray_Check(model) or (model.dtype == leaf.dtype and model.shape[1:] == leaf.shape):
        return leaf
    cdef ArrayLeaf other = ArrayLeaf(model.shape[1:], model.dtype, False)
    other.bind(leaf.path, [])
    return other


cdef list unstack(Tree tree, object batch, Py_ssize_t count):
    """The `count` values of a batch."""
    cdef list parts = tree.split(batch)
    cdef LeafNode leaf
    for leaf in tree.leaves:
        parts[leaf.index] = leaf.unbatch(parts[leaf.index])
        if len(parts[leaf.index]) != count:
            raise misfit(leaf.path, f"{count} rows", str(len(parts[leaf.index])), "Return a row for each row given")
        if leaf.is_array and not (<ArrayLeaf>leaf).reads_as_scalar and not (<ArrayLeaf>leaf).ndim:
            parts[leaf.index] = [np.asarray(number) for number in parts[leaf.index]]  # a Box with no axes
    return [tree.root.join([part[row] for part in parts]) for row in range(count)]


cdef object pick(Tree tree, object batch, cnp.ndarray rows):
    """A new batch of those rows."""
    cdef list parts = tree.split(batch)
    cdef LeafNode leaf
    for leaf in tree.leaves:
        if hasattr(parts[leaf.index], "ndim"):
            parts[leaf.index] = parts[leaf.index][rows]
        else:
            values = leaf.unbatch(parts[leaf.index])
            parts[leaf.index] = leaf.rebatch([values[row] for row in rows])
    return tree.root.join(parts)


cdef object replace(Tree tree, object batch, cnp.ndarray rows, object others):
    """A copy of `batch`, whose leaves are arrays, in which `rows` are those of `others`."""
    cdef list parts = tree.split(batch), new = tree.split(others)
    for i in range(len(parts)):
        parts[i] = np.array(parts[i])
        parts[i][rows] = new[i]
    return tree.root.join(parts)


cdef cnp.ndarray rows_in(ArrayLeaf leaf, object batch):
    """A leaf's batch as an array of numbers, in any dtype, with one leading axis and then the leaf's own."""
    cdef cnp.ndarray array = leaf.numbers_of(batch)
    cdef Shape shape
    if array.ndim == 0:
        raise misfit(leaf.path, f"a batch of values of shape {leaf.shape}", show(batch), "Give it a leading axis")
    if array.ndim == leaf.ndim + 1 and has_axes(array, 1, leaf.dims, leaf.ndim):
        return array
    return leaf.reshape_batch(array, one_axis(&shape, array.shape[0]))
