"""Ownership of memory. Every view holds its Region, so the memory lasts as long as its last user."""

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)

from spacecodec._os.platform cimport (
    Handle, close_handle, last_error, raise_error, sc_commit, sc_map, sc_unmap, zero_lazily,
)

from spacecodec.errors import LayoutError


@cython.final
cdef class MemoryFile:
    """Memory that other processes can map. It owns its handle. All handles of that memory have one `identity`."""

    def __cinit__(self):
        self.handle = -1

    def __init__(self, Handle handle, identity):
        self.handle, self.identity = handle, identity

    def __dealloc__(self):
        if self.handle != -1:
            close_handle(self.handle)


@cython.final
cdef class Region:
    """Writable bytes: a mapping of our own, or an export of the caller's memory."""

    def __dealloc__(self):
        if self.is_mapping:
            sc_unmap(self.data, self.size)
        else:
            PyBuffer_Release(&self.export)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    cdef void zero(self, Py_ssize_t start, Py_ssize_t size) noexcept:
        """Make some bytes zero without bringing unused pages into memory, or giving a sparse file blocks for them."""
        with nogil:
            zero_lazily(self.data + start, size)


cdef Region borrow(object memory):
    cdef Region region = Region.__new__(Region)
    try:
        PyObject_GetBuffer(memory, &region.export, PyBUF_STRIDES)
    except TypeError:
        raise LayoutError(f"expected a Buffer or writable memory, got a {type(memory).__name__}") from None
    except (ValueError, BufferError) as error:
        raise LayoutError(f"the memory cannot be used: {error}") from None
    if region.export.readonly:
        raise LayoutError("the memory is read-only")
    if not PyBuffer_IsContiguous(&region.export, c"C"):
        raise LayoutError("the memory is not contiguous")
    region.data, region.size = <char*>region.export.buf, region.export.len
    return region


cpdef Region map_file(MemoryFile file, Py_ssize_t size, Py_ssize_t offset=0, bint private=False):
    """Map part of a file. A `private` mapping copies each page when it is first written."""
    return new_mapping(file.handle, offset, size, private)


cdef Region map_private(Py_ssize_t size, list parts=None):
    """Zeros for this process alone. `parts` are the offsets and sizes of all that will be used, if that is not all.

    Windows sets memory aside for those parts. Other systems give it only where it is written.
    """
    cdef Region region = new_mapping(-1, 0, size, True)
    cdef Py_ssize_t offset
    for offset, size in [(0, size)] if parts is None else parts:
        if not sc_commit(region.data + offset, size):
            raise_error(last_error())
    return region


cdef Region new_mapping(Handle file, Py_ssize_t offset, Py_ssize_t size, bint private):
    cdef Region region = Region.__new__(Region)
    cdef void* data = sc_map(file, offset, size, private)
    if data == NULL:
        raise_error(last_error())
    region.data, region.size, region.is_mapping = <char*>data, size, True
    return region
