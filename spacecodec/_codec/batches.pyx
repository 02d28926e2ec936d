"""One leaf's batch with any leading shape, and its rows.

A leaf that is not an array batches its last leading axis as it would a single one, and has a tuple for each other.
"""

cimport numpy as cnp

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, has_members
from spacecodec._codec.shapes cimport Shape, as_tuple, set_shape, shapes_agree

from numpy import broadcast_to

from spacecodec._codec.messages import in_row, misfit, show
from spacecodec.errors import EncodeError

cnp.import_array()


cdef list rows_of(LeafNode leaf, object batch, const Shape* shape):
    """The values of a batch, in order. Axes of length 1 are forgiven wherever they cannot be part of a value."""
    cdef list rows = [batch], outer
    cdef Py_ssize_t axis, length
    for axis in range(shape.ndim):
        outer, rows, length = rows, [], shape.dims[axis]
        for part in outer:
            if leaf.is_unambiguous and length != 1:
                part = unwrapped(part)
            members = members_of(leaf, part, axis == shape.ndim - 1)
            if members is not None and len(members) == length:
                rows += members
            elif length == 1 and (leaf.is_unambiguous or has_long_axis(shape, axis)):
                rows.append(part)
            else:
                wanted = f"a batch of {length} values" + (f" along axis {axis}" if shape.ndim > 1 else "")
                raise misfit(leaf.path, wanted, show(part) if members is None else str(len(members)))
    return [unwrapped(row) for row in rows] if leaf.is_unambiguous else rows


cdef object members_of(LeafNode leaf, object part, bint is_last_axis):
    """The list of what lies along an axis of a batch, or None if `part` has no axis."""
    if leaf.batches_itself:
        if is_last_axis:
            return leaf.unbatch(part)
        return list(part) if isinstance(part, (tuple, list)) else None
    return list(part) if has_members(part) else None


cdef inline object unwrapped(object part):
    while (type(part) is tuple or type(part) is list or cnp.PyArray_CheckExact(part) and part.ndim) and len(part) == 1:
        part = part[0]
    return part


cdef bint has_long_axis(const Shape* shape, Py_ssize_t start) noexcept:
    return not shapes_agree(shape.dims + start, shape.ndim - start, NULL, 0)


cdef object batch_of(LeafNode leaf, list rows, const Shape* shape):
    return nest(leaf, rows, shape, 0) if shape.ndim else rows[0]


cdef object nest(LeafNode leaf, list rows, const Shape* shape, Py_ssize_t axis):
    if axis == shape.ndim - 1:
        return leaf.rebatch(rows)
    cdef Py_ssize_t i, size = len(rows) // max(shape.dims[axis], 1)
    return tuple([nest(leaf, rows[i * size:(i + 1) * size], shape, axis + 1) for i in range(shape.dims[axis])])


cdef cnp.ndarray fit_rows(ArrayLeaf leaf, object batch, const Shape* shape):
    """`ArrayLeaf.fit_batch`, with an error that names the row at fault if there is one."""
    try:
        return leaf.fit_batch(batch, shape)
    except EncodeError as error:
        raise error_of_row(leaf, batch, shape) or error from error.__cause__


cdef object error_of_row(ArrayLeaf leaf, object batch, const Shape* shape):
    try:
        if hasattr(batch, "shape"):  # all its rows have one shape, so a wrong one is not the fault of any
            leaf.reshape_batch(broadcast_to(False, batch.shape), shape)
        rows = rows_of(leaf, batch, shape)
    except EncodeError:
        return None
    for row, value in enumerate(rows):
        try:
            leaf.fit(value)
        except EncodeError as error:
            return in_row(error, row, as_tuple(shape))
    return None


cdef int find_shape(LeafNode leaf, object batch, Py_ssize_t ndim, Shape* shape) except -1:
    """The first `ndim` axes of a batch, which is an array for an array leaf. Those that an empty axis hides are 0."""
    cdef list lengths = []
    cdef Py_ssize_t axis
    part = batch
    if leaf.is_array and ndim <= cnp.PyArray_NDIM(<cnp.ndarray>batch):
        shape.ndim = ndim
        for axis in range(ndim):
            shape.dims[axis] = cnp.PyArray_DIM(<cnp.ndarray>batch, axis)
        return 0
    while len(lengths) < ndim and 0 not in lengths:
        members = members_of(leaf, part, len(lengths) == ndim - 1)
        if members is None:
            raise misfit(leaf.path, f"a batch with {ndim} leading {'axis' if ndim == 1 else 'axes'}", show(batch))
        lengths.append(len(members))
        part = members[0] if members else None
    return set_shape(shape, lengths + [0] * (ndim - len(lengths)))
