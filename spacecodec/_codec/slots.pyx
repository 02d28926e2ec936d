"""Writing and reading the slots of a buffer.

A write first stages every leaf, which is all that can fail, and only then copies, so a failed one changes nothing.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from spacecodec._codec.batches cimport batch_of, fit_rows, rows_of
from spacecodec._codec.layout cimport LENGTH_BYTES, Column, Layout, length_offset, value_offset
from spacecodec._codec.leaves cimport ArrayLeaf, is_clean_batch
from spacecodec._codec.node cimport LeafNode, Piece
from spacecodec._codec.selection cimport Selection, slot_at
from spacecodec._codec.shapes cimport Shape, as_tuple
from spacecodec._os.memory cimport Region
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.stream cimport Reader, Writer, begin_block, copy as copy_bytes, corrupt, end_block, reader

from spacecodec._codec.messages import in_row, located
from spacecodec.errors import CapacityError, EncodeError

cnp.import_array()

cdef enum:
    PIECES_ON_STACK = 128


cdef int write_slot(Layout layout, Region region, object value, Py_ssize_t slot, Writer aside) except -1:
    """The leaves that are not arrays are packed into `aside` instead, unless that is None."""
    cdef Piece[PIECES_ON_STACK] on_stack
    cdef Piece* pieces = on_stack
    cdef list leaves = layout.tree.leaves
    cdef const Column* columns = layout.columns
    cdef char* data = region.data
    cdef Py_ssize_t i, count = len(leaves)
    if count > PIECES_ON_STACK:
        _on_heap = bytearray(count * sizeof(Piece))
        pieces = <Piece*><char*>_on_heap
    if layout.tree.root.point(value, pieces) and lie_outside(pieces, count, region):
        for i in range(count):
            copy_bytes(data + columns[i].offset + slot * pieces[i].size, pieces[i].data, pieces[i].size)
        return 0
    cdef list parts = layout.tree.split(value)
    for i in range(count):
        parts[i] = stage_value(layout, region, <LeafNode>leaves[i], parts[i], pieces + i, aside)
    for i in range(count):
        store_value(layout, region, <LeafNode>leaves[i], pieces + i, slot)
    return 0


cdef inline bint lie_outside(const Piece* pieces, Py_ssize_t count, Region region) noexcept:
    cdef Py_ssize_t i
    for i in range(count):
        if overlaps(pieces[i].data, pieces[i].size, region):
            return False
    return True


cdef object stage_value(Layout layout, Region region, LeafNode leaf, object value, Piece* piece, Writer aside):
    """Returns the owner of the bytes in `piece`."""
    cdef Writer packed
    if not leaf.is_array and aside is not None:
        leaf.pack(value, aside)
        piece.data = NULL
        return None
    if not leaf.is_array:
        packed = Writer()
        pack_within(layout.columns[leaf.index].room, leaf, value, packed)
        piece.data = packed.data
        return packed
    owner = (<ArrayLeaf>leaf).stage(value, piece)
    if overlaps(piece.data, piece.size, region):
        owner = piece.data[:piece.size]
        piece.data = <bytes>owner
    return owner


cdef inline void store_value(Layout layout, Region region, LeafNode leaf, Piece* piece, Py_ssize_t slot) noexcept:
    if leaf.is_array:
        copy_bytes(cell(layout, region, leaf, slot), piece.data, piece.size)
    elif piece.data != NULL:
        store_packed(layout, region, leaf, piece.data, slot)


cdef int write_slots(Layout layout, Region region, object batch, Selection selection) except -1:
    cdef list leaves = layout.tree.leaves
    cdef Py_ssize_t i, count = len(leaves)
    selection.list_runs()
    if count == 1 and leaves[0] is layout.tree.root:
        staged = stage_batch(layout, region, <LeafNode>leaves[0], batch, selection)
        store_batch(layout, region, <LeafNode>leaves[0], staged, selection)
        return 0
    cdef list parts = layout.tree.split(batch)
    for i in range(count):
        parts[i] = stage_batch(layout, region, <LeafNode>leaves[i], parts[i], selection)
    for i in range(count):
        store_batch(layout, region, <LeafNode>leaves[i], parts[i], selection)
    return 0


cdef inline object stage_batch(Layout layout, Region region, LeafNode leaf, object batch, Selection selection):
    """A contiguous array outside the buffer, or a Writer of packed values."""
    if not leaf.is_array:
        return pack_rows(layout.columns[leaf.index].room, leaf, batch, &selection.shape)
    if not is_clean_batch(<ArrayLeaf>leaf, batch, &selection.shape):
        batch = fit_rows(<ArrayLeaf>leaf, batch, &selection.shape)
    if overlaps(data_of(batch), selection.count * leaf.packed_size, region):
        return cnp.PyArray_NewCopy(batch, cnp.NPY_CORDER)
    return batch


cdef inline void store_batch(Layout layout, Region region, LeafNode leaf, object staged, Selection selection) noexcept:
    if leaf.is_array:
        selection.scatter(cell(layout, region, leaf, 0), data_of(staged), leaf.packed_size)
        return
    cdef const char* block = (<Writer>staged).data
    for row in range(selection.count):
        block = store_packed(layout, region, leaf, block, slot_at(selection, row))


cdef Writer pack_rows(Py_ssize_t room, LeafNode leaf, object batch, const Shape* shape):
    cdef Writer packed = Writer()
    cdef list rows = rows_of(leaf, batch, shape)
    cdef Py_ssize_t row = 0
    try:
        for row in range(len(rows)):
            pack_within(room, leaf, rows[row], packed)
    except EncodeError as error:
        raise in_row(error, row, as_tuple(shape))
    return packed


cdef int pack_within(Py_ssize_t room, LeafNode leaf, object value, Writer out) except -1:
    """Append the length of the packed value, and then that."""
    cdef Py_ssize_t start = begin_block(out)
    leaf.pack(value, out)
    end_block(out, start)
    if out.size - start > room:
        raise CapacityError(located(
            leaf.path,
            f"the value needs {out.size - start} bytes and its slot has {room}. "
            f"Allocate the buffer with ragged_bytes={out.size - start} or more.",
        ))
    return 0


cdef const char* store_packed(Layout layout, Region region, LeafNode leaf, const char* block, Py_ssize_t slot) noexcept:
    """Copy what `pack_within` appended into a slot, and return its end."""
    cdef const Column* column = layout.columns + leaf.index
    cdef int64_t length
    memcpy(&length, block, LENGTH_BYTES)
    copy_bytes(region.data + value_offset(column, layout.header.n, slot, length), block + LENGTH_BYTES, length)
    memcpy(region.data + length_offset(column, slot), &length, LENGTH_BYTES)
    return block + LENGTH_BYTES + length


cdef object read_slot(Layout layout, Region region, Py_ssize_t slot, bint copy):
    cdef LeafNode leaf
    cdef list parts = [None] * len(layout.tree.leaves)
    for leaf in layout.tree.leaves:
        if not leaf.is_array:
            parts[leaf.index] = decode(layout, region, leaf, slot)
        elif copy:
            parts[leaf.index] = (<ArrayLeaf>leaf).detached(cell(layout, region, leaf, slot))
        else:
            parts[leaf.index] = (<ArrayLeaf>leaf).view(cell(layout, region, leaf, slot), region)
    return layout.tree.root.join(parts)


cdef object read_slots(Layout layout, Region region, Selection selection, bint copy):
    cdef LeafNode leaf
    if selection.shape.ndim == 0:
        return read_slot(layout, region, selection.first, copy)
    if type(layout.tree.root) is ArrayLeaf:
        return read_column(layout, region, <LeafNode>layout.tree.root, selection, copy)
    cdef list parts = [None] * len(layout.tree.leaves)
    for leaf in layout.tree.leaves:
        parts[leaf.index] = read_column(layout, region, leaf, selection, copy)
    return layout.tree.root.join(parts)


cdef inline object read_column(Layout layout, Region region, LeafNode leaf, Selection selection, bint copy):
    cdef Py_ssize_t row
    if leaf.is_array and selection.is_view and not copy:
        strides = NULL if selection is layout.everything else &selection.strides[0]
        return (<ArrayLeaf>leaf).view_batch(
            cell(layout, region, leaf, selection.first), &selection.shape, strides, region
        )
    selection.list_runs()
    if not leaf.is_array:
        rows = [decode(layout, region, leaf, slot_at(selection, row)) for row in range(selection.count)]
        return batch_of(leaf, rows, &selection.shape)
    batch = (<ArrayLeaf>leaf).empty_batch(&selection.shape)
    selection.gather(data_of(batch), cell(layout, region, leaf, 0), leaf.packed_size)
    return batch


cdef object decode(Layout layout, Region region, LeafNode leaf, Py_ssize_t slot):
    cdef const Column* column = layout.columns + leaf.index
    cdef int64_t length
    memcpy(&length, region.data + length_offset(column, slot), LENGTH_BYTES)
    if length == 0:
        return leaf.blank()
    if not 0 < length <= column.room:
        corrupt()
    cdef Reader packed = reader(region.data + value_offset(column, layout.header.n, slot, length), length)
    return leaf.unpack(&packed)


cdef inline char* cell(Layout layout, Region region, LeafNode leaf, Py_ssize_t slot) noexcept:
    return region.data + layout.columns[leaf.index].offset + slot * leaf.packed_size


cdef inline bint overlaps(const char* data, Py_ssize_t size, Region region) noexcept:
    """Whether a value is a view of the buffer, which the write itself could change."""
    cdef uintptr_t start = <uintptr_t>data, base = <uintptr_t>region.data
    return start < base + region.size and start + size > base
