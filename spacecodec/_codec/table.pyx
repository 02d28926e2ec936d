"""Slots for the values of a space. A value's arrays lie side by side, so that a random draw misses the cache least.

Any other leaf is packed into an object of its own, which takes the room that it needs and no more.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memset

from spacecodec._codec.leaves cimport ArrayLeaf, batch_of, fit_rows, is_clean_batch, split_rows
from spacecodec._codec.node cimport LeafNode, Node, Tree
from spacecodec._codec.selection cimport Shape, one_axis
from spacecodec._codec.spares cimport Spares
from spacecodec._os.platform cimport end_streams, prefetch, stream
from spacecodec._wire.arrays cimport data_of
from spacecodec._wire.values cimport Reader, Writer, copy as copy_bytes, reader

from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from spacecodec._codec.compile import check, compile_space, leaves, snapshot
from spacecodec._codec.messages import in_row, with_advice
from spacecodec.errors import EncodeError

cnp.import_array()

cdef enum:
    TILE_BYTES = 16 << 10  # of slots that are copied leaf by leaf while they stay in the cache
    MAX_TILE = 64
    PAGE_BYTES = 4096
    CACHED_BYTES = 4 << 20  # a batch that is larger would only push other things out of the cache
    STREAMED_BYTES = 1024  # the least of a leaf that is worth writing past the cache
    LARGE_BYTES = 256 << 10  # for less, to win the GIL back costs more than the copy


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Columns:
    """A batch on its way in or out: for each leaf a contiguous array, or a list of packed values."""

    def __cinit__(self, list parts):
        self.parts, self.data = parts, <char**>PyMem_Malloc(len(parts) * sizeof(char*))
        if self.data == NULL:
            raise MemoryError
        cdef Py_ssize_t i
        for i in range(len(parts)):
            self.data[i] = data_of(parts[i]) if cnp.PyArray_Check(parts[i]) else NULL

    def __dealloc__(self):
        PyMem_Free(self.data)


@cython.final
cdef class Table:
    """`parts` are spaces, or dicts of them, by name. The first block has the `usual` slots, and others are small."""

    def __init__(self, dict parts, Py_ssize_t usual, storage):
        cdef LeafNode leaf
        self.tree = compile_space(space := as_dict(parts, ()))
        self.space, self.storage, self.leaves = snapshot(space), storage, len(self.tree.leaves)
        self.usual, self.spare, self.blocks, self.addresses = usual, usual // 16 + 16, [], bytearray()
        self.values = {leaf.index: [] for leaf in self.tree.leaves if not leaf.is_array}
        self.roots, self.stacked = list(self.tree.root.members().values()), {}
        self.spares = Spares(self.leaves, PAGE_BYTES)
        self.fields = <Field*>PyMem_Malloc(self.leaves * sizeof(Field))
        if self.fields == NULL:
            raise MemoryError
        for leaf in self.tree.leaves:
            self.fields[leaf.index] = Field(self.width, leaf.packed_size if leaf.is_array else 0)
            self.width += self.fields[leaf.index].size

    def __dealloc__(self):
        PyMem_Free(self.fields)

    cpdef int grow(self, Py_ssize_t size) except -1:
        """Have at least so many slots."""
        while self.size < size:
            count = self.spare if self.size else self.usual
            block = self.storage.empty(<object>count * self.width)
            for values in self.values.values():
                values += [None] * count
            address = data_of(block)
            self.blocks.append(block)
            self.addresses += (<char*>&address)[:sizeof(char*)]
            self.bases, self.size = <char**><char*>self.addresses, self.size + count
        return 0

    cdef Columns stage(self, tuple batches, Py_ssize_t count, bint copy=False):
        """Check and convert a batch for each part, which is all that can fail in writing them."""
        cdef LeafNode leaf
        cdef Shape shape
        cdef list parts = [None] * self.leaves
        cdef Py_ssize_t i
        one_axis(&shape, count)
        try:
            for i in range(len(batches)):
                (<Node>self.roots[i]).split(batches[i], parts)
            for leaf in self.tree.leaves:
                part = parts[leaf.index]
                if not leaf.is_array:
                    parts[leaf.index] = self.pack(leaf, split_rows(leaf, part, &shape))
                elif copy or not is_clean_batch(<ArrayLeaf>leaf, part, &shape):
                    part = fit_rows(<ArrayLeaf>leaf, part, &shape)
                    parts[leaf.index] = cnp.PyArray_NewCopy(part, cnp.NPY_CORDER) if copy else part
        except EncodeError as error:
            raise with_advice(error, "The replay buffer takes a row for each environment, in the spaces that it has")
        return Columns(parts)

    def pack(self, LeafNode leaf, values):
        cdef list packed = []
        cdef Writer out = Writer()
        try:
            for value in values:
                out.clear()
                leaf.pack(value, out)
                packed.append(self.storage.keep(out.to_bytes()))
        except EncodeError as error:
            raise in_row(error, len(packed), (len(packed) + 1,))
        return packed

    def unpack(self, LeafNode leaf, list packed):
        return [leaf.blank() if each is None else unpack(leaf, bytes(each)) for each in packed]

    cdef int write(self, Columns batch, const int64_t* slots, Py_ssize_t count) except -1:
        """A row whose slot is negative is left out."""
        cdef Py_ssize_t row
        if count * self.width < LARGE_BYTES:
            write_arrays(self, batch.data, 0, slots, count)
        else:
            with nogil:
                write_arrays(self, batch.data, 0, slots, count)
        for row in range(count if self.values else 0):
            if slots[row] >= 0:
                write_values(self, batch, row, slots[row])
        return 0

    cdef int write_row(self, Columns batch, Py_ssize_t row, int64_t slot) except -1:
        write_arrays(self, batch.data, row, &slot, 1)
        return write_values(self, batch, row, slot) if self.values else 0

    cdef bint holds(self, int64_t slot, Columns batch, Py_ssize_t row) noexcept:
        """Whether the slot has the very arrays of that row."""
        cdef Py_ssize_t i
        for i in range(self.leaves):
            field = self.fields[i]
            if field.size and memcmp(record(self, slot) + field.offset, batch.data[i] + row * field.size, field.size):
                return False
        return True

    cdef int forget(self, int64_t slot) except -1:
        for values in self.values.values():
            values[slot] = None
        return 0

    cdef list read(self, cnp.ndarray slots):
        """Columns for each of the one or two entries along the first axis of `slots`. A negative slot gives a blank."""
        cdef Shape shape = shape_of(slots)
        cdef Py_ssize_t count = cnp.PyArray_SIZE(slots) // slots.shape[0], i
        cdef int64_t* listed = <int64_t*>slots.data
        cdef char** targets[2]
        cdef list batches = []
        for i in range(slots.shape[0]):
            batches.append(Columns([empty(self, leaf, &shape, listed + i * count, count) for leaf in self.tree.leaves]))
            targets[i] = (<Columns>batches[i]).data
        if cnp.PyArray_SIZE(slots) * self.width < LARGE_BYTES:
            read_arrays(self, targets, slots.shape[0], listed, count)
        else:
            with nogil:
                read_arrays(self, targets, slots.shape[0], listed, count)
        return batches

    cdef dict join(self, Columns batch, cnp.ndarray slots, bint is_stack):
        """The batch that `read` has begun. In a stack, the last axis of `slots` has the frames."""
        cdef Shape shape = shape_of(slots)
        cdef Py_ssize_t frames = shape.dims[shape.ndim - 1]
        cdef Tree tree = self.tree
        cdef LeafNode leaf
        if is_stack:
            if frames not in self.stacked:
                self.stacked[frames] = stacked_trees(self.space, frames)
            tree, stacks = self.stacked[frames]
        for index in self.values:
            leaf = self.tree.leaves[index]
            rows = self.unpack(leaf, batch.parts[index])
            if is_stack:
                rows = [leaf.rebatch(rows[at:at + frames]) for at in range(0, len(rows), frames)]
            batch.parts[index] = stacks[leaf.path].stack(rows) if is_stack else batch_of(leaf, rows, &shape)
        return tree.root.join(batch.parts)

    def get_column(self, LeafNode leaf, cnp.ndarray listed):
        """One leaf's part of some slots, as in Columns. Here and in `read`, their array is int64 and contiguous."""
        cdef Shape shape
        cdef Field field = self.fields[leaf.index]
        cdef int64_t* slots = <int64_t*>listed.data
        cdef Py_ssize_t row, count = listed.shape[0]
        part = empty(self, leaf, one_axis(&shape, count), slots, count)
        for row in range(count if field.size else 0):
            copy_bytes(data_of(part) + row * field.size, record(self, slots[row]) + field.offset, field.size)
        return part

    def set_column(self, LeafNode leaf, cnp.ndarray listed, part):
        cdef Field field = self.fields[leaf.index]
        cdef int64_t* slots = <int64_t*>listed.data
        cdef Py_ssize_t row
        for row in range(listed.shape[0]):
            if slots[row] >= 0 and leaf.is_array:
                copy_bytes(record(self, slots[row]) + field.offset, data_of(part) + row * field.size, field.size)
            elif slots[row] >= 0:
                self.values[leaf.index][slots[row]] = part[row]


cdef object as_dict(part, tuple path):
    if isinstance(part, dict):
        return spaces.Dict([(name, as_dict(member, (*path, name))) for name, member in part.items()])
    check(part, path, 0)
    return part


cdef object empty(Table table, LeafNode leaf, const Shape* shape, const int64_t* slots, Py_ssize_t count):
    """A leaf's array for the slots, which is yet to be filled, or else their packed values."""
    if leaf.is_array:
        return table.spares.batch(<ArrayLeaf>leaf, shape, count)
    cdef list values = table.values[leaf.index]
    cdef Py_ssize_t row
    return [values[slots[row]] if slots[row] >= 0 else None for row in range(count)]


cdef object unpack(LeafNode leaf, bytes packed):
    cdef Reader source = reader(packed, len(packed))
    return leaf.unpack(&source)


cdef inline Shape shape_of(cnp.ndarray slots) noexcept:
    cdef Shape shape
    shape.ndim, shape.dims[0], shape.dims[1] = slots.ndim - 1, slots.shape[1], slots.shape[slots.ndim - 1]
    return shape


cdef tuple stacked_trees(space, Py_ssize_t frames):
    """As FrameStackObservation has them: the tree with its order of keys, and that of each leaf's stack."""
    stacks = {each.path: compile_space(batch_space(each.space, frames)) for each in leaves(space) if not each.dtype}
    return compile_space(snapshot(space, batch_space(space, 1))), stacks


cdef int write_values(Table table, Columns batch, Py_ssize_t row, int64_t slot) except -1:
    for index, values in table.values.items():
        values[slot] = batch.parts[index][row]
    return 0


cdef inline char* record(Table table, int64_t slot) noexcept nogil:
    if slot < table.usual:
        return table.bases[0] + slot * table.width
    return table.bases[1 + (slot - table.usual) // table.spare] + (slot - table.usual) % table.spare * table.width


cdef inline void write_arrays(
    Table table, char** sources, Py_ssize_t first_row, const int64_t* slots, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i, row
    for row in range(count):
        if slots[row] >= 0:
            target = record(table, slots[row])
            for i in range(table.leaves):
                field = table.fields[i]
                source = sources[i] + (first_row + row) * field.size
                if field.size >= STREAMED_BYTES:
                    stream(target + field.offset, source, field.size, source)
                else:
                    copy_bytes(target + field.offset, source, field.size)
    if table.width >= STREAMED_BYTES:
        end_streams()


cdef void read_arrays(
    Table table, char*** targets, Py_ssize_t batches, const int64_t* slots, Py_ssize_t count
) noexcept nogil:
    """The batches take turns, since an observation and the next share their frames."""
    cdef Py_ssize_t i, start = 0, tile = min(max(TILE_BYTES // (table.width + 1), 1), <Py_ssize_t>MAX_TILE)
    cdef bint streams = batches * count * table.width > CACHED_BYTES
    while start < count:
        for i in range(batches):
            read_tile(table, targets[i], slots + i * count, start, min(tile, count - start), count, streams)
        start += tile
    end_streams()


cdef inline void read_tile(
    Table table, char** targets, const int64_t* slots, Py_ssize_t start, Py_ssize_t rows, Py_ssize_t count, bint streams
) noexcept nogil:
    """It asks for the next tile in advance."""
    cdef char* records[2 * MAX_TILE]
    cdef Py_ssize_t i, row, offset, size, line, lines = min((table.width + 63) // 64, 1 if streams else 4)
    for row in range(2 * rows):
        records[row] = record(table, slots[start + row]) if start + row < count and slots[start + row] >= 0 else NULL
        for line in range(lines if records[row] != NULL and (row >= rows or start == 0) else 0):
            prefetch(records[row] + 64 * line)
    for i in range(table.leaves):
        offset, size = table.fields[i].offset, table.fields[i].size
        for row in range(rows if size else 0):
            target, source, upcoming = targets[i] + (start + row) * size, records[row], records[row + rows]
            if source == NULL:
                memset(target, 0, size)
            elif streams and size >= STREAMED_BYTES:
                stream(target, source + offset, size, (source if upcoming == NULL else upcoming) + offset)
            else:
                copy_bytes(target, source + offset, size)
