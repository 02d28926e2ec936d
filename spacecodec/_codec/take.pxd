cdef object take_values(object space, object batch, object idx)
