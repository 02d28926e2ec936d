"""Lists of environments, as spans of neighbours. A lock step is one span, so it costs the same for any number."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t

from spacecodec._codec.selection cimport Selection, select_listed, select_range
from spacecodec._wire.arrays cimport cast, data_of, new_array

import operator
from collections.abc import Iterable

import numpy as np

from spacecodec._codec.messages import show
from spacecodec._wire.tensors import is_tensor, to_numpy

cnp.import_array()

cdef cnp.dtype INT64 = np.dtype(np.int64)
cdef tuple BOOLEANS = (bool, np.bool_)


@cython.final
cdef class EnvIds:
    """The ids of some environments, in order. None is there twice."""

    def __dealloc__(self):
        PyMem_Free(self.spans)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.to_array().tolist())

    cdef int append(self, Py_ssize_t start, Py_ssize_t stop) except -1:
        if self.length and self.spans[self.length - 1].stop == start:
            self.spans[self.length - 1].stop = stop
        elif start < stop:
            if self.length == self.capacity:
                larger = PyMem_Realloc(self.spans, (2 * self.capacity + 16) * sizeof(Span))
                if larger == NULL:
                    raise MemoryError
                self.spans, self.capacity = <Span*>larger, 2 * self.capacity + 16
            self.spans[self.length], self.length = Span(start, stop), self.length + 1
        self.count += stop - start
        return 0

    cdef int extend(self, EnvIds others) except -1:
        for span in others.spans[:others.length]:
            self.append(span.start, span.stop)
        return 0

    cdef void clear(self) noexcept:
        self.length = self.count = 0

    cdef EnvIds head(self, Py_ssize_t count):
        cdef EnvIds ids = EnvIds.__new__(EnvIds)
        for span in self.spans[:self.length]:
            if ids.count < count:
                ids.append(span.start, min(span.stop, span.start + count - ids.count))
        return ids

    cdef Selection select(self):
        """The slots of these numbers."""
        if self.length <= 1:
            return select_range(self.spans[0].start if self.length else 0, self.count)
        cdef Selection selection = select_listed(self.count)
        write_ids(self, selection.starts)
        return selection

    cdef object to_array(self):
        cdef cnp.npy_intp count = self.count
        array = new_array(INT64, 1, &count)
        write_ids(self, <Py_ssize_t*>data_of(array))
        return array


cdef void write_ids(EnvIds ids, Py_ssize_t* out) noexcept:
    for span in ids.spans[:ids.length]:
        for env_id in range(span.start, span.stop):
            out[0], out = env_id, out + 1


cpdef EnvIds ids_of(object items):
    """For integers that are known to be right."""
    cdef EnvIds ids = EnvIds.__new__(EnvIds)
    cdef Py_ssize_t env_id
    for env_id in items:
        ids.append(env_id, env_id + 1)
    return ids


def check_ids(given, Py_ssize_t num_envs):
    """The caller's `env_ids`, where None means all."""
    cdef EnvIds ids = EnvIds.__new__(EnvIds)
    cdef int64_t env_id
    if given is None:
        ids.append(0, num_envs)
        return ids
    if cnp.PyArray_Check(given) and cnp.PyArray_ISSIGNED(given) and cnp.PyArray_NDIM(given) == 1:
        array = cast(given, INT64)
    else:
        items = given.tolist() if cnp.PyArray_Check(given) else given
        if not isinstance(items, Iterable):
            raise TypeError(f"`env_ids` must be a sequence of integers, got {show(given)}")
        given = [item if type(item) is int else as_id(item) for item in items]
        array = np.array([item if 0 <= item < num_envs else -1 for item in given], INT64)
    cdef bytearray seen = bytearray(num_envs)
    for env_id in (<int64_t*>data_of(array))[:len(array)]:
        if not 0 <= env_id < num_envs:
            raise ValueError(f"`env_ids` must be in the range 0 to {num_envs - 1}, got {show([*map(int, given)])}")
        if (<char*>seen)[env_id]:
            raise ValueError(f"`env_ids` has a repeated id: {show([*map(int, given)])}")
        (<char*>seen)[env_id] = True
        ids.append(env_id, env_id + 1)
    return ids


cdef object as_id(object item):
    if is_tensor(item):  # one boolean of torch's would pass for an integer
        item = to_numpy(item).squeeze().tolist()
    elif cnp.PyArray_Check(item):
        item = item.tolist()
    if isinstance(item, BOOLEANS) or not hasattr(item, "__index__"):
        raise TypeError(f"`env_ids` must be integers, got {show(item)}. For a mask, pass np.flatnonzero(mask).")
    return operator.index(item)
