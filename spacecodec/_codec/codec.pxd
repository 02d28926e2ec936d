from spacecodec._codec.node cimport Tree


cdef class Codec:
    cdef Tree tree
    cdef object space
    cdef tuple listed
    cdef dict flat_forms

    cdef object flat_form(self, object keys, bint one_hot)


cdef int write_value(object space, object obs, object buf, object idx) except -1
cdef int write_values(object space, object batch, object buf, object idx) except -1
cdef object read_values(object space, object buf, object idx, object keys, bint copy)
