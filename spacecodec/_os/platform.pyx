"""The Python side of platform.h: what Linux does best, beside a version for any POSIX system."""

import os
import select
import tempfile

PORTABLE = not SC_LINUX


def anonymous_file(size):
    """The descriptor of a sparse file that has no name, so that nothing outlives its last user."""
    if SC_LINUX and hasattr(os, "memfd_create"):
        fd = os.memfd_create("spacecodec")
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


def die_with(int owner, int sentinel):
    """When the process `owner` ends, send this one SIGINT, and a second later SIGKILL."""
    cdef int error = sc_die_with(owner, sentinel)
    if error:
        raise OSError(error, os.strerror(error))


def is_orphaned():
    """Whether the owner given to `die_with` has ended."""
    return load(&sc_orphaned) != 0
