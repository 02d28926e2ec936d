"""The codec's functions for other Cython modules. See api.pxd."""

from spacecodec._codec.buffer cimport layout_of, region_of
from spacecodec._codec.codec cimport Codec
from spacecodec._codec.layout cimport Layout
from spacecodec._os.memory cimport Region


cdef inline Layout resolve(object space, object buf, Region region):
    return layout_of((<Codec>space).tree if isinstance(space, Codec) else space, buf, region)


cdef int write(object space, object obs, object buf, Py_ssize_t idx) except -1:
    cdef Region region = region_of(buf)
    return resolve(space, buf, region).write(region, obs, idx)


cdef int write_batch(object space, object batch, object buf) except -1:
    cdef Region region = region_of(buf)
    return resolve(space, buf, region).write_batch(region, batch)


cdef object read(object space, object buf, Py_ssize_t idx, bint copy):
    cdef Region region = region_of(buf)
    return resolve(space, buf, region).read(region, idx, copy)


cdef object read_batch(object space, object buf, bint copy):
    cdef Region region = region_of(buf)
    return resolve(space, buf, region).read_batch(region, copy)
