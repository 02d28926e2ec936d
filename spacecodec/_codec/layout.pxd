cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from spacecodec._codec.node cimport Tree
from spacecodec._codec.selection cimport Selection
from spacecodec._codec.shapes cimport MAX_NDIM, Shape
from spacecodec._os.memory cimport Region


cdef enum:
    LENGTH_BYTES = 8
    # The tiers of a leaf that is not an array have 32, 128, 512 and 2,048 bytes for each slot.
    FIRST_TIER = 32
    TIER_GROWTH = 4
    MAX_TIERS = 4

cdef struct Header:
    char magic[8]
    int64_t version
    int64_t n
    int64_t ragged_bytes
    char fingerprint[16]
    Shape shape  # a buffer holds only the lengths that are in use

cdef struct Column:
    Py_ssize_t offset
    Py_ssize_t room  # for one value
    int tiers


@cython.final
cdef class Layout:
    cdef Tree tree
    cdef Header header
    cdef Column* columns
    cdef Selection everything
    cdef dict parts  # by keys
    cdef Py_ssize_t alignment
    cdef readonly Py_ssize_t nbytes

    cdef Layout part(self, object keys)
    cdef int check_memory(self, Region region) except -1
    cdef int lay_out(self, Region region, bint is_zeroed) except -1
    cdef str explain_size(self)


cdef int read_header(Region region, Header* header) except -1
cdef Layout layout_for(object space, const Header* header)


cdef inline Py_ssize_t header_size(const Header* header) noexcept:
    return sizeof(Header) - (MAX_NDIM - header.shape.ndim) * sizeof(header.shape.dims[0])


cdef inline bint starts_with(const void* memory, const Header* header) noexcept:
    return memcmp(memory, header, header_size(header)) == 0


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
