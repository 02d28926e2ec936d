cimport cython
from libc.stdint cimport uint64_t

from spacecodec._wire.stream cimport Writer
from spacecodec._engine.protocol.protocol cimport Op, Reply, Request


@cython.final
cdef class Slot:
    cdef readonly Py_ssize_t id
    cdef readonly Py_ssize_t worker
    cdef Py_ssize_t rank  # its place among its worker's environments

    cdef Op awaited  # what the caller has asked for and not yet been given
    cdef Op running  # what the worker has been given and not yet answered; the caller may have abandoned it
    cdef bint held  # `request` has not been posted yet
    cdef bint in_lock_step
    cdef bint lost  # its worker was replaced, and the new one has not yet revived or reset it
    cdef bint forsaken  # the caller met an exception while this was awaited, and so may abandon it
    cdef uint64_t serial  # orders the posted requests
    cdef double posted_at  # only under a step timeout

    cdef Writer request
    cdef Writer reply
    cdef Writer last  # the reply that holds the last observation; empty until there is one

    cdef int begin_request(self, Op op) except -1
    cdef void accept_reply(self) noexcept


cdef inline Request* request_of(Slot slot) noexcept:
    return <Request*>slot.request.data


cdef inline Reply* reply_of(Slot slot) noexcept:
    return <Reply*>slot.reply.data


cdef inline Reply* last_of(Slot slot) noexcept:
    return <Reply*>slot.last.data


cdef inline bint is_finished(Slot slot) noexcept:
    return not slot.held and slot.running == Op.IDLE
