cdef class Guard:
    cdef size_t thread  # the one that is inside, in `depth` calls
    cdef int depth

    cpdef Guard enter(self, str caller)
    cdef void leave(self) noexcept
