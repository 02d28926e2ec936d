from spacecodec.api cimport read_at, take, write_at, write_batch_at


def fill(space, buf, Py_ssize_t n):
    cdef Py_ssize_t i
    for i in range(n):
        write_at(space, i * i, buf, i)


def reverse(space, buf):
    write_batch_at(space, read_at(space, buf, None, None, False)[::-1], buf, None)
    return read_at(space, buf, 0, None, True)


def shuffle(space, buf):
    write_at(space, {"a": 1, "b": 2}, buf, (0, 1))
    write_batch_at(space, take(space, read_at(space, buf, 0, None, False), [1, 0]), buf, 1)
    return read_at(space, buf, ([1, 0], 0), ["b"], False), read_at(space, buf, 1, None, True)
