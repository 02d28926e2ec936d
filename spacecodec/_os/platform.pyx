"""The Python side of platform.h: what Linux does best, beside a version for any POSIX system."""

from cpython.exc cimport PyErr_SetFromErrno

import os
import select
import tempfile

PORTABLE = not SC_LINUX


def anonymous_file(size):
    """The descriptor of a sparse file that has no name, so that nothing outlives its last user."""
    cdef int fd
    if SC_LINUX:
        fd = sc_memory_file()
        if fd < 0:
            PyErr_SetFromErrno(OSError)
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.ftruncate(fd, size)
    except BaseException:
        os.close(fd)
        raise
    return fd


def open_pagemap():
    """The descriptor that `has_diverged` needs, or -1."""
    try:
        return os.open("/proc/self/pagemap", os.O_RDONLY) if SC_LINUX else -1
    except OSError:
        return -1


def make_poller():
    """An object with the methods of `select.poll`, and how many of its time units make a second."""
    return (select.epoll(), 1) if SC_LINUX else (select.poll(), 1000)
