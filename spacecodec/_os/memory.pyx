"""Ownership of memory. Every view holds its Region, so the memory lasts as long as its last user."""

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.exc cimport PyErr_SetFromErrno
from posix.mman cimport (
    MAP_ANON, MAP_FAILED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap,
)

from spacecodec._os.platform cimport zero_lazily

from spacecodec.errors import LayoutError


@cython.final
cdef class Region:
    """Writable bytes: a mapping of our own, or an export of the caller's memory."""

    def __dealloc__(self):
        if self.is_mapping:
            munmap(self.data, self.size)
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


cpdef Region map_file(int fd, Py_ssize_t size, Py_ssize_t offset=0, bint private=False):
    """Map part of a file. A `private` mapping copies each page when it is first written."""
    return new_mapping(size, MAP_PRIVATE if private else MAP_SHARED, fd, offset)


cdef Region map_private(Py_ssize_t size):
    """Zeros for this process alone, which take memory only where they are written."""
    return new_mapping(size, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0)


cdef Region new_mapping(Py_ssize_t size, int flags, int fd, Py_ssize_t offset):
    cdef Region region = Region.__new__(Region)
    cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, offset)
    if data == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    region.data, region.size, region.is_mapping = <char*>data, size, True
    return region
