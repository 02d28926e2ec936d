"""The Python side of owner.h."""

from libc.stdint cimport uint32_t

from spacecodec._os.platform cimport load

import os


cdef extern from "owner.h":
    uint32_t sc_orphaned
    int sc_die_with(int owner, int sentinel)
    int sc_leave_signal_to_owner(int number, int owner)


def die_with(int owner, int sentinel):
    """When the process `owner` ends, send this one SIGINT, and a second later SIGKILL."""
    check(sc_die_with(owner, sentinel), "a thread cannot be started")


def is_orphaned():
    """Whether the owner given to `die_with` has ended."""
    return load(&sc_orphaned) != 0


def leave_signal_to_owner(int number, int owner):
    """Survive the signal whenever it may have gone to `owner` too."""
    check(sc_leave_signal_to_owner(number, owner), "a signal cannot be handled")


cdef int check(int error, str meaning) except -1:
    if error:
        raise OSError(error, f"{os.strerror(error)}: {meaning}")
    return 0
