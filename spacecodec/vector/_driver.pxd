from spacecodec._engine.worker.server cimport Driver, ResultWriter


cdef class GymnasiumDriver(Driver):
    cdef bint resets_next_step
    cdef bint resets_same_step
    cdef bint needs_reset  # its episode is over, in next-step mode
    cdef bint is_fresh  # it replaces a lost environment, and has not been reset
    cdef object seed  # for the first reset of a fresh environment
    cdef object no_reward  # zero in the shape of its last reward, or None before the first

    cpdef tuple start_episode(self, dict keywords)
    cpdef conclude(self, observation, reward, bint terminated, bint truncated, info, ResultWriter result)


cdef object as_reward(object reward)
cdef bint as_flag(object flag, str name, ResultWriter result) except -1
