cimport cython
from libc.stdint cimport uint32_t


@cython.final
cdef class SpinPolicy:
    cdef bint has_quota
    cdef double collected_at  # when the parent last looked for replies, until its next request
    cdef double usual_pause
    cdef uint32_t stalls_seen
    cdef double backoff
    cdef double calm_at

    cpdef void note_collection(self, double moment) noexcept
    cpdef bint allows_spinning(self, double moment, uint32_t stalls) noexcept
