from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._engine.protocol.requests cimport Run
from spacecodec._os.platform cimport MemoryFile


cdef class MessageQueues:
    cdef readonly object outbox
    cdef readonly object inbox
    cdef public bint is_sending

    cpdef exchange(self, double timeout, Py_ssize_t wanted)
    cdef void ring(self, Py_ssize_t worker) noexcept


cdef class Transport:
    cdef readonly Batches batches
    cdef MessageQueues messages
    cdef readonly MemoryFile file  # that the batches lie in, or None
    cdef bint copies_rows  # out of messages, as the workers have batches of their own
    cdef bint answers_at_once  # within `flush`, which `collect` must then follow

    cdef int keep_in_process(self, geometry) except -1
    cdef void note_turn(self, bint is_callers) noexcept
    cdef int post(self, Py_ssize_t worker, const Run* run) except -1
    cdef int flush(self) except -1
    cdef int collect(self, EnvIds answered, Py_ssize_t wanted, double timeout) except -1


cdef class WorkerEnd:
    cdef readonly Batches batches
    cdef double lap_start  # when the next step begins, so that timing one takes one look at the clock

    cdef bint next_run(self, Run* run) except -1
    cdef bint reply(self, const Run* run, Py_ssize_t env_id) except -1
