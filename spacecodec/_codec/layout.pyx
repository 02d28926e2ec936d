"""Where each leaf of each slot lies in a buffer, and the writing and reading of slots."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp, memcpy, memset

from spacecodec._wire.arrays cimport data_of
from spacecodec._codec.leaves cimport ArrayLeaf, clean_data
from spacecodec._os.memory cimport Region, round_up
from spacecodec._codec.node cimport Leaf, Piece, Tree
from spacecodec._wire.stream cimport Reader, Writer, copy as copy_bytes, reader, take_block

import operator
import sys

from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import located, misfit
from spacecodec.errors import CapacityError, LayoutError

cnp.import_array()

cdef enum:
    VERSION = 1
    LINE = 64
    LENGTH_BYTES = 8
    PIECES_ON_STACK = 128

cdef const char* MAGIC = b"SPCODEC\0"


@cython.final
cdef class Layout:
    """A tree laid out for `n` slots. Sizes are Python integers until they are known to fit."""

    def __init__(self, Tree tree not None, n, ragged_bytes):
        cdef Leaf leaf
        n, ragged_bytes = operator.index(n), operator.index(ragged_bytes)
        if n < 0 or ragged_bytes < 0:
            raise LayoutError(f"n and ragged_bytes cannot be negative, got n={n} and ragged_bytes={ragged_bytes}")
        self.tree, self.alignment = tree, 1
        self.columns = <Column*>PyMem_Malloc(len(tree.leaves) * sizeof(Column))
        if self.columns == NULL:
            raise MemoryError
        size = <object>LINE
        for leaf in tree.leaves:
            if leaf.is_array:
                stride = <object>leaf.packed_size
                self.alignment = max(self.alignment, (<ArrayLeaf>leaf).dtype.alignment)
            else:
                stride = LENGTH_BYTES + (ragged_bytes if leaf.packed_size < 0 else leaf.packed_size)
            offset, size = size, size + n * stride
            if max(size, stride) > sys.maxsize - LINE:
                raise LayoutError(f"{n} slots take at least {max(size, stride)} bytes, which is too large to address")
            self.columns[leaf.index] = Column(offset, stride)
            size = round_up(size, LINE)
        if max(n, ragged_bytes) > sys.maxsize:
            raise LayoutError(f"n={n} or ragged_bytes={ragged_bytes} is too large to address")
        self.nbytes = size
        self.header.version, self.header.n, self.header.ragged_bytes = VERSION, n, ragged_bytes
        memcpy(self.header.magic, MAGIC, 8)
        memcpy(self.header.fingerprint, <const char*>tree.fingerprint, 16)

    def __dealloc__(self):
        PyMem_Free(self.columns)

    cdef int check_memory(self, Region region) except -1:
        if region.size < self.nbytes:
            raise LayoutError(f"the memory is too small: it has {region.size} bytes and needs {self.nbytes}")
        if <uintptr_t>region.data % self.alignment:
            raise LayoutError(f"the memory is misaligned: its address must be a multiple of {self.alignment}")
        return 0

    cdef int lay_out(self, Region region, bint is_zeroed) except -1:
        """Write the header and blank the slots, leaving unused room untouched so that it stays out of RAM."""
        cdef Leaf leaf
        cdef Py_ssize_t index
        self.check_memory(region)
        if not is_zeroed:
            memset(region.data, 0, LINE)
            for leaf in self.tree.leaves:
                if leaf.is_array:
                    memset(cell(self, region, leaf, 0), 0, self.header.n * leaf.packed_size)
                else:
                    for index in range(self.header.n):
                        memset(cell(self, region, leaf, index), 0, LENGTH_BYTES)
        memcpy(region.data, &self.header, sizeof(Header))
        return 0

    cdef int check_index(self, Py_ssize_t index) except -1:
        if not 0 <= index < self.header.n:
            raise IndexError(f"slot {index} is out of range for a buffer of {self.header.n} slots")
        return 0

    cdef object stage(self, Leaf leaf, object value, Piece* piece, Region region):
        """Do all that can fail in writing one leaf. Returns the owner of the bytes in `piece`."""
        owner = leaf.stage(value, piece)
        cdef Py_ssize_t room = self.columns[leaf.index].stride
        if piece.size > room:
            raise CapacityError(located(
                leaf.path,
                f"the value needs {piece.size - LENGTH_BYTES} bytes and its slot has {room - LENGTH_BYTES}. "
                f"Allocate the buffer with ragged_bytes={piece.size - LENGTH_BYTES} or more.",
            ))
        return detach(piece) if overlaps(piece, region) else owner

    cdef int write(self, Region region, object value, Py_ssize_t index) except -1:
        """Stage every leaf before copying any, so that a failed write changes nothing."""
        cdef Piece[PIECES_ON_STACK] on_stack
        cdef Piece* pieces = on_stack
        cdef list leaves = self.tree.leaves
        cdef Py_ssize_t i, count = len(leaves)
        self.check_index(index)
        if count == 1 and leaves[0] is self.tree.root:
            _owner = self.stage(<Leaf>leaves[0], value, pieces, region)
            copy_bytes(cell(self, region, <Leaf>leaves[0], index), pieces.data, pieces.size)
            return 0
        cdef list parts = self.tree.split(value)
        if count > PIECES_ON_STACK:
            _on_heap = bytearray(count * sizeof(Piece))
            pieces = <Piece*><char*>_on_heap
        for i in range(count):
            if not stage_as_it_is(<Leaf>leaves[i], parts[i], pieces + i, region):
                parts[i] = self.stage(<Leaf>leaves[i], parts[i], pieces + i, region)
        for i in range(count):
            copy_bytes(
                region.data + self.columns[i].offset + index * self.columns[i].stride, pieces[i].data, pieces[i].size
            )
        return 0

    cdef int write_batch(self, Region region, object batch) except -1:
        cdef Py_ssize_t n = self.header.n, index
        cdef list parts = self.tree.split(batch)
        cdef Leaf leaf
        cdef Piece piece
        cdef Writer packed
        for leaf in self.tree.leaves:
            if leaf.is_array:
                array = (<ArrayLeaf>leaf).fit_batch(parts[leaf.index], n)
                piece.data, piece.size = data_of(array), n * leaf.packed_size
                parts[leaf.index] = array.copy() if overlaps(&piece, region) else array
            else:
                values = leaf.unbatch(parts[leaf.index])
                if len(values) != n:
                    raise misfit(leaf.path, f"a batch of {n} values", str(len(values)))
                parts[leaf.index] = [self.stage(leaf, value, &piece, region) for value in values]
        for leaf in self.tree.leaves:
            if leaf.is_array:
                memcpy(cell(self, region, leaf, 0), data_of(parts[leaf.index]), n * leaf.packed_size)
            else:
                for index, packed in enumerate(parts[leaf.index]):
                    memcpy(cell(self, region, leaf, index), packed.data, packed.size)
        return 0

    cdef object decode(self, Leaf leaf, Region region, Py_ssize_t index):
        cdef Reader packed, slot = reader(cell(self, region, leaf, index), self.columns[leaf.index].stride)
        take_block(&slot, &packed)
        return leaf.unpack(&packed) if packed.at < packed.end else leaf.blank()

    cdef object read(self, Region region, Py_ssize_t index, bint copy):
        cdef Leaf leaf
        cdef list parts = [None] * len(self.tree.leaves)
        self.check_index(index)
        for leaf in self.tree.leaves:
            if not leaf.is_array:
                parts[leaf.index] = self.decode(leaf, region, index)
            elif copy:
                parts[leaf.index] = (<ArrayLeaf>leaf).detached(cell(self, region, leaf, index))
            else:
                parts[leaf.index] = (<ArrayLeaf>leaf).view(cell(self, region, leaf, index), region)
        return self.tree.root.join(parts)

    cdef object read_batch(self, Region region, bint copy):
        cdef Py_ssize_t n = self.header.n, index
        cdef Leaf leaf
        if type(self.tree.root) is ArrayLeaf and not copy:
            return (<ArrayLeaf>self.tree.root).view_batch(region.data + self.columns[0].offset, n, region)
        cdef list parts = [None] * len(self.tree.leaves)
        for leaf in self.tree.leaves:
            if not leaf.is_array:
                batch = leaf.rebatch([self.decode(leaf, region, index) for index in range(n)])
            elif copy:
                batch = (<ArrayLeaf>leaf).empty_batch(n)
                memcpy(data_of(batch), cell(self, region, leaf, 0), n * leaf.packed_size)
            else:
                batch = (<ArrayLeaf>leaf).view_batch(cell(self, region, leaf, 0), n, region)
            parts[leaf.index] = batch
        return self.tree.root.join(parts)


cdef inline char* cell(Layout layout, Region region, Leaf leaf, Py_ssize_t index) noexcept:
    return region.data + layout.columns[leaf.index].offset + index * layout.columns[leaf.index].stride


cdef inline bint stage_as_it_is(Leaf leaf, object value, Piece* piece, Region region) noexcept:
    if not leaf.is_array:
        return False
    piece.data, piece.size = clean_data(<ArrayLeaf>leaf, value), leaf.packed_size
    return piece.data != NULL and not overlaps(piece, region)


cdef inline bint overlaps(Piece* piece, Region region) noexcept:
    """Whether a value is a view of the buffer, which the write itself could change."""
    cdef uintptr_t start = <uintptr_t>piece.data, base = <uintptr_t>region.data
    return start < base + region.size and start + piece.size > base


cdef bytes detach(Piece* piece):
    cdef bytes owner = piece.data[:piece.size]
    piece.data = owner
    return owner


cdef Header read_header(Region region) except *:
    cdef Header header
    if region.size < LINE:
        raise LayoutError(f"the memory is too small to be a buffer: it has {region.size} bytes")
    memcpy(&header, region.data, sizeof(Header))
    if memcmp(header.magic, MAGIC, 8):
        raise LayoutError("the memory was never laid out: call allocate(space, n, memory=...) on it first")
    if header.version != VERSION:
        raise LayoutError(f"the memory has layout version {header.version}, and this spacecodec has {VERSION}")
    return header


cdef Layout layout_for(object space, Header* header):
    """Compile `space`, and check that it is what `header` was written for."""
    cdef Tree tree = compile_space(space)
    if memcmp(header.fingerprint, <const char*>tree.fingerprint, 16):
        raise LayoutError("the buffer was laid out for another space: their keys, shapes or dtypes differ")
    return Layout(tree, header.n, header.ragged_bytes)
