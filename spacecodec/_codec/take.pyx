"""Indexing a batch that is in no buffer, and so has nothing but itself to say what its leading shape is."""

cimport numpy as cnp

from spacecodec._codec.batches cimport batch_of, find_shape, rows_of
from spacecodec._codec.indices cimport has_ellipsis, named_axes, parse
from spacecodec._codec.leaves cimport ArrayLeaf, has_axes, is_clean_batch
from spacecodec._codec.node cimport UNKNOWN_DEPTH, Leaf, Tree
from spacecodec._codec.selection cimport Selection, select, slot_at
from spacecodec._codec.shapes cimport MAX_NDIM, Shape, shapes_agree
from spacecodec._codec.trees cimport tree_of
from spacecodec._wire.arrays cimport data_of

from spacecodec._codec.messages import located, misfit

cnp.import_array()


cdef object take_values(object space, object batch, object idx):
    cdef Tree tree = tree_of(space)
    cdef list parts = tree.split(batch)
    cdef Shape shape
    cdef Leaf leaf
    if not parts:
        return tree.root.join(parts)
    if not find_shape_of_arrays(tree, parts, &shape):
        find_shape_of_tuples(tree, parts, parse(idx, 1), &shape)
    cdef tuple items = parse(idx, shape.ndim)
    cdef Selection selection = select(items, &shape)
    for leaf in tree.leaves:
        if leaf.is_array:
            parts[leaf.index] = take_array(<ArrayLeaf>leaf, parts[leaf.index], &shape, selection, items)
        else:
            parts[leaf.index] = take_rows(leaf, rows_of(leaf, parts[leaf.index], &shape), selection)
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


cdef object take_rows(Leaf leaf, list rows, Selection selection):
    cdef Py_ssize_t row
    selection.list_runs()
    return batch_of(leaf, [rows[slot_at(selection, row)] for row in range(selection.count)], &selection.shape)


cdef bint find_shape_of_arrays(Tree tree, list parts, Shape* shape) except -1:
    """Make arrays of the array leaves' parts, and take the shape of the one with the fewest leading axes, if any."""
    cdef Leaf leaf
    cdef cnp.ndarray array
    cdef Py_ssize_t ndim
    shape.ndim = MAX_NDIM + 1
    for leaf in tree.leaves:
        if leaf.is_array:
            array = parts[leaf.index] = (<ArrayLeaf>leaf).numbers_of(parts[leaf.index])
            ndim = leading_ndim(<ArrayLeaf>leaf, array)
            if ndim < shape.ndim:
                find_shape(leaf, array, ndim, shape)
    return shape.ndim <= MAX_NDIM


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


cdef int find_shape_of_tuples(Tree tree, list parts, tuple items, Shape* shape) except -1:
    """Without arrays, the axes are the tuples that are not part of a value.

    Some leaves cannot be sure where their values begin. The axes that the index names are then enough, since whatever
    lies below those is picked whole; only `...` needs the true count.
    """
    cdef Leaf leaf, witness = tree.leaves[0]
    cdef Py_ssize_t count, ndim = MAX_NDIM + 1
    cdef bint needs_all = has_ellipsis(items) and items[len(items) - 1] is not Ellipsis
    for leaf in tree.leaves:
        count = count_axes(leaf, parts[leaf.index], named_axes(items))
        needs_all |= leaf.is_unambiguous or leaf.batches_itself
        if count < ndim:
            witness, ndim = leaf, count
    if not needs_all:
        ndim = min(ndim, named_axes(items), <Py_ssize_t>MAX_NDIM)
    elif ndim > MAX_NDIM:
        raise IndexError(located(witness.path, "the batch does not show how many axes `...` stands for; write `:`"))
    return find_shape(witness, parts[witness.index], ndim, shape)


cdef Py_ssize_t count_axes(Leaf leaf, object batch, Py_ssize_t named) except -1:
    """How many leading axes `batch` has, or more than MAX_NDIM if it does not show that."""
    cdef int own = depth_of(leaf.rebatch([leaf.blank()]))[0] - 1 if leaf.batches_itself else leaf.tuple_depth()
    if own == UNKNOWN_DEPTH:
        return MAX_NDIM + 1
    depth, is_hollow = depth_of(batch)
    if is_hollow:  # the innermost tuples are empty sequences, or else an empty axis that hides any others
        return max(depth - min(own, 1), named)
    return max(depth - own, 0 if leaf.is_unambiguous or leaf.batches_itself else min(depth, 1))


cdef (int, bint) depth_of(object batch) except *:
    """How many tuples or lists lie round the first element, and whether there turned out to be no element."""
    cdef int depth = 0
    cdef list level = [batch]
    while level and is_nesting(level[0]):
        if depth > 200:
            raise misfit((), "a batch", "a list that contains itself")
        depth, level = depth + 1, list(level[0]) or [member for part in level if is_nesting(part) for member in part]
    return depth, not level


cdef inline bint is_nesting(object part) except -1:
    if cnp.PyArray_Check(part):
        return part.ndim > 0 and part.dtype.kind in "OUT"
    return type(part) is tuple or type(part) is list
