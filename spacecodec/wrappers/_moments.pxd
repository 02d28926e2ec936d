cimport numpy as cnp


cdef int add_rows(object statistic, cnp.ndarray rows) except -1
cdef cnp.ndarray doubles(object statistic, str name, Py_ssize_t size)
