# spacecodec for Cython: `from spacecodec.api cimport write`. The other .pxd files are private.
#
# The arguments and errors are those of the Python functions, and `space` may also be a Codec. All need the GIL.

cdef int write(object space, object obs, object buf, Py_ssize_t idx) except -1
cdef int write_batch(object space, object batch, object buf) except -1
cdef object read(object space, object buf, Py_ssize_t idx, bint copy)
cdef object read_batch(object space, object buf, bint copy)

# These take any index that the Python functions take. `keys` is None for the whole space.
cdef int write_at(object space, object obs, object buf, object idx) except -1
cdef int write_batch_at(object space, object batch, object buf, object idx) except -1
cdef object read_at(object space, object buf, object idx, object keys, bint copy)
cdef object take(object space, object batch, object idx)
