"""platform.h for Python: the clock, memory, waiting for sockets, and a worker's tie to the process that owns it.

Every view holds its Region, so memory lasts as long as its last user.
"""

cimport cython
from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport errno
from libc.stdint cimport uint64_t

import select
import time

from spacecodec.errors import LayoutError

SYSTEM = SC_SYSTEM.decode()


def seconds():
    """The clock of compiled code."""
    return now()


def memory_file():
    """The descriptor of a new file in memory. Where the system has none, it raises an OSError with ENOSYS."""
    cdef int fd = sc_memory_file()
    return fd if fd >= 0 else raise_error(errno)


@cython.final
cdef class MemoryFile:
    """Memory that other processes can map. It owns its handle. All handles of that memory have one `identity`."""

    def __cinit__(self):
        self.handle = -1

    def __init__(self, Handle handle, identity):
        self.handle, self.identity = handle, identity

    def __dealloc__(self):
        if self.handle != -1:
            close_handle(self.handle)


@cython.final
cdef class Region:
    """Writable bytes: a mapping of our own, or an export of the caller's memory."""

    def __dealloc__(self):
        if self.is_mapping:
            sc_unmap(self.data, self.size)
        else:
            PyBuffer_Release(&self.export)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def place_in_file(self):
        """The device and the inode of the file that it maps, and its position in that; or None."""
        cdef uint64_t[3] place = [0, 0, 0]
        sc_find_mapping(self.data, place)
        return (place[0], place[1], place[2]) if place[1] else None

    def zero(self, Py_ssize_t start, Py_ssize_t size):
        """Make some bytes zero without bringing unused pages into memory, or giving a sparse file blocks for them."""
        with nogil:
            zero_lazily(self.data + start, size)


cdef Region borrow(object memory):
    cdef Region region = Region.__new__(Region)
    try:
        PyObject_GetBuffer(memory, &region.export, PyBUF_STRIDES)
    except TypeError:
        raise LayoutError(f"expected a Buffer or writable memory, got a {type(memory).__name__}") from None
    except (ValueError, BufferError) as error:
        raise LayoutError(f"the memory cannot be used: {error}") from None
    if region.export.readonly:
        raise LayoutError("the memory is read-only")
    if not PyBuffer_IsContiguous(&region.export, c"C"):
        raise LayoutError("the memory is not contiguous")
    region.data, region.size = <char*>region.export.buf, region.export.len
    return region


cpdef Region map_file(MemoryFile file, Py_ssize_t size, Py_ssize_t offset=0, bint private=False):
    """Map part of a file. A `private` mapping copies each page when it is first written."""
    return new_mapping(file.handle, offset, size, private)


cdef Region map_private(Py_ssize_t size, list parts=None):
    """Zeros for this process alone. `parts` are the offsets and sizes of all that will be used, if that is not all.

    Windows sets memory aside for those parts. Other systems give it only where it is written.
    """
    cdef Region region = new_mapping(-1, 0, size, True)
    cdef Py_ssize_t offset
    for offset, size in [(0, size)] if parts is None else parts:
        if not sc_commit(region.data + offset, size):
            raise_error(last_error())
    return region


cdef Region new_mapping(Handle file, Py_ssize_t offset, Py_ssize_t size, bint private):
    cdef Region region = Region.__new__(Region)
    cdef void* data = sc_map(file, offset, size, private)
    if data == NULL:
        raise_error(last_error())
    region.data, region.size, region.is_mapping = <char*>data, size, True
    return region


def make_poller():
    return select.epoll() if SC_HAS_EPOLL else Poller()


def has_hung_up(socket):
    """Whether the other end has shut it, even if there are messages left to read."""
    cdef Polled entry = Polled(socket.fileno(), POLLIN, 0)
    return socket.fileno() < 0 or sc_poll(&entry, 1, 0) > 0 and entry.revents & (POLLHUP | POLLERR) != 0


@cython.final
cdef class Poller:
    """The methods of `select.epoll` that we use. Python's other means take only 512 sockets on Windows."""

    cdef dict watched  # the events, by socket

    def __init__(self):
        self.watched = {}

    def register(self, socket, events):
        self.watched[socket] = events

    def modify(self, socket, events):
        self.watched[socket] = events

    def unregister(self, socket):
        del self.watched[socket]

    def close(self):
        self.watched.clear()

    def poll(self, double timeout):
        cdef bytearray storage = bytearray(len(self.watched) * sizeof(Polled))
        cdef Polled* entries = <Polled*><char*>storage
        cdef int count = 0, result, error
        for socket, events in self.watched.items():
            entries[count], count = Polled(socket, events, 0), count + 1
        if count == 0:  # which Windows refuses
            time.sleep(timeout)
            return []
        with nogil:
            result = sc_poll(entries, count, timeout)
            error = last_socket_error()
        if result >= 0:
            return [(entry.fd, entry.revents) for entry in entries[:count] if entry.revents]
        if trouble_of(error) == Trouble.FAILED:
            raise_error(error)
        PyErr_CheckSignals()
        return []


def die_with(int owner, Handle sentinel):
    """End this process a second after the process `owner`. Where there are signals, it first gets SIGINT."""
    check(sc_die_with(owner, sentinel), "a thread cannot be started")


def is_orphaned():
    """Whether the owner given to `die_with` has ended."""
    return sc_is_orphaned()


def set_limit_mark(uint64_t mark):
    sc_set_mark(mark)


def limit_mark(int pid):
    return sc_mark_of(pid)


def kill_marked():
    sc_kill_marked()


def die_in(int seconds):
    check(sc_die_in(seconds), "a timer cannot be set")


def leave_signal_to_owner(int number, int owner):
    """Survive the signal whenever it may have gone to `owner` too."""
    check(sc_leave_signal_to_owner(number, owner), "a signal cannot be handled")


cdef int check(int code, str meaning) except -1:
    try:
        return raise_error(code) if code else 0
    except OSError as error:
        error.strerror = f"{error.strerror}: {meaning}"
        raise
