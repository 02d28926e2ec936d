"""What Python code needs of platform.h, beside memory, polling and a worker's owner."""

from libc.errno cimport errno

SYSTEM = SC_SYSTEM.decode()


def seconds():
    """The clock of compiled code."""
    return now()


def memory_file():
    """The descriptor of a new file in memory. Where the system has none, it raises an OSError with ENOSYS."""
    cdef int fd = sc_memory_file()
    return fd if fd >= 0 else raise_error(errno)
