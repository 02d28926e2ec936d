from spacecodec._codec.node cimport Tree


cdef class Codec:
    cdef Tree tree
    cdef object space
    cdef tuple listed
    cdef dict flat_forms

    cdef object flat_form(self, object keys, bint one_hot)
