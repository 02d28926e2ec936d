"""Messages over socket pairs, which are the "pipes" to the workers.

This is compiled for safety as much as for speed: Ctrl-C cannot strike between a system call and the note of what
it moved, so an interrupted wait loses no byte.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from cpython.object cimport PyObject
from libc.errno cimport EAGAIN, ECONNRESET, EINTR, EPIPE, errno
from libc.stdint cimport int64_t
from libc.string cimport memset
from posix.uio cimport iovec

from spacecodec._engine.transport.interface cimport Messenger
from spacecodec._os.platform cimport MSG_NOSIGNAL, now

import os
import select
from collections import deque

from spacecodec._os.platform import make_poller


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* value)

cdef extern from "<sys/socket.h>" nogil:
    int MSG_DONTWAIT

    struct msghdr:
        iovec* msg_iov
        int msg_iovlen

    Py_ssize_t sendmsg(int fd, const msghdr* message, int flags)
    Py_ssize_t recv(int fd, void* data, size_t size, int flags)

cdef enum:
    MAX_PARTS = 16  # in one system call


def has_hung_up(socket):
    """Whether the other end has shut it, even if there are messages left to read."""
    poller = select.poll()
    poller.register(socket, select.POLLHUP)
    return bool(poller.poll(0))


@cython.final
cdef class Channel:
    """One end of a socket pair. The parent's never blocks: it keeps its place in a message and carries on later."""

    def __init__(self, socket, bint blocking):
        socket.setblocking(True)
        self.socket, self.fd, self.is_open = socket, socket.fileno(), True
        self.flags = 0 if blocking else MSG_DONTWAIT
        self.queue = deque()

    def close(self):
        self.is_open = False
        self.socket.close()

    def send(self, bytes message):
        self.queue.append(message)
        self.flush()

    cdef Py_ssize_t moved(self, Py_ssize_t count, int error) except -1:
        """Interpret the result of a system call. Returns 1 to go on, or 0 to stop for now or for good."""
        if count > 0:
            self.last_traffic = now()
        elif count == 0 or error == EPIPE or error == ECONNRESET:
            self.is_open = False
        elif error == EAGAIN:
            return 0
        elif error == EINTR:
            PyErr_CheckSignals()
        else:
            raise OSError(error, os.strerror(error))
        return self.is_open

    cdef bint send_now(self, const char* data, Py_ssize_t size) except -1:
        cdef iovec whole = iovec(<char*>data, size)
        return self.send_parts(&whole, 1)

    cdef bint send_parts(self, const iovec* parts, Py_ssize_t count) except -1:
        """Go on sending a message, after its size. Returns whether all of it is sent, as it is at the blocking end."""
        cdef iovec[MAX_PARTS] rest
        cdef iovec part
        cdef msghdr message
        cdef int64_t size = 0
        cdef Py_ssize_t i, skip, room, result
        cdef int error
        for i in range(count):
            size += parts[i].iov_len
        memset(&message, 0, sizeof(message))
        while self.sent < 8 + size:
            message.msg_iov, message.msg_iovlen, skip, room = rest, 0, self.sent, 1 << 30
            for i in range(-1, count):
                part = iovec(&size, 8) if i < 0 else parts[i]
                if skip < <Py_ssize_t>part.iov_len and message.msg_iovlen < MAX_PARTS and room:
                    part = iovec(<char*>part.iov_base + skip, min(<Py_ssize_t>part.iov_len - skip, room))
                    rest[message.msg_iovlen], room, skip = part, room - part.iov_len, 0
                    message.msg_iovlen += 1
                skip = max(skip - <Py_ssize_t>part.iov_len, 0)
            with nogil:
                result = sendmsg(self.fd, &message, self.flags | MSG_NOSIGNAL)
                error = errno
            if not self.moved(result, error):
                return False
            self.sent += max(result, 0)
        self.sent = 0
        return True

    cdef bint flush(self) except -1:
        """Send as much of the queue as will go. Returns whether any is left to send."""
        cdef bytes message
        while self.is_open and self.queue:
            message = self.queue[0]
            if not self.send_now(message, len(message)):
                return self.is_open
            self.queue.popleft()
        return False

    cdef bint read(self, char* data, Py_ssize_t size) except -1:
        cdef Py_ssize_t count
        cdef int error
        while self.received < size:
            with nogil:
                count = recv(self.fd, data + self.received, min(size - self.received, 1 << 30), self.flags)
                error = errno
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
cdef class Channels(Messenger):
    """The parent's ends of all channels, with one wait for them all."""

    cdef dict channels  # by worker
    cdef dict workers  # by descriptor, for the channels that are being watched
    cdef set sending  # the workers whose channels have bytes left to send
    cdef object poller
    cdef double time_units

    def __init__(self):
        self.channels, self.workers, self.sending = {}, {}, set()
        self.poller, self.time_units = make_poller()

    def __getitem__(self, worker):
        return self.channels[worker]

    def connect(self, worker, socket):
        self.disconnect(worker)
        cdef Channel channel = Channel(socket, False)
        self.channels[worker] = channel
        self.poller.register(channel.fd, select.POLLIN)
        self.workers[channel.fd] = worker

    def disconnect(self, worker):
        if worker in self.channels:
            self.unwatch(worker)
            self.channels.pop(worker).close()

    def close(self):
        """Leaves the poller's list alone, since a forked child shares it with its parent."""
        for channel in self.channels.values():
            channel.close()
        self.channels, self.workers, self.sending = {}, {}, set()
        if hasattr(self.poller, "close"):
            self.poller.close()

    cpdef exchange(self, double timeout, Py_ssize_t wanted):
        cdef Channel channel
        self.is_sending = True  # for all that we know, if Ctrl-C comes now
        while self.outbox:
            worker, message = self.outbox.popleft()
            if worker in self.channels:
                (<Channel>self.channels[worker]).queue.append(message)
                self.flush(worker)
        if timeout >= 0:
            for fd, _ in self.poller.poll(timeout * self.time_units):
                worker = self.workers.get(fd)
                if worker is None:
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
            self.poller.modify(channel.fd, select.POLLIN | (select.POLLOUT if is_sending else 0))
            self.sending.symmetric_difference_update((worker,))
        return 0

    cdef int unwatch(self, object worker) except -1:
        cdef Channel channel = self.channels[worker]
        self.sending.discard(worker)
        if self.workers.pop(channel.fd, None) is not None:
            self.poller.unregister(channel.fd)
        return 0
