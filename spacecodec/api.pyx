"""The codec's functions for other Cython modules. See api.pxd."""

from spacecodec._codec.codec cimport Codec, read_values, write_value, write_values
from spacecodec._codec.take cimport take_values


cdef inline object unwrap(object space):
    return (<Codec>space).tree if isinstance(space, Codec) else space


cdef int write_at(object space, object obs, object buf, object idx) except -1:
    return write_value(unwrap(space), obs, buf, idx)


cdef int write_batch_at(object space, object batch, object buf, object idx) except -1:
    return write_values(unwrap(space), batch, buf, idx)


cdef object read_at(object space, object buf, object idx, object keys, bint copy):
    return read_values(unwrap(space), buf, idx, keys, copy)


cdef object take(object space, object batch, object idx):
    return take_values(unwrap(space), batch, idx)
