"""Whether a wait may spin for a while, or must sleep at once."""

cimport cython
from libc.stdint cimport uint32_t


# In seconds.
cdef double LONG_PAUSE = 200e-6
cdef double MIN_BACKOFF = 0.001, MAX_BACKOFF = 1, RELAPSE = 0.015


@cython.final
cdef class SpinPolicy:
    """Allows spinning only while nothing else wants the cores.

    The caller may, if its turns between steps are long. So does another program, if yields have stalled: there a
    sleeper is given the core back at once, while a spinner waits for a time slice to end. Without `has_quota`,
    spinning would use up the CPU time that the environments need.
    """

    def __init__(self, bint has_quota=True):
        self.has_quota = has_quota

    cpdef void note_collection(self, double moment) noexcept:
        """The caller's turn starts at the last `moment` given before its next request."""
        self.collected_at = moment

    cpdef bint allows_spinning(self, double moment, uint32_t stalls) noexcept:
        """Asked at each request. `stalls` counts the times that spinning has made a wait late."""
        if stalls != self.stalls_seen and moment > self.calm_at:
            self.backoff = min(4 * self.backoff, MAX_BACKOFF) if moment < self.calm_at + RELAPSE else MIN_BACKOFF
            self.calm_at = moment + self.backoff
        self.stalls_seen = stalls
        if self.collected_at:
            self.usual_pause += (min(moment - self.collected_at, 4 * LONG_PAUSE) - self.usual_pause) / 8
            self.collected_at = 0
        return self.has_quota and self.usual_pause < LONG_PAUSE and moment > self.calm_at
