"""Lists of environments, without a Python object for each."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from spacecodec._wire.arrays cimport cast, data_of, new_array

import operator
from collections.abc import Iterable

import numpy as np

from spacecodec._codec.messages import show

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)


@cython.final
cdef class EnvIds:
    """The ids of some environments, in order. None is there twice."""

    def __dealloc__(self):
        PyMem_Free(self.data)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter([self.data[i] for i in range(self.count)])

    cdef object to_array(self):
        cdef cnp.npy_intp count = self.count
        array = new_array(INT64, 1, &count)
        memcpy(data_of(array), self.data, count * sizeof(Py_ssize_t))
        return array


cdef EnvIds empty_ids(Py_ssize_t capacity):
    cdef EnvIds ids = EnvIds.__new__(EnvIds)
    ids.data, ids.capacity = <Py_ssize_t*>PyMem_Malloc(capacity * sizeof(Py_ssize_t)), capacity
    if ids.data == NULL:
        raise MemoryError
    return ids


cpdef EnvIds ids_of(object items):
    """For a collection of integers that are known to be right."""
    cdef EnvIds ids = empty_ids(len(items))
    for env_id in items:
        append_run(ids, env_id, 1)
    return ids


def check_ids(given, Py_ssize_t num_envs):
    """The caller's `env_ids`, where None means all."""
    cdef Py_ssize_t i
    cdef EnvIds ids
    if given is None:
        return ids_of(range(num_envs))
    if cnp.PyArray_Check(given) and cnp.PyArray_ISSIGNED(given) and cnp.PyArray_NDIM(given) == 1:
        given = cast(given, INT64)
        ids = empty_ids(len(given))
        ids.count = ids.capacity
        memcpy(ids.data, data_of(given), ids.count * sizeof(Py_ssize_t))
    else:
        items = given.tolist() if cnp.PyArray_Check(given) else given
        if not isinstance(items, Iterable):
            raise TypeError(f"`env_ids` must be a sequence of integers, got {show(given)}")
        given = [item if type(item) is int else as_id(item) for item in items]
        ids = ids_of([env_id if 0 <= env_id < num_envs else -1 for env_id in given])
    cdef bytearray seen = bytearray(num_envs)
    for i in range(ids.count):
        if not 0 <= ids.data[i] < num_envs:
            raise ValueError(f"`env_ids` must be in the range 0 to {num_envs - 1}, got {show([*map(int, given)])}")
        if (<char*>seen)[ids.data[i]]:
            raise ValueError(f"`env_ids` has a repeated id: {show([*map(int, given)])}")
        (<char*>seen)[ids.data[i]] = True
    return ids


cdef object as_id(object item):
    if isinstance(item, (bool, np.bool_)) or not hasattr(item, "__index__"):
        raise TypeError(f"`env_ids` must be integers, got {show(item)}. For a mask, pass np.flatnonzero(mask).")
    return operator.index(item)
