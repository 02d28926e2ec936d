"""Where each leaf of each slot lies in a buffer.

After the header comes a column for each leaf. An array's is the array of all its slots. Any other has the length of
each slot's value, then the tiers for short values, and then the full room of each slot.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.sequence cimport PySequence_Check
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp, memcpy, memset

from spacecodec._codec.caches cimport recall
from spacecodec._codec.keys cimport normalize_keys, prune
from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._codec.selection cimport select
from spacecodec._codec.shapes cimport MAX_NDIM, as_tuple, set_shape
from spacecodec._os.memory cimport Region, round_up

import math
import operator
import sys

from spacecodec._codec.caches import remember
from spacecodec._codec.compile import compile_space
from spacecodec._codec.messages import located, show, show_path, show_size
from spacecodec.errors import LayoutError

cnp.import_array()

cdef enum:
    VERSION = 2
    LINE = 64
    MAX_PARTS = 64

cdef const char* MAGIC = b"SPCODEC\0"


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

    cdef int lay_out(self, Region region, bint is_zeroed) except -1:
        """Blank the slots, leaving the room for ragged values untouched, and write the header."""
        cdef LeafNode leaf
        self.check_memory(region)
        if not is_zeroed:
            memset(region.data, 0, round_up(header_size(&self.header), LINE))
            for leaf in self.tree.leaves:
                region.zero(
                    self.columns[leaf.index].offset,
                    self.header.n * (leaf.packed_size if leaf.is_array else LENGTH_BYTES),
                )
        memcpy(region.data, &self.header, header_size(&self.header))
        return 0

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
