cimport cython

from spacecodec._codec.layout cimport Header, Layout
from spacecodec._os.memory cimport MemoryFile, Region


@cython.final
cdef class Buffer:
    # Without the GIL, another thread may replace these while one is being read, so they are under a critical section.
    cdef Region region  # None once closed
    cdef MemoryFile file  # that other processes can map, or None
    cdef object memory  # the caller's, or None
    cdef object space
    cdef Layout layout

    cdef Header header
    cdef Py_ssize_t file_offset
    cdef bint is_borrowed  # so that the caller could lay it out again
    cdef dict other_layouts
    cdef readonly Py_ssize_t nbytes
    """The size of the memory in bytes, which includes room that has never been written."""
    cdef object __weakref__


cdef Buffer create(object space, Layout layout, object memory)
cdef Region region_of(object buf)
cdef Layout layout_of(object space, object buf, Region region)
