cimport cython

from spacecodec._codec.layout cimport Header, Layout
from spacecodec._os.memory cimport Region


@cython.final
cdef class Buffer:
    cdef Region region  # None once closed
    cdef Header header
    cdef int fd  # of the file that other processes can map, or -1
    cdef Py_ssize_t file_offset
    cdef object memory  # None unless it is the caller's, who could lay it out again
    cdef object space
    cdef Layout layout
    cdef dict other_layouts
    cdef readonly Py_ssize_t nbytes
    cdef object __weakref__


cdef Buffer create(object space, Layout layout, object memory)
cdef Region region_of(object buf)
cdef Layout layout_of(object space, object buf, Region region)
