from spacecodec.api cimport read, read_batch, write, write_batch


def fill(space, buf, Py_ssize_t n):
    cdef Py_ssize_t i
    for i in range(n):
        write(space, i * i, buf, i)


def reverse(space, buf):
    write_batch(space, read_batch(space, buf, False)[::-1], buf)
    return read(space, buf, 0, True)
