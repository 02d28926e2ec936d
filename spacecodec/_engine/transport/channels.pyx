"""The socket pairs that are the "pipes" to worker processes. They carry whole messages, each after its size."""

cimport cython
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from spacecodec._engine.transport.interface cimport MessageQueues
from spacecodec._os.platform cimport (
    MAX_BYTES, MAX_PARTS, POLLIN, POLLOUT, Part, Trouble, last_socket_error, now, raise_error, sc_receive, sc_ring,
    sc_send, trouble_of,
)

from collections import deque
from functools import partial

from spacecodec._os.platform import has_hung_up, make_poller
from spacecodec._os.system import socket_pair


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* value)


@cython.final
cdef class Channel:
    """One end of a socket pair, and of the bell that wakes the worker.

    The parent's end never blocks: it keeps its place in a message and carries on later. Ctrl-C cannot strike
    between a system call and the note of what it moved, as this is compiled, so an interrupted wait loses no byte.
    """

    def __init__(self, socket, bell, bint blocking):
        socket.setblocking(blocking)  # and not MSG_DONTWAIT, which macOS ignores in a send
        self.socket, self.fd, self.is_open, self.is_blocking = socket, socket.fileno(), True, blocking
        self.bell, self.bell_handle = bell, bell.fileno()
        self.queue = deque()

    def close(self):
        with cython.critical_section(self):
            self.is_open, self.bell_handle = False, -1
        self.socket.close()
        self.bell.close()

    cdef void ring(self) noexcept:
        with cython.critical_section(self):  # a thread that closes the workers must not ring a reused handle
            sc_ring(self.bell_handle)

    def send(self, bytes message):
        self.queue.append(message)
        self.flush()

    cdef Py_ssize_t moved(self, Py_ssize_t count, int error) except -1:
        """Interpret the result of a system call. Returns 1 to go on, or 0 to stop for now or for good."""
        cdef Trouble trouble = Trouble.HUNG_UP if count == 0 else trouble_of(error)
        if count > 0:
            self.last_traffic = now()
        elif trouble == Trouble.HUNG_UP:
            self.is_open = False
        elif trouble == Trouble.WOULD_BLOCK:
            return 0
        elif trouble == Trouble.INTERRUPTED:
            PyErr_CheckSignals()
        else:
            raise_error(error)
        return self.is_open

    cdef bint send_parts(self, const Part* parts, Py_ssize_t count) except -1:
        """Go on sending a message, after its size. Returns whether all of it is sent."""
        cdef Part[MAX_PARTS] rest
        cdef Part part
        cdef int64_t size = 0
        cdef Py_ssize_t i, skip, room, result
        cdef int error, taken
        for i in range(count):
            size += parts[i].size
        while self.sent < 8 + size:
            taken, skip, room = 0, self.sent, MAX_BYTES
            for i in range(-1, count):
                part = Part(&size, 8) if i < 0 else parts[i]
                if skip < <Py_ssize_t>part.size and taken < MAX_PARTS and room:
                    part = Part(<char*>part.data + skip, min(<Py_ssize_t>part.size - skip, room))
                    rest[taken], room, skip = part, room - part.size, 0
                    taken += 1
                skip = max(skip - <Py_ssize_t>part.size, 0)
            with nogil:
                result = sc_send(self.fd, rest, taken)
                error = last_socket_error()
            if not self.moved(result, error) and not self.is_blocking:
                return False
            self.sent += max(result, 0)
            if self.is_blocking and self.sent < 8 + size:  # on macOS, a peer that shuts down ends no send
                PyErr_CheckSignals()
                if not self.is_open or has_hung_up(self.socket):
                    self.is_open = False
                    return False
        self.sent = 0
        return True

    cdef bint flush(self) except -1:
        """Send as much of the queue as will go. Returns whether any is left to send."""
        cdef Part whole
        while self.is_open and self.queue:
            message = <bytes>self.queue[0]
            whole = Part(<char*>message, len(message))
            if not self.send_parts(&whole, 1):
                return self.is_open
            self.queue.popleft()
        return False

    cdef bint read(self, char* data, Py_ssize_t size) except -1:
        cdef Py_ssize_t count
        cdef int error
        while self.received < size:
            with nogil:
                count = sc_receive(self.fd, data + self.received, min(size - self.received, <Py_ssize_t>MAX_BYTES))
                error = last_socket_error()
            if not self.moved(count, error):
                return False
            self.received += max(count, 0)
        self.received = 0
        return True

    cpdef object receive(self):
        """The next message, or None if it is not all here or the other end is gone."""
        if self.incoming is None:
            if not self.read(<char*>&self.incoming_size, 8):
                return None
            self.incoming = self.room_for(self.incoming_size)
            self.incoming_data = <char*>PyMemoryView_GET_BUFFER(self.incoming).buf
        if not self.read(self.incoming_data, self.incoming_size):
            return None
        message, self.incoming = self.incoming, None
        return message

    cdef object room_for(self, Py_ssize_t size):
        """The room of the last message if nothing refers to it any more, since fresh pages cost more than the copy."""
        if self.spare is None or Py_REFCNT(<PyObject*>self.spare) > 1 or not size <= len(self.spare) <= 2 * size:
            self.spare = PyByteArray_FromStringAndSize(NULL, size)
        return memoryview(self.spare)[:size]


@cython.final
cdef class Channels(MessageQueues):
    """The parent's ends of all channels, with one wait for them all."""

    cdef dict channels  # by worker
    cdef dict workers  # by descriptor, for the channels that are being watched
    cdef set sending  # the workers whose channels have bytes left to send
    cdef object poller
    cdef tuple alarm  # a socket that is watched, and one to write to

    def __init__(self):
        self.channels, self.workers, self.sending, self.alarm = {}, {}, set(), ()
        self.poller = make_poller()

    def __getitem__(self, worker):
        return self.channels[worker]

    def connect(self, worker, socket, bell):
        self.disconnect(worker)
        cdef Channel channel = Channel(socket, bell, False)
        self.channels[worker] = channel
        self.poller.register(channel.fd, POLLIN)
        self.workers[channel.fd] = worker

    def disconnect(self, worker):
        if worker in self.channels:
            self.unwatch(worker)
            self.channels.pop(worker).close()

    def close(self):
        """Leaves the poller's list alone, since a forked child shares it with its parent."""
        for end in (*self.channels.values(), *self.alarm):
            end.close()
        self.channels.clear()
        self.workers, self.sending = {}, set()
        self.poller.close()

    def make_alarm(self):
        self.alarm = socket_pair()
        self.poller.register(self.alarm[0].fileno(), POLLIN)
        return partial(self.alarm[1].send, b"!")

    cdef void ring(self, Py_ssize_t worker) noexcept:
        with cython.critical_section(self.channels):  # a thread may be closing while another restarts a worker
            channel = self.channels.get(worker)
        if channel is not None:
            (<Channel>channel).ring()

    cpdef exchange(self, double timeout, Py_ssize_t wanted):
        cdef Channel channel
        self.is_sending = True  # for all that we know, if Ctrl-C comes now
        while self.outbox:
            worker, message = self.outbox.popleft()
            if worker in self.channels:
                (<Channel>self.channels[worker]).queue.append(message)
                self.flush(worker)
        if timeout >= 0:
            for fd, _ in self.poller.poll(timeout):
                worker = self.workers.get(fd)
                if worker is None:
                    if self.alarm and fd == self.alarm[0].fileno():
                        self.alarm[0].recv(1 << 16)
                    continue
                channel = self.channels[worker]
                while (message := channel.receive()) is not None:
                    self.inbox.append((worker, message))
                self.flush(worker)
        self.is_sending = bool(self.sending)

    cdef int flush(self, object worker) except -1:
        cdef Channel channel = self.channels[worker]
        cdef bint is_sending = channel.flush()
        if not channel.is_open:
            self.unwatch(worker)
        elif is_sending != (worker in self.sending):
            self.poller.modify(channel.fd, POLLIN | (POLLOUT if is_sending else 0))
            self.sending.symmetric_difference_update((worker,))
        return 0

    cdef int unwatch(self, object worker) except -1:
        cdef Channel channel = self.channels[worker]
        self.sending.discard(worker)
        if self.workers.pop(channel.fd, None) is not None:
            self.poller.unregister(channel.fd)
        return 0
