# spacecodec for Cython: `from spacecodec.api cimport write_at`. The other .pxd files are private.
#
# The arguments and errors are those of the Python functions, and `space` may also be a Codec. All need the GIL.
# An `idx` of None is every slot, and `keys` of None the whole space.

cdef int write_at(object space, object obs, object buf, object idx) except -1
cdef int write_batch_at(object space, object batch, object buf, object idx) except -1
cdef object read_at(object space, object buf, object idx, object keys, bint copy)
cdef object take(object space, object batch, object idx)
