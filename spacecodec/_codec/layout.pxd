cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from spacecodec._codec.node cimport Tree
from spacecodec._codec.selection cimport MAX_NDIM, Selection, Shape
from spacecodec._os.platform cimport Region
from spacecodec._wire.values cimport Writer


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
    cdef list fixed_parts(self)
    cdef str explain_size(self)


cdef int read_header(Region region, Header* header) except -1
cdef Layout layout_for(object space, const Header* header)


cdef inline Py_ssize_t header_size(const Header* header) noexcept:
    return sizeof(Header) - (MAX_NDIM - header.shape.ndim) * sizeof(header.shape.dims[0])


cdef inline bint starts_with(const void* memory, const Header* header) noexcept:
    return memcmp(memory, header, header_size(header)) == 0


cdef int write_slot(Layout layout, Region region, object value, Py_ssize_t slot, Writer aside) except -1
cdef int write_slots(Layout layout, Region region, object batch, Selection selection, Writer aside=*) except -1
cdef object read_slot(Layout layout, Region region, Py_ssize_t slot, bint copy)
cdef object read_slots(Layout layout, Region region, Selection selection, bint copy)
