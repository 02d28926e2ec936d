from spacecodec.api cimport read, read_at, read_batch, take, write, write_at, write_batch, write_batch_at


def fill(space, buf, Py_ssize_t n):
    cdef Py_ssize_t i
    for i in range(n):
        write(space, i * i, buf, i)


def reverse(space, buf):
    write_batch(space, read_batch(space, buf, False)[::-1], buf)
    return read(space, buf, 0, True)


def shuffle(space, buf):
    write_at(space, {"a": 1, "b": 2}, buf, (0, 1))
    write_batch_at(space, take(space, read_at(space, buf, 0, None, False), [1, 0]), buf, 1)
    return read_at(space, buf, ([1, 0], 0), ["b"], False), read(space, buf, 1, True)
