cimport cython


@cython.final
cdef class EnvIds:
    cdef Py_ssize_t* data
    cdef Py_ssize_t count
    cdef Py_ssize_t capacity

    cdef object to_array(self)


cdef EnvIds empty_ids(Py_ssize_t capacity)
cpdef EnvIds ids_of(object items)


cdef inline int append_run(EnvIds ids, Py_ssize_t first, Py_ssize_t count) except -1:
    cdef Py_ssize_t i
    cdef Py_ssize_t* end = ids.data + ids.count
    if ids.count + count > ids.capacity:
        raise AssertionError("an environment is listed twice")
    for i in range(count):
        end[i] = first + i
    ids.count += count
    return 0
