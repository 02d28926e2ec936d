"""Where each leaf of each slot lies in a buffer, and the writing and reading of slots.

After the header comes a column for each leaf. An array's is the array of all its slots. Any other has the length of
each slot's value, then the tiers for short values, and then the full room of each slot.

A write first stages every leaf, which is all that can fail, and only then copies, so a failed one changes nothing.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.sequence cimport PySequence_Check
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcmp, memcpy

from spacecodec._codec.caches cimport recall
from spacecodec._codec.leaves cimport ArrayLeaf, batch_of, fit_rows, is_clean_batch, split_rows
from spacecodec._codec.node cimport LeafNode, Piece, Tree, normalize_keys, prune
from spacecodec._codec.selection cimport MAX_NDIM, Selection, Shape, as_tuple, select, set_shape, slot_at
from spacecodec._os.platform cimport Region, round_up
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.values cimport Reader, Writer, begin_block, copy as copy_bytes, corrupt, end_block, reader

import math
import operator
import sys

from spacecodec._codec.caches import remember
from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import in_row, located, refusal, show, show_path, show_size
from spacecodec.errors import CapacityError, EncodeError, LayoutError

cnp.import_array()

cdef enum:
    VERSION = 2
    LINE = 64
    MAX_PARTS = 64

cdef const char* MAGIC = b"SPCODEC\0"

cdef enum:
    LENGTH_BYTES = 8
    # The tiers of a leaf that is not an array have 32, 128, 512 and 2,048 bytes for each slot.
    FIRST_TIER = 32
    TIER_GROWTH = 4
    MAX_TIERS = 4


@cython.final
cdef class Layout:
    """A tree laid out for slots of the shape `n`. Sizes are Python integers until they are known to fit."""

    def __init__(self, Tree tree not None, n, ragged_bytes):
        cdef LeafNode leaf
        shape, ragged_bytes = lengths_of(n), operator.index(ragged_bytes)
        if min(shape + (ragged_bytes,)) < 0:
            raise LayoutError(f"n and ragged_bytes cannot be negative, got n={n} and ragged_bytes={ragged_bytes}")
        count, widths = math.prod(shape), [width_of(leaf, ragged_bytes) for leaf in tree.leaves]
        # An empty axis makes the buffer small, but the strides of the others must still fit.
        if math.prod(filter(None, shape)) * sum(widths) + sizeof(Header) + LINE * (len(widths) + 1) > sys.maxsize:
            raise LayoutError(
                f"slots of the shape {shape} take {show_size(count * sum(widths))}, which is too large to address. "
                + blame(tree, count, ragged_bytes)
            )
        if ragged_bytes > sys.maxsize:
            raise LayoutError(f"ragged_bytes={ragged_bytes} is too large to address")
        set_shape(&self.header.shape, shape)
        self.header.version, self.header.n, self.header.ragged_bytes = VERSION, count, ragged_bytes
        memcpy(self.header.magic, MAGIC, 8)
        memcpy(self.header.fingerprint, <const char*>tree.fingerprint, 16)
        self.tree, self.columns, self.parts = tree, new_columns(tree), {}
        self.everything = select(None, &self.header.shape)
        self.everything.list_runs()  # now, as threads share it
        self.alignment, self.nbytes = 1, round_up(header_size(&self.header), LINE)
        for leaf in tree.leaves:
            if leaf.is_array:
                if len(shape) + (<ArrayLeaf>leaf).ndim > MAX_NDIM:
                    raise LayoutError(located(leaf.path, f"with n={n} it would have more than {MAX_NDIM} axes"))
                self.alignment = max(self.alignment, (<ArrayLeaf>leaf).dtype.alignment)
            room = room_of(leaf, ragged_bytes)
            self.columns[leaf.index] = Column(self.nbytes, room, len(tiers_of(leaf, room)))
            self.nbytes = round_up(self.nbytes + count * widths[leaf.index], LINE)

    def __dealloc__(self):
        PyMem_Free(self.columns)

    cdef Layout part(self, object keys):
        """The layout of just the leaves that `keys` pick, in the same memory."""
        cdef LeafNode leaf
        keys = normalize_keys(keys)
        cdef Layout part = recall(self.parts, keys)
        if part is None:
            part = Layout.__new__(Layout)
            part.tree, part.header, part.everything = prune(self.tree, keys), self.header, self.everything
            part.columns = new_columns(part.tree)
            indices = {leaf.path: leaf.index for leaf in self.tree.leaves}
            for leaf in part.tree.leaves:
                part.columns[leaf.index] = self.columns[<Py_ssize_t>indices[leaf.path]]
            remember(self.parts, keys, part, MAX_PARTS)
        return part

    cdef int check_memory(self, Region region) except -1:
        if region.size < self.nbytes:
            raise LayoutError(
                f"the memory is too small: it has {region.size} bytes and needs {self.nbytes}. {self.explain_size()}"
            )
        if <uintptr_t>region.data % self.alignment:
            raise LayoutError(f"the memory is misaligned: its address must be a multiple of {self.alignment}")
        return 0

    cdef list fixed_parts(self):
        """The offset and size of all but the room for ragged values. Where these are zeros, every slot is blank."""
        cdef LeafNode leaf
        return [(0, round_up(header_size(&self.header), LINE))] + [
            (self.columns[leaf.index].offset, self.header.n * (leaf.packed_size if leaf.is_array else LENGTH_BYTES))
            for leaf in self.tree.leaves
        ]

    cdef str explain_size(self):
        return blame(self.tree, self.header.n, self.header.ragged_bytes)


cdef tuple lengths_of(object n):
    try:
        if PySequence_Check(n) and getattr(n, "ndim", 1):
            return tuple([operator.index(length) for length in n])
        return (operator.index(n),)
    except TypeError:
        raise TypeError(f"n must be an integer or a tuple of integers, not {show(n)}") from None


cdef Column* new_columns(Tree tree) except NULL:
    cdef Column* columns = <Column*>PyMem_Malloc(len(tree.leaves) * sizeof(Column))
    if columns == NULL:
        raise MemoryError
    return columns


cdef object room_of(LeafNode leaf, object ragged_bytes):
    return ragged_bytes if leaf.packed_size < 0 else leaf.packed_size


cdef list tiers_of(LeafNode leaf, object room):
    """The room in each tier. Together they add less than a third to the full room."""
    tiers = [FIRST_TIER * (<object>TIER_GROWTH) ** tier for tier in range(MAX_TIERS)]
    return [tier for tier in tiers if tier * TIER_GROWTH <= room] if leaf.packed_size < 0 else []


cdef object width_of(LeafNode leaf, object ragged_bytes):
    """The bytes that a leaf's column has for each slot."""
    room = room_of(leaf, ragged_bytes)
    return room if leaf.is_array else LENGTH_BYTES + sum(tiers_of(leaf, room)) + room


cdef str blame(Tree tree, object count, object ragged_bytes):
    """Which leaf makes a buffer large, and what to do about it."""
    if not tree.leaves:
        return "It has no leaves."
    widths = [width_of(leaf, ragged_bytes) for leaf in tree.leaves]
    cdef LeafNode largest = tree.leaves[widths.index(max(widths))]
    name = f"The largest leaf, {show_path(largest.path)}," if largest.path else "The space"
    cure = "Allocate fewer slots"
    ragged = sum([width for leaf, width in zip(tree.leaves, widths) if leaf.packed_size < 0])
    if (largest.packed_size < 0 or 2 * ragged > sum(widths)) and ragged_bytes > FIRST_TIER:
        cure += f", or pass less than ragged_bytes={ragged_bytes}, the room for each value of no fixed size"
    return f"{name} takes {show_size(count * max(widths))}. {cure}."


cdef int read_header(Region region, Header* header) except -1:
    if region.size < LINE:
        raise LayoutError(f"the memory is too small to be a buffer: it has {region.size} bytes")
    memcpy(header, region.data, LINE)
    if memcmp(header.magic, MAGIC, 8):
        raise LayoutError("the memory was never laid out: call allocate(space, n, memory=...) on it first")
    if header.version != VERSION:
        raise LayoutError(f"the memory has layout version {header.version}, and this spacecodec has {VERSION}")
    if not 0 <= header.shape.ndim <= MAX_NDIM or header_size(header) > region.size:
        raise LayoutError("the memory is too small for its header, or that is corrupt")
    if header_size(header) > LINE:
        memcpy(<char*>header + LINE, region.data + LINE, header_size(header) - LINE)
    return 0


cdef Layout layout_for(object space, const Header* header):
    """Compile `space`, and check that it is what `header` was written for."""
    cdef Tree tree = compile_space(space)
    if memcmp(header.fingerprint, <const char*>tree.fingerprint, 16):
        raise LayoutError("the buffer was laid out for another space: their keys, shapes or dtypes differ")
    cdef Layout layout = Layout(tree, as_tuple(&header.shape), header.ragged_bytes)
    if layout.header.n != header.n:
        raise LayoutError("the buffer is corrupt: its shape and its count of slots disagree")
    return layout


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
            target = data + columns[i].offset + slot * pieces[i].size
            if pieces[i].size != 1 or target[0] != pieces[i].data[0]:  # other cores can keep a line of unchanged flags
                copy_bytes(target, pieces[i].data, pieces[i].size)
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


cdef int write_slots(Layout layout, Region region, object batch, Selection selection, Writer aside=None) except -1:
    cdef list leaves = layout.tree.leaves
    cdef Py_ssize_t i, count = len(leaves)
    selection.list_runs()
    if count == 1 and leaves[0] is layout.tree.root:
        staged = stage_batch(layout, region, <LeafNode>leaves[0], batch, selection, aside)
        store_batch(layout, region, <LeafNode>leaves[0], staged, selection)
        return 0
    cdef list parts = layout.tree.split(batch)
    for i in range(count):
        parts[i] = stage_batch(layout, region, <LeafNode>leaves[i], parts[i], selection, aside)
    for i in range(count):
        store_batch(layout, region, <LeafNode>leaves[i], parts[i], selection)
    return 0


cdef inline object stage_batch(Layout layout, Region region, LeafNode leaf, batch, Selection selection, Writer aside):
    """A contiguous array outside the buffer, a Writer of packed values, or None if those have gone into `aside`."""
    if not leaf.is_array:
        return pack_rows(layout.columns[leaf.index].room, leaf, batch, &selection.shape, aside)
    if not is_clean_batch(<ArrayLeaf>leaf, batch, &selection.shape):
        batch = fit_rows(<ArrayLeaf>leaf, batch, &selection.shape)
    if overlaps(data_of(batch), selection.count * leaf.packed_size, region):
        return cnp.PyArray_NewCopy(batch, cnp.NPY_CORDER)
    return batch


cdef inline void store_batch(Layout layout, Region region, LeafNode leaf, object staged, Selection selection) noexcept:
    if leaf.is_array:
        selection.scatter(cell(layout, region, leaf, 0), data_of(staged), leaf.packed_size)
    if leaf.is_array or staged is None:
        return
    cdef const char* block = (<Writer>staged).data
    for row in range(selection.count):
        block = store_packed(layout, region, leaf, block, slot_at(selection, row))


cdef Writer pack_rows(Py_ssize_t room, LeafNode leaf, object batch, const Shape* shape, Writer aside):
    cdef Writer packed = Writer() if aside is None else None
    cdef list rows = split_rows(leaf, batch, shape)
    cdef Py_ssize_t row = 0
    try:
        for row in range(len(rows)):
            pack_within(room, leaf, rows[row], packed) if aside is None else leaf.pack(rows[row], aside)
    except EncodeError as error:
        raise in_row(error, row, as_tuple(shape))
    return packed


cdef int pack_within(Py_ssize_t room, LeafNode leaf, object value, Writer out) except -1:
    """Append the length of the packed value, and then that."""
    cdef Py_ssize_t start = begin_block(out)
    leaf.pack(value, out)
    end_block(out, start)
    if out.size - start > room:
        problem = f"the value needs {out.size - start} bytes and its slot has {room}"
        advice = f"Allocate the buffer with ragged_bytes={out.size - start} or more"
        raise refusal(leaf.path, problem, advice, CapacityError)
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


cdef inline Py_ssize_t length_offset(const Column* column, Py_ssize_t slot) noexcept:
    return column.offset + slot * LENGTH_BYTES


cdef inline Py_ssize_t value_offset(const Column* column, Py_ssize_t n, Py_ssize_t slot, Py_ssize_t length) noexcept:
    """Where a packed value lies: in the first tier that holds it, so that short values share their pages."""
    cdef Py_ssize_t offset = length_offset(column, n), room = FIRST_TIER
    for _ in range(column.tiers):
        if length <= room:
            return offset + slot * room
        offset, room = offset + n * room, room * TIER_GROWTH
    return offset + slot * column.room
