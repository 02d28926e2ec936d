from spacecodec._wire.stream cimport Writer
from spacecodec._engine.transport.frames cimport Frames
from spacecodec._engine.parent.slot cimport Slot


cdef class Transport:
    cdef list slots
    cdef object exchange
    cdef object outbox
    cdef object inbox
    cdef bint is_sending
    cdef Writer message
    cdef Py_ssize_t message_worker
    cdef readonly Frames frames

    cdef int post(self, Slot slot) except -1
    cdef int seal(self) except -1
    cdef int flush(self) except -1
    cdef int pump(self, double timeout, Py_ssize_t wanted) except -1
    cdef int collect(self, list arrived, Py_ssize_t wanted, double timeout) except -1
    cdef int deliver(self, list arrived) except -1
