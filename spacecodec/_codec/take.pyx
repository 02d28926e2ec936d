"""Batches that are in no buffer: the trees of their spaces, and indexing.

Such a batch has nothing but itself to say what its leading shape is, and no buffer keeps its tree. So trees are
cached here, and a space is compiled again only when it has changed.
"""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from spacecodec._codec.caches cimport recall
from spacecodec._codec.leaves cimport ArrayLeaf, batch_of, find_shape, has_axes, is_clean_batch, split_rows
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.ragged cimport CustomLeaf
from spacecodec._codec.selection cimport (
    MAX_NDIM, Selection, Shape, has_ellipsis, named_axes, parse, select, shapes_agree, slot_at,
)
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.values cimport Reader, Writer, reader

from itertools import chain

import numpy as np

from spacecodec._codec.caches import remember
from spacecodec._codec.compile import children, compile_space
from spacecodec._codec.messages import misfit
from spacecodec.errors import EncodeError

cnp.import_array()

cdef enum:
    MAX_TREES = 64

# id of a space -> (the space, so that nothing takes its id; its Tree; its dicts, each with the contents that it had)
cdef dict trees = {}


cdef Tree tree_of(object space):
    if type(space) is Tree:
        return <Tree>space
    cdef tuple entry = recall(trees, <uintptr_t><void*>space)
    if entry is None or has_changed(entry[2]):
        tree = compile_space(space)
        entry = space, tree, [(each, [x for item in each.items() for x in item]) for each in dicts_of(space)]
        remember(trees, <uintptr_t><void*>space, entry, MAX_TREES)
    return entry[1]


cdef list dicts_of(object space):
    """The attributes of `space` and of its subspaces, and the members of each Dict."""
    cdef list found = [vars(space)]
    members = children(space)
    if members is not None:
        if isinstance(space.spaces, dict):
            found.append(space.spaces)
        for member in members.values():
            found += dicts_of(member)
    return found


cdef bint has_changed(list dicts) except -1:
    cdef list before
    cdef Py_ssize_t i, position
    cdef PyObject* key
    cdef PyObject* value
    for now, before in dicts:
        with cython.critical_section(now):
            if 2 * len(now) != len(before):
                return True
            position = 0
            for i in range(0, len(before), 2):
                PyDict_Next(now, &position, &key, &value)
                if key != <PyObject*>before[i] or value != <PyObject*>before[i + 1]:
                    return True
    return False


cdef enum:
    SAMPLES = 8  # of the parts at one depth of a batch, to tell whether they are values
    MAX_DEPTH = 200


cdef object take_values(object space, object batch, object idx):
    cdef Tree tree = tree_of(space)
    cdef list parts = tree.split(batch)
    cdef tuple items = parse(idx, 1)
    cdef Shape shape
    cdef LeafNode leaf
    if not parts:
        return tree.root.join(parts)
    if not find_shape_of_arrays(tree, parts, named_axes(items), &shape):
        leaf = max(tree.leaves, key=_reliability)
        find_shape(leaf, parts[leaf.index], count_axes(leaf, parts[leaf.index], items), &shape)
    if type(idx) is bool:
        items = parse(idx, shape.ndim)
    cdef Selection selection = select(items, &shape)
    for leaf in tree.leaves:
        if leaf.is_array:
            parts[leaf.index] = take_array(<ArrayLeaf>leaf, parts[leaf.index], &shape, selection, items)
        else:
            parts[leaf.index] = take_rows(leaf, split_rows(leaf, parts[leaf.index], &shape), selection)
    return tree.root.join(parts)


cdef object take_array(ArrayLeaf leaf, cnp.ndarray array, const Shape* shape, Selection selection, tuple items):
    if not is_clean_batch(leaf, array, shape):
        array = leaf.reshape_batch(array, shape)
    if not selection.is_view and is_clean_batch(leaf, array, shape):
        batch = leaf.empty_batch(&selection.shape)
        selection.gather(data_of(batch), array.data, leaf.packed_size)
        return batch
    # NumPy makes the views, and gathers what is strided or must be converted, so that only the rows picked cost time.
    array = array[items + ((slice(None),) * leaf.ndim if has_ellipsis(items) else (...,))]
    if array.dtype != leaf.dtype:
        array = leaf.convert(array)
    return array[()] if leaf.reads_as_scalar and array.ndim == 0 else array


cdef object take_rows(LeafNode leaf, list rows, Selection selection):
    cdef Py_ssize_t row
    cdef Writer scratch = Writer()
    selection.list_runs()
    rows = [rows[slot_at(selection, row)] for row in range(selection.count)]
    if not isinstance(leaf, CustomLeaf):
        rows = [cleaned(leaf, value, scratch) for value in rows]
    return batch_of(leaf, rows, &selection.shape)


cdef object cleaned(LeafNode leaf, object value, Writer scratch):
    """`value` as a buffer would give it back."""
    scratch.clear()
    leaf.pack(value, scratch)
    cdef Reader packed = reader(scratch.data, scratch.size)
    return leaf.unpack(&packed)


cdef bint find_shape_of_arrays(Tree tree, list parts, Py_ssize_t named, Shape* shape) except -1:
    """Make arrays of the array leaves' parts, if there are any, and take the leading shape from one of them.

    They can differ by axes of length 1. The fewest axes that are enough for the index win.
    """
    cdef LeafNode leaf
    cdef Py_ssize_t ndim
    shape.ndim = -1
    for leaf in tree.leaves:
        if leaf.is_array:
            array = parts[leaf.index] = (<ArrayLeaf>leaf).numbers_of(parts[leaf.index])
            ndim = leading_ndim(<ArrayLeaf>leaf, array)
            if named <= ndim < shape.ndim or shape.ndim < min(ndim, named) or shape.ndim < 0:
                find_shape(leaf, array, ndim, shape)
    return shape.ndim >= 0


cdef Py_ssize_t leading_ndim(ArrayLeaf leaf, cnp.ndarray array) except -1:
    cdef Py_ssize_t ndim = array.ndim - leaf.ndim
    if array.ndim <= MAX_NDIM:
        if ndim > 0 and has_axes(array, ndim, leaf.dims, leaf.ndim):
            return ndim
        for ndim in [*range(1, array.ndim + 1), 0]:
            if shapes_agree(array.shape + ndim, array.ndim - ndim, leaf.dims, leaf.ndim):
                return ndim
        if array.ndim == 1 and array.shape[0] == 0:  # an empty list
            return 1
    raise misfit(leaf.path, f"a batch of values of shape {leaf.shape}", f"shape {(<object>array).shape}")


def _reliability(LeafNode leaf):
    """How well a leaf can tell its values from the tuples round them."""
    return leaf.is_unambiguous, leaf.batches_itself, not isinstance(leaf, CustomLeaf)


cdef Py_ssize_t count_axes(LeafNode leaf, object batch, tuple items) except -1:
    """How many leading axes the batch of a leaf that is not an array has."""
    cdef Py_ssize_t named = min(named_axes(items), <Py_ssize_t>MAX_NDIM)
    if leaf.batches_itself:
        return min(max(1 + depth_of(batch) - depth_of(leaf.rebatch([leaf.blank()])), 0), <Py_ssize_t>MAX_NDIM)
    cdef list levels = levels_of(batch)
    cdef Py_ssize_t ndim, deepest = len(levels) - 1
    if isinstance(leaf, CustomLeaf):  # anything is a value, but what lies below the axes named is picked whole
        ndim = deepest if has_ellipsis(items) and items[len(items) - 1] is not Ellipsis else min(named, deepest)
        return ndim if levels[deepest] else max(ndim, named)
    for ndim in range(deepest, named - 1, -1):
        if levels[ndim] and are_values(leaf, levels[ndim], True):
            return ndim
    if not levels[deepest]:  # an empty axis, which hides any others
        return max(deepest, named)
    for ndim in range(deepest, -1, -1):
        if are_values(leaf, levels[ndim], False):
            return ndim
    return min(named, deepest)


cdef list levels_of(object batch):
    """The parts of `batch` at each depth, for as long as they are tuples of one length."""
    cdef list level = [batch], levels = [level]
    while level and len(levels) <= MAX_NDIM and is_nesting(level[0]):
        for part in level:
            if not is_nesting(part) or len(part) != len(level[0]):
                return levels
        level = list(chain.from_iterable(level))
        levels.append(level)
    return levels


cdef inline bint is_nesting(object part) except -1:
    if cnp.PyArray_Check(part):
        return part.ndim > 0 and part.dtype.kind in "OUT"
    return type(part) is tuple or type(part) is list


cdef bint are_values(LeafNode leaf, list parts, bint is_strict) except -1:
    """Strictly, they must be so with no axis of length 1 forgiven."""
    cdef Writer scratch = Writer()
    try:
        for part in sorted(parts[:SAMPLES * SAMPLES], key=_is_empty)[:SAMPLES]:  # an empty one fits any sequence
            if depth_of(cleaned(leaf, part, scratch)) != depth_of(part) and is_strict:
                return False
    except EncodeError:
        return False
    return True


def _is_empty(part):
    return type(part) is tuple and not part


cdef int depth_of(object part) except -1:
    """How many tuples, lists and axes of arrays lie round the first element."""
    cdef int depth = 0
    while depth < MAX_DEPTH and isinstance(part, (tuple, list, dict)) and part:
        depth += not isinstance(part, dict)
        part = part[min(part, key=repr)] if isinstance(part, dict) else part[0]
    return depth + getattr(part, "ndim", 0)


def map_rows(Tree tree not None, function, *batches):
    """The batch that has, for each leaf, `function` of its rows in each of `batches`. Nothing is converted.

    `function` gets arrays or tensors as they are, and any other rows as lists, for which it returns a list.
    """
    cdef list parts = []
    cdef LeafNode leaf
    for leaf, *given in zip(tree.leaves, *[tree.split(batch) for batch in batches]):
        rows = function(*[part if leaf.is_array and hasattr(part, "ndim") else leaf.unbatch(part) for part in given])
        parts.append(leaf.rebatch(rows) if type(rows) is list else rows)
    return tree.root.join(parts)


cpdef list unstack(Tree tree, object batch, Py_ssize_t count):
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


def map_columns(Tree tree not None, function, values):
    """The batch that has, for each array leaf, `function` of the list of its parts in `values`."""
    cdef list rows = [tree.split(value) for value in values]
    cdef LeafNode leaf
    columns = [[row[leaf.index] for row in rows] for leaf in tree.leaves]
    return tree.root.join([
        function(columns[leaf.index]) if leaf.is_array else leaf.rebatch(columns[leaf.index]) for leaf in tree.leaves
    ])
